"""The variables that a trial gives its job."""

import os

from .options import Site
from .system import PREFIX
from .transport import slurm_counts_overlapping_steps

# Those of docs/mpi.md. Each MPI ignores the others'.
_MPI_SETTINGS = {
    "FI_PROVIDER": "xrcm",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "MPIR_CVAR_CH4_OFI_ENABLE_DATA_AUTO_PROGRESS": "1",
    "OMPI_MCA_pml": "cm",
    "OMPI_MCA_mtl": "ofi",
    "OMPI_MCA_mtl_ofi_provider_include": "xrcm",
    "OMPI_MCA_osc": "sm,rdma",
    "OMPI_MCA_btl": "self,ofi",
    "OMPI_MCA_btl_ofi_provider_include": "xrcm",
    "OMPI_MCA_btl_ofi_progress_mode": "auto",
    "OMPI_MCA_osc_rdma_network_max_amo": "0",
    "OMPI_MCA_osc_rdma_btls": "ofi",
    "OMPI_MCA_osc_rdma_priority": "90",
}


def job_path() -> str:
    """The PATH, with this tree's bin/ first unless it is there already."""
    path = os.environ.get("PATH", os.defpath)
    return path if str(PREFIX / "bin") in path.split(":") else f"{PREFIX / 'bin'}:{path}"


def job_variables(site: Site, socket: str) -> dict[str, str]:
    """What to add to the environment. An MPI setting that the user has made keeps its value."""
    added = {name: os.environ.get(name, value) for name, value in _MPI_SETTINGS.items()}
    added.update(XRCM_SOCKET=socket, XRCM_TRIAL_NODES=",".join(site.nodes), PATH=job_path())
    providers = [str(path.parent) for pattern in ("lib*/libfabric", "lib/*/libfabric")
                 for path in PREFIX.glob(f"{pattern}/libxrcm-fi.so")]
    if search := [each for each in (*providers[:1], os.environ.get("FI_PROVIDER_PATH")) if each]:
        added["FI_PROVIDER_PATH"] = ":".join(search)

    # Over ssh, Open MPI passes on only its own variables and those that it is told to. Version 4
    # has a public list for that too, but then refuses the user's own -x.
    ours = [name for name in ("XRCM_SOCKET", "FI_PROVIDER_PATH", "FI_PROVIDER") if name in added]
    for name, separator, default in (("OMPI_MCA_mca_base_env_list_internal", ";", ""),
                                     ("PMIX_MCA_pmdl_ompi_include_envars", ",", "OMPI_*,OPAL_*")):
        added[name] = separator.join(filter(None, [os.environ.get(name, default), *ours]))

    if not site.remote_shell:
        if slurm_counts_overlapping_steps():
            added["SLURM_OVERLAP"] = "1"
        # After `sbatch --export=NONE` or a list, srun would keep all this from the ranks.
        exported = os.environ.get("SLURM_EXPORT_ENV", "ALL").split(",")
        if "ALL" not in map(str.upper, exported):
            kept = [each for each in exported if each.upper() not in ("NONE", "NIL")]
            added["SLURM_EXPORT_ENV"] = ",".join([*kept, *added])
    return added

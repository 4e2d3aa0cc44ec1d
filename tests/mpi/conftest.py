"""What the provider's tests share."""

import os
import pathlib
import subprocess

import pytest


@pytest.fixture
def roomy_cluster(start_cluster):
    """Two nodes, for a test in which the provider pins more than `ulimit -l` allows by default."""
    return start_cluster(2, no_memlock_limit=True)


class Mpi:
    """An installed MPI, and launches.c as it compiles it."""

    def __init__(self, name, prefix, program):
        self.name, self.prefix, self.program = name, prefix, program
        subprocess.run([prefix / "bin/mpicc", "-O1", f"-Wl,-rpath,{prefix}/lib",
                        pathlib.Path(__file__).with_name("launches.c"), "-o", program],
                       env={**os.environ, "OMPI_CC": "gcc", "MPICH_CC": "gcc"}, check=True)

    def launch(self, cluster, *arguments, wrapper=(), env=None, **how):
        path = f"{self.prefix / 'bin'}:{cluster.env['PATH']}"
        return cluster.spawn_job(*wrapper, self.program, *arguments, mpi=True, find_leaks=False,
                                 env={"PATH": path, **(env or {})}, **how)


@pytest.fixture(scope="session", params=[
    "debian", *(pytest.param(name, marks=pytest.mark.full) for name in ("openmpi", "mpich"))])
def each_mpi(request, tree):
    """Debian's Open MPI 4.1, and with --full conda-forge's Open MPI 5 and MPICH."""
    name, prefix = request.param, pathlib.Path("/usr")
    if name != "debian":
        if "XRCM_TEST_MPIS" not in os.environ:
            pytest.skip("needs XRCM_TEST_MPIS: see Tests in docs/mpi.md")
        prefix = pathlib.Path(os.environ["XRCM_TEST_MPIS"], name)
    return Mpi(name, prefix, tree / f"libexec/launches_{name}")

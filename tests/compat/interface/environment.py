"""The survey of environment variables: those that the programs are seen to read, those that
xrcm-sim sets for a rank, and the provider's parameters."""

import pathlib
import re

from harness import Cluster

from .programs import output_of

# Other variables belong to the libraries that the programs use.
OURS = r"(?:XRCMD?_|SLURM_|PMIX_|MLX5_SINGLE_THREADED|FDSTORE|JOURNAL_STREAM)\w*"

# A job of one rank under Slurm. It has only the last choice of each variable that has
# alternatives, so that the programs look for all the others first.
UNDER_SLURM = ["SLURM_PROCID=0", "SLURM_NODELIST=n0", "SLURM_NTASKS=1", "SLURM_JOB_ID=7"]


def variables(tree, scratch):
    spy, log = scratch / "spy.so", scratch / "log"
    output_of("cc", "-shared", "-fPIC", f'-DSPY_LOG="{log}"',
              pathlib.Path(__file__).with_name("getenv_spy.c"), "-o", spy)
    preload = {"LD_PRELOAD": spy}
    with Cluster(tree, 1, wrapper=["env", f"LD_PRELOAD={spy}"]) as cluster:
        job = ["xrcm-bench", "alltoall", "--rounds", 1]
        cluster.run_job(*job, env=preload)
        cluster.run("n0", "env", *UNDER_SLURM, *job, env=preload)
        cluster.run("n0", "xrcctl", "node", "show", env=preload)
        of_a_rank = cluster.run_job("env").stdout
        parameters = cluster.run("n0", "fi_info", "-g", "XRCM").stdout

    yield from re.findall(rf"(?m)^(?:xrcmd|xrcctl|xrcm-bench) reads {OURS}$", log.read_text())
    yield from (f"xrcm-sim sets {name}"
                for name in re.findall(r"(?m)^((?:XRCM|SOFTHCA)_\w+)=", of_a_rank))
    yield from (f"the provider reads {name}: {kind}"
                for name, kind in re.findall(r"(?m)^# (FI_XRCM_\w+): (\w+)", parameters))

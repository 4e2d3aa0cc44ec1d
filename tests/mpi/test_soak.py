"""MPI jobs check every byte of their traffic while faults come in seeded random mixtures.

Every outage is far shorter than the provider's timeout, so each job must finish with the right
data. pytest's --seed varies the traffic and the faults.
"""

import contextlib
import os
import pathlib
import random
import subprocess

import pytest
from harness import wait_until
from soak_faults import Faults

MPI = pathlib.Path(os.environ.get("XRCM_TEST_MPI", "/usr"))
NODES, RANKS_PER_NODE = 3, 2
LARGEST_MESSAGE = 10 << 20  # More than a rank may pin.
ORDINARY_USER = 65534 if os.geteuid() == 0 else None


@pytest.fixture(scope="module")
def soak_program(tree):
    program = tree / "libexec/mpi_soak"
    subprocess.run([MPI / "bin/mpicc", "-O2", "-Wall", "-Wextra", "-Werror", "-rdynamic",
                    f"-Wl,-rpath,{MPI}/lib", pathlib.Path(__file__).with_name("soak.c"),
                    "-o", program],
                   env={**os.environ, "OMPI_CC": "gcc", "MPICH_CC": "gcc"}, check=True)
    return program


class Job:
    """One run of soak.c. It is ready for faults before its ranks have called MPI_Init."""

    def __init__(self, cluster, program, seed):
        self.stop_file = cluster.scratch / f"stop{seed}"
        self.process = cluster.spawn_job(
            "sh", "-c", 'echo "pid $XRCM_RANK $$"; exec "$@"', "sh",
            program, seed, LARGEST_MESSAGE, self.stop_file,
            mpi=True, ranks_per_node=RANKS_PER_NODE, uid=ORDINARY_USER, find_leaks=False,
            env={"HOME": cluster.scratch, "FI_XRCM_YIELD": 1,
                 "PATH": f"{MPI / 'bin'}:{cluster.env['PATH']}"})
        pids = dict(map(int, self.process.expect(r"pid (\d+) (\d+)").groups())
                    for _ in range(NODES * RANKS_PER_NODE))
        self.ranks = [os.pidfd_open(pids[rank]) for rank in sorted(pids)]

    def rounds(self):
        assert self.process.returncode is None, self.process.describe()
        return self.process.stdout.count("round ")

    def wait_for_progress(self):
        goal = self.rounds() + 2  # The first may have been all but finished before the faults.
        wait_until(lambda: self.rounds() >= goal, lambda: f"progress: {self.process.describe()}")

    def finish(self):
        self.process.wait(check=True)
        # Open MPI may then complain of its own launcher's sockets.
        assert "\ndone\n" in self.process.stdout

    def close(self):
        for rank in self.ranks:
            os.close(rank)


def run_job(cluster, program, faults, goal):
    """Mixtures follow without a pause until the first round ends. The last meets MPI_Finalize."""
    seed = faults.dice.getrandbits(48)
    faults.note(f"a job starts, with seed {seed}")
    with contextlib.closing(Job(cluster, program, seed)) as job:
        while faults.count < goal - 4:
            faults.run_mixture(job.ranks, 4)
            if job.rounds() > 0:
                job.wait_for_progress()
        job.wait_for_progress()
        faults.note(f"the job is told to stop, after {job.rounds()} rounds")
        faults.run_mixture(job.ranks, goal - faults.count, midway=job.stop_file.touch)
        job.finish()
    cluster.wait_until_empty()


def soak(cluster, program, seed, count):
    faults = Faults(cluster, random.Random(seed))
    try:
        while faults.count < count:
            # Many short jobs, since a job's start and end have paths of their own.
            run_job(cluster, program, faults, min(count, faults.count + faults.dice.randint(8, 40)))
            print(f"{faults.count} of {count} faults survived")
    except BaseException:
        print(f"The soak with seed {seed!r} failed after {faults.count} faults:",
              *faults.history, sep="\n")
        raise
    for node, status in cluster.status().items():
        assert status["delivered_bytes"] > count * 10_000, node


def test_mpi_init_waits_for_a_port_that_is_down(start_cluster, soak_program):
    cluster = start_cluster(NODES)
    cluster.fault("port-down", "n1")
    with contextlib.closing(Job(cluster, soak_program, 0)) as job:
        job.stop_file.touch()

        def refusals():
            return sum(count for series, count in cluster.metrics("n1").items()
                       if series.startswith("xrcm_failures_total"))

        # More than fi_getinfo alone would cause.
        wait_until(lambda: job.rounds() or refusals() > 6 * RANKS_PER_NODE, "opens to be retried")
        cluster.fault("port-up", "n1")
        job.finish()


def test_jobs_outlast_a_few_mixtures_of_faults(start_cluster, soak_program, pytestconfig):
    soak(start_cluster(NODES), soak_program, f"--seed {pytestconfig.getoption('--seed')}", 30)


@pytest.mark.full
@pytest.mark.in_flight
@pytest.mark.parametrize("link", ["ib", "roce"])
def test_jobs_outlast_2000_faults(start_cluster, soak_program, pytestconfig, link, in_flight):
    """A quarter on each kind of link, with and without requests in flight."""
    seed = f"--seed {pytestconfig.getoption('--seed')}, {link}, in flight {in_flight}"
    soak(start_cluster(NODES, link=link), soak_program, seed, 500)

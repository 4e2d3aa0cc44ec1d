"""Unmodified MPI programs under `xrcm-sim mpirun`.

XRCM_TEST_MPI=PREFIX runs the tests named "any_mpi" with the MPI that is installed there.
"""

import os
import pathlib
import re
import signal
import subprocess
import time

import pytest

HERE = pathlib.Path(__file__).parent
MPI = pathlib.Path(os.environ.get("XRCM_TEST_MPI", "/usr"))
LONG = 600
# For tests that count what the device does for the ranks of one node, too.
ADAPTER_ONLY = {"FI_XRCM_SHM": 0}


@pytest.fixture(scope="module")
def checks(tree):
    program = tree / "libexec/mpi_checks"
    subprocess.run([MPI / "bin/mpicc", "-O1", "-pthread", f"-Wl,-rpath,{MPI}/lib",
                    HERE / "checks.c", "-o", program],
                   env={**os.environ, "OMPI_CC": "gcc", "MPICH_CC": "gcc"}, check=True)
    return program


def spawn_mpi(cluster, *command, ranks_per_node=2, env=None, **how):
    path = f"{MPI / 'bin'}:{cluster.env['PATH']}"
    # Open MPI leaks thousands of blocks of its own.
    return cluster.spawn_job(*command, mpi=True, ranks_per_node=ranks_per_node, find_leaks=False,
                             env={"PATH": path, **(env or {})}, **how)


def finish(cluster, job, carried):
    """The job succeeds, the device has carried so many bytes for each node, and nothing is left."""
    job.wait(LONG, check=True)
    for node, status in cluster.status().items():
        assert status["delivered_bytes"] >= carried, node
    cluster.wait_until_empty()
    return job.stdout


def run_checks(cluster, checks, names, carried, **how):
    output = finish(cluster, spawn_mpi(cluster, checks, *names, **how), carried)
    assert output.splitlines() == [f"{name} ok" for name in names]


@pytest.mark.asan
@pytest.mark.in_flight
def test_any_mpi_passes_point_to_point_and_collectives(cluster, checks):
    run_checks(cluster, checks,
               ["ordering", "wildcards", "flood", "probes", "modes", "collectives", "one-sided"],
               10 << 20)


def test_any_mpi_passes_with_threads_on_roce(start_cluster, checks):
    run_checks(start_cluster(2, link="roce"), checks, ["threads"], 4 << 20)


@pytest.mark.root
def test_one_sided_calls_for_an_ordinary_user(cluster, checks):
    job = cluster.spawn_job(checks, "one-sided", "hosts", mpi=True, ranks_per_node=2, uid=65534,
                            env={"HOME": cluster.scratch})
    assert finish(cluster, job, 1 << 18) == "one-sided ok\nhosts ok\n"


def test_a_ring_uses_one_qp_a_rank(start_cluster, checks):
    cluster = start_cluster(4)
    job = spawn_mpi(cluster, checks, "token", env=ADAPTER_ONLY)
    assert job.readline() == "token is back"
    assert all((node["send_qps"], node["recv_qps"]) == (2, 2)
               for node in cluster.objects().values())
    assert finish(cluster, job, 8) == "token is back\ntoken ok\n"


def test_a_killed_rank_leaves_nothing(cluster, checks):
    script = 'echo $$ >rank$XRCM_RANK; exec "$0" token'
    job = spawn_mpi(cluster, "sh", "-c", script, checks, ranks_per_node=1)
    assert job.readline() == "token is back"
    os.kill(int((cluster.scratch / "rank1").read_text()), signal.SIGKILL)
    assert job.wait() == 128 + signal.SIGKILL
    cluster.wait_until_empty()


def test_mpi4py(cluster):
    job = spawn_mpi(cluster, "/usr/bin/python3", HERE / "arrays.py")
    assert finish(cluster, job, 1 << 20) == "sum 10\n"


def test_netpipe_checks_integrity(cluster):
    job = spawn_mpi(cluster, "NPopenmpi", "-i", "-n", 5, "-u", 4 << 20, ranks_per_node=1)
    finish(cluster, job, 20 << 20)
    verdicts = re.findall(r"Integrity check (\w+)", job.stdout + job.stderr)
    assert len(verdicts) >= 40 and set(verdicts) == {"passed"}


def start_hpcc(cluster, order):
    example = pathlib.Path("/usr/share/doc/hpcc/examples/_hpccinf.txt").read_text()
    (cluster.scratch / "hpccinf.txt").write_text(re.sub(r"\d+(?= +Ns)", str(order), example))
    return spawn_mpi(cluster, "env", "OPENBLAS_NUM_THREADS=1", "hpcc")


def finish_hpcc(cluster, job):
    finish(cluster, job, 100 << 20)
    output = cluster.scratch / "hpccoutf.txt"
    report = output.read_text()
    output.unlink()  # The next run would append to it.
    assert "\nSuccess=1\n" in report and "\nMPIRandomAccess_Errors=0\n" in report


def test_hpcc(cluster, full):
    finish_hpcc(cluster, start_hpcc(cluster, 1000 if full else 400))


def test_hpcc_while_the_daemons_are_killed_every_two_seconds(cluster, full):
    kills = 0
    while kills < (20 if full else 3):  # A fast machine needs more than one run for that many.
        job = start_hpcc(cluster, 1000 if full else 500)
        cluster.wait_until(lambda: cluster.totals()["domains"] or job.returncode is not None)
        while job.returncode is None:
            due = time.monotonic() + 2
            for node in cluster.nodes:
                cluster.fault("kill-daemon", node)
            kills += 1
            time.sleep(max(0, due - time.monotonic()))
            assert kills < LONG / 2, job.describe()
        finish_hpcc(cluster, job)


def test_a_rank_resolves_most_peers_of_a_node_in_one_call(start_cluster, debian_mpi):
    cluster, peers = start_cluster(2), 12
    debian_mpi.spawn(cluster, debian_mpi.compile("visit"), ranks_per_node=peers,
                     env={"OMPI_MCA_btl": "self"}).wait(check=True)
    # Three single ones, the batch, and perhaps a few that were needed before the batch had come.
    assert 4 <= cluster.metrics("n0")["xrcm_resolve_calls_total"] < peers

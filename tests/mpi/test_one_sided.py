"""Each MPI's one-sided calls run over the provider's RMA and atomics, for an ordinary user."""

import itertools
import os

import pytest
from harness import wait_until

MIB = 1 << 20
ORDINARY_USER = 65534 if os.geteuid() == 0 else None
LONG = 120
# The bytes for one kind of window: 4 kinds of epoch, each with a put, an accumulate and a get.
EVERY_EPOCH = 4 * 3 * 280_000

# In MPICH and Intel MPI a lock is a message, which only MPI's own thread can answer.
LOCKS_BY_MESSAGE = ["mpich", "impi"]


def start(cluster, mpi, program, *checks, **how):
    return mpi.spawn(cluster, mpi.compile(program), *checks, uid=ORDINARY_USER,
                     separate_hosts=True, **how)


def finish(cluster, job, checks):
    """Returns the fewest bytes that a node's device has received."""
    job.wait(LONG, check=True)
    assert [line for line in job.stdout.splitlines() if line.endswith(" ok")] == [
        f"{name} ok" for name in checks]
    cluster.wait_until_empty()
    return min(node["delivered_bytes"] for node in cluster.status().values())


def run(cluster, mpi, program, *checks, **how):
    return finish(cluster, start(cluster, mpi, program, *checks, **how), checks)


@pytest.mark.asan
def test_every_window_and_epoch_goes_over_the_device_and_not_over_tcp(cluster, every_mpi):
    carried = run(cluster, every_mpi, "one_sided", "epochs", "epochs-on-a-host", "derived",
                  "contention", "no-tcp", ranks_per_node=2)
    assert carried > 2 * EVERY_EPOCH


def test_dynamic_windows(cluster, every_mpi):
    # Under Intel MPI, the program leaves out its largest size.
    least = 4 * 3 * 12_000 if every_mpi.name == "impi" else EVERY_EPOCH
    assert run(cluster, every_mpi, "one_sided", "dynamic", "no-tcp", ranks_per_node=2) > least


PUT_FROM_PYTHON = """
from mpi4py import MPI
world, memory = MPI.COMM_WORLD, bytearray(1)
window = MPI.Win.Create_dynamic(comm=world)
window.Attach(memory)
addresses, other = world.allgather(MPI.Get_address(memory)), 1 - world.rank
window.Fence()
window.Put(b"x", other, (addresses[other], 1, MPI.BYTE))
window.Fence()
assert memory == b"x"
window.Detach(memory)
window.Free()
"""


def test_a_dynamic_window_in_mpi4py_works_or_is_refused_for_its_thread_level(cluster):
    def put(level):
        return cluster.run_job("/usr/bin/python3", "-c", PUT_FROM_PYTHON, mpi=True, check=False,
                               find_leaks=False, env={"MPI4PY_RC_THREAD_LEVEL": level})
    served = put("serialized")
    assert served.returncode == 0, served.describe()
    refused = put("multiple")
    assert refused.returncode != 0 and "MPI_THREAD_MULTIPLE" in refused.stderr, refused.describe()


def test_every_datatype_and_operation_with_requests_in_flight(start_cluster, every_mpi):
    assert run(start_cluster(2, in_flight=1), every_mpi, "one_sided", "arithmetic", "no-tcp") > MIB


def test_threads_and_windows_beyond_the_limit_on_pinned_memory(start_cluster, every_mpi):
    carried = run(start_cluster(2, link="roce"), every_mpi, "one_sided", "threads", "large",
                  "no-tcp")
    assert carried > 2 * 2 * 32 * MIB


@pytest.mark.full
def test_ranks_of_one_node(start_cluster, every_mpi):
    run(start_cluster(1), every_mpi, "one_sided", "epochs", "dynamic", "derived", "arithmetic",
        "contention", "threads", "large", "no-tcp", ranks_per_node=3)


def test_a_target_need_not_be_in_mpi_and_a_stopped_one_is_served_by_its_adapter(cluster, every_mpi):
    checks = ["unchecked-lock", "stopped", "stopped-beside-dynamic"]
    if every_mpi.name not in LOCKS_BY_MESSAGE:
        checks.append("lock")
    run(cluster, every_mpi, "passive_target", *checks)
    assert cluster.status("n1")["delivered_bytes"] > 4 * 400_000


@pytest.mark.full
@pytest.mark.parametrize("every_mpi", ["mpich"], indirect=True)
def test_mpichs_own_thread_grants_a_lock(cluster, every_mpi):
    assert run(cluster, every_mpi, "passive_target", "lock",
               env={"MPIR_CVAR_ASYNC_PROGRESS": 1}) > 0


def test_a_counter_is_exact_through_faults(cluster, every_mpi, full):
    job = start(cluster, every_mpi, "one_sided", "tickets", ranks_per_node=2)

    def wait_for_progress():
        goal = job.stdout.count("round ") + 2
        wait_until(lambda: job.stdout.count("round ") >= goal or job.returncode is not None,
                   job.describe)

    # A repair after a daemon's death has to wait for the new daemon.
    mixtures = [["lose-ack"], ["port-down", "port-up"], ["kill-daemon", "lose-ack"]]
    for faults, node in list(itertools.product(mixtures, cluster.nodes)) * (10 if full else 1):
        wait_for_progress()
        for fault in faults:
            cluster.fault(fault, node)
    wait_for_progress()
    (cluster.scratch / "stop").touch()
    assert finish(cluster, job, ["tickets"]) > 0

"""The provider within an ordinary user's limit on pinned memory, by the device's count."""

import os
import pathlib
import subprocess

import pytest
from test_mpi import ADAPTER_ONLY, MPI, finish, spawn_mpi
from test_provider import EAGER, Peer, transfer

MIB = 1 << 20
CHECKS = ["largest", "all-to-all", "second-endpoint", "files", "mremap", "realloc", "madvise",
          "fork"]
ADVICE = "raise `ulimit -l`"


def pinned(cluster, node):
    return cluster.status(node)["pinned_bytes"]


@pytest.fixture(scope="module")
def memory_checks(tree):
    program = tree / "libexec/memory_checks"
    subprocess.run([MPI / "bin/mpicc", "-O1", f"-Wl,-rpath,{MPI}/lib",
                    pathlib.Path(__file__).with_name("memory_checks.c"), "-lfabric", "-o", program],
                   env={**os.environ, "OMPI_CC": "gcc", "MPICH_CC": "gcc"}, check=True)
    return program


@pytest.mark.parametrize("limited", [True, False], ids=["8 MiB", "no limit"])
def test_any_mpi_sends_from_any_memory(start_cluster, memory_checks, full, limited):
    cluster = start_cluster(2, no_memlock_limit=not limited)
    job = spawn_mpi(cluster, memory_checks, 1024 if full else 32, ranks_per_node=1 + limited,
                    env=ADAPTER_ONLY)
    assert finish(cluster, job, 12 * MIB).splitlines() == [f"{name} ok" for name in CHECKS]
    assert job.stderr.count(ADVICE) == (len(cluster.nodes) if limited else 0)


@pytest.mark.parametrize("limited", [True, False], ids=["8 MiB", "no limit"])
def test_an_idle_endpoint_pins_at_most_2_mib(start_cluster, limited):
    cluster = start_cluster(2, no_memlock_limit=not limited)
    before = pinned(cluster, "n0")
    transfer(Peer(cluster, "n0"), [Peer(cluster, "n1")])
    assert MIB < pinned(cluster, "n0") - before <= 2 * MIB


def test_receive_buffers_grow_under_load_only_where_there_is_room(start_cluster):
    def pinned_after_a_flood(**options):
        cluster = start_cluster(2, **options)
        before = pinned(cluster, "n1")
        sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1")
        sender.post("send", [receiver], EAGER, 1000)
        assert sender.wait(receiver)["done"] == 1000
        return pinned(cluster, "n1") - before

    assert pinned_after_a_flood() <= 2 * MIB < pinned_after_a_flood(no_memlock_limit=True)


def test_messages_that_fit_the_limit_bring_no_warning(cluster):
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1")
    for _ in range(20):
        transfer(sender, [receiver], MIB)
    assert ADVICE not in sender.process.stderr + receiver.process.stderr


def test_unmatched_sends_leave_room_for_a_new_connection_and_its_transfers(start_cluster):
    cluster = start_cluster(3)
    before = pinned(cluster, "n0")
    sender, deaf, new = (Peer(cluster, node) for node in cluster.nodes)
    sender.post("send", [deaf], MIB // 4, 64)
    cluster.wait_until(lambda: deaf.ask("extra") == "yes", "the first envelope")
    assert pinned(cluster, "n0") - before < 3 * MIB
    transfer(sender, [new], 16 * MIB)
    assert pinned(cluster, "n0") - before <= 7 * MIB

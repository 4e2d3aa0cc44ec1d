"""FI_RMA and FI_ATOMIC through libfabric alone, with no MPI."""

import contextlib
import re
import time

import pytest
from harness import stopped
from test_channel import QUICK_RETRIES

MIB = 1 << 20


class RmaPeer:
    """Drives tests/mpi/rma_peer.cc. In a command, it stands for its window."""

    def __init__(self, cluster, node, size=MIB, **env):
        self.process = cluster.spawn(node, "rma_peer", size, env={"FI_PROVIDER": "xrcm", **env})
        self.name, self.address, self.key = self.process.readline().split()

    def __str__(self):
        return f"{self.name} {self.address} {self.key}"

    def begin(self, *words):
        self.process.send(" ".join(map(str, words)))

    def ask(self, *words):
        self.begin(*words)
        return self.process.readline()


def fetched(answer):
    values, *errors = answer.split(";")
    return [int(value) for value in values.split()], errors


@pytest.mark.asan
@pytest.mark.parametrize("shm", ["0", "1"])
def test_the_one_sided_man_pages_hold(start_cluster, shm):
    cluster = start_cluster(1, no_memlock_limit=True)
    run = cluster.run("n0", "provider_test", "--gtest_brief=1", "--gtest_filter=OneSided/*",
                      env={"FI_XRCM_SHM": shm}, timeout=600)
    assert int(re.search(r"PASSED +\] (\d+) tests", run.stdout)[1]) >= 40
    assert (cluster.status("n0")["delivered_bytes"] == 0) == (shm == "1")
    cluster.wait_until_empty()


def test_reads_and_writes_need_nothing_of_the_targets_cpu(start_cluster):
    cluster = start_cluster(2)
    initiator, target = RmaPeer(cluster, "n0"), RmaPeer(cluster, "n1")
    with stopped(target.process.pid):
        for size in (8, 8000, MIB):
            assert initiator.ask("write", target, size, size) == "ok"
            assert initiator.ask("read", target, size, size) == "ok"
    # Beside them, only the channel's introduction has crossed.
    assert cluster.status("n1")["delivered_bytes"] == 2 * (8 + 8000 + MIB) + 96


def test_a_window_that_is_too_large_to_pin_works(start_cluster):
    cluster = start_cluster(2)
    initiator, target = RmaPeer(cluster, "n0"), RmaPeer(cluster, "n1", 24 * MIB)
    assert initiator.ask("write", target, 24 * MIB, 1) == "ok"
    assert initiator.ask("read", target, 24 * MIB, 1) == "ok"
    assert cluster.status("n1")["pinned_bytes"] < 8 * MIB


@pytest.mark.asan
@pytest.mark.in_flight
@pytest.mark.parametrize("loser", ["n0", "n1"], ids=["reply", "request"])
def test_an_atomic_applies_once_although_an_acknowledgement_is_lost(start_cluster, loser):
    cluster = start_cluster(2, config=QUICK_RETRIES)
    initiator, target = RmaPeer(cluster, "n0"), RmaPeer(cluster, "n1")
    assert fetched(initiator.ask("add", target, 1)) == ([0], [])
    for start in (1, 101, 201):
        cluster.fault("lose-ack", loser)
        assert fetched(initiator.ask("add", target, 100)) == (list(range(start, start + 100)), [])
    assert target.ask("counter") == "301"
    sender = "n1" if loser == "n0" else "n0"
    cluster.wait_until(lambda: cluster.metrics(sender)["xrcm_repairs_total"] >= 1, "a repair")


def test_atomics_and_writes_go_on_through_a_failover_and_back(start_cluster):
    cluster = start_cluster(2, rails=2, config=QUICK_RETRIES)
    initiator, target = RmaPeer(cluster, "n0"), RmaPeer(cluster, "n1")
    assert fetched(initiator.ask("add", target, 1)) == ([0], [])
    start = 1
    for rail in (0, 1, 0):
        before = cluster.status("n1")["rail_bytes"][1 - rail]
        initiator.begin("add", target, 3000)
        cluster.fault("fabric-cut", "n1", rail=rail)
        assert fetched(initiator.process.readline()) == (list(range(start, start + 3000)), [])
        assert fetched(initiator.ask("add", target, 1)) == ([start + 3000], [])
        assert cluster.status("n1")["rail_bytes"][1 - rail] > before
        start += 3001
        if start < 9000:
            cluster.fault("fabric-heal", "n1", rail=rail)
    assert target.ask("counter") == str(start)
    assert initiator.ask("write", target, MIB, 1) == initiator.ask("read", target, MIB, 1) == "ok"


def test_atomics_from_shared_memory_and_from_the_fabric_add_up(start_cluster):
    cluster = start_cluster(2)
    target, neighbour, remote = (RmaPeer(cluster, node) for node in ("n1", "n1", "n0"))
    assert fetched(remote.ask("add", target, 1)) == ([0], [])
    adders = (target, neighbour, remote)
    for adder in adders:
        adder.begin("add", target, 2000)
    values = [value for adder in adders for value in fetched(adder.process.readline())[0]]
    assert sorted(values) == list(range(1, 6001))


@pytest.mark.in_flight
def test_a_wrong_key_costs_the_targets_neighbour_nothing(start_cluster):
    cluster = start_cluster(2)
    initiator, target, neighbour = (RmaPeer(cluster, node) for node in ("n0", "n1", "n1"))
    assert initiator.ask("write", target, 8, 1) == "ok"
    assert fetched(initiator.ask("add", neighbour, 1)) == ([0], [])
    target.key = int(target.key) + 0x4000
    values, errors = fetched(initiator.ask("burst", neighbour, target, 100))
    assert values == list(range(1, 101))
    assert len(errors) == 1 and "no region with that key" in errors[0]
    assert neighbour.ask("counter") == "101"
    assert cluster.metrics("n0")["xrcm_repairs_total"] == 1


def test_a_flood_with_a_wrong_key_breaks_the_qp_once(start_cluster):
    cluster = start_cluster(2)
    initiator, target = RmaPeer(cluster, "n0"), RmaPeer(cluster, "n1")
    assert initiator.ask("flood", target, 100, 8) == "0"
    target.key = int(target.key) + 0x4000
    assert initiator.ask("flood", target, 20, 8) == "20"
    cluster.wait_until(lambda: cluster.metrics("n0")["xrcm_repairs_total"] >= 1, "a repair")
    assert cluster.metrics("n0")["xrcm_repairs_total"] == 1


def wait_for_stripes(cluster, initiator, target, size):
    def is_striped():
        before = cluster.status("n1")["rail_bytes"]
        assert initiator.ask("flood", target, 4, size) == "0"
        return all(now - then >= size
                   for now, then in zip(cluster.status("n1")["rail_bytes"], before))
    cluster.wait_until(is_striped, "stripes")


def test_writes_are_striped_whichever_rail_the_key_is_for(start_cluster):
    cluster = start_cluster(2, rails=2)
    target = RmaPeer(cluster, "n1", XRCM_RAIL="all")
    # The ranks of a node take its rails in turn.
    for initiator in [RmaPeer(cluster, "n0", XRCM_RAIL="all") for _ in range(2)]:
        wait_for_stripes(cluster, initiator, target, MIB // 8)


def test_a_rank_that_stripes_needs_nothing_of_the_targets_cpu(start_cluster):
    cluster = start_cluster(2, rails=2, no_memlock_limit=True)
    size = MIB // 16
    initiator, target = (RmaPeer(cluster, node, size, XRCM_RAIL="all") for node in ("n0", "n1"))
    keys = [target.ask("register") for _ in range(100)]  # More than it has receive buffers.
    with stopped(target.process.pid):
        for seed, target.key in enumerate(keys):
            assert initiator.ask("write", target, size, seed) == "ok"
            assert initiator.ask("read", target, size, seed) == "ok"


def test_a_striped_flood_with_a_wrong_key_breaks_each_rails_qp_once(start_cluster):
    cluster = start_cluster(2, rails=2, in_flight=1)
    initiator, target = (RmaPeer(cluster, node, XRCM_RAIL="all") for node in ("n0", "n1"))
    size = MIB // 8
    wait_for_stripes(cluster, initiator, target, size)
    assert target.ask("close") == "ok"
    assert initiator.ask("flood", target, 20, size) == "20"
    cluster.wait_until(lambda: cluster.metrics("n0")["xrcm_repairs_total"] >= 1, "a repair")
    assert cluster.metrics("n0")["xrcm_repairs_total"] <= 2


def test_ranks_of_one_node_need_no_rail_in_common(start_cluster):
    cluster = start_cluster(1, rails=2)
    first, second = (RmaPeer(cluster, "n0", XRCM_RAIL=rail) for rail in ("rail0", "rail1"))
    assert first.ask("write", second, 8, 1) == "ok"
    time.sleep(2.5)  # A rank that has only received looks for its peer after a second.
    assert fetched(second.ask("add", first, 1)) == ([0], [])


def test_an_rkey_that_the_adapter_refuses_for_a_live_region_is_given_up(start_cluster):
    cluster = start_cluster(2)
    initiator, target = RmaPeer(cluster, "n0"), RmaPeer(cluster, "n1")
    assert target.ask("remap") == "ok"
    for seed in range(10):
        assert initiator.ask("write", target, 8, seed) == "ok"
    cluster.wait_until(lambda: cluster.metrics("n0")["xrcm_repairs_total"] >= 1, "a repair")
    assert cluster.metrics("n0")["xrcm_repairs_total"] == 1


@pytest.mark.parametrize("node", ["n0", "n1"])
def test_an_atomic_fails_when_its_target_dies(start_cluster, node):
    cluster = start_cluster(2)
    initiator, target = RmaPeer(cluster, "n0"), RmaPeer(cluster, node)
    assert fetched(initiator.ask("add", target, 1)) == ([0], [])
    with contextlib.suppress(ProcessLookupError), stopped(target.process.pid):
        initiator.begin("add", target, 50)
        target.process.kill()
    errors = ";".join(fetched(initiator.process.readline())[1])
    assert errors.count("its process has ended") == 50

"""Sizes that the device refuses fail where they are given, and the message says what would fit.
Default sizes fit the 8 MiB of locked memory that every test has."""

import errno
import re
import time

import pytest

from harness import Rank, Refused
from scenario import finish_traffic


@pytest.mark.parametrize("name, sizes, most", [
    ("max_inline", {"max_inline": 813}, 812),
    ("max_inline", {"max_inline": 2**32 - 1}, 812),
    ("depth", {"depth": 6553}, 6552),
    ("depth", {"depth": 2**32 - 1}, 6552),
    ("depth", {"depth": 4096, "max_inline": 812}, 2047),
    ("max_sge", {"max_sge": 1000}, 30),
])
def test_an_endpoint_that_cannot_connect_is_not_created(node, name, sizes, most):
    rank = Rank(node, "n0", 0)
    refused = rank.refusal("create_endpoint", **sizes)
    assert refused.errno == errno.EINVAL
    assert re.fullmatch(f"endpoint {name} {sizes[name]} is outside what softhca0 allows.*: "
                        f"1 to {most}", refused.message)

    rank.create_endpoint(**{**sizes, name: most})
    assert node.objects("n0")["send_qps"] == 0
    rank.send(rank.reach(rank), "fits")
    assert rank.texts(1) == ["fits"]


def test_modest_sizes_cost_no_qp(start_cluster):
    """Each create takes a second of the device's time here."""
    cluster = start_cluster(1, create_us=1_000_000)
    rank = Rank(cluster, "n0")
    for sizes in [{}, {"depth": 64, "max_inline": 192}] * 20:
        rank.begin("create_endpoint", **sizes)
    began = time.monotonic()
    for _ in range(40):
        rank.finish()
    assert time.monotonic() - began < 15


def test_a_device_that_is_out_of_qps_refuses_no_sizes(start_cluster):
    cluster = start_cluster(1, qp_limit=2)
    rank = Rank(cluster, "n0", 0)
    qpns = [rank.create_rcv_qp() for _ in range(2)]
    rank.create_endpoint(depth=4000)
    for qpn in qpns:
        rank.unreg_rcv_qp(qpn=qpn)
    rank.send(rank.reach(rank), "now there is room")


def depths(rank, destinations):
    """How many requests each takes before EAGAIN. Their queue has no receive, so none completes."""
    def depth(destination):
        refused = rank.refusal("post", destination=destination, wait_ms=0,
                               requests=[{"length": 1}] * 300)
        assert refused.errno == errno.EAGAIN
        return len(refused.value)
    return [depth(destination) for destination in destinations]


def connect_to_many(start_cluster, endpoints, sizes, **options):
    """A rank with that many endpoints, each connected to a queue without receives on 10 nodes."""
    cluster = start_cluster(10, plaintext=True)
    targets = [Rank(cluster, node) for node in cluster.nodes]
    for target in targets:
        target.create_queue(receives=0)
    addresses = [target.publish(rank=0) for target in targets]
    rank, destinations = Rank(cluster, "n0", **options), []
    # Only the first two have a default CQ, so the rings are much like those of a single endpoint.
    for index in range(endpoints):
        cq = {"cq": rank.create_cq(depth=63), "cq_entries": 63} if index > 1 else {}
        rank.create_endpoint(**sizes, **cq)
        destinations += rank.resolve(addresses=addresses)
    assert cluster.objects("n0")["send_qps"] == 10 * endpoints
    return rank, destinations


def test_default_sizes_reach_500_nodes_within_the_default_limit(start_cluster):
    rank, destinations = connect_to_many(start_cluster, 50, {})
    assert depths(rank, [destinations[index] for index in (0, 9, 19, 499)]) == [255, 255, 24, 11]


def test_given_depths_shrink_as_far_as_the_caller_allows(start_cluster):
    sizes = {"depth": 255, "reduced_depth": 200, "least_depth": 5}
    rank, destinations = connect_to_many(start_cluster, 5, sizes)
    assert depths(rank, [destinations[index] for index in (0, 19, 49)]) == [255, 200, 5]


@pytest.mark.parametrize("sizes, options, depth", [
    pytest.param({"depth": 200}, {}, 200, id="given"),
    pytest.param({}, {"keep_ipc_lock": True}, 255, id="CAP_IPC_LOCK", marks=pytest.mark.root),
])
def test_other_sizes_do_not_shrink(start_cluster, sizes, options, depth):
    rank, destinations = connect_to_many(start_cluster, 2, sizes, **options)
    assert depths(rank, destinations[-1:]) == [depth]


def test_the_least_rings_carry_traffic_when_the_application_has_taken_the_rest(node):
    rank, target = Rank(node, "n0"), Rank(node, "n0", 0)
    rank.create_queue(receives=1, size=(8 << 20) - (400 << 10))
    target.start_receiving()
    rank.start_sending(addresses=[target.address], count=1000)
    node.wait_until(lambda: rank.traffic()["senders done"] == 1, rank.traffic)
    finish_traffic(rank, target)
    assert target.traffic()["received"] == 1000


def test_a_cq_that_was_made_small_takes_no_queue(node):
    rank = Rank(node, "n0")
    for _ in range(5):
        rank.create_endpoint()
    rank.create_queue(cq_of_endpoint=0)
    refused = rank.refusal("create_queue", cq_of_endpoint=4)
    assert refused.errno == errno.ENOMEM and "ulimit -l" in str(refused)


@pytest.mark.parametrize("ring", ["CQ", "SRQ", "send QP"])
def test_a_ring_past_the_locked_memory_limit_names_the_limit(node, ring):
    rank = Rank(node, "n0", 0)
    rank.create_queue(receives=1, size=7 << 20)
    with pytest.raises(Refused, match=f"create an? {ring} .*ulimit -l") as caught:
        if ring == "SRQ":
            rank.create_queue(depth=32_000, cq=rank.create_cq(), receives=0)
        rank.create_endpoint(depth=6000, cq_entries=100_000 if ring == "CQ" else 64)
        rank.reach(rank)
    assert caught.value.errno == errno.ENOMEM

"""Sizes that the device refuses fail where they are given, and the message says what would fit."""

import errno
import re
import time

import pytest

from harness import Rank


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
    cluster = start_cluster(1, create_us=1_000_000, no_memlock_limit=True)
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

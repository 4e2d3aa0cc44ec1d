"""The daemon dies at each of its steps, twice in a row, under traffic (invariant 7)."""

import subprocess

import pytest

from by_hand import connect_by_hand, send_by_hand
from harness import Rank
from scenario import finish_traffic, start_traffic

# Each test takes the points whose names start so.
FAMILIES = {
    "open and close": ("open.", "close.", "handover", "save-domain", "erase-domain"),
    "clients": ("save-client", "erase-client"),
    "publish": ("save-queue", "erase-queue", "save-quarantine", "erase-quarantine"),
    "create and release": ("create.", "modify.", "release.", "save-qp", "erase-qp",
                           "save-release", "erase-release"),
    "connect": ("save-connection", "erase-connection"),
    "adoption and rotation": ("adopt.", "rotate."),
}


@pytest.fixture(scope="module")
def points(tree):
    return subprocess.check_output([tree / "bin/xrcmd", "--list-fault-points"], text=True).split()


class Bystander:
    """A job whose traffic reaches n0 throughout, and which has spare QPs there to release."""

    def __init__(self, cluster):
        self.sender, self.receiver = start_traffic(cluster, "n1", "n0", pause_us=5000)
        self.spares = []

    def add_spares(self):
        self.spares += [self.receiver.create_rcv_qp() for _ in range(2)]

    def release_a_spare(self):
        self.receiver.unreg_rcv_qp(qpn=self.spares.pop())

    def objects(self):
        return {"domains": 1, "srqs": 1, "recv_qps": 1 + len(self.spares)}


def live_a_job(cluster, bystander, first, second, remote):
    """Takes n0 through every step, and checks after each that nothing is lost or left."""
    def expect_qps(count):
        cluster.wait_for_objects("n0", recv_qps=bystander.objects()["recv_qps"] + count)

    for number, rank in enumerate([first, second, remote]):
        rank.open(name="brief", timeout_ms=60_000)
        rank.srqn = rank.create_queue()["srqn"]
        rank.address = rank.publish(rank=number)
    qpn = first.create_rcv_qp()
    second.reg_rcv_qp(qpn=qpn)
    connect_by_hand(remote, first, qpn)
    remote.send(remote.reach(second), "in")
    first.send(first.reach(remote), "out")
    assert (second.texts(1), remote.texts(1)) == (["in"], ["out"])

    second.destroy_queue()
    first.unreg_rcv_qp(qpn=qpn)
    assert send_by_hand(remote, first.srqn) == 0
    assert first.texts(1) == ["hello"]
    expect_qps(2)
    second.unreg_rcv_qp(qpn=qpn)
    remote.destroy_endpoint()
    expect_qps(0)
    first.destroy_endpoint()
    cluster.wait_for_objects("n1", recv_qps=0)

    second.close()
    for rank in (first, remote):
        rank.destroy_queue()
        rank.close()
    bystander.release_a_spare()
    cluster.wait_for_objects("n0", **bystander.objects())


def test_every_point_belongs_to_a_family(points):
    assert points and all(point.startswith(sum(FAMILIES.values(), ())) for point in points)


@pytest.mark.parametrize("family", [
    pytest.param(name, marks=[pytest.mark.asan] * ("adoption" in name)) for name in FAMILIES])
def test_two_deaths_at_each_point_lose_nothing(start_cluster, points, family):
    cluster = start_cluster(2, plaintext=True, config="[timers]\nrotation_ms=5\nreconnect_ms=50")
    bystander = Bystander(cluster)
    ranks = [Rank(cluster, node, domain=None) for node in ("n0", "n0", "n1")]
    for point in (point for point in points if point.startswith(FAMILIES[family])):
        bystander.add_spares()
        cluster.fault("kill-daemon", "n0", env={"XRCMD_FAULT_POINT": point}, starts=2)
        # The second daemon meets the point when the step is tried again, or else in the next job.
        while bystander.spares:
            live_a_job(cluster, bystander, *ranks)
        cluster.wait_until(lambda: cluster.log("n0").count(f"fault point {point}\n") == 2,
                           f"two deaths at {point}")
        cluster.wait_for_daemon("n0")
        cluster.wait_until(lambda: len(cluster.status("n0")["stored"]) == 3,
                           "the file and two contexts of one domain, and no other descriptor")
        bystander.sender.wait_for_traffic("delivered", 4)

    finish_traffic(bystander.sender, bystander.receiver)
    counts = bystander.sender.traffic()
    assert counts["unknown"] == counts["not delivered"] == counts["refused"] == 0, counts

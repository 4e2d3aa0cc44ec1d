"""What a client can end without help: a stalled connection, and a queue whose daemon is down."""

import errno

import pytest
from harness import SHORT_TIMEOUT_MS, Rank
from scenario import verdicts

pytestmark = pytest.mark.asan


def test_cutting_a_stalled_connection_frees_the_way_to_the_other_ranks(cluster):
    sender, neighbour, full = Rank(cluster, "n0"), Rank(cluster, "n1", 0), Rank(cluster, "n1")
    full.create_queue(receives=0)
    full.publish(rank=1)
    free, stalled = sender.resolve(addresses=[neighbour.address, ["n1", 1]], flags=0)
    assert sender.refusal("cut_connection", destination=stalled).errno == errno.ENOTCONN
    for destination in (stalled, stalled, free):
        sender.post(destination=destination, requests=[{"text": "first try"}])
    assert sender.query_in_flight(destination=stalled) == {
        "to_node": 3, "to_destination": 2, "is_oldest": True}
    assert sender.query_in_flight(destination=free) == {
        "to_node": 3, "to_destination": 1, "is_oldest": False}

    sender.cut_connection(destination=stalled)
    assert verdicts(sender.poll(count=3)) == ["cut"] * 3
    sender.send(free, "second try")
    assert neighbour.texts() == ["second try"]
    cluster.wait_for_objects(send_qps=1, recv_qps=1)


def test_an_abandoned_queue_is_withdrawn_when_its_daemon_returns(cluster):
    sender, owner = Rank(cluster, "n0"), Rank(cluster, "n1", 0, timeout_ms=SHORT_TIMEOUT_MS)
    sender.reach(owner)
    cluster.fault("stop-daemon", "n1")
    assert owner.refusal("destroy_queue").errno == errno.ETIMEDOUT
    assert cluster.objects("n1")["srqs"] == 1
    owner.destroy_queue(abandon=True)
    assert cluster.objects("n1")["srqs"] == 0
    cluster.fault("start-daemon", "n1")
    sender.event("destination gone")

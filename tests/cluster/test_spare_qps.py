"""QPs that are created ahead, on the hints XRCM_EXPECTED_NODES and XRCM_CONNECT_AHEAD."""

import errno

import pytest

from harness import SHORT_TIMEOUT_MS, Rank


def hinted(cluster, node, rank, nodes, **options):
    return Rank(cluster, node, rank, env={"XRCM_EXPECTED_NODES": nodes}, **options)


@pytest.mark.asan
@pytest.mark.tsan
def test_connections_take_the_spares_and_the_rest_go_with_the_domain(cluster):
    sender, receiver = hinted(cluster, "n0", 0, 3), hinted(cluster, "n1", 1, 2)
    sender.create_endpoint()
    cluster.wait_for_objects("n0", send_qps=3, recv_qps=3)
    cluster.wait_for_objects("n1", send_qps=0, recv_qps=2)
    before = cluster.objects()

    sender.send(sender.reach(receiver), "over two spares")
    assert receiver.texts(1) == ["over two spares"]
    assert cluster.objects() == before

    sender.destroy_endpoint()
    cluster.wait_for_objects("n0", send_qps=0)
    sender.kill()
    receiver.kill()
    cluster.wait_until_empty()


def test_a_restart_destroys_the_spares_and_keeps_the_connections(cluster):
    sender, receiver = Rank(cluster, "n0", 0), hinted(cluster, "n1", 1, 4)
    receiver.create_endpoint()
    cluster.wait_for_objects("n1", send_qps=4, recv_qps=4)
    destination = sender.reach(receiver)
    cluster.fault("kill-daemon", "n1")
    cluster.wait_for_objects("n1", send_qps=0, recv_qps=1)
    sender.send(destination, "still there")


def test_spares_count_against_the_quota(start_cluster):
    cluster = start_cluster(2, config="limits.qps_per_domain = 3")
    sender, receiver = Rank(cluster, "n0", 0), hinted(cluster, "n1", 1, 100)
    cluster.wait_for_objects("n1", recv_qps=3)
    assert receiver.refusal("create_rcv_qp").errno == errno.EDQUOT
    sender.send(sender.reach(receiver), "a connection needs no more room")
    assert cluster.objects("n1")["recv_qps"] == 3


@pytest.mark.asan
@pytest.mark.tsan
def test_spares_give_way_to_another_domain_although_their_owner_does_not_poll(start_cluster):
    cluster = start_cluster(2, qp_limit={"n1": 4})
    hinted(cluster, "n1", 0, 2, domain="greedy").create_endpoint()
    cluster.wait_for_objects("n1", send_qps=2, recv_qps=2)
    sender, receiver = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    sender.send(sender.reach(receiver), "room was made")
    cluster.wait_for_objects("n1", send_qps=0, recv_qps=1)


def test_an_endpoint_that_comes_after_a_shortage_creates_no_spares(start_cluster):
    cluster = start_cluster(2, qp_limit={"n1": 4})
    sender, late = Rank(cluster, "n0", 0), hinted(cluster, "n1", 1, 4)
    cluster.wait_for_objects("n1", recv_qps=4)
    first = Rank(cluster, "n1", 2)
    first.reach(sender)
    first.destroy_endpoint()
    cluster.wait_for_objects(send_qps=0, recv_qps=0)
    late.reach(sender)
    cluster.wait_for_objects("n1", send_qps=1)


def test_spares_take_at_most_a_quarter_of_the_limit_on_pinned_memory(cluster):
    sender, receiver = hinted(cluster, "n0", 0, 500), Rank(cluster, "n1", 1)
    sender.create_endpoint()
    cluster.wait_until(lambda: cluster.objects("n0")["send_qps"] >= 11, "the spares")
    first = sender.reach(receiver)
    cluster.wait_for_objects("n0", send_qps=11)
    assert sender.query_qp(destination=first)["init"]["cap"]["max_send_wr"] >= 255


@pytest.mark.full
def test_spares_that_nobody_takes_expire(cluster):
    hinted(cluster, "n0", 0, 2).create_endpoint()
    cluster.wait_for_objects("n0", send_qps=2, recv_qps=2)
    cluster.wait_for_objects("n0", send_qps=0, recv_qps=0)


@pytest.mark.parametrize("value", ["n[0-3]", "-1", "65537"])
def test_a_hint_that_is_no_count_is_refused(start_cluster, value):
    cluster = start_cluster(1)
    refused = hinted(cluster, "n0", None, value, domain=None).refusal("open", name="job")
    assert refused.errno == errno.EINVAL
    assert f'XRCM_EXPECTED_NODES is "{value}"' in refused.message
    assert cluster.objects("n0")["domains"] == 0


@pytest.mark.asan
def test_a_list_of_nodes_is_connected_ahead_and_a_wrong_entry_does_no_harm(start_cluster):
    cluster = start_cluster(3)
    early = Rank(cluster, "n1", 1)
    sender = Rank(cluster, "n0", 0, timeout_ms=SHORT_TIMEOUT_MS,
                  env={"XRCM_CONNECT_AHEAD": "N[0-2],nowhere"})
    sender.create_endpoint()
    cluster.wait_for_objects("n1", recv_qps=1)
    # The attempts to n2, where the domain is not open yet, and to the unknown node give up.
    cluster.wait_until(lambda: sender.poll() == [] and cluster.objects("n0")["send_qps"] == 1,
                       cluster.objects)
    sender.send(sender.reach(early, timeout_ms=60_000), "connected ahead")
    assert cluster.objects("n1")["recv_qps"] == 1

    late = Rank(cluster, "n2", 2)
    sender.send(sender.reach(late, flags=0, timeout_ms=60_000), "connected by the post")
    assert sender.events() == []


def test_a_list_that_is_no_hostlist_is_refused(start_cluster):
    rank = Rank(start_cluster(1), "n0", domain=None, env={"XRCM_CONNECT_AHEAD": "n[0-"})
    refused = rank.refusal("open", name="job")
    assert refused.errno == errno.EINVAL and "XRCM_CONNECT_AHEAD" in refused.message

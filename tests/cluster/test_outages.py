"""Partitions, restarts, reboots and ports, as an application sees them."""

import errno
import random
import time

import pytest
from harness import SHORT_TIMEOUT_MS, Rank, Refused, wait_until
from scenario import assert_flawless, finish_traffic, start_traffic

IMPATIENT = "[timers]\nreconnect_ms = 50\nmax_wait_ms = 1000\npoll_ms = 50\nrotation_ms = 50\n"


@pytest.mark.parametrize("reset", [False, True], ids=["silent", "reset"])
def test_a_partition_leaves_traffic_and_qps_alone(start_cluster, reset, full):
    cluster = start_cluster(2, config=IMPATIENT)
    sender, receiver = start_traffic(cluster)
    cluster.fault("partition", "n1", reset=reset)
    # Longer than each of the daemons' timers.
    end = time.monotonic() + (120 if full else 1.5)
    while time.monotonic() < end:
        sender.wait_for_traffic("delivered")
    cluster.fault("kill-daemon", "n1")
    sender.wait_for_traffic("delivered")
    cluster.fault("heal", "n1")
    sender.reach(receiver)
    sender.wait_for_traffic("delivered")
    assert cluster.totals()["recv_qps"] == 2
    finish_traffic(sender, receiver)
    assert sender.events() == []


@pytest.mark.asan
def test_what_ended_during_a_partition_is_released_after_it(cluster):
    kept, killed, target = Rank(cluster, "n0"), Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    destination = kept.reach(target)
    killed.reach(target)
    cluster.fault("partition", "n0", reset=True)
    killed.kill()
    cluster.wait_for_objects("n0", send_qps=1)
    assert cluster.objects("n1")["recv_qps"] == 2
    cluster.fault("heal", "n0")
    cluster.wait_for_objects("n1", recv_qps=1)
    kept.send(destination, "still connected")
    assert kept.events() == []


@pytest.mark.asan
def test_a_connect_fails_during_a_partition_and_works_after_it(cluster):
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    destination = sender.reach(target, flags=0)
    cluster.fault("partition", "n1")
    refused = sender.refusal("connect", timeout_ms=300)
    assert refused.errno == errno.ETIMEDOUT and "n1" in refused.message
    cluster.fault("heal", "n1")
    sender.connect()
    sender.send(destination, "healed")
    cluster.wait_for_objects(send_qps=1, recv_qps=1)


def test_a_connect_that_runs_out_of_time_keeps_the_cause_of_its_first_try(start_cluster):
    cluster = start_cluster(2, link="roce")
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    sender.reach(target, flags=0)
    cluster.fault("fabric-cut", "n1")
    sender.begin("connect", timeout_ms=SHORT_TIMEOUT_MS)
    wait_until(lambda: "no path" in cluster.log("n0"), "the first try")
    cluster.fault("partition", "n1")
    with pytest.raises(Refused, match="no path on softhca0/1") as refused:
        sender.finish()
    assert refused.value.errno == errno.ETIMEDOUT


@pytest.mark.asan
def test_a_rebooted_senders_connections_are_released(cluster):
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    sender.reach(target)
    cluster.fault("reboot", "n0")
    cluster.wait_for_objects("n1", recv_qps=0, srqs=1)


@pytest.mark.asan
def test_a_rank_then_a_daemon_then_a_node_restarts(cluster):
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    neighbour = Rank(cluster, "n1", 2)
    destination, to_neighbour = sender.reach(target), sender.reach(neighbour)
    first_srqn = target.srqn

    def meet(successor):
        """A destination is one queue, so a successor, and nothing else, needs a new resolve."""
        assert sender.refusal("post", destination=destination, requests=[{}]).errno == errno.EPIPE
        fresh = sender.reach(successor)
        sender.send(fresh, "welcome")
        assert successor.texts() == ["welcome"]
        return fresh

    target.kill()
    assert sender.event("destination gone")["destination"] == destination
    sender.send(to_neighbour, "undisturbed")
    target = Rank(cluster, "n1", 1)
    destination = meet(target)

    # The restarted daemons repair the connection, and the destinations that were resolved before
    # stay good.
    cluster.fault("restart-daemon", "n0")
    cluster.fault("kill-daemon", "n1")
    cluster.fault("lose-ack", "n1")
    assert sender.request(destination, text="unacknowledged")["verdict"] == "unknown"
    sender.event("connection repaired", polling=True)
    sender.send(destination, "as before")
    sender.send(to_neighbour, "likewise")
    assert target.texts() == ["unacknowledged", "as before"]
    assert neighbour.texts() == ["undisturbed", "likewise"]

    # The sender misses the reboot, after which its QP and SRQ numbers belong to others.
    old_qpn = sender.query_qp(destination=destination)["dest_qp_num"]
    cluster.fault("partition", "n0")
    cluster.fault("reboot", "n1")
    successors = [Rank(cluster, "n1", rank) for rank in (1, 2, 3)]
    assert first_srqn == successors[0].srqn and target.srqn in [each.srqn for each in successors]
    new_qpns = [each.query_qp(destination=each.reach(each))["dest_qp_num"] for each in successors]
    assert old_qpn in new_qpns
    assert sender.request(destination, text="stale")["verdict"] == "unknown"
    assert [each.texts() for each in successors] == [[]] * 3
    cluster.fault("heal", "n0")
    assert sender.describe(destination=destination, until="failed")["error"] == errno.EPIPE
    meet(successors[0])
    cluster.wait_for_objects(send_qps=4, recv_qps=4)


def test_a_sender_that_missed_a_reboot_reaches_nobody(cluster):
    sender, old = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    destination = sender.reach(old)
    cluster.fault("partition", "n0")
    cluster.fault("reboot", "n1")
    new = Rank(cluster, "n1", 1)
    new.reach(new)
    assert new.srqn == old.srqn

    assert sender.request(destination)["verdict"] == "unknown"
    cluster.fault("heal", "n0")
    assert sender.describe(until="failed")["error"] == errno.EPIPE
    assert new.texts() == []


@pytest.mark.asan
def test_a_call_waits_for_a_daemon_that_is_down(cluster):
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    cluster.fault("stop-daemon", "n0", kill=True, close_sockets=True)
    sender.begin("resolve", addresses=[target.address])
    cluster.wait_for_objects("n0", send_qps=1)
    cluster.fault("start-daemon", "n0")
    sender.send(*sender.finish(), "hello")
    target.kill()
    assert sender.event("destination gone")["rank"] == 1


@pytest.mark.asan
def test_a_death_behind_a_long_partition_is_reported_though_the_daemon_restarted(start_cluster):
    cluster = start_cluster(2, config=IMPATIENT)
    watcher, doomed = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    watcher.reach(doomed, flags=0)
    cluster.fault("partition", "n0")
    cluster.fault("kill-daemon", "n0")
    doomed.kill()
    # This outlasts max_wait_ms, and with it the library's first question about its destinations.
    assert watcher.refusal("resolve", addresses=[["n1", 2]], flags=0,
                           timeout_ms=1500).errno == errno.ETIMEDOUT
    cluster.fault("heal", "n0")
    assert watcher.event("destination gone")["rank"] == 1


@pytest.mark.asan
def test_a_client_that_its_daemon_forgot_is_told_and_can_start_again(cluster):
    rank, target = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    rank.reach(target)
    cluster.fault("kill-daemon", "n0", empty_store=True)
    assert rank.event("domain lost")["error"] == errno.ESTALE
    for command in ("create_rcv_qp", "create_queue", "create_endpoint"):
        assert rank.refusal(command).errno == errno.ESTALE
    assert rank.refusal("post", requests=[{}]).errno == errno.ESTALE
    rank.destroy_endpoint()
    rank.destroy_queue()
    rank.close()
    cluster.wait_until_empty("n0")
    rank.open(name="job")
    rank.send(rank.reach(target), "a new life")


@pytest.mark.asan
@pytest.mark.parametrize("where", ["n0", "n1"])
def test_a_port_that_goes_down_and_up_gives_events_and_a_repair(cluster, where):
    sender, receiver = start_traffic(cluster)
    local = sender if where == "n0" else receiver
    cluster.fault("port-down", where)
    assert local.event("port changed")["error"] == errno.ENETDOWN
    assert sender.event("connection lost")["node"] == "n1"
    assert not local.port()["active"]

    cluster.fault("port-up", where)
    assert local.event("port changed")["error"] == 0
    sender.event("connection repaired")
    sender.wait_for_traffic("delivered")
    cluster.wait_for_objects(send_qps=1, recv_qps=1)
    sender.stop_sending()
    receiver.stop_receiving()
    sent, got = sender.traffic(), receiver.traffic()
    assert sent["unknown"] > 0 and got["repeated"] == got["misdelivered"] == 0
    assert sent["delivered"] <= got["received"] <= sent["delivered"] + sent["unknown"]


@pytest.mark.parametrize("link", ["ib", "roce"])
@pytest.mark.parametrize("where", ["n0", "n1"])
def test_a_ports_new_address_replaces_the_old(start_cluster, link, where):
    cluster = start_cluster(2, link=link)
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    local = sender if where == "n0" else target
    destination, before = sender.reach(target), local.port()
    cluster.fault("change-address", where)
    local.event("port changed")
    wait_until(lambda: local.port() != before, "the new address")

    assert sender.event("connection lost", polling=True)["error"] == errno.ENETRESET
    sender.event("connection repaired", polling=True)
    sender.send(destination, "moved")
    assert target.texts() == ["moved"]
    cluster.wait_for_objects(send_qps=1, recv_qps=1)


@pytest.mark.asan
def test_lasting_ranks_lose_nothing_in_a_random_run_of_faults(start_cluster, full):
    cluster = start_cluster(2, config="[timers]\nreconnect_ms = 50\nrotation_ms = 50\n")
    choose = random.Random(1).choice
    lasting = [Rank(cluster, node, 0) for node in cluster.nodes]
    for rank in lasting:
        rank.start_receiving()

    for number in range(1, 200 if full else 9):
        # A guest talks to all, and they to it, on QPs that also carry the lasting ranks' traffic.
        guest = Rank(cluster, choose(cluster.nodes), number)
        guest.start_receiving()
        for rank in (guest, *lasting):
            rank.start_sending(addresses=[each.address for each in (guest, *lasting)])
        for rank in lasting:
            rank.wait_for_traffic(f"to {guest.node}:{number}", 1)
        assert_flawless(guest)

        fault = choose(["kill-daemon", "restart-daemon", "break-streams", "partition"])
        node = choose(cluster.nodes)
        steps = [guest.kill, lambda: cluster.fault(fault, node)]
        for step in choose([steps, steps[::-1]]):
            step()
        if fault == "partition":
            cluster.fault("heal", node)
        for rank in lasting:
            for other in lasting:
                rank.wait_for_traffic(f"to {other.node}:0", 20)
            rank.stop_sending()

    for rank in lasting:
        rank.stop_receiving()
        assert rank.traffic()["unknown"] == 0
    assert_flawless(*lasting)
    cluster.wait_for_objects(send_qps=0, recv_qps=0, srqs=2)

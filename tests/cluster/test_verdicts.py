"""Dead ranks: true verdicts, repair, and no message for the wrong process."""

import errno

import by_hand as v
import pytest
from harness import SHORT_TIMEOUT_MS, Rank, stopped, wait_until
from harness.rank import MUST_EXIST
from relay import without_events
from scenario import finish_traffic, verdicts

pytestmark = [pytest.mark.asan, pytest.mark.in_flight]


@pytest.fixture
def ranks(cluster):
    """A sender, and two ranks of the other node, which are its destinations 0 and 1."""
    sender, doomed, survivor = Rank(cluster, "n0"), Rank(cluster, "n1", 1), Rank(cluster, "n1", 2)
    assert sender.resolve(addresses=[doomed.address, survivor.address]) == [0, 1]
    return sender, doomed, survivor


def post(sender, destination, **request):
    return sender.post(destination=destination, requests=[request], wait_ms=0)[0]


def test_a_dead_rank_is_gone_and_what_was_behind_it_can_be_posted_again(cluster, ranks):
    sender, doomed, survivor = ranks
    with stopped(cluster.daemon_pid("n1")):  # So that the sender is not warned.
        doomed.kill()
        cluster.wait_for_objects("n1", srqs=1)
        post(sender, 1, text="before", flags=0)
        ids = [post(sender, 0, flags=0), post(sender, 1, text="a", flags=0), post(sender, 1)]
        assert sender.poll() == []
    first = sender.poll(count=1)
    assert first[0]["status"] == v.WC_REM_INV_REQ_ERR

    def repaired():
        sender.reach(survivor, flags=0)  # This advances the repair, and takes no verdict.
        return "connection repaired" in [event["type"] for event in sender.events()]

    assert sender.event("destination gone")["destination"] == 0
    assert sender.event("connection lost")["node"] == "n1"
    wait_until(repaired, "the repair")
    for _ in range(2):  # Round trips, behind the one that finds the survivor's number current.
        sender.refusal("resolve", addresses=[["n1", 9]], flags=MUST_EXIST)
    assert sender.refusal("post", destination=1, requests=[{}], wait_ms=0).errno == errno.EAGAIN
    done = first + sender.poll(count=2)
    assert [(each["id"], each["destination"], each["verdict"]) for each in done] == list(
        zip(ids, [0, 1, 1], ["gone", "not delivered", "not delivered"]))

    sender.send(1, "a")
    assert survivor.texts() == ["before", "a"]
    assert sender.refusal("post", destination=0, requests=[{}]).errno == errno.EPIPE
    cluster.wait_for_objects(send_qps=1, recv_qps=1)


def test_a_sender_that_was_warned_keeps_its_connection(ranks):
    sender, doomed, _ = ranks
    psn = sender.query_qp()["sq_psn"]
    doomed.kill()
    assert sender.event("destination gone")["rank"] == 1
    refused = sender.refusal("post", destination=0, requests=[{}])
    assert refused.errno == errno.EPIPE and "rank 1" in refused.message
    assert sender.query_qp()["sq_psn"] == psn
    sender.send(1, "undisturbed")
    assert sender.events() == []


@pytest.mark.parametrize("bad, status, behind", [
    ({"opcode": "write", "rkey": 1}, v.WC_REM_ACCESS_ERR, "not delivered"),
    ({"length": 257}, v.WC_REM_INV_REQ_ERR, "not delivered"),
    ({"opcode": "read", "rkey": 1}, v.WC_REM_ACCESS_ERR, "unknown"),
], ids=["write", "long send", "read"])
def test_what_a_live_rank_refuses_is_rejected(ranks, bad, status, behind):
    sender, target, _ = ranks
    sender.post(destination=0, requests=[bad, {"text": "behind"}])
    done = sender.poll(count=2)
    assert [(each["status"], each["verdict"]) for each in done] == [
        (status, "rejected"), (v.WC_FLUSH_ERR, behind)]
    sender.send(0, "after the repair")
    assert [got["text"] for got in target.receive() if got["status"] == 0] == ["after the repair"]


def test_a_rank_is_not_called_gone_unless_its_daemon_says_so(cluster):
    sender, doomed = Rank(cluster, "n0", timeout_ms=SHORT_TIMEOUT_MS), Rank(cluster, "n1", 1)
    Rank(cluster, "n1", 2)  # Keeps the domain there.
    destination = sender.reach(doomed, timeout_ms=60_000)
    cluster.fault("partition", "n0")
    doomed.kill()
    cluster.wait_for_objects("n1", srqs=1)
    assert sender.request(destination)["verdict"] == "rejected"


def test_a_lost_acknowledgement_is_unknown_and_never_not_delivered(cluster, ranks, in_flight):
    sender, target, _ = ranks
    cluster.fault("lose-ack", "n1")
    sender.post(destination=0, requests=[{"text": "arrived"}, {"text": "flushed"}])
    done = sender.poll(count=2)
    assert done[0]["status"] == v.WC_RETRY_EXC_ERR
    assert verdicts(done) == ["unknown", "unknown"]
    sender.send(0, "next")
    # On a wire, the flushed request may have arrived too.
    possible = [["arrived", "next"]] + ([["arrived", "flushed", "next"]] if in_flight else [])
    assert target.texts() in possible


def test_survivors_lose_nothing_while_their_neighbours_die(cluster, full):
    sender = Rank(cluster, "n0")
    survivor, *doomed = (Rank(cluster, "n1", rank) for rank in range(30 if full else 5))
    for rank in (survivor, *doomed):
        rank.start_receiving()
    sender.start_sending(addresses=[rank.address for rank in (*doomed, survivor)])
    for rank in doomed:
        sender.wait_for_traffic("to n1:0", 20)
        gone = sender.traffic()["gone"]
        with stopped(cluster.daemon_pid("n1")):
            rank.kill()
            sender.event("connection lost")
        wait_until(lambda: sender.traffic()["gone"] > gone, sender.traffic)
    sender.wait_for_traffic("to n1:0", 20)
    finish_traffic(sender, survivor)
    counts = sender.traffic()
    assert counts["gone"] == len(doomed) and counts["not delivered"] > 0
    assert counts["unknown"] == counts["rejected"] == 0


def test_the_device_reuses_an_srq_number_at_once_and_so_does_a_domain_without_senders(node):
    first = Rank(node, "n0", 1)
    first.destroy_queue()
    assert Rank(node, "n0", 1).srqn == first.srqn


@pytest.mark.parametrize("restart", [False, True])
def test_a_stale_sender_that_is_cut_off_reaches_nobody(cluster, ranks, restart):
    sender, doomed, survivor = ranks
    cluster.fault("partition", "n0")
    doomed.kill()
    cluster.wait_for_objects("n1", srqs=1)
    if restart:
        cluster.fault("kill-daemon", "n1")
    heir = Rank(cluster, "n1", 3)
    assert heir.srqn != doomed.srqn

    post(sender, 0, text="for the dead")
    assert sender.poll() == []
    cluster.fault("heal", "n0")
    assert verdicts(sender.poll(count=1)) == ["gone"]
    assert heir.texts() == survivor.texts() == []


def test_a_stale_destination_is_not_used_over_a_new_connection(cluster):
    """With no receive QP there is no quarantine, so only the epochs protect the heir."""
    sender, doomed = Rank(cluster, "n0", domain=None), Rank(cluster, "n1", 1)
    with without_events(cluster, "n0") as socket:
        sender.open(name="job", socket=socket)
        stale = sender.reach(doomed, flags=0)
        doomed.destroy_queue()
        heir = Rank(cluster, "n1", 3)
        assert heir.srqn == doomed.srqn

        sender.send(sender.reach(heir), "for the heir")
        assert sender.refusal("post", destination=stale, requests=[{}]).errno == errno.EPIPE
        assert heir.texts() == ["for the heir"]
        sender.destroy_endpoint()
        sender.close()


def test_a_recreated_queue_is_a_new_destination(ranks):
    sender, target, _ = ranks
    target.destroy_queue()
    target.create_queue()
    target.publish(rank=1, data="second")
    assert sender.event("destination gone")["destination"] == 0
    fresh = sender.reach(target)
    assert fresh != 0 and sender.describe(destination=fresh)["data"] == "second"
    sender.send(fresh, "hello")
    assert target.texts(1) == ["hello"]
    assert sender.refusal("post", destination=0, requests=[{}]).errno == errno.EPIPE


def churn(rank, rounds, after_each=lambda: None):
    """Publishes and destroys queues, and gives the SRQ numbers that they had."""
    numbers = set()
    for _ in range(rounds):
        numbers.add(rank.create_queue(receives=0)["srqn"])
        rank.publish(rank=9)
        rank.destroy_queue()
        after_each()
    return numbers


@pytest.fixture
def small_quarantine(start_cluster):
    return start_cluster(2, config="[limits]\nquarantine_per_domain = 32\n")


def test_the_quarantine_stays_bounded_without_disturbing_a_busy_sender(small_quarantine, full):
    sender, receiver = Rank(small_quarantine, "n0"), Rank(small_quarantine, "n1", 1)
    receiver.start_receiving()
    sender.start_sending(addresses=[receiver.address])

    def let_it_renew():
        sender.wait_for_traffic("delivered", 8)

    numbers = churn(Rank(small_quarantine, "n1"), 2000 if full else 80, let_it_renew)
    assert 1 < len(numbers) <= 32
    finish_traffic(sender, receiver)
    assert sender.events() == [] and sender.traffic()["unknown"] == 0


def test_the_quarantine_stays_bounded_though_a_sender_never_answers(small_quarantine):
    sender, target = Rank(small_quarantine, "n0"), Rank(small_quarantine, "n1", 1)
    destination = sender.reach(target)
    psn = sender.query_qp()["sq_psn"]
    with stopped(sender.pid):
        assert len(churn(Rank(small_quarantine, "n1"), 80)) <= 32

    def replaced():
        sender.describe(until="ready")
        return sender.query_qp()["sq_psn"] != psn

    wait_until(replaced, "a new connection")
    sender.send(destination, "back")
    assert target.texts(1) == ["back"]

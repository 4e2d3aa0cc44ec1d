"""Managed connections: resolve, connect, post and disconnect, and their errors."""

import errno
import os
import random
import time

import by_hand as v
import pytest
from harness import SHORT_TIMEOUT_MS, Rank, Refused, stopped, wait_until
from harness.rank import CONNECT, LAZY, LIST_NEIGHBOURS, MUST_EXIST, NOWAIT
from scenario import verdicts

pytestmark = pytest.mark.asan

# Far more than the deadlines below, and far less than the library's default.
PROMPT_SECONDS = 15


def prompt_refusal(rank, command, **arguments):
    start = time.monotonic()
    refused = rank.refusal(command, **arguments)
    assert time.monotonic() - start < PROMPT_SECONDS
    return refused


def test_one_connection_reaches_every_rank_of_a_node(cluster):
    sender, targets = Rank(cluster, "n0"), [Rank(cluster, "n1", rank) for rank in range(3)]
    destinations = sender.resolve(addresses=[target.address for target in targets])
    for destination in destinations:
        sender.send(destination, f"for {destination}")
    assert [target.texts() for target in targets] == [[f"for {each}"] for each in destinations]
    objects = cluster.objects()
    assert [(node["send_qps"], node["recv_qps"]) for node in objects.values()] == [(1, 0), (0, 1)]


def test_a_connection_is_made_on_first_use_and_can_be_given_up(cluster):
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    destination = sender.reach(target, flags=LAZY)
    assert sender.describe()["state"] == "unresolved"
    assert sender.reach(target, flags=0) == destination
    assert sender.describe()["state"] == "resolved"
    for text in ("first", "again"):
        cluster.wait_for_objects(send_qps=0, recv_qps=0)
        sender.post(requests=[{"text": text}])
        assert (cluster.totals()["send_qps"], cluster.totals()["recv_qps"]) == (1, 1)
        sender.disconnect(node="n1")
        assert verdicts(sender.poll(count=1)) == ["delivered"]
        sender.poll()
    assert target.texts() == ["first", "again"]


def test_a_cached_resolve_asks_no_daemon(cluster):
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    destination = sender.reach(target)
    with stopped(cluster.daemon_pid("n0")):
        assert sender.reach(target, timeout_ms=100) == destination


def test_a_resolve_waits_for_the_domain_and_the_queue(cluster):
    sender = Rank(cluster, "n0")
    sender.begin("resolve", addresses=[["n1", 1]])
    cluster.wait_for_objects("n0", send_qps=1)
    assert cluster.objects("n1")["domains"] == 0
    target = Rank(cluster, "n1", 1)
    sender.send(*sender.finish(), "at last")
    assert target.texts(1) == ["at last"]


def test_a_resolve_without_waiting_needs_no_daemon_and_a_late_rank_holds_up_no_other(cluster):
    sender, early = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    with stopped(cluster.daemon_pid("n0")):
        late, ready = sender.resolve(addresses=[["n1", 2], early.address], flags=NOWAIT | CONNECT)
        assert sender.refusal("post", requests=[{}], wait_ms=0).errno == errno.EAGAIN
        assert sender.poll() == []
    assert sender.endpoint_readable(wait_ms=60_000)
    assert sender.describe(destination=ready, until="ready")["state"] == "ready"
    assert sender.describe(destination=late)["state"] == "resolving"
    target = Rank(cluster, "n1", 2)
    sender.send(late, "late")
    assert target.texts(1) == ["late"]


def test_receives_and_requests_can_share_one_cq(node):
    rank = Rank(node, "n0")
    cq = rank.create_cq()
    rank.create_queue(cq=cq)
    rank.create_endpoint(cq=cq)
    assert rank.refusal("create_endpoint", cq=cq).errno == errno.EBUSY
    rank.send(rank.reach(rank.publish(rank=0)), "to myself")
    assert rank.texts(1) == ["to myself"]


def test_destroying_a_queue_costs_its_cq_no_other_completion(node):
    rank = Rank(node, "n0")
    cq = rank.create_cq()
    rank.create_endpoint(cq=cq)
    addresses = []
    for index in range(2):
        rank.create_queue(cq=cq)
        addresses.append(rank.publish(rank=0, index=index))
    kept, doomed = rank.resolve(addresses=addresses)
    ids = []
    for destination, text in [(kept, "before"), (doomed, "lost"), (kept, "behind")]:
        ids += rank.post(destination=destination, requests=[{"text": text}])
    rank.destroy_queue()
    assert [done["id"] for done in rank.poll(count=3)] == ids
    assert rank.texts(queue=0) == ["before", "behind"]


def test_destroying_two_queues_in_a_row_leaves_no_completion_of_either(node):
    rank = Rank(node, "n0")
    cq = rank.create_cq()
    rank.create_endpoint(cq=cq)
    for index in range(3):
        rank.create_queue(cq=cq)
        rank.publish(rank=0, index=index)
    for destination in rank.resolve(addresses=[["n0", 0, index] for index in range(3)]):
        rank.post(destination=destination, requests=[{"text": f"for {destination}"}])
    rank.destroy_queue(queue=2)
    rank.destroy_queue(queue=1)
    assert rank.texts(queue=0) == ["for 0"]


def test_time_away_from_polling_does_not_count_against_a_deadline(cluster):
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    destination = sender.reach(target, flags=NOWAIT | CONNECT, timeout_ms=SHORT_TIMEOUT_MS)
    time.sleep(SHORT_TIMEOUT_MS / 1000 + 0.1)
    with stopped(cluster.daemon_pid("n1")):
        assert sender.poll() == []
        time.sleep(0.1)  # An overdue request would fail meanwhile.
    sender.send(destination, "after a long computation")


def test_a_driver_without_locks_is_refused(node):
    rank = Rank(node, "n0", env={"MLX5_SINGLE_THREADED": "1"})
    refused = rank.refusal("create_endpoint")
    assert refused.errno == errno.EINVAL and "MLX5_SINGLE_THREADED" in refused.message


@pytest.mark.parametrize("length, status", [(8, 0), (257, v.WC_LOC_LEN_ERR)])
def test_a_receive_is_not_taken_for_a_request_when_a_qp_number_is_reused(cluster, length, status):
    sender, rank = Rank(cluster, "n0"), Rank(cluster, "n1")
    cq = rank.create_cq()
    rank.create_queue(cq=cq)
    rank.create_endpoint(cq=cq)
    address = rank.publish(rank=1)
    destination = sender.reach(address)
    qpn = sender.query_qp()["dest_qp_num"]
    sender.post(destination=destination, requests=[{"length": length}])
    # The sender does not poll, since a repair would take the QP number.
    cluster.wait_until(lambda: sender.query_qp()["qp_state"] == v.ERR
                       or cluster.status("n1")["delivered_bytes"], "the request to arrive")
    sender.exit()
    cluster.wait_for_objects("n1", recv_qps=0)

    assert rank.describe(destination=rank.reach(address))["qpn"] == qpn
    assert [message["status"] for message in rank.receive()] == [status]
    assert rank.poll() == [] and rank.describe()["state"] == "ready"


def test_a_request_that_the_device_refuses_leaves_the_connection_alone(node):
    rank = Rank(node, "n0", 0)
    destination = rank.reach(rank)
    too_long = {"length": 4096, "flags": v.SIGNALED | v.INLINE}
    refused = rank.refusal("post", requests=[{"text": "before"}, too_long, {"text": "behind"}])
    assert "max_inline" in refused.message
    assert [done["id"] for done in rank.poll(count=1)] == refused.value
    assert rank.refusal("post", requests=[too_long]).errno == refused.errno
    rank.send(destination, "after")
    assert rank.texts() == ["before", "after"]


def test_a_released_destination_still_completes(node):
    rank = Rank(node, "n0", 0)
    destination = rank.reach(rank)
    rank.post(requests=[{"text": "in flight"}])
    rank.release()
    assert [(done["verdict"], done["destination"]) for done in rank.poll(count=1)] == [
        ("delivered", destination)]
    rank.poll()
    rank.send(rank.reach(rank), "anew")
    assert rank.texts() == ["in flight", "anew"]


@pytest.mark.parametrize("where", ["n0", "n1"])
def test_the_first_operation_is_a_read(cluster, where):
    reader, target = Rank(cluster, "n0"), Rank(cluster, where, 1)
    window = target.expose()
    target.poke(text="contents")
    done = reader.request(reader.reach(target, flags=LAZY), opcode="read", **window)
    assert (done["verdict"], done["text"]) == ("delivered", "contents")


def test_a_saturated_qp_gives_eagain_and_starves_none_of_128_destinations(cluster):
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1")
    cq = target.create_cq(depth=1024)
    for index in range(128):
        target.create_queue(cq=cq, depth=4, receives=4, size=8)
        target.publish(rank=1, index=index)
    sender.create_endpoint(depth=16, cq_entries=16)
    qpn = sender.describe(destination=sender.reach(["n1", 1, 0]))["qpn"]
    destinations = sender.resolve(addresses=[["n1", 1, index] for index in range(128)])
    assert sender.describe(destination=destinations[-1])["qpn"] == qpn

    def offer(destination):
        try:
            sender.post(destination=destination, requests=[{}], wait_ms=0)
        except Refused as refused:
            assert refused.errno == errno.EAGAIN
            return False
        return True

    # The library queues nothing, so the room in the QP must go to whoever asks first, however often
    # the others were served or refused. In each round all 128 ask, and then the first one again.
    line = random.Random(0).sample(range(128), 128)
    for _ in range(2 * 128 // 16):
        served = [index for index in [*line, line[0]] if offer(destinations[index])]
        assert served == line[:16]
        assert verdicts(sender.poll(count=16)) == ["delivered"] * 16
        assert [message["queue"] for message in target.receive(count=16)] == served
        line = line[16:] + served
    assert sender.events() == [] and cluster.totals()["recv_qps"] == 1


def test_a_small_cq_serves_many_nodes_whatever_is_signalled(start_cluster):
    cluster = start_cluster(3)
    targets = [Rank(cluster, node, 1) for node in cluster.nodes]
    sender = Rank(cluster, "n0")
    sender.create_endpoint(cq_entries=4)
    destinations = sender.resolve(addresses=[target.address for target in targets])
    for number in range(20):
        for destination in destinations:
            sender.post(destination=destination, requests=[{"text": str(number), "flags": 0}])
    assert sender.flush() and sender.poll() == []
    assert [target.texts() for target in targets] == [list(map(str, range(20)))] * 3


def test_a_stopped_rank_can_be_connected_to(cluster):
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    with stopped(target.pid):
        sender.send(sender.reach(target), "while you slept")
    assert target.texts(1) == ["while you slept"]


@pytest.mark.parametrize("link", ["ib", "roce"])
def test_the_smaller_mtu_and_read_depth_win(start_cluster, link):
    cluster = start_cluster(2, link=link, mtu={"n1": 1024}, read_depth={"n0": 2})
    ranks = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    for sender, target in (ranks, reversed(ranks)):
        window = target.expose()
        done = sender.request(sender.reach(target), opcode="read", length=4096, **window)
        assert done["verdict"] == "delivered"
        near = sender.query_qp()
        far = target.query_rcv_qp(qpn=near["dest_qp_num"])
        assert near["path_mtu"] == far["path_mtu"] == v.MTU_1024
        assert near["max_rd_atomic"] == far["max_dest_rd_atomic"] == 2


def test_an_absent_daemon_is_named_at_once(node):
    rank = Rank(node, "n0", domain=None)
    node.fault("stop-daemon", "n0", close_sockets=True)
    for socket in (node.socket("n0"), str(node.scratch / "nothing.sock")):
        refused = prompt_refusal(rank, "open", name="job", socket=socket)
        assert refused.errno == errno.ECONNREFUSED
        assert socket in refused.message and "systemctl start xrcmd" in refused.message


def test_a_silent_daemon_costs_only_the_deadline(node):
    rank = Rank(node, "n0", domain=None)
    with stopped(node.daemon_pid("n0")):
        refused = prompt_refusal(rank, "open", name="job", timeout_ms=200)
    assert refused.errno == errno.ETIMEDOUT and "xrcmd" in refused.message
    rank.open(name="job")


def test_an_unknown_node_is_named_at_once_and_spoils_nothing(cluster):
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    refused = prompt_refusal(sender, "resolve", addresses=[["n9\x1b", 1], target.address])
    assert refused.errno == errno.EHOSTUNREACH
    assert "n9" in refused.message and "\x1b" not in refused.message
    unknown, known = refused.value
    assert sender.refusal("post", destination=unknown, requests=[{}]).errno == errno.EHOSTUNREACH
    sender.send(known, "fine")
    cluster.wait_for_objects(send_qps=1)


def test_a_rank_that_never_publishes_is_named_at_the_deadline(cluster):
    sender = Rank(cluster, "n0")
    Rank(cluster, "n1").create_queue()
    start = time.monotonic()
    refused = prompt_refusal(sender, "resolve", addresses=[["n1", 42]], timeout_ms=500)
    assert time.monotonic() - start > 0.45
    assert refused.errno == errno.ETIMEDOUT
    assert "rank 42" in refused.message and "n1" in refused.message
    refused = prompt_refusal(sender, "resolve", addresses=[["n1", 42]], flags=MUST_EXIST)
    assert refused.errno == errno.ENOENT


@pytest.mark.asan
def test_a_resolve_lists_a_nodes_other_ranks_once_and_only_on_request(cluster):
    sender, owner = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    for rank, index in [(2, 0), (3, 0), (4, 0), (5, 1)]:
        owner.publish(queue=owner.create_queue()["queue"], rank=rank, index=index)

    def neighbours(flags, *addresses):
        found = sender.resolve(addresses=addresses, flags=flags)
        return [sender.describe(destination=each)["neighbours"] for each in found]

    assert neighbours(0, ["n1", 4]) == [[]]
    assert neighbours(LIST_NEIGHBOURS, ["n1", 2], ["n1", 3], ["n0", 0]) == [[1, 3, 4], [], []]


def test_an_endpoint_that_ends_during_a_connect_leaves_no_qp(cluster):
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    for _ in range(20):
        sender.create_endpoint()
        sender.reach(target, flags=NOWAIT | CONNECT)
        sender.poll()
        sender.destroy_endpoint()
    sender.create_endpoint()
    sender.send(sender.reach(target), "the last")
    cluster.wait_for_objects(send_qps=1, recv_qps=1)


def test_a_process_can_open_and_close_without_leaking_descriptors(cluster):
    rank, target = Rank(cluster, "n0", domain=None), Rank(cluster, "n1", 1)

    def descriptors():
        return len(os.listdir(f"/proc/{rank.pid}/fd"))

    def cycle():
        rank.open(name="job")
        rank.send(rank.reach(target), "hello")
        rank.destroy_endpoint()
        rank.close()

    cycle()
    before = descriptors()
    for _ in range(10):
        cycle()
    wait_until(lambda: descriptors() <= before, lambda: f"{descriptors()} to fall to {before}")
    cluster.wait_until_empty("n0")

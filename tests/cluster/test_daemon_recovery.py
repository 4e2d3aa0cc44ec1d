"""The daemon outlasts a failed accept, a damaged database and a full quarantine."""

import contextlib
import errno
import json
import pathlib
import random
import resource
import select
import socket
import sqlite3

import pytest
from harness import SHORT_TIMEOUT_MS, DEADLINE, Rank, wait_until


def host_and_port(address):
    host, _, port = address.rpartition(":")
    return host, int(port)


@contextlib.contextmanager
def no_descriptor_to_spare(pid):
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    # Not lower, since poll refuses to watch more descriptors than the limit.
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, hard))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))


def node_check(cluster, node):
    report = json.loads(cluster.run(node, "xrcctl", "node", "check", "--json", check=False).stdout)
    return {check["name"]: check for check in report["checks"]}


@pytest.mark.asan
def test_every_listener_accepts_again_after_descriptors_ran_out(cluster):
    status = cluster.status("n1")
    handover_path = pathlib.Path(status["socket"]).with_name("handover.sock")
    with contextlib.ExitStack() as stack:
        with no_descriptor_to_spare(status["daemon_pid"]):
            metrics, peer, client, handover = (stack.enter_context(each) for each in (
                socket.create_connection(host_and_port(status["metrics"])),
                socket.create_connection(host_and_port(status["listen"])),
                socket.socket(socket.AF_UNIX),
                socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)))
            client.connect(status["socket"])
            handover.connect(str(handover_path))
            metrics.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            peer.shutdown(socket.SHUT_WR)
            handover.send(b"?")
            for whom in ("a peer", "a local caller", "a request for a domain's file"):
                wait_until(lambda: f"accept {whom}: Too many open files" in cluster.log("n1"), whom)
            assert select.select([metrics, peer, client, handover], [], [], 0.2)[0] == []
        # Even those who called meanwhile are served.
        for caller in (metrics, peer, client, handover):
            assert select.select([caller], [], [], DEADLINE)[0], caller
        assert b" 200 " in metrics.recv(64)

    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    sender.send(sender.reach(target), "accepted")
    assert node_check(cluster, "n1")["listener"]["ok"]
    assert cluster.status("n1")["starts"] == 1


def test_node_check_fails_while_nobody_answers_on_the_peer_port(cluster):
    address = cluster.status("n0")["listen"]
    assert node_check(cluster, "n0")["listener"]["detail"] == f"accepts peers on {address}"
    with contextlib.ExitStack() as stack:
        # Linux shares the port's connections among these, which never accept, and the daemon.
        for _ in range(30):
            stack.enter_context(socket.create_server(host_and_port(address), reuse_port=True))
        failed = wait_until(lambda: [check for check in node_check(cluster, "n0").values()
                                     if not check["ok"]], "a check to fail")
    assert [check["name"] for check in failed] == ["listener"]
    assert f"does not answer on {address}" in failed[0]["detail"]
    assert node_check(cluster, "n0")["listener"]["ok"]


def first_leaf_page(image):
    return next(start for start in range(4096, len(image), 4096) if image[start] == 10)


# Each gives the offset of a byte and the bits to flip. daemon/store has a far wider sweep.
FLIPS = {
    "write version": lambda image: (18, 0x80),
    "schema version": lambda image: (63, 0x02),
    "schema": lambda image: (image.index(b"NOT NULL"), 0x01),
    "free space": lambda image: (first_leaf_page(image) + 1, 0x80),
    "record": lambda image: (image.index(b"job"), 0x01),
}


def restart_with_flip(cluster, choose):
    """Returns whether the daemon set its database aside. Either way it must serve again."""
    path = pathlib.Path(cluster.status("n0")["runtime_dir"]) / "state/xrcmd.db"
    aside = path.with_name("xrcmd.db.damaged")
    aside.unlink(missing_ok=True)
    holder = Rank(cluster, "n0", 0)
    holder.reach(holder)
    cluster.fault("stop-daemon", "n0")
    with contextlib.closing(sqlite3.connect(path)) as rows:
        rows.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    image = bytearray(path.read_bytes())
    offset, bits = choose(image)
    print(f"flipping byte {offset} with {bits:#x}")
    image[offset] ^= bits
    path.write_bytes(image)
    cluster.fault("start-daemon", "n0")

    successor = Rank(cluster, "n0", 1)
    successor.send(successor.reach(successor), "served")
    for rank in (holder, successor):
        rank.kill()
    cluster.wait_until_empty()
    return aside.exists()


@pytest.mark.asan
def test_a_database_with_a_flipped_bit_is_set_aside(node):
    for place, choose in FLIPS.items():
        assert restart_with_flip(node, choose), place
    assert node.log("n0").count("the database is damaged") == len(FLIPS)


@pytest.mark.full
def test_no_flipped_bit_keeps_the_daemon_from_serving(node, pytestconfig):
    dice = random.Random(pytestconfig.getoption("--seed"))

    def choose(image):
        return dice.choice([at for at, byte in enumerate(image) if byte]), 1 << dice.randrange(8)

    assert sum(restart_with_flip(node, choose) for _ in range(200)) > 100


def kill_a_rank_with_queues(cluster, count):
    doomed = Rank(cluster, "n1")
    queue_cq = doomed.create_cq(depth=16)
    for index in range(count):
        doomed.create_queue(cq=queue_cq, depth=1, receives=0)
        doomed.publish(rank=9, index=index)
    doomed.kill()


@pytest.mark.asan
def test_a_create_waits_while_the_quarantine_clears(start_cluster):
    cluster = start_cluster(2, no_memlock_limit=True)
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    destination = sender.reach(target)
    kill_a_rank_with_queues(cluster, 1100)
    target.create_queue(receives=0)
    sender.event("connection lost", polling=True)
    sender.describe(destination=destination, until="ready")
    sender.send(destination, "repaired")


@pytest.fixture
def tiny_quarantine(start_cluster):
    return start_cluster(2, config="[limits]\nquarantine_per_domain = 4\n")


@pytest.mark.asan
def test_a_create_waits_for_the_quarantine_only_until_its_deadline(tiny_quarantine):
    cluster = tiny_quarantine
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    hasty = Rank(cluster, "n1", domain=None)
    hasty.open(name="job", timeout_ms=SHORT_TIMEOUT_MS)
    sender.reach(target)
    cluster.fault("partition", "n0")
    kill_a_rank_with_queues(cluster, 4)
    target.begin("create_queue", receives=0)
    refused = hasty.refusal("create_queue", receives=0)
    assert refused.errno == errno.ETIMEDOUT and "which serves n0" in refused.message
    cluster.fault("heal", "n0")
    target.finish()


def test_a_create_is_refused_at_once_if_the_quarantine_cannot_clear(tiny_quarantine):
    holder = Rank(tiny_quarantine, "n1")
    qpn = holder.create_rcv_qp()
    kill_a_rank_with_queues(tiny_quarantine, 4)
    refused = holder.refusal("create_queue", receives=0)
    assert refused.errno == errno.EDQUOT and "which a local client holds" in refused.message
    holder.unreg_rcv_qp(qpn=qpn)
    holder.create_queue(receives=0)

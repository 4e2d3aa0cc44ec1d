"""Two real users on one cluster: neither can see nor touch what is the other's."""

import errno
import os
import signal
import socket
import stat
import struct

import pytest

from admin_site import ALICE, BOB, DAEMON_USER, refused
from harness import AllToAll, wait_until

pytestmark = pytest.mark.root

KINDS = ("domain", "client", "queue", "qp", "connection")

FETCH_DOMAIN_FILE = """
import socket, struct, sys
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as handover:
    handover.connect(sys.argv[1])
    handover.send(struct.pack("<Q", int(sys.argv[2])))
    answer, files, _, _ = socket.recv_fds(handover, 4, 1)
    print(*struct.unpack("<i", answer), len(files))
"""


@pytest.fixture
def site(start_site):
    return start_site(2, daemon_uid=DAEMON_USER)


def busy_client(site, uid, domain="job"):
    """On n0, with a queue, a receive QP of its own, and a connection to its own node."""
    client = site.caller_process("n0", uid=uid).attach(domain)
    client.queue = client.publish(rank=0, srqn=7)
    client.qpn = client.create_qp()
    client.connect("n0")
    return client


def test_a_user_sees_only_their_own_objects(site):
    busy_client(site, ALICE, "secret")
    busy_client(site, BOB)
    for kind in KINDS:
        def owners(*filters, **how):
            return {item["domain"]["uid"] for item in site.show("n0", kind, *filters, **how)}
        assert owners(uid=BOB) == {BOB}
        assert owners("uid", ALICE, uid=BOB) == owners("domain", "secret", uid=BOB) == set()
        assert owners() == owners(uid=DAEMON_USER) == {ALICE, BOB}

    status = site.json("n0", "node", "show", uid=BOB)
    assert {"domains": 1, "clients": 1, "queues": 1, "receive_qps": 2}.items() <= status.items()
    assert site.show("n0", "device", uid=BOB)[0]["receive_qps"] == 2
    assert "no such domain" in site.ctl("n0", "domain", "why", "secret", uid=BOB, status=1).stderr
    assert "secret" not in site.scrape("n0")


@pytest.mark.asan
def test_a_user_cannot_touch_another_users_domain(site):
    alice = busy_client(site, ALICE)
    bob = site.caller_process("n0", uid=BOB)
    before = site.objects()

    with refused(errno.ENOENT):
        bob.attach("job", create=False)
    for method in ("Attach", "Detach", "CreateReceiveQp", "ModifyReceiveQp", "QueryReceiveQp",
                   "RegisterReceiveQp", "UnregisterReceiveQp", "ReserveQueue", "PublishQueue",
                   "WithdrawQueue", "Resolve", "CheckQueue", "Connect", "Disconnect",
                   "ResolveEach", "ConnectEach"):
        with refused(errno.ESTALE, "no such client"):
            bob.call(method, client_id=alice.id)
    assert site.objects() == before

    namesake = bob.attach("job", exclusive=True)
    for method in ("ModifyReceiveQp", "QueryReceiveQp", "RegisterReceiveQp", "UnregisterReceiveQp"):
        with refused(errno.EINVAL, "has no receive QP"):
            namesake.call(method, qpn=alice.qpn)
    with refused(errno.ENOENT):
        namesake.resolve("n0", 0, must_exist=True)
    namesake.call("WithdrawQueue", incarnation=alice.queue)
    assert alice.resolve("n0", 0, must_exist=True)["srqn"] == 7


def test_a_namesake_on_another_node_does_not_reach_the_domain(site):
    busy_client(site, ALICE)
    bob = site.caller_process("n1", uid=BOB).attach("job")
    with refused(errno.ENOENT):
        bob.resolve("n0", 0, must_exist=True)
    bob.call("Connect", patience={"timeout_ms": 600_000, "answer_within_ms": 1},
             connections=[{"id": {"node": "n0", "generation": 1}, "send_qpn": 5}])
    wait_until(lambda: site.show("n1", "connection", "state", "waiting-for-domain"), "n0's answer")
    assert site.objects("n0")["recv_qps"] == 2


def test_a_domains_file_goes_only_to_the_process_that_attached(site):
    handover = os.path.dirname(site.socket("n0")) + "/handover.sock"
    alice = site.caller_process("n0", uid=ALICE).attach("job")
    for uid in (BOB, ALICE, 0):
        asked = site.run("n0", "/usr/bin/python3", "-c", FETCH_DOMAIN_FILE, handover, alice.id,
                         uid=uid)
        assert asked.stdout.split() == [str(errno.ESTALE), "0"]

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as own:
        own.connect(handover)
        own.send(struct.pack("<Q", int(site.attach("n0", "job").id)))
        answer, [file], _, _ = socket.recv_fds(own, 4, 1)
    with open(file, "rb") as domain:
        assert answer == bytes(4)
        # So that nobody can open it again through /proc.
        assert stat.S_IMODE(os.fstat(domain.fileno()).st_mode) == 0


def test_a_user_cannot_read_or_replace_the_daemons_files(site):
    busy_client(site, ALICE, "secret")
    run = os.path.dirname(site.socket("n0"))
    assert "secret" in site.run("n0", "grep", "-raoh", "secret", run).stdout
    assert site.run("n0", "grep", "-rl", "secret", run, uid=BOB, check=False).stdout == ""
    assert site.run("n0", "find", run, "!", "-type", "s", "-writable", uid=BOB,
                    check=False).stdout == ""


def test_only_root_and_the_daemons_user_may_change_the_node(site):
    changes = [("node", "drain"), ("node", "resume"), ("peer", "evict", "n1"),
               ("domain", "destroy", "job")]
    busy_client(site, ALICE)
    for words in changes:
        assert "only root or the daemon's user" in site.ctl("n0", *words, uid=ALICE,
                                                            status=1).stderr
    status = site.json("n0", "node", "show")
    assert (status["draining"], status["domains"]) == (False, 1)
    site.ctl("n0", "node", "check", uid=ALICE)
    site.ctl("n0", "peer", "ping", "n1", uid=ALICE)
    for words in changes:
        site.ctl("n0", *words, uid=DAEMON_USER)
    site.wait_until_empty()


def test_destroy_with_a_uid_spares_other_users_namesakes(site):
    for uid in (ALICE, BOB):
        site.caller_process("n0", uid=uid).attach("42.0.0")
    site.ctl("n0", "domain", "destroy", "prefix", "42.", "uid", ALICE)
    assert [domain["domain"]["uid"] for domain in site.show("n0", "domain")] == [BOB]


def test_a_connection_keeps_its_user_when_descriptor_numbers_are_reused(site):
    site.attach("n0", "root's")
    for _ in range(5):
        for uid, domains in ((0, 1), (BOB, 0)):
            assert site.json("n0", "node", "show", uid=uid)["domains"] == domains


def test_a_descriptor_is_not_reused_while_a_call_on_it_lives(site):
    """The daemon knows a caller by the call's descriptor, so a gRPC that closed it sooner could
    pass a user's last call off as that of whoever connects next."""
    client = site.attach("n0", "job")
    client.create_qp()
    before = set(site.open_files("n0"))
    gone = site.caller("n0")
    gone.begin("Resolve", client_id=client.id, destinations=[{"node": "n0"}],
               patience={"timeout_ms": 600_000})
    wait_until(lambda: client.caller.call("GetStatus")["waiting_requests"] == 1, "the wait")
    [its_socket] = set(site.open_files("n0")) - before
    gone.close()
    for _ in range(20):
        client.caller.call("GetStatus")
        assert its_socket in site.open_files("n0")
    client.publish(rank=0, srqn=1)
    wait_until(lambda: its_socket not in site.open_files("n0"), "the socket to be closed")


def test_two_users_run_two_jobs_each_under_the_same_names(site):
    def start_all():
        jobs = {(uid, name): AllToAll(site, ranks_per_node=1, pause_ms=50, domain=name, uid=uid)
                for uid in (ALICE, BOB) for name in "ab"}
        site.wait_for_objects(domains=8, send_qps=16, recv_qps=16)
        return jobs

    jobs = start_all()
    assert {(domain["domain"]["uid"], domain["domain"]["name"], domain["clients"])
            for domain in site.show("n1", "domain")} == {(*key, 1) for key in jobs}
    del jobs[ALICE, "a"]
    ranks = [site.show(node, "client", "domain", "a", "uid", ALICE)[0] for node in site.nodes]
    for rank in ranks:
        os.kill(rank["pid"], signal.SIGKILL)
    site.wait_for_objects(domains=6, send_qps=12, recv_qps=12)
    for job in jobs.values():
        job.wait_for_traffic()
        job.finish()
    site.wait_until_empty()

    for job in start_all().values():
        job.finish()
    site.wait_until_empty()
    assert site.show("n0", "domain") == site.show("n1", "domain") == []

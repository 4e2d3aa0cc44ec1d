"""Quotas, and requests that are too large, malformed or too many."""

import contextlib
import errno
import os
import random
import socket
import struct
import time

import pytest
from google.protobuf.descriptor import FieldDescriptor as Field

from admin_site import ALICE, BOB, refused
from harness import AllToAll, wait_until
from harness.caller import DEADLINE, Refused, connection, destination, message_class, methods

WAIT_LONG = {"timeout_ms": 600_000}


def limits(**values):
    return "[limits]\n" + "".join(f"{key} = {value}\n" for key, value in values.items())


def over(key, limit):
    return refused(errno.EDQUOT, rf"limit of {limit} .*\(limits\.{key}\)")


def test_clients_and_domains_are_limited_for_each_user(start_site):
    user = start_site(1, config=limits(clients_per_user=3, domains_per_user=2)).caller("n0")
    user.attach("a")
    last = user.attach("b")
    with over("domains_per_user", 2):
        user.attach("c")
    user.attach("a")
    with over("clients_per_user", 3):
        user.attach("a")
    last.detach()
    user.attach("c")


def test_queues_are_limited_for_each_domain(start_site):
    site = start_site(1, config=limits(queues_per_domain=2))
    first, second = site.attach("n0", "a"), site.attach("n0", "a")
    queue = first.reserve(1)
    second.publish(rank=0, srqn=2)
    with over("queues_per_domain", 2):
        second.reserve(3)
    site.attach("n0", "b").reserve(3)
    first.call("WithdrawQueue", incarnation=queue)
    second.reserve(4)


@pytest.mark.asan
def test_receive_qps_are_limited_whichever_node_asks_for_them(start_site):
    site = start_site(2, config={"n0": limits(qps_per_domain=2, qps_per_user=3)})
    local, remote, other = site.attach("n0", "a"), site.attach("n1", "a"), site.attach("n0", "b")
    qpn = local.create_qp()
    remote.connect("n0")
    with over("qps_per_domain", 2):
        local.create_qp()
    with over("qps_per_domain", 2):
        remote.connect("n0", endpoint=1)
    other.create_qp()
    with over("qps_per_user", 3):
        other.create_qp()
    assert site.objects("n0")["recv_qps"] == 3

    local.call("UnregisterReceiveQp", qpn=qpn)
    remote.connect("n0", endpoint=1, generation=2)


def test_connections_that_only_wait_are_limited_too(start_site):
    site = start_site(2, config=limits(qps_per_domain=2, qps_per_user=3))

    def attempts(domain):
        reply = site.attach("n0", domain).call(
            "Connect", connections=[connection("n1", endpoint) for endpoint in range(3)],
            patience={**WAIT_LONG, "answer_within_ms": 1})
        return [result["error"]["code"] for result in reply["results"]]
    assert attempts("a") == [errno.EINPROGRESS, errno.EINPROGRESS, errno.EDQUOT]
    assert attempts("b") == [errno.EINPROGRESS, errno.EDQUOT, errno.EDQUOT]


def test_waits_are_limited_in_number(start_site):
    site = start_site(1, config=limits(waits_per_user=2))
    client = site.attach("n0", "job")
    waiting = [client.begin("Resolve", destinations=[destination("n0", 1)], patience=WAIT_LONG)
               for _ in range(2)]
    wait_until(lambda: site.json("n0", "node", "show")["waiting_requests"] == 2, "two waits")
    with over("waits_per_user", 2):
        client.resolve("n0", 2)
    client.publish(rank=1, srqn=9)
    assert [reply()["results"][0]["queue"]["srqn"] for reply in waiting] == [9, 9]
    with refused(errno.ETIMEDOUT):
        client.resolve("n0", 2, patience={"timeout_ms": 1})


def test_waits_are_limited_in_time(start_site):
    client = start_site(2, config="timers.max_wait_ms = 50").attach("n0", "job")
    with refused(errno.ETIMEDOUT):
        client.resolve("n1", 0, patience={"timeout_ms": 2**32 - 1})
    with refused(errno.ETIMEDOUT):
        client.connect("n1", timeout_ms=2**32 - 1)


@pytest.mark.root
def test_one_users_quota_is_not_anothers(start_site):
    site = start_site(1, config=limits(clients_per_user=1, domains_per_user=1, qps_per_user=1))
    for uid in (ALICE, BOB):
        client = site.caller_process("n0", uid=uid).attach("job")
        client.create_qp()
        with refused(errno.EDQUOT, f"uid {uid} has reached"):
            client.create_qp()


HOLD_SOCKETS = """
import socket, sys
held = [socket.socket(socket.AF_UNIX) for _ in range(100)]
for one in held:
    one.connect(sys.argv[1])
print("held", flush=True)
sys.stdin.read()
"""


@pytest.mark.root
def test_a_user_who_hoards_sockets_locks_out_nobody_else(start_site):
    site = start_site(1, config=limits(sockets_per_user=4))
    before = len(site.open_files("n0"))
    hoarder = site.spawn("n0", "/usr/bin/python3", "-c", HOLD_SOCKETS, site.socket("n0"), uid=BOB)
    hoarder.expect("held")
    assert "sockets_per_user" in site.ctl("n0", "node", "show", uid=BOB, status=1).stderr
    site.wait_for_log("n0", rf"uid {BOB}.*sockets_per_user")
    site.ctl("n0", "node", "show", uid=ALICE)
    wait_until(lambda: len(site.open_files("n0")) < before + 40, "the surplus to be hung up on")
    hoarder.wait(check=True)
    wait_until(lambda: site.run("n0", "xrcctl", "node", uid=BOB, check=False).returncode == 0,
               "the sockets to be given back")


@pytest.mark.asan
def test_replies_that_nobody_reads_are_limited(start_site):
    site = start_site(1, config=limits(buffer_bytes_per_user=4_000_000))
    client = site.attach("n0", "job")
    # Each destination gets an error of about 100 bytes.
    request = client.caller.encode("Resolve", client_id=client.id,
                                   destinations=[destination("nowhere", 0)] * 4096)
    deaf = site.caller("n0", options=[("grpc.http2.bdp_probe", 0),
                                      ("grpc.http2.lookahead_bytes", 1024)])
    unread = []

    def leave_one_more():
        unread.append(deaf.channel.unary_stream("/xrcm.v1.Client/Resolve")(request))
        return site.run("n0", "xrcctl", "node", check=False).stderr
    assert "limits.buffer_bytes_per_user" in wait_until(leave_one_more, "a refusal")

    deaf.close()
    wait_until(lambda: site.run("n0", "xrcctl", "node", check=False).returncode == 0, "room")
    for _ in range(12):
        client.caller.channel.unary_unary("/xrcm.v1.Client/Resolve")(request, DEADLINE)


def test_pings_are_limited_for_each_user(site):
    site.fault("partition", "n1")
    user = site.caller("n0")
    for _ in range(8):
        user.begin("PingPeer", node="n1", timeout_ms=600_000)
    user.call("GetStatus")
    with refused(errno.EAGAIN, "8 pings under way, which is the limit"):
        user.call("PingPeer", node="n1")


@pytest.mark.asan
def test_pings_that_give_up_at_any_step_leave_nothing(site):
    site.ping("n0", "n1")
    user = site.caller("n0")
    for timeout_ms in [*range(1, 11)] * 5:
        with contextlib.suppress(Refused):
            user.call("PingPeer", node="n1", timeout_ms=timeout_ms)
    site.wait_until_empty()
    site.ping("n0", "n1")


def wait_for_very_many_ranks(site):
    client = site.attach("n0", "job")
    request = client.caller.encode("Resolve", client_id=client.id, patience=WAIT_LONG,
                                   destinations=[destination("n0", 1)] * 4096)
    for _ in range(17):
        client.caller.send("Resolve", request)
    wait_until(lambda: site.json("n0", "node", "show")["waiting_requests"] == 17, "the waits")


def test_domain_why_says_when_it_has_not_examined_every_wait(start_site):
    site = start_site(1)
    wait_for_very_many_ranks(site)
    assert [row["FINDING"] for row in site.table("n0", "domain", "why")] == ["more-waits",
                                                                             "unpublished"]


@pytest.mark.root
def test_a_call_overtakes_another_users_backlog(start_site):
    site = start_site(1)
    other = site.caller_process("n0", uid=BOB)
    other.call("GetStatus")
    wait_for_very_many_ranks(site)
    busy = site.caller("n0")
    # Each of these takes the daemon milliseconds. The drain shows when it has got through them.
    backlog = [busy.begin("ExplainDomain") for _ in range(1000)]
    busy.begin("SetDraining", draining=True)
    backlog[50]()
    assert not other.call("GetStatus")["draining"]


@pytest.mark.asan
def test_attaches_that_are_given_up_at_once_leave_no_stream(start_site):
    site = start_site(1)
    user = site.caller("n0")
    user.attach("job")
    request = user.encode("Attach", domain="job")
    for pause in range(100):
        call = user.channel.unary_stream("/xrcm.v1.Client/Attach")(request)
        time.sleep(pause * 1e-5)
        call.cancel()
    wait_until(lambda: sum(client["attached"] for client in site.show("n0", "client")) == 1,
               "only the first to have a stream")


@pytest.mark.asan
def test_oversized_requests_are_refused_with_the_limit(start_site):
    site = start_site(1)
    client = site.attach("n0", "x" * 255)
    with refused(errno.ENAMETOOLONG, "255 bytes"):
        client.caller.attach("x" * 256)
    with refused(errno.EINVAL, "255 bytes"):
        client.caller.attach("")
    with refused(errno.ENODEV, "has no rail"):
        client.caller.attach("job", rail="\x1b" * 1_000_000)
    with refused(errno.EINVAL, "256 bytes"):
        client.call("PublishQueue", incarnation=client.reserve(1), data="AAAA" * 86)
    for method, field in (("Resolve", "destinations"), ("Connect", "connections"),
                          ("Disconnect", "connections")):
        with refused(errno.E2BIG, "4096"):
            client.call(method, **{field: [{}] * 4097})
    with refused(None, str(2 << 20)):
        client.caller.attach("x" * (3 << 20))
    assert [domain["clients"] for domain in site.show("n0", "domain")] == [1]


@pytest.mark.asan
def test_bytes_that_are_no_request_get_an_error_and_do_not_fill_the_log(start_site):
    site = start_site(1)
    client = site.attach("n0", "job")
    lines = site.log("n0").count("\n")
    not_utf8 = b"\x0a\x02\xff\xfe"
    # gRPC shows the daemon an unreadable message on a stream as the stream's end.
    streams = {"ResolveEach", "ConnectEach"}
    for name in streams:
        call = client.caller.channel.stream_stream(f"/xrcm.v1.Client/{name}")
        assert list(call(iter([b"\xff" * 9]), DEADLINE)) == []
    for name, payload in [*((name, b"\xff" * 9) for name in methods().keys() - streams),
                          *[("Attach", not_utf8), ("EvictPeer", not_utf8)] * 50]:
        with pytest.raises(Refused):
            client.caller.send(name, payload)()

    noise = random.Random(1)
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    for start in [b"", b"GET / HTTP/1.1\r\n\r\n", preface, preface + bytes([0, 0, 0, 4]) +
                  bytes(5)] * 25:
        with socket.socket(socket.AF_UNIX) as raw, contextlib.suppress(ConnectionError):
            raw.connect(site.socket("n0"))
            raw.sendall(start + noise.randbytes(200))
    client.create_qp()
    assert site.log("n0").count("\n") - lines < 40, site.log("n0")


@pytest.mark.asan
def test_the_handover_socket_keeps_nothing_that_a_caller_sends(start_site, tmp_path):
    site = start_site(1)
    client_id = struct.pack("<Q", int(site.attach("n0", "job").id))
    address = os.path.dirname(site.socket("n0")) + "/handover.sock"

    def ask(request, files=()):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as handover:
            handover.settimeout(DEADLINE)
            handover.connect(address)
            socket.send_fds(handover, [request], files)
            answer, received, _, _ = socket.recv_fds(handover, 4, 1)
        for file in received:
            os.close(file)
        return answer, len(received)

    for request in (client_id[:7], client_id + b"x", bytes(8), bytes(60_000)):
        answer, files = ask(request)
        assert answer != bytes(4) and files == 0
    with open(tmp_path / "unasked", "w") as file:
        ask(client_id, [file.fileno()] * 100)
    assert ask(client_id) == (bytes(4), 1)
    assert str(tmp_path / "unasked") not in site.open_files("n0")


def fill(message, chance, known, depth=0):
    """Sets most fields: to values that mean something here, to edge cases, or to anything."""
    for field in message.DESCRIPTOR.fields:
        if chance.random() < 0.15 or depth > 4:
            continue
        value = getattr(message, field.name)
        if field.label == Field.LABEL_REPEATED:
            for _ in range(chance.randrange(4)):
                if field.type == Field.TYPE_MESSAGE:
                    fill(value.add(), chance, known, depth + 1)
                elif field.name in known:
                    value.append(chance.choice(known[field.name]))
        elif field.type == Field.TYPE_MESSAGE:
            fill(value, chance, known, depth + 1)
        elif field.name in known and chance.random() < 0.9:
            setattr(message, field.name, chance.choice(known[field.name]))
        elif field.name.endswith("_ms"):
            setattr(message, field.name, chance.randrange(1, 4))
        else:
            setattr(message, field.name, chance.choice({
                Field.TYPE_BOOL: [False, True],
                Field.TYPE_ENUM: [0, 1, 2, 99],
                Field.TYPE_STRING: ["", "\0", "../x", "%s%n", "é" * 200],
                Field.TYPE_BYTES: [b"", bytes(15), chance.randbytes(16), bytes(300)],
                Field.TYPE_UINT32: [0, 1, 1, 2, 3, 255, 256, 2**24, 2**31, 2**32 - 1],
            }.get(field.type, [0, 1, 2, 3, 2**63, 2**64 - 1])))
    return message


@pytest.mark.asan
def test_random_requests_each_get_an_answer_and_leave_nothing(start_site, full):
    site = start_site(2, config="timers.max_wait_ms = 5")
    caller = site.caller("n0")
    remote = site.attach("n1", "a")
    remote.publish(rank=1, srqn=1)
    known = {"node": ["n0", "n1"], "domain": ["a", "b"], "rail": ["", "default"],
             "name": ["a"], "nodes": ["n0", "n1", "n9", ""], "uid": [os.getuid()],
             "client_id": [int(caller.attach("a").id)], "qpn": [0], "incarnation": [0],
             "mask": [0, 1, 0x39, 0x129181, 0x1fffff], "page_token": ["", "0", "~"]}
    names = sorted(methods().keys() - {"Detach", "DestroyDomain", "SetDraining"})
    chance = random.Random(7)
    never_succeeded = set(names) - {"ModifyReceiveQp"}
    for sent in range(20_000):
        # When the last call first succeeds depends on the seed and on the messages' fields.
        if not full and sent >= 1200 and not never_succeeded:
            break
        name = chance.choice(names)
        request = fill(message_class(methods()[name].input_type)(), chance, known)
        try:
            reply = caller.send(name, request.SerializeToString())()
        except Refused as refusal:
            assert refusal.errno and refusal.message.isprintable(), (name, request, refusal)
            continue
        never_succeeded.discard(name)
        for key in ("qpn", "incarnation"):
            if name in ("CreateReceiveQp", "ReserveQueue") and key in reply:
                known[key] = known[key][-2:] + [int(reply[key])]
    assert not never_succeeded

    for domain in site.show("n0", "domain"):
        caller.call("DestroyDomain", filter={"domain": domain["domain"]["name"]})
    remote.detach()
    site.wait_until_empty()


FLOOD = """
import sys, caller
flooder = caller.Caller(sys.argv[1])
client = flooder.attach("job")
requests = [(name, flooder.encode(name, client_id=client.id, **fields)) for name, fields in [
    ("CreateReceiveQp", {}),
    ("Resolve", {"destinations": [caller.destination("n1", 9)] * 100,
                 "patience": {"timeout_ms": 600_000}}),
    ("Connect", {"connections": [caller.connection("nowhere")] * 100})]]
requests += [(name, b"") for name in ("CheckNode", "ListDevices", "ExplainDomain")]
for _ in range(int(sys.argv[2])):
    for name, payload in requests * 10:
        flooder.send(name, payload, timeout=600)
    flooder.call("GetStatus")
    print("flooding", flush=True)
sys.stdin.read()
"""


@pytest.mark.root
def test_a_job_starts_and_ends_while_another_user_floods_the_daemon(start_site, stubs, full):
    site = start_site(2, config=limits(qps_per_user=50, waits_per_user=200))
    site.caller_process("n0", uid=BOB).attach("job").connect("n0")
    flooder = site.spawn("n0", "/usr/bin/python3", "-B", "-c", FLOOD, site.socket("n0"),
                         1000 if full else 100, uid=BOB, env={"PYTHONPATH": stubs.path})
    for _ in range(10):
        flooder.expect("flooding")
    job = AllToAll(site, ranks_per_node=1, domain="job", uid=ALICE)
    site.ctl("n0", "node", "check", "--timeout", DEADLINE)
    job.wait_for_traffic()
    job.finish()

    assert flooder.returncode is None
    status = site.json("n0", "node", "show", uid=BOB)
    assert status["receive_qps"] == 50 and status["waiting_requests"] <= 100
    flooder.kill()
    site.wait_for_objects(domains=1, recv_qps=1)
    assert site.json("n0", "node", "show")["waiting_requests"] == 0

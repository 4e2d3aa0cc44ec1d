"""Which other daemons a daemon believes. The test plays the node `guest`, at either end."""

import base64
import concurrent.futures
import contextlib
import errno
import queue
import re
import select
import socket

import grpc
import pytest

from admin_site import refused
from harness.caller import CHANNEL_OPTIONS, DEADLINE
from certificates import issue
from harness import wait_until

LINK = "/xrcm.v1.Peer/Link"


def with_guest(port):
    return f"""
        [peers]
        nodes = "n[0-1],guest"
        addresses.guest = "127.0.0.1:{port}"
    """


@contextlib.contextmanager
def held_port():
    """A port that nobody else can take, and on which a gRPC server can still listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def guest_port():
    with held_port() as port:
        yield port


@pytest.fixture
def host(start_site, guest_port):
    return start_site(2, config=with_guest(guest_port))


def foreign_authority(site):
    site.ctl("n0", "cert", "init", "--dir", "foreign")
    return site.scratch / "foreign"


# What the guest may not present, as a function of the site.
BAD_IDENTITIES = {
    "foreign authority": lambda site: issue(foreign_authority(site), "guest"),
    "expired": lambda site: issue(site.tls, "guest", days=(-9, -1)),
    "not yet valid": lambda site: issue(site.tls, "guest", days=(1, 9)),
    "another node's": lambda site: issue(site.tls, "n1"),
    "a longer name": lambda site: issue(site.tls, "guest.example", "guest2"),
    "only the common name": lambda site: issue(site.tls, "n1", common_name="guest"),
    "no alternative name": lambda site: issue(site.tls, common_name="guest"),
    "a wildcard": lambda site: issue(site.tls, "*", "g*"),
}


def channel_to(site, identity, node="n0"):
    credentials = grpc.ssl_channel_credentials((site.tls / "ca.crt").read_bytes(), *identity)
    return grpc.secure_channel(site.peer_address(node), credentials,
                               [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", node)])


class Link:
    """The dialling end of a peer stream."""

    def __init__(self, stubs, channel):
        self._peer = stubs.peer_pb2
        self._channel = channel
        self._requests = queue.SimpleQueue()
        self._replies = channel.stream_stream(LINK)(iter(self._requests.get, None), DEADLINE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._requests.put(None)
        self._channel.close()

    def send_bytes(self, payload):
        self._requests.put(payload)

    def send(self, *messages):
        self.send_bytes(self._peer.PeerRequests(messages=messages).SerializeToString())

    def receive(self):
        """The next messages; none if the stream has ended."""
        try:
            return self._peer.PeerReplies.FromString(next(self._replies)).messages
        except StopIteration:
            return []
        except grpc.RpcError as error:
            assert error.code() != grpc.StatusCode.DEADLINE_EXCEEDED
            return []

    def greet(self, name="guest"):
        """Who answers, or None."""
        self.send({"hello": {"node": name, "incarnation": 1}})
        replies = self.receive()
        return replies[0].welcome.node if replies else None

    def ask_for_a_qp(self, domain):
        """Gives the answer, if there is one."""
        self.send({"snapshot": {"complete": True}}, {"connect": {
            "key": {"client": 1, "generation": 1}, "send_qpn": 5, "domain": domain["domain"],
            "address": address_of(domain)}})
        replies = self.receive()
        return replies[0].connected if replies else None


def address_of(attached):
    address = attached["port"]["address"]
    return {**address, "gid": base64.b64decode(address["gid"])}


@pytest.mark.asan
def test_a_listed_node_with_its_own_certificate_is_served(host, stubs):
    assert host.json("n0", "node", "show")["tls"]
    job = host.attach("n0", "job")
    with Link(stubs, channel_to(host, issue(host.tls, "guest"))) as link:
        assert link.greet() == "n0"
        assert link.ask_for_a_qp(job.attached).receive_qpn != 0
    assert [qp["peer"] for qp in host.show("n0", "qp")] == ["guest"]


@pytest.mark.asan
def test_a_caller_without_the_right_certificate_gets_nothing(host, stubs):
    job = host.attach("n0", "job")
    channels = {what: channel_to(host, make(host)) for what, make in BAD_IDENTITIES.items()}
    channels["no certificate"] = channel_to(host, ())
    channels["plain TCP"] = grpc.insecure_channel(host.peer_address("n0"), CHANNEL_OPTIONS)
    for what, channel in channels.items():
        with Link(stubs, channel) as link:
            assert link.greet() is None, what
            assert link.ask_for_a_qp(job.attached) is None, what
    assert host.objects("n0")["recv_qps"] == 0
    host.wait_for_log("n0", r"guest.*certificate|certificate.*guest")


def test_a_node_outside_the_configuration_is_refused_despite_its_certificate(host, stubs):
    with Link(stubs, channel_to(host, issue(host.tls, "stranger"))) as link:
        assert link.greet("stranger") is None
    host.wait_for_log("n0", r"stranger.*peers\.nodes")


def test_a_second_hello_does_not_change_whom_a_stream_speaks_for(host, stubs):
    job = host.attach("n0", "job")
    with Link(stubs, channel_to(host, issue(host.tls, "guest"))) as link:
        assert link.greet() == "n0"
        link.send({"snapshot": {"complete": True}}, {"hello": {"node": "n1", "incarnation": 1}})
        link.ask_for_a_qp(job.attached)
    assert host.show("n0", "qp", "node", "n1") == []


def test_a_failed_impostor_leaves_the_real_node_connected(host, stubs):
    host.attach("n0", "job")
    qpn = host.attach("n1", "job").connect("n0")["receive_qpn"]
    with Link(stubs, channel_to(host, issue(host.tls, "guest"))) as link:
        # From the real n1, this would release all of its connections.
        link.send({"hello": {"node": "n1", "incarnation": 2}}, {"snapshot": {"complete": True}})
        assert link.receive() == []
    assert [qp["qpn"] for qp in host.show("n0", "qp", "node", "n1")] == [qpn]
    assert host.show("n1", "peer", "n0")[0]["last_error"] == ""


def test_the_peer_port_has_no_local_service_and_the_local_socket_no_peer_service(host, stubs):
    with channel_to(host, issue(host.tls, "guest")) as channel:
        for method in ("Admin/GetStatus", "Admin/SetDraining", "Client/Detach"):
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(f"/xrcm.v1.{method}")(b"", DEADLINE)
            assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED
    with Link(stubs, host.caller("n0").channel) as link:
        assert link.greet() is None


@contextlib.contextmanager
def guest_daemon(stubs, port, identity, authority, name="guest"):
    """Welcomes whoever dials it, and gives the list of the requests that reached it."""
    heard = []

    def link(requests, _):
        for batch in requests:
            heard.extend(stubs.peer_pb2.PeerRequests.FromString(batch).messages)
            yield stubs.peer_pb2.PeerReplies(
                messages=[{"welcome": {"node": name, "incarnation": 1}}]).SerializeToString()

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(4), [
        grpc.method_handlers_generic_handler(
            "xrcm.v1.Peer", {"Link": grpc.stream_stream_rpc_method_handler(link)})])
    if identity:
        server.add_secure_port(f"127.0.0.1:{port}", grpc.ssl_server_credentials(
            [identity], (authority / "ca.crt").read_bytes(), require_client_auth=True))
    else:
        server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    try:
        yield heard
    finally:
        server.stop(0).wait()


def test_a_daemon_dials_a_node_that_has_the_right_certificate(host, stubs, guest_port):
    with guest_daemon(stubs, guest_port, issue(host.tls, "guest"), host.tls) as heard:
        host.attach("n0", "job").begin("Resolve", destinations=[{"node": "guest"}])
        wait_until(lambda: any(request.watch.domain.name == "job" for request in heard), "a watch")


@pytest.mark.parametrize("what", [*BAD_IDENTITIES, "plain TCP"])
def test_a_daemon_tells_nothing_to_a_node_without_it(host, stubs, guest_port, what):
    identity = BAD_IDENTITIES[what](host) if what in BAD_IDENTITIES else None
    with guest_daemon(stubs, guest_port, identity, host.tls) as heard:
        step, detail = host.ping("n0", "guest", status=1)
        assert step == "control"
        assert "certificate" in detail, detail
        # gRPC is content with a common name, so the greeting is out before the daemon objects.
        assert [request for request in heard if not request.HasField("hello")] == []


def test_a_user_cannot_make_the_daemon_dial_an_address(site):
    client = site.attach("n0", "job")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for name in (f"127.0.0.1:{port}", f"ipv4:127.0.0.1:{port}", f"localhost:{port}"):
            with refused(errno.EHOSTUNREACH, "not in peers.nodes"):
                client.connect(name)
            with refused(errno.EHOSTUNREACH):
                client.resolve(name, 0)
            with refused(errno.EHOSTUNREACH):
                client.caller.call("PingPeer", node=name)
        site.ping("n0", "n1")
        assert select.select([listener], [], [], 0)[0] == []


def test_a_proxy_in_the_environment_is_not_dialled(start_site):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        site = start_site(2, daemon_env={"https_proxy": url, "grpc_proxy": url, "no_proxy": "x"})
        site.ping("n0", "n1")
        assert select.select([proxy], [], [], 0)[0] == []


def test_a_reload_that_drops_a_node_cuts_its_stream_and_keeps_its_qps(host, stubs, guest_port):
    job = host.attach("n0", "job")
    identity = issue(host.tls, "guest")
    with Link(stubs, channel_to(host, identity)) as link:
        link.greet()
        link.ask_for_a_qp(job.attached)
        text = host.config("n0").read_text().replace(",guest", "")
        host.config("n0").write_text(re.sub(r"(?m)^\s*guest = .*$", "", text))
        host.reload("n0")
        assert link.receive() == []
    with Link(stubs, channel_to(host, identity)) as link:
        assert link.greet() is None
    assert host.objects("n0")["recv_qps"] == 1
    assert host.json("n0", "peer", "evict", "guest")["receive_qps"] == 1
    host.wait_for_objects("n0", recv_qps=0)


def test_plain_tcp_works_when_it_is_asked_for_and_the_daemon_warns(start_site):
    site = start_site(2, plaintext=True)
    assert site.ping("n0", "n1")[0] == "fabric"
    assert not site.json("n0", "node", "show")["tls"]
    assert "plaintext" in site.log("n0")


def test_a_node_set_to_plain_tcp_cannot_join_nodes_that_use_tls(start_site):
    site = start_site(2, config={"n1": "peers.plaintext = true"})
    assert site.ping("n1", "n0", status=1)[0] == "control"
    assert site.ping("n0", "n1", status=1)[0] == "control"


@pytest.mark.asan
def test_malformed_messages_end_a_stream_and_nothing_else(host, stubs):
    identity = issue(host.tls, "guest")
    for payload in (b"\xff" * 100, b"\x0a\x7f", bytes(20 << 20)):
        with Link(stubs, channel_to(host, identity)) as link:
            assert link.greet() == "n0"
            link.send_bytes(payload)
            assert link.receive() == []
    assert host.ping("n1", "n0")[0] == "fabric"

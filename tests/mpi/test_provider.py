"""libxrcm-fi.so through libfabric alone, with no MPI."""

import json
import re
import subprocess

import pytest
from harness import SHORT_TIMEOUT_MS, stopped

pytestmark = pytest.mark.in_flight

EAGER, RENDEZVOUS = 8000, 100_000
WARNINGS = {"FI_LOG_LEVEL": "warn", "FI_LOG_PROV": "xrcm"}


class Peer:
    """Drives tests/mpi/peer.cc. Other peers stand for their addresses."""

    def __init__(self, cluster, node, **env):
        self.process = cluster.spawn(node, "provider_peer",
                                     env={**WARNINGS, "FI_PROVIDER": "xrcm", **env})
        self.address = self.process.readline()
        self.indices = {}

    def ask(self, *words):
        self.process.send(" ".join(map(str, words)))
        return self.process.readline()

    def know(self, *others):
        for other in others:
            if other not in self.indices:
                self.indices[other] = self.ask("add", other.address)
        return ",".join(self.indices[other] for other in others)

    def post(self, verb, others, size=8, count=1):
        assert self.ask(verb, self.know(*others), size, count) == "ok"

    def begin_wait(self, *others):
        self.process.send(f"wait {self.know(*others)}")

    def counts(self):
        return json.loads(self.process.readline())

    def wait(self, *others):
        self.begin_wait(*others)
        return self.counts()


def tally(done=0, failed=0):
    return {"done": done, "failed": failed, "wrong": 0}


def transfer(sender, receivers, size=8, count=1):
    sender.post("send", receivers, size, count)
    receive(sender, receivers, size, count)


def receive(sender, receivers, size, count):
    """Every receiver gets the next `count` messages in order, and no other."""
    for receiver in receivers:
        receiver.post("recv", [sender], size, count)
        receiver.begin_wait(sender)
    assert sender.wait(*receivers) == tally(count * len(receivers))
    for receiver in receivers:
        assert receiver.counts() == tally(count)
        assert receiver.ask("extra") == "no"


@pytest.mark.asan
@pytest.mark.parametrize("shm", [0, 1], ids=["adapter", "shm"])
@pytest.mark.parametrize("suites", [
    pytest.param("Messages.*:Multi*", id="messages"),
    pytest.param("Waiting.*:Services.*", id="waiting-and-services"),
    pytest.param("-Messages.*:Multi*:Waiting.*:Services.*:OneSided/*:Process.*:Failures.*",
                 id="objects"),
])
def test_the_man_pages_hold(start_cluster, suites, shm):
    if shm and suites.startswith("-"):
        suites += ":Registration.*"  # Nothing is registered for a message within a node.
    cluster = start_cluster(1, no_memlock_limit=True)
    run = cluster.run("n0", "provider_test", "--gtest_brief=1", f"--gtest_filter={suites}",
                      env={"FI_XRCM_SHM": shm}, timeout=600)
    assert int(re.search(r"PASSED +\] (\d+) tests", run.stdout)[1]) >= 19
    cluster.wait_until_empty()


# The thread that watches memory starts only for a large message through the adapter.
@pytest.mark.parametrize("case, shm", [
    ("HasTwoIdleProviderThreadsForSeventyEndpoints", 0),
    ("WakesNoThreadForEachMessageWhileItPolls", 0),
    ("WakesNoThreadForEachMessageWhileItPolls", 1),
    ("KeepsNoThreadOrDescriptorFromGetInfo", 1),
    ("CanForkAChildThatOpensItsOwnEndpoints", 0),
    ("RecoversFromRunningOutOfDescriptors", 1),
])
def test_the_host_process(start_cluster, case, shm):
    cluster = start_cluster(1, no_memlock_limit=True)
    run = cluster.run("n0", "provider_test", f"--gtest_filter=Process.{case}",
                      env={"FI_XRCM_SHM": shm})
    assert "PASSED  ] 1 test" in run.stdout
    cluster.wait_until_empty()


def test_a_process_can_have_two_endpoints_under_the_default_memlock_limit(start_cluster):
    start_cluster(1).run("n0", "provider_test", "--gtest_filter=Messages.GoByEveryFormOfSend",
                         env={"FI_XRCM_SHM": 0})


def test_a_message_can_be_larger_than_the_memlock_limit(cluster):
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1")
    receiver.post("recv", [sender], 16 << 20)
    receiver.begin_wait(sender)
    sender.post("send", [receiver], 16 << 20)
    assert sender.wait(receiver) == tally(1)
    assert receiver.counts() == tally(1)


def test_it_exports_only_its_entry_point(tree):
    symbols = subprocess.check_output(
        ["nm", "-Dj", "--defined-only", tree / "lib/libfabric/libxrcm-fi.so"], text=True)
    assert symbols.split() == ["fi_prov_ini"]


def test_it_steps_aside_and_says_why(start_cluster):
    cluster = start_cluster(2, no_xrc="n1")

    def listing(node, **env):
        run = cluster.run(node, "env", *(f"{name}={value}" for name, value in env.items()),
                          "fi_info", "-t", "FI_EP_RDM", env=WARNINGS)
        reasons = re.findall("stepping aside: (.*)", run.stderr)
        return set(re.findall("provider: (.*)", run.stdout)), reasons and reasons[0]

    providers, reason = listing("n0")
    assert "xrcm" in providers and not reason
    others = providers - {"xrcm"}
    assert others and not any("xrcm" in name for name in others)
    for node, env, cause in [("n0", {"XRCM_SOCKET": cluster.scratch / "none.sock"}, "none.sock"),
                             ("n0", {"FI_XRCM_RX_BUFFERS": 3}, "FI_XRCM_RX_BUFFERS is 3"),
                             ("n1", {}, "XRC")]:
        providers, reason = listing(node, **env)
        assert providers == others
        assert cause in reason


@pytest.mark.parametrize("mode", ["msg", "tagged"])
def test_fi_pingpong(cluster, mode):
    # Its server listens on a fixed port of every address, hence the network namespace.
    script = f"""
        ip link set lo up
        pingpong="fi_pingpong -p xrcm -e rdm -m {mode} -c -I 10"
        xrcm-sim on n1 -- $pingpong >/dev/null &
        until ss -Hltn | grep -q .; do kill -0 $! && sleep 0.02; done
        $pingpong 127.0.0.1
        wait $!"""
    run = cluster.run("n0", "unshare", "--map-root-user", "--net", "sh", "-ec", script)
    assert re.search(r"^1m +10 +=10 ", run.stdout, re.MULTILINE), run.stdout
    assert all(node["delivered_bytes"] > 10 << 20 for node in cluster.status().values())
    cluster.wait_until_empty()


def test_inserting_makes_no_qp_and_a_nodes_ranks_share_one(start_cluster):
    cluster = start_cluster(3)
    sender = Peer(cluster, "n0")
    near, far = [Peer(cluster, "n1"), Peer(cluster, "n1")], Peer(cluster, "n2")
    sender.know(*near, far)
    assert sender.ask("extra") == "no"
    assert cluster.totals() == {"domains": 3, "srqs": 4, "send_qps": 0, "recv_qps": 0, "rc_qps": 0}
    transfer(sender, near)
    assert [(node["send_qps"], node["recv_qps"]) for node in cluster.objects().values()] == [
        (1, 0), (0, 1), (0, 0)]


def test_a_first_send_holds_up_no_other(start_cluster):
    cluster = start_cluster(3)
    sender, known, new = (Peer(cluster, node) for node in cluster.nodes)
    with stopped(cluster.daemon_pid("n2")):
        sender.post("send", [new])
        transfer(sender, [known], RENDEZVOUS, 10)
    receive(sender, [new], 8, 1)


def test_an_inject_leaves_while_its_sender_computes(cluster):
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1")
    sender.post("inject", [receiver], 1024, 100)
    receiver.post("recv", [sender], 1024, 100)
    assert receiver.wait(sender) == tally(100)


@pytest.mark.asan
def test_a_rank_that_computes_stalls_nobody(cluster):
    sender, neighbour = Peer(cluster, "n0"), Peer(cluster, "n1")
    busy = Peer(cluster, "n1", FI_XRCM_RX_BUFFERS=16)
    sender.post("send", [busy], EAGER, 500)
    transfer(sender, [neighbour])
    assert sender.wait(busy) == tally(500)
    busy.post("recv", [sender], EAGER, 500)
    assert busy.wait(sender) == tally(500)


def test_receive_memory_does_not_grow_with_the_peers(cluster):
    receiver = Peer(cluster, "n1")

    def hear_from_another():
        # More than the receive buffers, but under the 2 MiB of unexpected payloads at which the
        # receiver connects back.
        transfer(Peer(cluster, "n0"), [receiver], EAGER, 260)
        with open(f"/proc/{receiver.process.pid}/status") as status:
            private_kib = int(re.search(r"RssAnon:\s+(\d+)", status.read())[1])
        objects = cluster.objects("n1", all=True)
        return private_kib, [objects[kind] for kind in ("mrs", "srqs", "cqs", "send_qps")]

    sizes, objects = zip(*(hear_from_another() for _ in range(8)))
    assert all(each == objects[0] for each in objects)
    assert sizes[-1] - sizes[1] < 4096  # One set of receive buffers, where six more peers came.


@pytest.mark.asan
@pytest.mark.parametrize("size", [EAGER, RENDEZVOUS])
def test_a_dead_rank_fails_only_what_is_for_it(cluster, size):
    sender = Peer(cluster, "n0")
    before, victim, after = (Peer(cluster, "n1") for _ in range(3))
    transfer(sender, [before, victim, after], size)
    # With its daemon stopped, the sender can only learn by breaking the QP that all three share.
    with stopped(cluster.daemon_pid("n0")):
        victim.process.kill()
        cluster.wait_for_objects("n1", srqs=2)
        sender.post("send", [before, victim, after], size, 50)
    receive(sender, [before, after], size, 50)
    assert sender.wait(victim) == tally(failed=50)
    assert re.match(r"cannot reach xrcm://n1:\d+: .* has ended", sender.ask("error"))

    successor = Peer(cluster, "n1")
    sender.post("send", [victim], size)
    assert sender.wait(victim) == tally(failed=1)
    transfer(sender, [before, successor, after], size)


@pytest.mark.parametrize("place", [0, 3], ids=["used", "resolved-ahead"])
def test_a_new_peer_is_not_taken_for_one_whose_death_is_not_yet_known(cluster, place):
    sender, earlier = Peer(cluster, "n0"), [Peer(cluster, "n1") for _ in range(4)]
    for peer in earlier[:3]:
        transfer(sender, [peer])
    cluster.wait_until(lambda: cluster.metrics("n0")["xrcm_resolve_calls_total"] == 4, "the batch")
    with stopped(cluster.daemon_pid("n0")):
        for peer in earlier:
            peer.process.kill()
        cluster.wait_for_objects("n1", domains=0)
        successor = [Peer(cluster, "n1") for _ in range(place + 1)][place]
        sender.post("send", [successor])
    receive(sender, [successor], 8, 1)
    assert sender.ask("error") == ""


def test_a_rendezvous_fails_when_either_end_dies(cluster):
    survivor, sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1"), Peer(cluster, "n1")
    survivor.post("send", [receiver], RENDEZVOUS)
    sender.post("send", [survivor], RENDEZVOUS)
    for holder in (survivor, receiver):
        cluster.wait_until(lambda: holder.ask("extra") == "yes", "the announcement")
    sender.process.kill()
    receiver.process.kill()
    survivor.post("recv", [sender], RENDEZVOUS)
    assert survivor.wait(sender, receiver) == tally(failed=2)


def test_a_lost_acknowledgement_repeats_no_message(cluster):
    sender, receivers = Peer(cluster, "n0"), [Peer(cluster, "n1"), Peer(cluster, "n1")]
    transfer(sender, receivers)
    for size, node in [(8, "n1"), (RENDEZVOUS, "n0")]:
        cluster.fault("lose-ack", node)
        transfer(sender, receivers, size, 100)


def test_half_received_packets_cost_no_buffer(start_cluster):
    cluster = start_cluster(2, config="[timers]\nack_timeout = 11")
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1", FI_XRCM_RX_BUFFERS=16)
    for _ in range(20):
        cluster.fault("lose-tail", "n1")
        transfer(sender, [receiver], EAGER)
        cluster.wait_until(lambda: cluster.status("n1")["held_receives"] == 0, "the flush")
        assert cluster.status("n1")["lost_receives"] == 0
    assert cluster.metrics("n0")["xrcm_repairs_total"] >= 20
    assert "dropped a packet" not in receiver.process.stderr


def test_messages_wait_for_a_port_that_is_down(cluster):
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1")
    transfer(sender, [receiver])
    cluster.fault("port-down", "n1")
    sender.post("send", [receiver], EAGER, 100)
    cluster.wait_for_objects(recv_qps=0)
    cluster.fault("port-up", "n1")
    receive(sender, [receiver], EAGER, 100)


def test_sends_to_a_node_that_never_answers_fail_and_later_ones_try_again(start_cluster):
    cluster = start_cluster(2)
    sender, receiver = Peer(cluster, "n0", FI_XRCM_TIMEOUT_MS=SHORT_TIMEOUT_MS), Peer(cluster, "n1")
    cluster.fault("partition", "n1")
    sender.post("send", [receiver], RENDEZVOUS, 3)
    assert sender.wait(receiver) == tally(failed=3)
    assert sender.ask("error").startswith("cannot reach xrcm://n1:")
    cluster.fault("heal", "n1")

    def delivered():
        sender.post("send", [receiver])
        return sender.wait(receiver) == tally(1)
    cluster.wait_until(delivered, "a send to succeed")
    assert receiver.ask("extra") == "yes"


def test_the_sender_of_a_large_message_hears_that_its_receiver_gave_up(cluster):
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1", FI_XRCM_TIMEOUT_MS=SHORT_TIMEOUT_MS)
    sender.post("send", [receiver], RENDEZVOUS)
    cluster.wait_until(lambda: receiver.ask("extra") == "yes", "the announcement")
    with stopped(cluster.daemon_pid("n0")):
        receiver.post("recv", [sender], RENDEZVOUS)
        assert receiver.wait(sender) == tally(failed=1)
    assert sender.wait(receiver) == tally(failed=1)
    assert "could not take a message" in sender.ask("error")


@pytest.mark.parametrize("cause", ["operator", "device"])
def test_a_lost_domain_fails_receives_and_sends(cluster, cause):
    peer, other = Peer(cluster, "n0"), Peer(cluster, "n1")
    transfer(other, [peer])
    peer.post("recv", [other])
    peer.post("send", [other], RENDEZVOUS)
    if cause == "operator":
        cluster.run("n0", "xrcctl", "domain", "destroy", "libfabric")
    else:
        cluster.fault("remove-device", "n0")
    assert peer.wait(other) == tally(failed=2)
    other.post("send", [peer])
    assert other.wait(peer) == tally(failed=1)

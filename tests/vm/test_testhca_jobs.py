"""Jobs of an ordinary user on testhca, under the packaged units, while things go wrong."""

import errno

import pytest
import test_outages as outages
from harness import Rank

from guest import DEADLINE, AllToAll
from guest.job import DOMAIN
from steps import DPKG, assert_on_libmlx5, assert_ordinary

pytestmark = pytest.mark.xdist_group("vm")

FAILED_START = """
    cp /etc/xrcm/xrcmd.toml /tmp/good.toml
    echo 'colour = 1' >>/etc/xrcm/xrcmd.toml
    if systemctl restart xrcmd; then exit 1; fi
    cp /tmp/good.toml /etc/xrcm/xrcmd.toml"""
SOCKET_LIVES = "systemctl show -p InvocationID xrcmd{,-handover}.socket"
UPGRADE = f"{DPKG} --force-confold --install /share/packages/{{xrcm,libxrcm0}}_*.deb"


def all_qps(nodes):
    return {(node, kind): nodes.qps(node, kind)
            for node in nodes.nodes for kind in ("send_qps", "recv_qps")}


def assert_undisturbed(job, qps):
    job.wait_for_traffic()
    assert all_qps(job.nodes) == qps
    # A repair would hide a store that lost the QPs, and would get the same numbers again. The
    # ranks report one, and the job fails on a request that was not delivered.
    assert all("rank " not in rank.stderr for rank in job.ranks)


def test_the_main_job_survives_kills_a_restart_and_a_rotation(nodes):
    guest = nodes.guest
    job = AllToAll(nodes, ranks_per_node=2)
    qps = all_qps(nodes)
    assert [len(numbers) for numbers in qps.values()] == [4] * 4
    assert_ordinary(guest, job.ranks[0].pid)
    for pid in (job.ranks[0].pid, nodes.serving_pid("n0")):
        assert_on_libmlx5(guest, pid)
    sockets = guest.run(SOCKET_LIVES)

    # Only a rotation frees a QP that the daemon adopted, and it moves the job's four as it does.
    extra = Rank(nodes, "n0", domain=DOMAIN)
    qpn = extra.create_rcv_qp()
    nodes.kill_daemon("n0")
    assert nodes.qps("n0", "recv_qps") == sorted([*qps["n0", "recv_qps"], qpn])
    assert nodes.metrics("n0")["xrcm_rotations_total"] == 0
    extra.unreg_rcv_qp(qpn=qpn)
    guest.wait_until(lambda: nodes.metrics("n0")["xrcm_rotations_total"] == 1, "a rotation")
    assert_undisturbed(job, qps)
    extra.exit()

    for disrupt, node in [(nodes.restart_daemon, "n1"), (nodes.kill_daemon, "n1")]:
        disrupt(node)
        assert_undisturbed(job, qps)
    assert guest.run(SOCKET_LIVES) == sockets

    totals = job.finish()
    assert (totals["send_qps"], totals["recv_qps"]) == (8, 8)
    assert totals["rdma_checks"] > 0 and totals["atomic_checks"] > 0


@pytest.mark.full
def test_the_main_job_survives_a_failed_start_and_an_upgrade(nodes):
    job = AllToAll(nodes, ranks_per_node=2)
    qps, sockets = all_qps(nodes), nodes.guest.run(SOCKET_LIVES)
    for script in (FAILED_START, UPGRADE):
        nodes.replace_daemon("n0", script)
        assert_undisturbed(job, qps)
    assert nodes.guest.run(SOCKET_LIVES) == sockets
    job.finish()


@pytest.fixture
def cabled(nodes):
    """A test that fails with a cable out must not fail the next one."""
    yield nodes
    for node in nodes.nodes:
        nodes.fault("port-up", node)


@pytest.mark.parametrize("where", [pytest.param("n0", marks=pytest.mark.full), "n1"])
def test_a_pulled_cable_gives_events_true_verdicts_and_a_repair(cabled, where):
    outages.test_a_port_that_goes_down_and_up_gives_events_and_a_repair(cabled, where)


@pytest.mark.full
def test_the_main_job_does_not_hide_a_pulled_cable(cabled):
    """It posts nothing twice, so the first request of unknown fate ends it."""
    job = AllToAll(cabled, ranks_per_node=1)
    cabled.fault("port-down", "n1")
    assert [rank.wait(DEADLINE) for rank in job.ranks] == [1, 1]
    assert any("unknown" in rank.stderr for rank in job.ranks)
    cabled.fault("port-up", "n1")


@pytest.mark.full
def test_what_had_arrived_before_the_driver_was_unloaded_can_still_be_polled(nodes):
    """Failover between rails relies on this. softhca is stricter, and loses such completions."""
    sender, receiver = Rank(nodes, "n0", 0), Rank(nodes, "n1", 1)
    sender.send(sender.reach(receiver), "acknowledged")
    nodes.guest.unload_testhca()
    try:
        receiver.event("device error")
        assert receiver.texts(1) == ["acknowledged"]
    finally:
        nodes.guest.load_testhca()


@pytest.mark.full
def test_a_driver_reload_loses_the_domains_tells_their_clients_and_then_serves_again(nodes):
    guest = nodes.guest
    job = AllToAll(nodes, ranks_per_node=1)
    watchers = [Rank(nodes, node, domain=DOMAIN) for node in nodes.nodes]
    pids = [nodes.serving_pid(node) for node in nodes.nodes]

    def is_healthy(node):
        return nodes.spawn(node, "xrcctl", "node", "check", uid=0).wait() == 0

    guest.unload_testhca()
    try:
        assert [rank.wait(DEADLINE) for rank in job.ranks] == [1, 1]
        for watcher in watchers:
            watcher.event("domain lost")
            assert watcher.refusal("create_rcv_qp").errno == errno.ESTALE
            assert not any(nodes.xrcctl(watcher.node, "qp", "show").values())
            assert not is_healthy(watcher.node)
    finally:
        guest.load_testhca()

    # The same daemons and the same domain's name, while clients of the lost domain still run.
    guest.wait_until(lambda: all(map(is_healthy, nodes.nodes)), "the rails to serve again")
    job = AllToAll(nodes, ranks_per_node=1)
    job.finish()
    assert [nodes.serving_pid(node) for node in nodes.nodes] == pids
    for watcher in watchers:
        watcher.close()
        watcher.open(name=DOMAIN)
        assert watcher.create_rcv_qp() in nodes.qps(watcher.node, "recv_qps")

"""What a restart keeps, what it changes, and what is said when it cannot keep everything."""

import errno
import pathlib
import random
import signal
import sqlite3
import time

import pytest

from by_hand import ERR, RESET, STATE, WC_RETRY_EXC_ERR, connect_by_hand, send_by_hand
from harness import AllToAll, Rank
from harness.caller import Caller, connection
from scenario import finish_traffic, start_traffic

pytestmark = pytest.mark.in_flight

EVENT_QP_FATAL = 1


def database(cluster, node):
    return pathlib.Path(cluster.status(node)["runtime_dir"]) / "state/xrcmd.db"


def rotations(cluster, node):
    return cluster.metrics(node)["xrcm_rotations_total"]


def test_the_main_job_survives_100_kills_and_a_partition(start_cluster):
    cluster = start_cluster(3)
    job = AllToAll(cluster, ranks_per_node=2)
    dice = random.Random(1)
    for kill in range(100):
        if kill in (40, 60):
            cluster.fault("partition" if kill == 40 else "heal", "n1")
        cluster.fault("kill-daemon", dice.choice(cluster.nodes))
        if kill % 10 == 0:
            job.wait_for_traffic()
    assert sum(node["starts"] for node in cluster.status().values()) == 103
    assert cluster.totals() == {"domains": 3, "srqs": 6, "send_qps": 18, "recv_qps": 18,
                                "rc_qps": 0}
    job.finish()
    cluster.wait_until_empty()
    cluster.wait_until(lambda: not any(node["stored"] for node in cluster.status().values()),
                       "empty descriptor stores")


@pytest.mark.asan
def test_jobs_start_and_end_while_their_daemons_keep_dying(start_cluster, full):
    cluster = start_cluster(2)
    dice = random.Random(2)
    for _ in range(50 if full else 3):
        job = cluster.spawn_job("xrcm-bench", "alltoall", "--seconds", 0.1, ranks_per_node=3)
        for _ in range(6):
            kind = dice.choice(["kill-daemon", "restart-daemon"])
            cluster.fault(kind, dice.choice(cluster.nodes))
        job.wait(check=True)
    cluster.wait_until_empty()


def test_clients_that_died_while_the_daemon_was_down_are_released(cluster):
    survivor, victim = Rank(cluster, "n0", 0), Rank(cluster, "n0", 1)
    remote, loner = Rank(cluster, "n1", 2), Rank(cluster, "n0", 0, domain="other")
    shared = victim.create_rcv_qp()
    survivor.reg_rcv_qp(qpn=shared)
    victim.create_rcv_qp()
    loner.create_rcv_qp()
    victim.reach(remote)
    cluster.fault("stop-daemon", "n0", kill=True)
    victim.kill()
    loner.kill()
    cluster.wait_for_objects(recv_qps=4, srqs=2)

    cluster.fault("start-daemon", "n0")
    cluster.wait_for_objects(recv_qps=1, domains=2)
    assert survivor.query_rcv_qp(qpn=shared)["qp_state"] == RESET
    assert Rank(cluster, "n0", 1).address == victim.address


def test_a_released_adopted_qp_stops_at_once_and_goes_with_the_next_batch(start_cluster):
    cluster = start_cluster(2, config="[timers]\nrotation_ms = 600000")
    owner, sender = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    qpn = owner.create_rcv_qp()
    connect_by_hand(sender, owner, qpn)
    cluster.fault("kill-daemon", "n0")
    assert send_by_hand(sender, owner.srqn) == 0

    owner.unreg_rcv_qp(qpn=qpn)
    assert send_by_hand(sender, owner.srqn) == WC_RETRY_EXC_ERR
    assert cluster.objects("n0")["recv_qps"] == 1
    assert owner.refusal("reg_rcv_qp", qpn=qpn).errno == errno.EINVAL
    assert owner.texts() == ["hello"]


def test_one_rotation_frees_many_qps_and_disturbs_no_other(cluster):
    sender, receiver = start_traffic(cluster)
    leaver = Rank(cluster, "n1")
    for _ in range(50):
        leaver.create_rcv_qp()
    cluster.fault("kill-daemon", "n1")
    leaver.kill()
    cluster.wait_for_objects("n1", recv_qps=1)
    cluster.wait_until(lambda: rotations(cluster, "n1") > 0, "the rotation to be counted")
    assert rotations(cluster, "n1") < 10
    sender.wait_for_traffic("delivered")
    finish_traffic(sender, receiver)


@pytest.mark.usefixtures("stubs")
def test_a_trickle_of_releases_does_not_keep_moving_a_large_domain(start_cluster):
    period, qps, moves_per_period = 0.1, 8000, 2000
    cluster = start_cluster(2, config=f"[timers]\nrotation_ms = {period * 1000:.0f}")
    receiver = Rank(cluster, "n1", 0)
    crowd = Caller(cluster.socket("n0")).attach("job")
    for first in range(0, qps, 4000):
        crowd.call("Connect", connections=[connection("n1", first + i) for i in range(4000)])
    cluster.fault("kill-daemon", "n1")

    start, released = time.monotonic(), 40
    for endpoint in range(released):
        crowd.call("Disconnect", connections=[connection("n1", endpoint)["id"]])
        time.sleep(period / 2)
    cluster.wait_for_objects("n1", recv_qps=qps - released)
    moved = rotations(cluster, "n1") * (qps - released)
    periods = (time.monotonic() - start) / period
    crowd.detach()
    assert moved <= released + moves_per_period * periods
    assert receiver.events() == []


@pytest.mark.full
@pytest.mark.usefixtures("stubs")
def test_the_daemon_restarts_itself_to_free_what_rotations_leak(start_cluster):
    cluster = start_cluster(2, config="[timers]\nrotation_ms = 1")
    sender, receiver = start_traffic(cluster)
    crowd = Caller(cluster.socket("n0")).attach("job")
    for first in range(0, 20_000, 4000):
        crowd.call("Connect", connections=[connection("n1", first + i) for i in range(4000)])
    cluster.fault("kill-daemon", "n1")
    for endpoint in range(26):
        crowd.call("Disconnect", connections=[connection("n1", endpoint)["id"]])
        cluster.wait_for_objects("n1", recv_qps=20_000 - endpoint)
    cluster.wait_for_daemon("n1", starts=3)
    assert "restarting, to free" in cluster.log("n1")
    assert cluster.objects("n1")["recv_qps"] == 20_001 - 26
    finish_traffic(sender, receiver)
    crowd.detach()


def test_an_adopted_qp_refuses_reset_and_its_failure_is_found_by_polling(start_cluster):
    cluster = start_cluster(2, config="[timers]\npoll_ms = 20")
    owner, other, sender = Rank(cluster, "n0", 0), Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    qpn = owner.create_rcv_qp()
    other.reg_rcv_qp(qpn=qpn)
    connect_by_hand(sender, owner, qpn)
    cluster.fault("kill-daemon", "n0")

    refused = owner.refusal("modify_rcv_qp", qpn=qpn, mask=STATE, attr={"qp_state": RESET})
    assert refused.errno == errno.EOPNOTSUPP
    assert send_by_hand(sender, owner.srqn + 1) != 0
    for rank in (owner, other):
        rank.event("receive qp", qpn=qpn, verbs_event=EVENT_QP_FATAL)
    assert owner.query_rcv_qp(qpn=qpn)["qp_state"] == ERR


def overwrite(path):
    path.with_name(path.name + "-wal").unlink(missing_ok=True)
    path.write_bytes(b"not a database " * 500)


def garble_a_row(path):
    with sqlite3.connect(path) as rows:
        rows.execute("UPDATE records SET body = x'ffffff' WHERE kind = 5")
    rows.close()


def remove(path):
    for file in path.parent.iterdir():
        file.unlink()


@pytest.mark.parametrize("options, damage, said", [
    ({"store_size": 0}, None, 'lost domain "job" (uid {uid}, rail "default") with 1 clients, '
     "1 queues, 1 receive QPs and 0 connections: there is no descriptor store"),
    ({}, overwrite, "the database is damaged"),
    ({}, garble_a_row, "the database is damaged"),
    ({}, remove, "discarded 1 parked domains"),
], ids=["no store", "overwritten", "garbled", "removed"])
def test_a_daemon_that_lost_its_state_says_so_and_nobody_hangs(start_cluster, options, damage,
                                                               said):
    cluster = start_cluster(2, **options)
    sender, target = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    sender.send(sender.reach(target), "before")
    path = database(cluster, "n1")
    cluster.fault("stop-daemon", "n1", kill=True)
    if damage:
        damage(path)
    cluster.fault("start-daemon", "n1")

    assert said.format(uid=path.stat().st_uid) in cluster.log("n1")
    assert path.with_name("xrcmd.db.damaged").exists() == ("damaged" in said)
    assert target.event("domain lost")["error"] == errno.ESTALE
    assert target.refusal("create_rcv_qp").errno == errno.ESTALE
    sender.event("connection lost", polling=True, node="n1")
    cluster.wait_for_objects("n1", recv_qps=0)

    successor = Rank(cluster, "n1", 2)
    sender.send(sender.reach(successor), "after")
    assert successor.texts(1) == ["after"]


def test_a_later_releases_database_is_refused_and_left_whole(start_cluster):
    cluster = start_cluster(2, allow_crashes=True)
    sender, receiver = start_traffic(cluster)
    path = database(cluster, "n1")

    def set_schema(version):
        rows = sqlite3.connect(path)
        rows.execute(f"PRAGMA user_version = {version}")
        rows.close()

    cluster.fault("stop-daemon", "n1")
    set_schema(99)
    assert cluster.sim("fault", "start-daemon", "n1", check=False).returncode == 1
    assert "has schema 99, from a later release" in cluster.log("n1")
    set_schema(1)
    cluster.fault("start-daemon", "n1")
    receiver.create_rcv_qp()
    sender.wait_for_traffic("delivered")
    finish_traffic(sender, receiver)


def test_a_device_that_cannot_be_opened_for_a_moment_costs_no_job(cluster):
    sender, receiver = start_traffic(cluster)
    device = cluster.run("n1", "printenv", "SOFTHCA_SOCKET").stdout.strip()
    late = cluster.scratch / "late.sock"
    cluster.fault("daemon-env", "n1", env={"SOFTHCA_SOCKET": late})
    cluster.signal_daemon("n1", signal.SIGKILL)
    cluster.wait_until(lambda: "cannot adopt yet" in cluster.log("n1"), "the first failure")
    late.symlink_to(device)

    receiver.create_rcv_qp()
    assert cluster.objects("n1")["recv_qps"] == 2
    finish_traffic(sender, receiver)


def test_no_domain_is_opened_that_the_store_could_not_hold(start_cluster):
    cluster = start_cluster(1, store_size=9)
    ranks = [Rank(cluster, "n0", domain=name) for name in ("a", "b")]
    late = Rank(cluster, "n0", domain=None)
    refused = late.refusal("open", name="c")
    assert refused.errno == errno.EDQUOT and "descriptor store" in refused.message

    qpns = [[rank.create_rcv_qp() for _ in range(2)] for rank in ranks]
    cluster.fault("kill-daemon", "n0")
    for rank, (released, _) in zip(ranks, qpns):
        rank.unreg_rcv_qp(qpn=released)
    cluster.wait_for_objects(recv_qps=2)
    cluster.fault("kill-daemon", "n0")
    for rank, (_, kept) in zip(ranks, qpns):
        assert rank.query_rcv_qp(qpn=kept)["qp_state"] == RESET
    ranks[0].close()
    late.open(name="c")

"""Nodes change release one at a time under running jobs, and nothing is lost.

Each new daemon starts from the database and the parked descriptors that the one before it left.
"""

import json
import random

import pytest

from harness import AllToAll, Rank

# What an upgrade changes in a listing, by design.
VOLATILE = ("age_ms", "adopted", "attached")
# What release 0.1.0 does not list.
LABELS = ("job", "job_name", "jobs", "mpi_rank")


def listings(cluster, node):
    """All that the node's daemon knows of its jobs."""
    def lasting(item):
        return {key: item[key] for key in item if key not in VOLATILE + LABELS}

    def rows(kind):
        text = cluster.run(node, "xrcctl", "--json", kind, "show").stdout
        return sorted(map(json.dumps, json.loads(text, object_hook=lasting)[kind + "s"]))
    return {kind: rows(kind) for kind in ("domain", "client", "queue", "qp", "connection")}


def install_and_compare(cluster, node, tree, fault="restart-daemon"):
    """Installs a tree on a node, and checks that the daemon and the devices keep all they had."""
    known, objects = listings(cluster, node), cluster.objects()
    assert all(known.values()) and cluster.status(node)["stored"]
    cluster.install(node, tree, fault)
    assert listings(cluster, node) == known
    assert cluster.objects() == objects
    # A QP that was made again would not count as adopted.
    cluster.wait_until(
        lambda: cluster.metrics(node)["xrcm_adopted_qps"] == objects[node]["recv_qps"],
        f"{node} to count all its receive QPs as adopted")


def assert_nothing_left(cluster):
    cluster.wait_until_empty()
    cluster.wait_until(lambda: not any(node["stored"] for node in cluster.status().values()),
                       "empty descriptor stores")


@pytest.fixture(params=["upgrade", "downgrade"])
def before_and_after(request, tree, old):
    return (old, tree) if request.param == "upgrade" else (tree, old)


def test_nodes_change_release_one_at_a_time_under_a_job(start_mixed, old, before_and_after):
    before, after = before_and_after
    cluster = start_mixed(before, before, before)
    bench = cluster.launcher(old / "bin/xrcm-bench")
    job = AllToAll(cluster, program=bench.words)
    job.wait_for_traffic()
    for done, node in enumerate(cluster.nodes, 1):
        # A package's restart is orderly. A daemon that crashes after its files changed is not.
        install_and_compare(cluster, node, after, "kill-daemon" if done == 2 else "restart-daemon")
        cluster.assert_daemons(*[after] * done, *[before] * (3 - done))
        job.wait_for_traffic()
    assert cluster.totals() == {"domains": 3, "srqs": 6, "send_qps": 18, "recv_qps": 18,
                                "rc_qps": 0}
    job.finish()
    bench.assert_libraries(before)
    assert_nothing_left(cluster)


def test_every_kind_of_stored_state_still_works_afterwards(start_mixed, old, before_and_after):
    before, after = before_and_after
    cluster = start_mixed(before, before)
    launcher = cluster.launcher(old / "libexec/test_rank")

    def start_rank(node, rank):
        return Rank(cluster, node, rank, program=launcher.words)

    sender, target, leaver = start_rank("n0", 0), start_rank("n1", 1), start_rank("n1", 2)
    to_target = sender.reach(target)
    target.reach(sender)
    shared = leaver.create_rcv_qp()
    target.reg_rcv_qp(qpn=shared)
    # The sender's connection is older than this withdrawal, so the SRQ number is in quarantine.
    leaver.destroy_queue()
    target.create_queue()  # Reserved, but not published yet.
    cluster.run("n1", "xrcctl", "node", "drain")
    assert json.loads(listings(cluster, "n1")["domain"][0])["quarantined"] == 1

    for node in cluster.nodes:
        install_and_compare(cluster, node, after)
    cluster.assert_daemons(after, after)

    assert json.loads(cluster.run("n1", "xrcctl", "--json", "node", "show").stdout)["draining"]
    cluster.run("n1", "xrcctl", "node", "resume")
    sender.send(to_target, "over the old connection")
    assert target.texts(1, queue=0) == ["over the old connection"]
    sender.send(sender.reach(target.publish(rank=3)), "to the reserved queue")
    assert target.texts(1) == ["to the reserved queue"]

    # A process with the other library joins the domain that the running ones are in.
    newcomer = start_rank("n1", 4)
    assert newcomer.srqn != leaver.srqn
    sender.send(sender.reach(newcomer), "to the newcomer")
    assert newcomer.texts(1) == ["to the newcomer"]
    launcher.assert_libraries(before, after)

    leaver.exit()
    target.query_rcv_qp(qpn=shared)
    held = cluster.objects("n1")["recv_qps"]
    target.unreg_rcv_qp(qpn=shared)
    cluster.wait_for_objects("n1", recv_qps=held - 1)
    for rank in (sender, target, newcomer):
        rank.exit()
    assert_nothing_left(cluster)


def test_a_qp_that_one_daemon_released_is_freed_by_the_next(start_mixed, old, before_and_after):
    before, after = before_and_after
    cluster = start_mixed(before, config="timers.rotation_ms = 600000")
    owner = Rank(cluster, "n0", program=cluster.launcher(old / "libexec/test_rank").words)
    released, kept = owner.create_rcv_qp(), owner.create_rcv_qp()
    # An adopted QP stays on the device after its release, until the daemon next changes context.
    cluster.fault("kill-daemon", "n0")
    owner.unreg_rcv_qp(qpn=released)
    assert cluster.objects("n0")["recv_qps"] == 2

    cluster.install("n0", after, "kill-daemon")
    cluster.assert_daemons(after)
    cluster.wait_for_objects(recv_qps=1)
    owner.query_rcv_qp(qpn=kept)


@pytest.mark.full
@pytest.mark.in_flight
def test_jobs_start_and_end_while_nodes_keep_changing_release(start_mixed, tree, old):
    cluster = start_mixed(old, tree, old)
    bench = cluster.launcher(old / "bin/xrcm-bench")
    job = AllToAll(cluster, program=bench.words)
    dice = random.Random(1)
    for _ in range(15):
        short = cluster.spawn_job(*bench.words, "alltoall", "--seconds", 0.1, ranks_per_node=2)
        for _ in range(4):
            cluster.install(dice.choice(cluster.nodes), dice.choice([old, tree]),
                            dice.choice(["kill-daemon", "restart-daemon"]))
        short.wait(check=True)
        job.wait_for_traffic()
    job.finish()
    assert_nothing_left(cluster)

"""A release's library and daemon each work with today's."""

import errno

import pytest
import test_provider as provider

from harness import AllToAll, Rank
from harness.rank import MUST_EXIST


@pytest.fixture(params=["old-library-new-daemon", "new-library-old-daemon"])
def library_and_daemon(request, tree, old):
    return (old, tree) if request.param.startswith("old") else (tree, old)


def test_the_main_job_runs_and_outlives_its_daemon(start_mixed, old, library_and_daemon):
    library, daemon = library_and_daemon
    cluster = start_mixed(daemon, daemon)
    bench = cluster.launcher(old / "bin/xrcm-bench", library)
    job = AllToAll(cluster, program=bench.words)
    cluster.fault("kill-daemon", "n1")
    job.wait_for_traffic()
    assert cluster.totals() == {"domains": 2, "srqs": 4, "send_qps": 8, "recv_qps": 8, "rc_qps": 0}
    job.finish()
    bench.assert_libraries(library)


def test_refusals_and_events_reach_the_program(start_mixed, old, library_and_daemon):
    library, daemon = library_and_daemon
    cluster = start_mixed(daemon, daemon, config="limits.qps_per_domain = 2")
    launcher = cluster.launcher(old / "libexec/test_rank", library)
    sender = Rank(cluster, "n0", 0, program=launcher.words)
    target = Rank(cluster, "n1", 1, program=launcher.words)
    sender.send(sender.reach(target), "hello")
    assert target.texts(1) == ["hello"]

    qpn = target.create_rcv_qp()
    refused = target.refusal("create_rcv_qp")
    assert refused.errno == errno.EDQUOT and "limits.qps_per_domain" in refused.message
    assert sender.refusal("resolve", addresses=[["n1", 9, 0]],
                          flags=MUST_EXIST).errno == errno.ENOENT
    target.unreg_rcv_qp(qpn=qpn)
    cluster.wait_for_objects("n1", recv_qps=1)

    target.destroy_queue()
    sender.event("destination gone", polling=True)
    cluster.run("n0", "xrcctl", "domain", "destroy", "job")
    assert sender.event("domain lost")["error"] == errno.ESTALE
    launcher.assert_libraries(library)


@pytest.mark.parametrize("options", [
    pytest.param({}, id="ib-tls"),
    pytest.param({"link": "roce", "plaintext": True}, id="roce-plaintext", marks=pytest.mark.full),
])
def test_the_main_job_runs_across_old_and_new_nodes(start_mixed, tree, old, options):
    cluster = start_mixed(old, tree, **options)
    bench = cluster.launcher(old / "bin/xrcm-bench")
    job = AllToAll(cluster, program=bench.words)
    job.wait_for_traffic()
    assert [node["recv_qps"] for node in cluster.objects().values()] == [4, 4]
    job.finish()
    bench.assert_libraries(old, tree)


@pytest.mark.parametrize("source, sink", [("n0", "n1"), ("n1", "n0")],
                         ids=["old-to-new", "new-to-old"])
def test_old_and_new_nodes_tell_each_other_of_changes(start_mixed, tree, old, source, sink):
    cluster = start_mixed(old, tree)
    launcher = cluster.launcher(old / "libexec/test_rank")

    def start_rank(node, rank):
        return Rank(cluster, node, rank, program=launcher.words)

    # The look-up waits at the other daemon, first for the domain and then for the queue.
    sender = start_rank(source, 0)
    sender.begin("resolve", addresses=[[sink, 1, 0]])
    target = start_rank(sink, 1)
    sender.send(sender.finish()[0], "first")
    assert target.texts(1) == ["first"]

    neighbour = start_rank(sink, 2)
    target.kill()
    sender.event("destination gone", polling=True)
    sender.send(sender.reach(neighbour), "second")
    assert neighbour.texts(1) == ["second"]

    # Only the snapshot that opens the next stream can tell the other daemon of this death.
    cluster.fault("partition", source, reset=True)
    sender.kill()
    cluster.wait_until_empty(source)
    assert cluster.objects(sink)["recv_qps"] > 0
    cluster.fault("heal", source)
    cluster.wait_for_objects(sink, recv_qps=0)
    launcher.assert_libraries(old, tree)


def test_a_destination_that_was_resolved_ahead_hides_no_new_peer(start_mixed, tree, old):
    """Release 0.1.0 gives a new domain the ranks of the last one."""
    provider.test_a_new_peer_is_not_taken_for_one_whose_death_is_not_yet_known(
        start_mixed(tree, old), place=3)

"""Each fault of xrcm-sim, as the main job sees it."""

import pytest
from harness import SHORT_TIMEOUT_MS, AllToAll


@pytest.mark.asan
@pytest.mark.parametrize("kind", ["kill-daemon", "restart-daemon"])
def test_the_job_outlives_its_daemons(cluster, kind):
    job = AllToAll(cluster)
    for node in cluster.nodes:
        old = cluster.daemon_pid(node)
        cluster.fault(kind, node)
        assert cluster.daemon_pid(node) not in (old, None)
        job.wait_for_traffic()
    job.finish()
    cluster.wait_until_empty()


def test_a_partition_stops_new_jobs_but_not_a_running_one(cluster):
    job = AllToAll(cluster)
    cluster.fault("partition", "n1")
    late = cluster.run_job("xrcm-bench", "alltoall", "--timeout", 1, check=False)
    assert late.returncode == 1 and "time" in late.stderr
    job.wait_for_traffic()
    job.finish()

    cluster.fault("heal", "n1")
    AllToAll(cluster).finish()
    cluster.wait_until_empty()


def test_a_reboot_fails_the_job_and_the_next_one_passes(cluster):
    job = AllToAll(cluster, ranks_per_node=1).process
    cluster.fault("reboot", "n1")
    assert job.wait() != 0
    assert "rank 0 on n0: " in job.stderr and "rank 1 on n1" in job.stderr
    cluster.wait_until_empty()
    AllToAll(cluster).finish()


def test_a_port_that_is_down_fails_jobs_until_it_is_up(cluster):
    job = AllToAll(cluster).process
    cluster.fault("port-down", "n1")
    assert job.wait() == 1
    refused = cluster.run_job("xrcm-bench", "alltoall", "--timeout", SHORT_TIMEOUT_MS // 1000,
                              check=False)
    assert refused.returncode == 1 and "down" in refused.stderr.lower()

    cluster.fault("port-up", "n1")
    AllToAll(cluster).finish()
    cluster.wait_until_empty()


def test_one_flipped_bit_fails_the_job(cluster):
    job = AllToAll(cluster)
    cluster.fault("corrupt", "n1")
    job.wait_for_traffic()
    totals = job.stop()
    assert job.process.returncode == 1
    assert totals["corrupt"] >= 1 and totals["lost"] == 0


def test_a_lost_acknowledgement_fails_the_job_with_an_unknown_verdict(cluster):
    job = AllToAll(cluster, ranks_per_node=1).process
    cluster.fault("lose-ack", "n1")
    assert job.wait() == 1
    assert "a request to rank 1 on n1 failed" in job.stderr and "verdict: unknown" in job.stderr
    cluster.wait_until_empty()

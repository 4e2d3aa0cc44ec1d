"""The main job: what it reports, what it costs in QPs, and the fabrics that it runs on."""

import json
import re

import pytest
from harness import SHORT_TIMEOUT_MS, AllToAll


@pytest.mark.asan
def test_the_demo_job_holds_64_send_and_64_receive_qps_and_leaves_nothing(start_cluster):
    cluster = start_cluster(4)
    job = AllToAll(cluster, ranks_per_node=4)
    during = {"domains": 1, "srqs": 4, "send_qps": 16, "recv_qps": 16, "rc_qps": 0}
    assert cluster.objects() == dict.fromkeys(cluster.nodes, during)

    totals = job.finish()
    assert (totals["send_qps"], totals["recv_qps"], totals["rc_qps_needed"]) == (64, 64, 240)
    assert totals["rdma_checks"] == totals["atomic_checks"] > 0
    cluster.wait_until_empty()


def test_the_last_lines_show_the_qps_used_beside_what_rc_needs(cluster):
    job = cluster.run_job("xrcm-bench", "alltoall", "--rounds", 10, ranks_per_node=3)
    rows = [tuple(re.split(r"  +", line)) for line in job.stdout.splitlines()]
    assert {("ranks", "6"), ("sent", "360"), ("received", "360"), ("lost", "0")} <= set(rows)
    assert rows[-2:] == [("QPs used", "24 (12 send, 12 receive)"), ("RC would need", "30")]


@pytest.mark.parametrize("link", ["ib", "roce"])
def test_the_job_passes_with_paths_from_librdmacm(start_cluster, link):
    AllToAll(start_cluster(2, link=link)).finish()


@pytest.mark.parametrize("link", ["ib", "roce"])
def test_the_job_passes_with_addresses_from_the_handshake(start_cluster, link):
    # A RoCE port always has an IP address, so there the rail must ask for this.
    config = "[[rail]]\nname = 'direct'\nresolve_routes = false" if link == "roce" else None
    AllToAll(start_cluster(2, link=link, no_ip=True, config=config)).finish()


def test_a_route_that_librdmacm_cannot_resolve_fails_the_job(start_cluster):
    cluster = start_cluster(2, link="roce", no_ip=True)
    job = cluster.run_job("xrcm-bench", "alltoall", "--timeout", SHORT_TIMEOUT_MS // 1000,
                          check=False)
    assert job.returncode == 1 and "no path on softhca0/1" in job.stderr


def test_slurms_variables_give_the_layout(cluster):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "n[0-1]",
            "SLURM_STEP_TASKS_PER_NODE": "2,1"}
    ranks = [cluster.spawn(node, "xrcm-bench", "alltoall", "--rounds", 5, "--json",
                           env={**step, "SLURM_PROCID": rank})
             for rank, node in enumerate(["n0", "n0", "n1"])]
    for rank in ranks:
        rank.wait(check=True)
    totals = json.loads(ranks[0].stdout)
    assert (totals["ranks"], totals["received"], totals["recv_qps"]) == (3, 45, 6)


@pytest.mark.full
def test_ten_nodes_of_sixteen_ranks(start_cluster):
    cluster = start_cluster(10)
    totals = AllToAll(cluster, ranks_per_node=16).finish()
    assert (totals["send_qps"], totals["recv_qps"]) == (1600, 1600)
    cluster.wait_until_empty()


def test_a_rank_that_cannot_take_part_says_why(cluster):
    def complaint(*flags, code=1, **env):
        rank = cluster.run("n0", "xrcm-bench", "alltoall", *flags, check=False,
                           env={"XRCM_DOMAIN": "job", **env})
        assert (rank.returncode, rank.stdout) == (code, "")
        return rank.stderr

    layout = {"XRCM_SIZE": 2, "XRCM_NODES": "n0,n1"}
    assert "XRCM_RANK is not set" in complaint()
    assert "--seconds" in complaint("--seconds", "nan", code=2)
    assert "belongs on n1" in complaint(XRCM_RANK=1, **layout)
    alone = complaint("--timeout", SHORT_TIMEOUT_MS // 1000, XRCM_RANK=0, **layout)
    assert "n1" in alone.partition("rank 0 on n0: ")[2]

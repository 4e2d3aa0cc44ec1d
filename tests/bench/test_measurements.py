"""That each measurement runs and reports what it should. No test judges a time."""

import json
import subprocess

import pytest
from harness import DEADLINE

KEYS = ["message_rate_vs_raw", "resolve_vs_grpc", "connect_vs_floor", "wireup_speedup_vs_rc",
        "wireup_vs_daemonless_xrc"]


@pytest.fixture
def simulate(tree):
    if tree.asan:
        pytest.skip("measures the optimised build")

    def simulate(*arguments):
        output = subprocess.check_output(
            [tree / "bin/xrcm-bench", *map(str, arguments), "--json"], timeout=5 * DEADLINE)
        return json.loads(output)
    return simulate


def measure(cluster, *arguments):
    return json.loads(cluster.run_job("xrcm-bench", *arguments, "--seconds", 0.1, "--json").stdout)


@pytest.mark.parametrize("size", [8, 100_000, 3_000_000])
def test_latency_and_rate_count_messages_that_the_device_carried(cluster, size):
    latency = measure(cluster, "latency", "--bytes", size)
    assert 0 < latency["min_us"] <= latency["median_us"] <= latency["p99_us"]
    rate = measure(cluster, "rate", "--bytes", size)
    assert rate["messages_per_second"] > 0
    messages = latency["round_trips"] + rate["messages"]
    assert cluster.status("n1")["delivered_bytes"] >= messages * size


def test_latency_needs_two_ranks(cluster):
    job = cluster.run_job("xrcm-bench", "latency", ranks_per_node=2, check=False)
    assert job.returncode == 1 and "needs 2 ranks, not 4" in job.stderr


def test_footprint_sees_the_librarys_threads_and_memory(cluster):
    figures = measure(cluster, "footprint")
    assert figures["threads"] > 0
    assert figures["private_kib"] > figures["private_kib_at_start"]


def test_compare_gives_each_row_a_median_within_its_spread(simulate):
    rows = simulate("compare", "--quick")
    assert list(rows) == KEYS
    for key, row in rows.items():
        assert 0 < row["spread"][0] <= row["median"] <= row["spread"][1]
        assert row.get("modelled", False) == ("without_cost_model" in row) == ("wireup" in key)


def test_wireup_counts_each_designs_qps_on_the_device(simulate):
    figures = simulate("wireup", "--nodes", 3, "--ranks-per-node", 4, "--rounds", 1)
    assert figures["xrcm_qps_per_node"] == figures["daemonless_xrc_qps_per_node"] == 2 * 4 * 3
    assert figures["xrcm_without_hint_qps_per_node"] == 2 * 4 * 3
    assert figures["rc_qps_per_node"] == 4 * 11
    assert figures["xrcm_from_open_ms"] > figures["xrcm_ms"]


def test_a_daemon_keeps_the_qps_of_simulated_peers_through_a_kill(simulate, full):
    peers = 500 if full else 10
    figures = simulate("scale", "--peers", peers)
    assert figures["receive_qps"] == figures["connections"] == peers * 128
    assert figures["resolved_queues"] == peers * 128 * 128


def test_the_library_adds_at_most_60_instructions(simulate):
    counts = simulate("instructions")
    assert 0 < counts["extra_with_1_in_16_signalled"] < counts["extra_for_post_and_poll"] <= 60

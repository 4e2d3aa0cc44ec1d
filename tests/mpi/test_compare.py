"""tools/mpi-compare beside verbs;ofi_rxm. It checks the report, and not the speed."""

import json
import os
import pathlib
import subprocess

import pytest

TOOL = pathlib.Path(__file__).parents[2] / "tools/mpi-compare"


@pytest.mark.full
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the tool needs two cores")
def test_each_ratio_is_that_of_the_sides_in_the_same_round(tree):
    report = json.loads(subprocess.check_output(
        [TOOL, "--prefix", tree.root, "--only-peer", "--cost-model", "--nodes=2",
         "--ranks-per-node=2", "--rounds=1", "--json"], timeout=600))
    figures = {key: spread["median"] for key, spread in report.items()}
    assert all(value > 0 for value in figures.values())
    for peer in ("rxm", "rxm_xrc"):
        for ratio, key in [("latency", "ping_pong_8_bytes_us"),
                           ("message_rate", "stream_8_bytes_m_per_s"),
                           ("bandwidth_64_kib", "stream_64_kib_gb_per_s"),
                           ("bandwidth_1_mib", "stream_1_mib_gb_per_s")]:
            assert figures[f"{ratio}_vs_{peer}"] == pytest.approx(
                figures[f"xrcm_{key}"] / figures[f"{peer}_{key}"])
        assert figures[f"modelled_start_up_speedup_vs_{peer}"] == pytest.approx(
            figures[f"{peer}_modelled_start_up_s"] / figures["xrcm_modelled_start_up_s"])
        assert figures[f"{peer}_modelled_start_up_s"] == pytest.approx(
            figures[f"{peer}_modelled_mpi_init_s"] + figures[f"{peer}_modelled_first_alltoall_s"],
            abs=1e-5)

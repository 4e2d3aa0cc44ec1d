"""xrcm-bench and the ring example under srun, however it places the ranks."""

import json
import re

import pytest
from harness import SHORT_TIMEOUT_MS

# srun's options, and the node that it then gives each rank.
LAYOUTS = {
    "block": ("-N2 --ntasks-per-node=2 -m block", "0011"),
    "uneven": ("-N3 -n5", "00012"),
    "cyclic": ("-N3 --ntasks-per-node=2 -m cyclic", "012012"),
    "uneven-cyclic": ("-N2 -n4 -m cyclic", "0100"),
    "plane": ("-N2 -n5 -m plane=2", "00100"),
    "arbitrary": ("-n4 -m arbitrary -w n2,n0,n2,n1", "2021"),
    "cyclic-pmix": ("-N2 --ntasks-per-node=2 -m cyclic --mpi=pmix", "0101"),
}


def srun(slurm, layout, *command):
    """Returns the ranks' output, having checked that Slurm placed them as the layout says."""
    options, nodes = LAYOUTS[layout]
    job = slurm.login("srun", *options.split(), "sh", "-c",
                      'echo "placed $SLURM_PROCID $SLURMD_NODENAME" >&2; exec "$@"', "-", *command)
    assert sorted(re.findall(r"placed (\d) n(\d)", job.stderr)) == [
        (str(rank), node) for rank, node in enumerate(nodes)]
    slurm.wait_until_empty()
    return job.stdout


@pytest.mark.parametrize("layout", LAYOUTS)
def test_alltoall_passes_with_one_qp_for_each_rank_and_node(slurm, layout):
    totals = json.loads(srun(slurm, layout, "xrcm-bench", "alltoall", "--rounds", 5, "--json"))
    ranks, nodes = len(LAYOUTS[layout][1]), len(set(LAYOUTS[layout][1]))
    assert (totals["ranks"], totals["nodes"]) == (ranks, nodes)
    assert totals["received"] == 5 * ranks * ranks
    assert totals["send_qps"] == totals["recv_qps"] == ranks * nodes


@pytest.mark.parametrize("layout", ["block", "uneven-cyclic", "arbitrary"])
def test_the_ring_example_greets_the_next_rank(slurm, layout):
    ranks = len(LAYOUTS[layout][1])
    assert sorted(srun(slurm, layout, "example_ring").splitlines()) == [
        f"rank {rank} got hello from rank {(rank - 1) % ranks}" for rank in range(ranks)]


def test_footprint_runs_in_a_cyclic_layout(slurm):
    figures = srun(slurm, "uneven-cyclic", "xrcm-bench", "footprint", "--seconds", 0.1, "--json")
    assert json.loads(figures)["ranks"] == 4


def test_latency_names_the_nodes_that_slurm_chose(slurm):
    job = slurm.login("srun", "-n2", "-m", "arbitrary", "-w", "n2,n0",
                      "xrcm-bench", "latency", "--seconds", 0.1, "--json")
    figures = json.loads(job.stdout)
    assert (figures["from"], figures["to"]) == ("n2", "n0")


def test_a_rank_that_never_starts_is_reported_with_its_node(slurm):
    job = slurm.login("srun", *LAYOUTS["uneven-cyclic"][0].split(), "sh", "-c",
                      '[ "$SLURM_PROCID" = 1 ] || exec xrcm-bench alltoall --timeout "$0"',
                      SHORT_TIMEOUT_MS // 1000, check=False)
    assert job.returncode == 1
    assert re.search(r"rank [023] on n0: cannot learn which ranks are on n1: ", job.stderr)
    slurm.wait_until_empty()

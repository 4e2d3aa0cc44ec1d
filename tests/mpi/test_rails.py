"""MPI jobs on nodes with several rails, judged by the bytes that each device carried."""

import os
import pathlib
import re
import subprocess

import pytest
from harness import wait_until

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture(scope="module")
def program(tree, worker_id):
    path = tree / f"libexec/mpi_rails_{worker_id}"
    subprocess.run(["mpicc", "-O1", "-Wall", "-Wextra", "-Werror", "-rdynamic",
                    pathlib.Path(__file__).with_name("rails.c"), "-o", path],
                   env={**os.environ, "OMPI_CC": "gcc"}, check=True)
    return path


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def launch(cluster, *command, rail=None, **how):
    env = {"FI_XRCM_YIELD": 1, **({"XRCM_RAIL": rail} if rail else {})}
    return cluster.spawn_job(*command, mpi=True, find_leaks=False, env=env, **how)


def carried(cluster):
    """By rail, over all nodes."""
    return [sum(rail) for rail in zip(*(node["rail_bytes"] for node in cluster.status().values()))]


def run(cluster, *command, **how):
    """Gives each rail's part of the job's bytes."""
    before = carried(cluster)
    launch(cluster, *command, **how).wait(check=True)
    added = [now - then for now, then in zip(carried(cluster), before)]
    return [each / sum(added) for each in added]


def rails_config(*rails):
    return "".join(f'[[rail]]\nname = "rail{n}"\ndevice = "softhca{n}"\n' for n in rails)


def only_near(rail, rails=2):
    """For local_cpus: all CPUs are near that rail, and none that exists is near the others."""
    return {each: "0-4095" if each == rail else "8191" for each in range(rails)}


class Stream:
    """A job that keeps sending until it is told to finish."""

    def __init__(self, cluster, program, **how):
        self.cluster = cluster
        self.stop_file = cluster.scratch / "stop"
        self.job = launch(cluster, program, 256 * KIB, self.stop_file, **how)
        self.job.expect("round")

    def wait_for_rails(self, *rails):
        """Until a few megabytes in a row have gone over just these, each taking a fair part."""
        def settled():
            nonlocal before
            assert self.job.returncode is None, self.job.describe()
            now = carried(self.cluster)
            added = [new - old for new, old in zip(now, before)]
            if sum(added) < 2 * MIB:
                return False
            before = now
            return all(count > sum(added) * 0.7 / len(rails) if rail in rails else count == 0
                       for rail, count in enumerate(added))
        before = carried(self.cluster)
        wait_until(settled, lambda: f"traffic on {rails}: {before} {self.job.describe()}")

    def finish(self):
        self.stop_file.touch()
        self.job.wait(check=True)
        self.cluster.wait_until_empty()


def test_a_rank_takes_the_rail_nearest_to_its_cpu(start_cluster, program):
    cpu = min(os.sched_getaffinity(0))
    cluster = start_cluster(2, rails=3, local_cpus={0: cpu + 1, 1: cpu, 2: f"{cpu + 1}-4095"})
    assert run(cluster, "taskset", "-c", cpu, program, 256 * KIB, 16) == [0, 1, 0]


def test_ranks_spread_over_rails_that_are_equally_near(start_cluster, program):
    cluster = start_cluster(2, rails=3, local_cpus={0: "8191", 1: "0-4095", 2: "0-4095"})
    parts = run(cluster, program, 256 * KIB, 16, ranks_per_node=4)
    assert parts == pytest.approx([0, 0.5, 0.5], abs=0.01)


def test_two_ranks_that_prefer_different_rails_read_on_the_receivers(start_cluster, program):
    config = {"n0": rails_config(0, 1), "n1": rails_config(1, 0)}
    cluster = start_cluster(2, rails=2, config=config)
    run(cluster, program, 256 * KIB, 16)
    # Reads count for the node that is read from, and copies would count for the other.
    assert cluster.status("n0")["rail_bytes"][1] > 16 * 256 * KIB
    assert 0 < cluster.status("n1")["rail_bytes"][0] < 16 * KIB


@pytest.mark.parametrize("setting", [full(None), "all"])
def test_nodes_whose_rails_differ_use_those_in_common(start_cluster, program, setting):
    config = {"n0": rails_config(0, 1, 2), "n1": rails_config(2), "n2": rails_config(3, 2)}
    cluster = start_cluster(3, rails=4, config=config)
    assert run(cluster, program, 256 * KIB, 16, ranks_per_node=2, rail=setting)[2] > 0.99
    cluster.wait_until_empty()


def test_xrcm_rail_names_the_rails_and_stripes_over_them(start_cluster, program):
    cluster = start_cluster(2, rails=3)
    assert run(cluster, program, 256 * KIB, 16, rail="rail1") == [0, 1, 0]
    stream = Stream(cluster, program, rail="rail2,rail0")
    stream.wait_for_rails(0, 2)
    assert cluster.objects("n0")["domains"] == 2
    stream.finish()


def test_a_bad_name_in_a_list_is_explained(start_cluster, program):
    cluster = start_cluster(2, rails=2)
    job = launch(cluster, program, 8, 1, rail="rail0,rial1")
    job.wait(check=False)
    assert job.returncode != 0
    assert 'this node has no rail "rial1"; it has "rail0", "rail1"' in job.stderr


def test_eight_rails_stripe_within_the_default_limit_on_pinned_memory(start_cluster, program):
    cluster = start_cluster(2, rails=8)
    stream = Stream(cluster, program, rail="all")
    wait_until(lambda: min(carried(cluster)) > MIB or stream.job.returncode is not None,
               lambda: f"bytes on all: {carried(cluster)}")
    assert all(node["pinned_bytes"] <= 7 * MIB for node in cluster.status().values())
    stream.finish()


FAULTS = {"port-down": "port-up", "fabric-cut": "fabric-heal", "remove-device": "add-device"}


@pytest.mark.parametrize("fault, setting", [
    ("fabric-cut", None), ("remove-device", "all"), full("fabric-cut", "all"),
    full("remove-device", None), full("port-down", None), full("port-down", "all")])
def test_traffic_leaves_a_rail_that_fails_and_returns_to_it(start_cluster, program, fault, setting):
    cluster = start_cluster(2, rails=2, local_cpus=only_near(0), in_flight=7)
    usual = (0, 1) if setting else (0,)
    stream = Stream(cluster, program, rail=setting, ranks_per_node=2)
    stream.wait_for_rails(*usual)
    cluster.fault(fault, "n1", rail=0)
    stream.wait_for_rails(1)
    cluster.fault(FAULTS[fault], "n1", rail=0)
    stream.wait_for_rails(*usual)
    stream.finish()


@pytest.mark.parametrize("fault", ["port-down", full("remove-device")])
def test_a_rail_that_is_away_at_the_start_joins_later(start_cluster, program, fault):
    cluster = start_cluster(2, rails=2, local_cpus=only_near(0))
    cluster.fault(fault, "n0", rail=0)
    stream = Stream(cluster, program)
    stream.wait_for_rails(1)
    cluster.fault(FAULTS[fault], "n0", rail=0)
    stream.wait_for_rails(0)
    stream.finish()
    assert 'going on without rail "rail0"' in stream.job.stderr


def test_an_endpoint_breaks_with_its_last_rail(start_cluster, program):
    cluster = start_cluster(2, rails=2)
    stream = Stream(cluster, program)
    cluster.fault("remove-device", "n1")
    stream.job.wait(check=False)
    assert stream.job.returncode != 0
    assert re.search(r"xrcm on \S+: (?!going on).*(removed|fatal|closed)", stream.job.stderr)

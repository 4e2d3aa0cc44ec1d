"""A receiver controls what it is sent, and no correct program deadlocks for that."""

import os
import pathlib
import subprocess

import pytest

HERE = pathlib.Path(__file__).parent


@pytest.fixture(scope="module")
def flow(tree):
    program = tree / "libexec/mpi_flow"
    subprocess.run(["/usr/bin/mpicc", "-O1", HERE / "flow.c", "-o", program],
                   env={**os.environ, "OMPI_CC": "gcc"}, check=True)

    def run(cluster, check, **env):
        job = cluster.run_job(program, check, mpi=True, find_leaks=False, env=env)
        *findings, last = job.stdout.split()
        assert last == "ok"
        return [int(word) for word in findings]
    return run


@pytest.mark.parametrize("check", ["send-flood", "isend-flood"])
def test_a_flood_of_200_mb_stays_within_the_budget_and_its_memory_goes_back(cluster, flow, check):
    peak_mib, left_mib = flow(cluster, check)
    assert peak_mib <= 64
    assert left_mib <= 12


@pytest.mark.asan
@pytest.mark.in_flight
def test_envelopes_flow_past_the_budget(cluster, flow):
    assert flow(cluster, "backwards", FI_XRCM_UNEXPECTED_BYTES=10_000) == []


def test_30000_synchronous_sends_can_be_outstanding(cluster, flow):
    assert flow(cluster, "synchronous") == []


def test_a_message_of_many_pieces_arrives_while_its_sender_computes(cluster, flow):
    assert flow(cluster, "computing") == []

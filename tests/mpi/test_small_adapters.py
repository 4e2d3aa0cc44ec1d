"""MPI on adapters that hold a quarter of the QPs that the job would use."""

import pytest

NODES, RANKS_PER_NODE = 4, 4
# A send QP and a receive QP for each rank and each other node.
QPS = 2 * RANKS_PER_NODE * (NODES - 1)


def run_alltoalls(cluster, mpi):
    program = mpi.compile("../../bench/mpi/checked_alltoall")
    # Small, eager and rendezvous messages. Without a second endpoint for windows, QPS is exact.
    mpi.spawn(cluster, program, 1, 8, 4096, 100_000, ranks_per_node=RANKS_PER_NODE,
              env={"OMPI_MCA_btl": "self"}).wait(check=True)
    cluster.wait_until_empty()
    metrics = [cluster.metrics(f"n{node}") for node in range(NODES)]
    return {name: sum(each[f"xrcm_{name}_total"] for each in metrics)
            for name in ("evictions", "qp_waits", "repairs")}


@pytest.mark.parametrize("wire", [pytest.param({}, id="at-once", marks=pytest.mark.full),
                                  pytest.param({"in_flight": 1}, id="in-flight")])
def test_alltoalls_finish_with_every_message_whole_and_in_order(start_cluster, each_mpi, wire):
    counts = run_alltoalls(start_cluster(NODES, qp_limit=QPS // 4, **wire), each_mpi)
    assert counts["evictions"] >= NODES * QPS * 3 // 8 and counts["repairs"] == 0


def test_a_job_that_just_fits_waits_for_nothing(start_cluster, each_mpi):
    counts = run_alltoalls(start_cluster(NODES, qp_limit=QPS), each_mpi)
    assert counts == {"evictions": 0, "qp_waits": 0, "repairs": 0}

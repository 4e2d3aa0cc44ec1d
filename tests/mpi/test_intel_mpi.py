"""Intel MPI runs its own benchmarks over the provider, and gets the right data in our checks."""

import re

import pytest

pytestmark = pytest.mark.full

LONG = 120


def finish(cluster, job):
    job.wait(LONG, check=True)
    assert all(node["delivered_bytes"] > 10 << 20 for node in cluster.status().values())
    cluster.wait_until_empty()
    return job.stdout


@pytest.mark.parametrize("libfabric", [{}, {"I_MPI_OFI_LIBRARY": "/usr/lib/x86_64-linux-gnu/"
                                                                 "libfabric.so.1"}],
                         ids=["its own libfabric", "Debian's"])
@pytest.mark.parametrize("suite, benchmarks", [("IMB-MPI1", 17), ("IMB-RMA", 15)])
def test_benchmarks(cluster, intel_mpi, suite, benchmarks, libfabric):
    output = finish(cluster, intel_mpi.spawn(
        cluster, suite, "-iter", 5, "-npmin", 4, "-msglog", "0:21", ranks_per_node=2,
        env={"I_MPI_DEBUG": 1, **libfabric}))
    assert "libfabric provider: xrcm" in output
    assert ("-impi" in re.search("libfabric version: .*", output)[0]) == (not libfabric)
    assert len(set(re.findall(r"# Benchmarking (\w+)", output))) >= benchmarks
    assert "All processes entering MPI_Finalize" in output


def test_point_to_point_and_collectives(cluster, intel_mpi):
    names = ["ordering", "wildcards", "flood", "probes", "modes", "collectives", "threads"]
    job = intel_mpi.spawn(cluster, intel_mpi.compile("checks"), *names, ranks_per_node=2)
    assert finish(cluster, job).splitlines() == [f"{name} ok" for name in names]

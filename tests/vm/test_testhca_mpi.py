"""Open MPI over the packaged provider on testhca, with one rank on each node."""

import os
import pathlib
import subprocess

import pytest

from guest import DEADLINE, NOBODY
from guest.nodes import SOCKETS
from steps import assert_on_libmlx5, assert_ordinary

pytestmark = pytest.mark.xdist_group("vm")

HERE = pathlib.Path(__file__).parent
MPIRUN = """mpirun --oversubscribe --bind-to none --mca oob_tcp_if_include lo --mca pml cm
            --mca mtl ofi --mca mtl_ofi_provider_include xrcm --mca btl self --mca osc sm,pt2pt
            --mca mpi_yield_when_idle 1""".split()


@pytest.fixture(scope="module")
def programs(guest):
    for source in (HERE.parent / "mpi/checks.c", HERE.parent / "mpi/memory_checks.c"):
        program = guest.share / source.stem
        subprocess.run(["/usr/bin/mpicc", "-O1", "-pthread", source, "-lfabric", "-o", program],
                       env={**os.environ, "OMPI_CC": "gcc"}, check=True)
        program.chmod(0o755)


def spawn_mpi(nodes, *command):
    first, second = (["-np", 1, "-x", f"XRCM_SOCKET={path}", *command] for path in SOCKETS.values())
    return nodes.spawn("n0", *MPIRUN, *first, ":", *second,
                       env={"HOME": "/tmp", "FI_PROVIDER": "xrcm", "FI_XRCM_YIELD": 1,
                            "FI_LOG_LEVEL": "warn"})


def test_an_mpi_program_of_an_ordinary_user_gets_the_right_data(nodes, programs):
    names = ["token", "ordering", "wildcards", "probes", "modes", "collectives", "one-sided"]
    before = nodes.delivered_bytes()
    job = spawn_mpi(nodes, "/share/checks", *names)
    # The first check waits for the end of its input.
    assert job.readline(DEADLINE) == "token is back"
    ranks = nodes.guest.run(f"pgrep --uid {NOBODY} --exact checks").split()
    assert len(ranks) == 2
    for pid in ranks:
        assert_on_libmlx5(nodes.guest, pid)
        assert_ordinary(nodes.guest, pid)

    job.wait(DEADLINE, check=True)
    assert job.stdout.splitlines()[1:] == [f"{name} ok" for name in names]
    assert all(now - then > 1 << 20 for now, then in zip(nodes.delivered_bytes(), before))


@pytest.mark.full
def test_any_memory_can_be_sent_within_the_default_memlock_limit(nodes, programs):
    names = ["largest", "all-to-all", "second-endpoint", "files", "mremap", "realloc", "madvise",
             "fork"]
    before = nodes.delivered_bytes()
    job = spawn_mpi(nodes, "/share/memory_checks", 128)
    job.wait(DEADLINE, check=True)
    assert job.stdout.splitlines() == [f"{name} ok" for name in names]
    assert "raise `ulimit -l`" in job.stderr
    assert all(now - then > 16 << 20 for now, then in zip(nodes.delivered_bytes(), before))

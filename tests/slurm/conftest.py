"""What the tests under real Slurm share, besides the fixture `slurm`."""

import os
import pathlib
import subprocess

import pytest


@pytest.fixture(scope="session")
def mpi_program(tree):
    """tests/mpi/launches.c, built with Debian's Open MPI."""
    program = tree / "libexec/launches_under_slurm"
    subprocess.run(["mpicc", pathlib.Path(__file__).parents[1] / "mpi/launches.c", "-o", program],
                   env={**os.environ, "OMPI_CC": "gcc"}, check=True)
    return program

"""What the provider's tests share."""

import os
import pathlib
import shutil
import subprocess

import pytest

HERE = pathlib.Path(__file__).parent


@pytest.fixture
def roomy_cluster(start_cluster):
    """Two nodes, for a test in which the provider pins more than `ulimit -l` allows by default."""
    return start_cluster(2, no_memlock_limit=True)


class Mpi:
    """An installed MPI. `program` is launches.c as it compiles it."""

    def __init__(self, name, tree):
        self.name, self.tree, self.prefix = name, tree, pathlib.Path("/usr")
        if name != "debian":
            if "XRCM_TEST_MPIS" not in os.environ:
                pytest.skip("needs XRCM_TEST_MPIS: see Tests in docs/mpi.md")
            self.prefix = pathlib.Path(os.environ["XRCM_TEST_MPIS"], name)

    @property
    def program(self):
        return self.compile("launches")

    def compile(self, name):
        """The path of NAME.c as a program."""
        program = self.tree / f"libexec/{pathlib.Path(name).name}_{self.name}"
        compiler, libraries = self.prefix / "bin/mpicc", []
        if self.name == "impi":  # Its runtime package has no headers, and it keeps to MPICH's ABI.
            compiler = "gcc"
            libraries = [f"-I{self.prefix.parent}/mpich/include", f"-L{self.prefix}/lib", "-lmpi"]
        if not program.exists():
            subprocess.run([compiler, "-O1", "-pthread", f"-Wl,-rpath,{self.prefix}/lib",
                            HERE / f"{name}.c", *libraries, "-o", program],
                           env={**os.environ, "OMPI_CC": "gcc", "MPICH_CC": "gcc"}, check=True)
        return program

    def spawn(self, cluster, *command, env=None, separate_hosts=False, **how):
        path = f"{self.prefix / 'bin'}:{cluster.env['PATH']}"
        if separate_hosts and self.name == "openmpi":  # The others always see them.
            # A copy, which other users can read.
            path = f"{shutil.copytree(HERE / 'separate_hosts', cluster.scratch / 'bin')}:{path}"
        return cluster.spawn_job(*command, mpi=True, find_leaks=False,
                                 env={"PATH": path, "HOME": cluster.scratch, **(env or {})}, **how)

    def launch(self, cluster, *arguments, wrapper=(), **how):
        return self.spawn(cluster, *wrapper, self.program, *arguments, **how)


def optional(*names):
    return [pytest.param(name, marks=pytest.mark.full) for name in names]


@pytest.fixture(scope="session", params=["debian", *optional("openmpi", "mpich")])
def each_mpi(request, tree):
    """Debian's Open MPI 4.1, and with --full conda-forge's Open MPI 5 and MPICH."""
    return Mpi(request.param, tree)


@pytest.fixture(scope="session", params=["debian", *optional("openmpi", "mpich", "impi")])
def every_mpi(request, tree):
    """Those of each_mpi, and Intel MPI."""
    return Mpi(request.param, tree)


@pytest.fixture(scope="session")
def debian_mpi(tree):
    return Mpi("debian", tree)


@pytest.fixture(scope="session")
def intel_mpi(tree):
    return Mpi("impi", tree)

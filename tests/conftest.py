"""Flags, markers and fixtures for every test that crosses processes.

The tests run against the tree in $XRCM_TREE, by default the one that `bazel build //tests:tree`
makes. Each cluster has a directory and ports of its own, so they can run in parallel.
"""

import os
import pathlib
import tempfile

import pytest

pytest.register_assert_rewrite("harness")

from harness import Cluster, Stubs, Tree  # noqa: E402

CLUSTERS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="full counts and the slow tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "asan: also runs on the tree built with ASan and UBSan")
    config.addinivalue_line("markers", "full: runs only with --full")
    config.addinivalue_line("markers", "root: needs root, to act as other users for instance")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("slow: runs with --full")
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """Adds the daemons' logs and the processes' standard error to the report of a failure."""
    report = (yield).get_result()
    if report.failed:
        shared = [value for value in getattr(item, "funcargs", {}).values()
                  if isinstance(value, Cluster)]
        for cluster in dict.fromkeys(item.stash.get(CLUSTERS, []) + shared):
            report.sections += cluster.log_tails()


@pytest.fixture(scope="session")
def full(pytestconfig):
    """True with --full: `kills = 100 if full else 10`."""
    return pytestconfig.getoption("--full")


@pytest.fixture(scope="session")
def tree():
    """A copy of the tree under test, which other users can read and a build cannot change."""
    default = pathlib.Path(__file__).parent.parent / "bazel-bin/tests/tree"
    source = pathlib.Path(os.environ.get("XRCM_TREE", default))
    if not (source / "bin").is_dir():
        pytest.exit(f"no tree at {source}: run `bazel build //tests:tree`, or set XRCM_TREE")
    with tempfile.TemporaryDirectory(prefix="xrcm-tree.") as copy:
        yield Tree.copy(source, pathlib.Path(copy))


@pytest.fixture(scope="session")
def stubs(tree):
    """gRPC modules generated from the installed .proto files: `stubs.client_pb2` and so on."""
    with tempfile.TemporaryDirectory(prefix="xrcm-stubs.") as directory:
        yield Stubs(tree, pathlib.Path(directory))


@pytest.fixture
def start_cluster(tree, request):
    """Starts clusters that end with the test. It takes the arguments of Cluster after the tree,
    and a subclass as `kind`."""
    def start(*args, kind=Cluster, **options):
        cluster = kind(tree, *args, **options)
        request.addfinalizer(cluster.close)
        request.node.stash.setdefault(CLUSTERS, []).append(cluster)
        return cluster
    return start


@pytest.fixture
def cluster(start_cluster):
    """Two nodes with the default options."""
    return start_cluster(2)

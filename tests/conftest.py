"""Flags, markers and fixtures for every test that crosses processes.

The tests run against the tree in $XRCM_TREE, by default the one that `bazel build //tests:tree`
makes. Each cluster has a directory and ports of its own, so they can run in parallel.
"""

import os
import pathlib
import tempfile
import zlib

import pytest

pytest.register_assert_rewrite("harness")

from harness import Cluster, Slurm, Stubs, Tree  # noqa: E402

CLUSTERS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="full counts and the slow tests")
    parser.addoption("--seed", type=int, default=0, help="varies the in-flight mode's choices")
    parser.addoption("--in-flight", action="store_true",
                     help="starts every cluster in softhca's in-flight mode, marked or not")


def pytest_configure(config):
    config.addinivalue_line("markers", "asan: also runs on the tree built with ASan and UBSan")
    config.addinivalue_line("markers", "tsan: also runs with the ranks' side built with TSan")
    config.addinivalue_line("markers", "at_once: of an in_flight test, the run in the default mode")
    config.addinivalue_line("markers", "full: runs only with --full")
    config.addinivalue_line("markers", "in_flight: also runs in softhca's in-flight mode")
    config.addinivalue_line("markers", "root: needs root, to act as other users for instance")


def pytest_generate_tests(metafunc):
    if (metafunc.definition.get_closest_marker("in_flight")
            and "start_cluster" in metafunc.fixturenames
            and not metafunc.config.getoption("--in-flight")):
        metafunc.parametrize("in_flight", [pytest.param(False, marks=pytest.mark.at_once), True],
                             ids=["at-once", "in-flight"], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests that share a Slurm cluster in one worker."""
    for item in items:
        if "shared_slurm" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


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
        if (seed := getattr(item, "funcargs", {}).get("in_flight")) is not None:
            report.sections.append(("seed", f"xrcm-sim up --in-flight {seed}, which this test "
                                            f"gets with --seed {item.config.getoption('--seed')}"))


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


@pytest.fixture(autouse=True)
def in_flight(request):
    """The seed of the test's clusters, or None if their requests take effect at once."""
    if not getattr(request, "param", request.config.getoption("--in-flight")):
        return None
    return zlib.crc32(request.node.originalname.encode(), request.config.getoption("--seed"))


@pytest.fixture
def start_cluster(tree, request, in_flight):
    """Starts clusters that end with the test. It takes the arguments of Cluster after the tree,
    and a subclass as `kind`."""
    def start(*args, kind=Cluster, **options):
        cluster = kind(tree, *args, **{"in_flight": in_flight, **options})
        request.addfinalizer(cluster.close)
        request.node.stash.setdefault(CLUSTERS, []).append(cluster)
        return cluster
    return start


@pytest.fixture
def cluster(start_cluster):
    """Two nodes with the default options."""
    return start_cluster(2)


@pytest.fixture(scope="module")
def slurm_options():
    """The arguments of Slurm after the tree. A file of tests may override this."""
    return {}


@pytest.fixture(scope="module")
def shared_slurm(tree, slurm_options):
    if reason := Slurm.why_unavailable():
        pytest.skip(reason)
    with Slurm(tree, **slurm_options) as cluster:
        yield cluster


@pytest.fixture
def slurm(shared_slurm):
    """Three idle nodes under real Slurm. The tests of one file share them."""
    yield shared_slurm
    shared_slurm.reset()

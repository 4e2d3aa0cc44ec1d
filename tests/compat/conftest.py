"""Fixtures for testing this tree against its releases.

In these tests `old` is a release's tree, and `tree` is the one under test.
"""

import pathlib
import sys

import pytest

pytest.register_assert_rewrite("mixed_cluster")

from mixed_cluster import MixedCluster  # noqa: E402
from releases import VERSIONS, NoHistory, release_tree  # noqa: E402

# One of the provider's tests runs here too.
sys.path.append(str(pathlib.Path(__file__).parents[1] / "mpi"))


@pytest.fixture(scope="session", params=VERSIONS)
def version(request):
    """A test that takes this, or `old`, runs once for each release."""
    return request.param


@pytest.fixture(scope="session")
def old(version):
    try:
        return release_tree(version)
    except NoHistory as reason:
        pytest.skip(str(reason))


@pytest.fixture
def start_mixed(start_cluster):
    """start_mixed(old, tree) has `old` on n0 and `tree` on n1. The devices must end up empty."""
    clusters = []

    def start(*installed, **options):
        clusters.append(start_cluster(installed, kind=MixedCluster, **options))
        clusters[-1].assert_daemons(*installed)
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.kill_processes()
        cluster.wait_until_empty()

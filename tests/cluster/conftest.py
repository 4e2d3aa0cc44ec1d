"""Every scenario here must leave the devices empty once its processes are gone."""

import pytest


@pytest.fixture
def start_cluster(start_cluster):
    clusters = []

    def start(*args, **options):
        clusters.append(start_cluster(*args, **options))
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.kill_processes()
        cluster.wait_until_empty()


@pytest.fixture
def node(start_cluster):
    """A cluster of one node."""
    return start_cluster(1)

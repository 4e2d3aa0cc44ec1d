import pytest

from trial_site import Site


@pytest.fixture
def site(start_cluster):
    """Two nodes without daemons."""
    return start_cluster(2, kind=Site)

"""What the provider's tests share."""

import pytest


@pytest.fixture
def roomy_cluster(start_cluster):
    """Two nodes, for a test in which the provider pins more than `ulimit -l` allows by default."""
    return start_cluster(2, no_memlock_limit=True)

import pytest

pytest.register_assert_rewrite("admin_site")

from admin_site import Site  # noqa: E402


@pytest.fixture
def start_site(start_cluster, stubs):
    """As start_cluster, for a Site."""
    return lambda *args, **options: start_cluster(stubs, *args, kind=Site, **options)


@pytest.fixture
def site(start_site):
    return start_site(2)

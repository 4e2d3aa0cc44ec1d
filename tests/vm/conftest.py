"""One guest for all of these tests. Their xdist group keeps them on one worker.

The files run in the order of their names. Those on testhca come last, since they leave its devices
and their daemons running.
"""

import pathlib
import shutil
import subprocess
import sys

import pytest

pytest.register_assert_rewrite("steps")

from guest import Guest, Nodes  # noqa: E402
from steps import DPKG  # noqa: E402

TESTS = pathlib.Path(__file__).parents[1]
# Some of the simulator's tests run here too.
sys.path.append(str(TESTS / "cluster"))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """Adds the daemons' logs and the processes' standard error to the report of a failure."""
    report = (yield).get_result()
    if report.failed and (nodes := getattr(item, "funcargs", {}).get("daemons")):
        report.sections += nodes.log_tails()


@pytest.fixture(scope="session")
def guest(tree, tmp_path_factory):
    """The test programs are on its PATH; the product is not, until a test installs it."""
    guest = Guest(tmp_path_factory.mktemp("guest"), tree.root)
    try:
        guest.wait_for_boot()
        yield guest
        guest.check_kernel_log()
    finally:
        guest.close()


@pytest.fixture(scope="session")
def rxe(guest):
    """One port with two addresses, each of which stands for one node."""
    assert "testhca" not in guest.run("rdma link"), "the tests on rxe must come before testhca's"
    guest.run("""
        ip link add eth0 type veth peer name wire
        ip address add 192.0.2.1/24 dev eth0
        ip address add 192.0.2.2/24 dev eth0
        for link in wire eth0; do ip link set $link up; done
        rdma link add rxe0 type rxe netdev eth0
        until ibv_devinfo -v | grep 192.0.2.2; do sleep 0.1; done""")
    return guest


@pytest.fixture(scope="session")
def testhca(guest):
    """The guest, with testhca0 and testhca1 as its only devices."""
    guest.run("if [[ -e /sys/class/infiniband/rxe0 ]]; then rdma link delete rxe0; fi")
    guest.load_testhca()
    yield guest
    # The module warns of any object that outlives its device.
    guest.unload_testhca()


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """The directory that tools/package wrote."""
    directory = tmp_path_factory.mktemp("packages")
    subprocess.run([TESTS.parent / "tools/package", directory, "deb"], check=True)
    return directory


@pytest.fixture(scope="session")
def installed(guest, packages):
    """The guest, with the packages installed."""
    shutil.copytree(packages, guest.share / "packages")
    guest.run(f"{DPKG} --install /share/packages/*.deb")
    return guest


@pytest.fixture(scope="session")
def daemons(installed, testhca):
    return Nodes(installed)


@pytest.fixture
def nodes(daemons):
    """Two nodes on testhca. The test must leave nothing in the kernel once its processes end."""
    before = daemons.resources()
    yield daemons
    daemons.kill_processes()
    daemons.wait_until_empty()
    daemons.guest.wait_until(lambda: daemons.resources() == before,
                             lambda: f"the kernel's counts {before}: {daemons.resources()}")
    daemons.guest.check_kernel_log()

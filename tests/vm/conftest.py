"""One guest for all of these tests. Their xdist group keeps them on one worker."""

import pathlib
import subprocess

import pytest

from guest import Guest


@pytest.fixture(scope="session")
def guest(tree, tmp_path_factory):
    """The test programs are on its PATH; the product is not, until a test installs it."""
    guest = Guest(tmp_path_factory.mktemp("guest"))
    try:
        guest.add_tree(tree)
        guest.wait_for_boot()
        yield guest
    finally:
        guest.close()


@pytest.fixture(scope="session")
def rxe(guest):
    """One port with two addresses, each of which stands for one node."""
    guest.run("""
        ip link add eth0 type veth peer name wire
        ip address add 192.0.2.1/24 dev eth0
        ip address add 192.0.2.2/24 dev eth0
        for link in lo wire eth0; do ip link set $link up; done
        rdma link add rxe0 type rxe netdev eth0
        until ibv_devinfo -v | grep 192.0.2.2; do sleep 0.1; done""")
    return guest


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """The directory that tools/package wrote."""
    directory = tmp_path_factory.mktemp("packages")
    subprocess.run([pathlib.Path(__file__).parents[2] / "tools/package", directory], check=True)
    return directory

"""The Debian packages and their units, under a real systemd. The tests share one guest, and each
leaves the service running. test_testhca_jobs.py runs jobs under them.
"""

import re

import pytest

from steps import DPKG

pytestmark = pytest.mark.xdist_group("vm")


@pytest.fixture
def node(installed):
    return installed


def show(node, name):
    return node.run(f"systemctl show --value -p {name} xrcmd.service").strip()


def journal(node):
    return node.run("journalctl --sync; journalctl -u xrcmd -o cat")


def test_installing_enables_and_starts_the_daemon_unprivileged(node):
    units = "xrcmd.service xrcmd.socket xrcmd-handover.socket"
    assert node.run(f"systemctl is-enabled {units}; systemctl is-active {units}").split() == (
        ["enabled"] * 3 + ["active"] * 3)
    pid = show(node, "MainPID")
    facts = node.run(f"stat -c %U /proc/{pid}; cat /proc/{pid}/status /proc/{pid}/limits")
    for pattern in (r"^xrcm$", r"^CapEff:\s+0+$", r"^Seccomp:\s+2$", r"locked memory\s+unlimited"):
        assert re.search(pattern, facts, re.MULTILINE), facts


def test_the_sandboxed_daemon_finds_a_real_device_and_says_it_has_no_xrc(node, rxe):
    # The daemon may have started before the device came.
    node.wait_until(lambda: "rxe0 has no XRC" in journal(node), "the daemon to name the device")
    assert "rxe0 has no XRC" in node.run("xrcctl node check", check=False)


def test_libfabric_finds_the_provider_unaided(node):
    assert "xrcm:" in node.run("fi_info --list").split()


def test_a_call_starts_the_daemon(node):
    node.run("systemctl stop xrcmd; setpriv --reuid nobody xrcctl node show")
    assert show(node, "ActiveState") == "active"


@pytest.mark.full
def test_a_bad_reload_fails_and_keeps_the_daemon(node):
    pid = show(node, "MainPID")
    node.run("""
        cp /etc/xrcm/xrcmd.toml /tmp/good.toml
        echo 'colour = 1' >>/etc/xrcm/xrcmd.toml
        if systemctl reload xrcmd; then exit 1; fi
        cp /tmp/good.toml /etc/xrcm/xrcmd.toml
        systemctl reload xrcmd""")
    assert show(node, "MainPID") == pid
    assert "colour" in journal(node)


@pytest.mark.full
def test_removal_stops_the_daemon_and_its_sockets_and_a_reinstall_starts_them(node):
    states = "systemctl show --value -p ActiveState xrcmd.service xrcmd{,-handover}.socket"
    assert node.run(f"{DPKG} --remove xrcm >/dev/null 2>&1; {states}").split() == ["inactive"] * 3
    node.run(f"{DPKG} --install /share/packages/xrcm_*.deb")
    assert node.run(states).split() == ["active"] * 3

"""xrcm-report on testhca, with daemons of its own and with the installed ones."""

import re

import pytest

from guest import DEADLINE, NOBODY
from guest.nodes import DEVICES, SOCKETS

pytestmark = pytest.mark.xdist_group("vm")

# Stands in for ssh. Each node has its own /tmp/local, and its own installed daemon.
REMOTE_SHELL = f"""#!/bin/sh
[ $1 = n0 ] || export XRCM_SOCKET={SOCKETS["n1"]}
[ $(id -u) != 0 ] || exec sh -c "$2"
exec unshare --map-current-user --keep-caps --mount sh -ec '
  mount -t tmpfs none /tmp/local
  exec setpriv --inh-caps=-all --ambient-caps=-all sh -c "$0"' "$2"
"""


def write_report(nodes, *options, uid, env=None):
    """Returns the file's text, once every step has passed."""
    guest = nodes.guest
    (guest.share / "rsh").write_text(REMOTE_SHELL)
    (guest.share / "rsh").chmod(0o755)
    report = nodes.spawn("n0", "/opt/xrcm/bin/xrcm-report", "--hosts", "n0,n1",
                         "--rsh", "/share/rsh", "--output", "/tmp/report", "--seconds", 1,
                         "--ranks-per-node", 1, "--timeout", DEADLINE, *options, uid=uid, env=env)
    status = report.wait(4 * DEADLINE)
    text = guest.run("cat /tmp/report && rm /tmp/report", check=False)
    assert status == 0, f"{report.describe()}\n{text}"
    assert f"kernel: Linux {guest.run('uname -r').strip()}" in text
    for node, device in DEVICES.items():
        firmware = guest.run(f"cat /sys/class/infiniband/{device}/fw_ver").strip()
        assert f"{device}/fw_ver: {firmware}" in text
        assert re.search(f"^ok +{node}: device show: {device}$", text, re.MULTILINE)
        assert re.search(rf"^ok +{node}: conformance: [1-9]\d* passed, 0 f", text, re.MULTILINE)
    assert "2 QPs adopted twice; the kernel's count of QPs is back where it began" in text
    assert "PRIVATE KEY" not in text
    return text


def own_daemons(guest):
    guest.run("mkdir -p /tmp/local")
    options = ["--tmpdir", "/tmp/local", "--address", "127.0.0.1"]
    for node, device in DEVICES.items():
        (guest.share / f"{node}.toml").write_text(f'[[rail]]\ndevice = "{device}"\n')
        (guest.share / f"{node}.toml").chmod(0o644)
        options += ["--config", f"{node}=/share/{node}.toml"]
    return options


@pytest.mark.full
def test_an_ordinary_user_gets_a_report_from_daemons_of_their_own(nodes):
    before = nodes.serving_pid("n0")
    text = write_report(nodes, *own_daemons(nodes.guest), uid=NOBODY)
    print(text)
    assert f"uid: {NOBODY}, ulimit -l: 8192" in text and nodes.serving_pid("n0") == before


@pytest.mark.full
def test_root_gets_a_report_that_restarts_the_installed_daemon(nodes):
    before = nodes.serving_pid("n0")
    text = write_report(nodes, "--installed", "--restart", uid=0, env={"GTEST_FILTER": "*Xrc*"})
    assert "Daemons: the installed ones" in text and nodes.serving_pid("n0") != before

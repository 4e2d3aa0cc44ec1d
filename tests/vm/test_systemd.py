"""The Debian packages and their units, under a real systemd. The tests share one guest, and each
leaves the service running. The main job comes last, since it leaves the unit on softhca.

The guest is node n0. For the main job, softhca is preloaded into the shipped unit, and a second
daemon, started by hand, plays n1.
"""

import json
import re
import shutil

import pytest

from harness.alltoall import FAULTS

pytestmark = pytest.mark.xdist_group("vm")

# The guest's dpkg knows nothing of the libraries that it borrows from the host.
DPKG = "dpkg --force-depends --no-triggers"

CONFIG = """
[peers]
nodes = "n[0-1]"
listen = "127.0.0.1:{port}"
addresses = {{ n0 = "127.0.0.1:7000", n1 = "127.0.0.1:7001" }}
"""

FAILED_START = """
    echo 'colour = 1' >>/etc/xrcm/xrcmd.toml
    if systemctl restart xrcmd; then exit 1; fi
    cp /share/n0.toml /etc/xrcm/xrcmd.toml"""


@pytest.fixture(scope="module")
def node(guest, packages):
    shutil.copytree(packages, guest.share / "packages")
    guest.run(f"ip link set lo up; {DPKG} --install /share/packages/*.deb")
    return guest


def show(node, name):
    return node.run(f"systemctl show --value -p {name} xrcmd.service").strip()


def serving_pid(node):
    facts = dict(line.split("=") for line in
                 node.run("systemctl show -p MainPID,SubState xrcmd.service").split())
    return facts["MainPID"] if facts["SubState"] == "running" else None


def journal(node):
    return node.run("journalctl --sync; journalctl -u xrcmd -o cat")


@pytest.fixture
def simulated(node):
    """Both daemons on softhca, over mutual TLS. Gives the prefix that enters their cluster."""
    (node.share / "n0.toml").write_text(CONFIG.format(port=7000))
    (node.share / "n1.toml").write_text(
        CONFIG.format(port=7001) +
        '[node]\nname = "n1"\nruntime_dir = "/run/n1"\n[metrics]\nlisten = ""\n')
    directory = node.run("""
        mkfifo /run/sim
        systemd-run -q -u fabric xrcm-sim up --nodes 2 --no-daemons -- \
          sh -c 'echo $$XRCM_SIM >/run/sim; exec sleep infinity'
        cat /run/sim""").strip()
    node.run(f"""
        xrcctl cert init --dir /root/ca
        xrcctl cert issue --dir /root/ca --out /etc/xrcm/tls --owner xrcm 'n[0-1]'
        cp /share/n0.toml /etc/xrcm/xrcmd.toml
        mkdir -p /run/systemd/system/xrcmd.service.d /run/n1
        {{
          echo [Service]
          echo BindReadOnlyPaths={directory}
          XRCM_SIM={directory} xrcm-sim on n0 -- env |
            sed -nE 's/^(LD_PRELOAD|SOFTHCA_)/Environment=&/p'
        }} >/run/systemd/system/xrcmd.service.d/softhca.conf
        systemctl daemon-reload
        systemctl restart xrcmd
        systemd-run -q -u n1 -p Type=notify -E XRCM_SIM={directory} \
          xrcm-sim on n1 -- xrcmd --config /share/n1.toml""")
    yield f"XRCM_SIM={directory}"
    print(node.run("journalctl --sync; journalctl -n 100 -o short-monotonic; cat /tmp/job.*",
                   check=False))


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


def test_the_main_job_survives_a_restart_a_sigkill_a_failed_start_and_an_upgrade(node, simulated):
    # The ranks are another user's than the daemon, and n0's use the default socket.
    (node.share / "rank").write_text("""
        if [ $XRCM_NODE = n0 ]; then unset XRCM_SOCKET; else XRCM_SOCKET=/run/n1/xrcmd.sock; fi
        echo $$ >/tmp/rank.$XRCM_RANK
        exec nice setpriv --reuid nobody --regid nogroup --clear-groups \
          xrcm-bench alltoall --seconds 3600 --pause-ms 500 --json""")
    node.run(f"""
        systemd-run -q -u job -r -E {simulated} -p LimitMEMLOCK=infinity \
          -p StandardOutput=file:/tmp/job.out -p StandardError=file:/tmp/job.err \
          xrcm-sim run --ranks-per-node 2 -- sh /share/rank""")

    def sim(verb):
        # It fails at once if the job has died.
        return json.loads(node.run(f"""
            test -d /sys/fs/cgroup/system.slice/job.service
            {simulated} xrcm-sim {verb} --json"""))

    def traffic_flows():
        before = sim("status")["n0"]["delivered_bytes"]
        node.wait_until(lambda: sim("status")["n0"]["delivered_bytes"] > before, "traffic")

    node.wait_until(lambda: [n["recv_qps"] for n in sim("objects").values()] == [4, 4], "wire-up")
    qps = node.run("xrcctl qp show --json | grep '\"qpn\"' | sort")
    socket_lives = "systemctl show -p InvocationID xrcmd{,-handover}.socket"
    sockets = node.run(socket_lives)
    for disruption in ("systemctl restart xrcmd",
                       "systemctl kill --signal KILL xrcmd",
                       FAILED_START,
                       f"{DPKG} --install /share/packages/{{xrcm,libxrcm0}}_*.deb"):
        traffic_flows()
        old = serving_pid(node)
        node.run(disruption)
        node.wait_until(lambda: serving_pid(node) not in (old, None), f"a daemon: {disruption}")
        # The very same QPs: a repair would hide a store that lost them.
        assert node.run("xrcctl qp show --json | grep '\"qpn\"' | sort") == qps
    traffic_flows()
    assert node.run(socket_lives) == sockets

    node.run("kill -USR1 $(cat /tmp/rank.0)")
    node.wait_until(lambda: "running" not in node.run("systemctl show -p SubState job"), "the end")
    assert node.run("systemctl show --value -p Result job").strip() == "success"
    totals = json.loads(node.run("cat /tmp/job.out"))
    assert totals["sent"] == totals["received"] > 0
    assert not any(totals[fault] for fault in FAULTS), totals

    def nothing_is_left():
        objects = json.loads(node.run(f"{simulated} xrcm-sim objects --json"))
        return not any(objects["n0"].values()) and show(node, "NFileDescriptorStore") == "0"
    node.wait_until(nothing_is_left, "an empty device and store")

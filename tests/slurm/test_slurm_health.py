"""The health script, as real Slurm runs it."""

import re

import pytest

from harness import wait_until


@pytest.fixture(scope="module")
def slurm_options():
    return {"nodes": 2, "health_check": True}


def wait_for_drain(slurm, node):
    """Returns the reason."""
    wait_until(lambda: slurm.node_states()[node][0] == "drained", slurm.node_states)
    return slurm.node_states()[node][1]


def run_health_script(slurm, node):
    """As slurmd does, but so that the test knows when it has ended."""
    slurm.login("env", "-i", f"SLURMD_NODENAME={node}", f"XRCM_SOCKET={slurm.socket(node)}",
                slurm.tree / "libexec/xrcm/xrcm-health", user="root")


def test_a_node_whose_port_is_down_is_drained_until_an_operator_resumes_it(slurm):
    slurm.fault("port-down", "n0")
    try:
        assert re.match("xrcctl: port: .*softhca0/1 is down", wait_for_drain(slurm, "n0"))
        assert slurm.login("srun", "hostname").stdout == "n1\n"

        slurm.login("scontrol", "update", "NodeName=n0", "State=DRAIN", "Reason=ticket 12",
                    user="root")
        run_health_script(slurm, "n0")
    finally:
        slurm.fault("port-up", "n0")
    wait_until(lambda: slurm.run("n0", "xrcctl", "node", "check", check=False).returncode == 0,
               "the port to be up")
    run_health_script(slurm, "n0")
    assert slurm.node_states()["n0"] == ("drained", "ticket 12")

    slurm.reset()
    slurm.login("srun", "-N2", "xrcm-bench", "alltoall", "--rounds", 5)


def test_a_node_whose_daemon_is_down_is_drained(slurm):
    slurm.fault("stop-daemon", "n1", close_sockets=True)
    try:
        assert wait_for_drain(slurm, "n1").startswith("xrcctl: daemon: ")
        assert slurm.node_states()["n0"][0] == "idle"
    finally:
        slurm.fault("start-daemon", "n1")

"""Plain verbs on testhca, through the real uverbs core and libmlx5, without xrcm."""

import re

import pytest

from guest import DEADLINE, NOBODY
from steps import assert_on_libmlx5, outcomes

pytestmark = pytest.mark.xdist_group("vm")


@pytest.fixture(scope="module")
def conformance(testhca):
    """What verbs_conformance printed, and what the kernel did meanwhile."""
    output = testhca.run("CONFORMANCE_DEVICE=testhca0 verbs_conformance", check=False)
    return output, testhca.run("dmesg")


def test_each_conformance_test_passes_as_on_softhca(conformance, start_cluster):
    real, _ = conformance
    cluster = start_cluster(1, no_daemons=True)
    simulated = outcomes(cluster.run("n0", "verbs_conformance", timeout=DEADLINE).stdout)
    listed = cluster.run("n0", "verbs_conformance", "--gtest_list_tests").stdout
    assert len(simulated) == len(re.findall(r"^  \w", listed, re.MULTILINE))
    assert any("Xrc" in name for name in simulated)
    assert outcomes(real) == simulated == dict.fromkeys(simulated, "OK"), real


def test_libmlx5_kills_whoever_destroys_or_resets_an_opened_handle(conformance):
    """The daemon's rotation exists for this. The kernel says where each of the two died."""
    output, kernel_log = conformance
    assert outcomes(output)["MlxXrcDeathTest.DestroyingOrResettingAnOpenedHandleCrashes"] == "OK"
    assert len(re.findall(r"verbs_conforman\[\d+\].* in libmlx5\.so", kernel_log)) >= 2, kernel_log


@pytest.mark.parametrize("command", [
    "ibv_xsrq_pingpong", "ibv_xsrq_pingpong --events", "ibv_rc_pingpong --chk",
    "ibv_rc_pingpong --chk --new_send --events", "ibv_srq_pingpong --chk"])
def test_a_stock_pingpong_crosses_the_two_devices(testhca, command):
    def start(device, *server):
        return testhca.spawn(*command.split(), "-n", 100, "-d", device, *server, uid=NOBODY)

    server = start("testhca0")
    try:
        testhca.wait_until(
            lambda: server.returncode is not None or testhca.run("ss -Hltn 'sport = :18515'"),
            "the server to listen")
        assert server.returncode is None, server.describe()
        assert_on_libmlx5(testhca, server.pid)
        client = start("testhca1", "127.0.0.1")
        for end in (client, server):
            end.wait(DEADLINE, check=True)
            assert re.search("^success|100 iters in", end.stdout, re.MULTILINE), end.describe()
            assert "invalid data" not in end.stdout
    finally:
        server.kill()


def test_a_program_sees_the_removal_of_its_device_as_on_softhca(testhca):
    output = testhca.run("""
        trap '[[ -d /sys/module/testhca ]] || insmod /root/testhca.ko' EXIT
        export CONFORMANCE_REMOVE_DEVICE='rmmod testhca'
        export CONFORMANCE_ADD_DEVICE='insmod /root/testhca.ko'
        removal_conformance""")
    assert set(outcomes(output).values()) == {"OK"}, output

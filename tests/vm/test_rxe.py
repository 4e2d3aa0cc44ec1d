"""verbs_core on a real kernel, with the real libibverbs and librdmacm.

The device is rxe, the kernel's software RoCE driver. It has RC but no XRC.
"""

import re

import pytest

from steps import outcomes

pytestmark = pytest.mark.xdist_group("vm")


def probe(rxe, options):
    """What the initiator prints. The responder is at 192.0.2.2."""
    return rxe.run(f"""
        cd $(mktemp -d)
        mkfifo there back
        probe_end responder in=there out=back transport=rc subnet=192.0.2.2/32 >/dev/null &
        probe_end initiator in=back out=there transport=rc subnet=192.0.2.1/32 {options} || true
        wait""")


def test_the_roce_v2_gid_of_the_address_is_chosen(rxe):
    table = rxe.run("ibv_devinfo -v")
    for rail, address in (("", "192.0.2.1"), ("subnet=192.0.2.2/32", "192.0.2.2")):
        index = re.search(rf"GID\[ *(\d+)\]:\s+::ffff:{address}, RoCE v2", table)[1]
        assert rxe.run(f"probe_end port transport=rc {rail}") == (
            f"port=rxe0/1 link=RoCE gid_index={index} gid={address}\n")


def test_handles(rxe):
    assert re.search(r"PASSED  \] [1-9]", rxe.run("verbs_core_test --gtest_filter='DeviceTest.*'"))


@pytest.mark.parametrize("routes", [1, 0])
def test_data_crosses_an_rc_pair_built_from_the_path(rxe, routes):
    words = probe(rxe, f"routes={routes} tclass=104").split()
    expected = {"probe=ok", f"routed={routes}", "global=1", "mtu=1024"}
    assert expected <= set(words), words


@pytest.mark.parametrize("routes, step", [(1, "resolving the address"), (0, "INIT->RTR")])
def test_an_address_that_nobody_has_names_both_gids_and_the_step(rxe, routes, step):
    output = probe(rxe, f"routes={routes} peer_ip=192.0.2.9/32")
    assert re.search(rf"error=ETIMEDOUT .*192\.0\.2\.1 -> 192\.0\.2\.9.*{step}", output), output


def test_a_device_without_xrc_is_named(rxe):
    assert "error=ENOSYS rail default: rxe0 has no XRC" in rxe.run("probe_end port", check=False)


def test_the_conformance_tests_without_xrc_give_the_same_answers_as_on_softhca(rxe, start_cluster):
    # Pinning is checked on testhca. rxe refuses all registrations after one that met a limit of 0.
    portable = "--gtest_filter=-*Xrc*:*Mlx*:Pinning.*"
    simulated = start_cluster(1, link="roce", no_daemons=True).run(
        "n0", "verbs_conformance", portable).stdout
    assert set(outcomes(simulated).values()) == {"OK"}
    real = rxe.run(f"verbs_conformance '{portable}'")
    assert outcomes(real) == outcomes(simulated)


def test_librdmacm_gives_the_same_answers_as_on_softhca(rxe, start_cluster):
    portable = "--gtest_filter=-*Xrc*"
    simulated = start_cluster(1, link="roce", no_daemons=True).run(
        "n0", "cm_conformance", portable, env={"CONFORMANCE_ADDRESS": "10.0.0.1"}).stdout
    assert set(outcomes(simulated).values()) == {"OK"}
    real = rxe.run(f"CONFORMANCE_ADDRESS=192.0.2.1 cm_conformance '{portable}'", check=False)
    assert outcomes(real) == outcomes(simulated), real

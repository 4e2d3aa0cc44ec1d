"""verbs_core on the simulated device: handles, the choice of a port, paths and the probe."""

import os
import re

import pytest

pytestmark = pytest.mark.asan


def facts(process):
    """What probe_end printed, as a dictionary. An error's sentence is under "message"."""
    process.wait()
    words, _, error = process.stdout.partition("error=")
    found = dict(word.split("=") for word in words.split())
    if error:
        found["error"], found["message"] = error.strip().split(" ", 1)
    return found


def choose(cluster, node, *rail):
    return facts(cluster.spawn(node, "probe_end", "port", *rail))


def probe(cluster, *rail, responder_rail=None):
    """Probes from n0 to n1, and returns what each end found."""
    there, back = cluster.scratch / "there", cluster.scratch / "back"
    os.mkfifo(there)
    os.mkfifo(back)
    ends = [cluster.spawn("n0", "probe_end", "initiator", f"out={there}", f"in={back}", *rail),
            cluster.spawn("n1", "probe_end", "responder", f"in={there}", f"out={back}",
                          *(rail if responder_rail is None else responder_rail))]
    return [facts(end) for end in ends]


@pytest.mark.parametrize("link", ["ib", "roce"])
def test_handles(start_cluster, link):
    cluster = start_cluster(1, link=link, no_daemons=True)
    output = cluster.run("n0", "verbs_core_test").stdout
    assert re.search(r"\[  PASSED  \] [1-9]", output)
    cluster.wait_until_empty()


@pytest.mark.parametrize("link", ["ib", "roce"])
@pytest.mark.parametrize("routes", ["1", "0"])
def test_data_crosses_a_path_with_the_smaller_mtu_and_read_depth(start_cluster, link, routes):
    cluster = start_cluster(2, link=link, no_daemons=True, mtu={"n1": 1024}, read_depth={"n0": 4})
    for end in probe(cluster, f"routes={routes}"):
        assert end.items() >= {"probe": "ok", "routed": routes, "mtu": "1024", "reads": "4",
                               "global": str(int(link == "roce"))}.items()
    assert cluster.status("n1")["delivered_bytes"] >= 8192
    cluster.wait_until_empty()


def test_infiniband_without_ip_goes_by_lid(start_cluster):
    initiator, _ = probe(start_cluster(2, no_ip=True, no_daemons=True))
    assert (initiator["probe"], initiator["routed"]) == ("ok", "0")


def test_a_rail_picks_its_device_and_gid(start_cluster):
    cluster = start_cluster(1, link="roce", rails=2, no_daemons=True)
    assert choose(cluster, "n0") == {
        "port": "softhca0/1", "link": "RoCE", "gid_index": "3", "gid": "10.0.0.1"}
    assert choose(cluster, "n0", "subnet=10.1.0.0/16")["port"] == "softhca1/1"
    assert choose(cluster, "n0", "device=softhca1")["gid"] == "10.1.0.1"
    assert choose(cluster, "n0", "subnet=fe80::/64")["gid_index"] == "1"
    cluster.fault("port-down", "n0", rail=0)
    assert choose(cluster, "n0")["port"] == "softhca1/1"


def test_a_rail_that_cannot_be_had_gives_the_cause_and_the_remedy(start_cluster):
    cluster = start_cluster(4, link="roce", no_daemons=True, no_device="n1", no_xrc="n2")
    cluster.fault("port-down", "n3")
    for node, rail, error, words in [
        ("n1", [], "ENODEV", "no RDMA device found. Check"),
        ("n2", [], "ENOSYS", "softhca0 has no XRC. Use"),
        ("n3", [], "ENETDOWN", "port softhca0/1 is down. Check"),
        ("n0", ["device=mlx5_9"], "ENODEV", "this node has softhca0"),
        ("n0", ["port=2"], "ENODEV", "softhca0 has no port 2"),
        ("n0", ["subnet=10.9.0.0/16"], "EADDRNOTAVAIL", "no RoCE v2 GID in 10.9.0.0/16. Check"),
        ("n0", ["pkey=0x1234"], "EADDRNOTAVAIL", "not in partition 0x1234. Check"),
    ]:
        found = choose(cluster, node, *rail)
        assert found["error"] == error and words in found["message"], found


@pytest.mark.parametrize("link, routes, step", [
    ("roce", "1", "resolving the address"),
    ("roce", "0", "INIT->RTR"),
    ("ib", "0", "RDMA read of 8 bytes got no answer"),
])
def test_rails_that_do_not_meet_name_both_gids_and_the_step(start_cluster, link, routes, step):
    cluster = start_cluster(2, link=link, rails=2, no_daemons=True)
    initiator, responder = probe(cluster, f"routes={routes}",
                                 responder_rail=["device=softhca1", f"routes={routes}"])
    failed = responder if initiator["error"] == "EPIPE" else initiator
    for words in (step, initiator["gid"], responder["gid"]):
        assert words in failed["message"]

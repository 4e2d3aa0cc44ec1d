"""What a user and an operator are told when a node or the fabric is not right."""

import errno
import re

import pytest

from admin_site import refused, table
from harness import Rank, Refused
from harness.rank import CONNECT


def failed_checks(site, node):
    """`node check`'s failures by name, and checks the one line that it gives to Slurm."""
    checked = site.ctl(node, "node", "check", status=1)
    failed = {row["CHECK"]: row["DETAIL"] for row in table(checked.stdout) if row["RESULT"] != "ok"}
    name, detail = next(iter(failed.items()))
    assert checked.stderr == f"xrcctl: {name}: {detail}\n"
    return failed


def job_error(site, node):
    """What the library tells a program that opens a domain there."""
    rank = site.run(node, "xrcm-bench", "alltoall", check=False, env={
        "XRCM_DOMAIN": "job", "XRCM_RANK": 0, "XRCM_SIZE": 1, "XRCM_NODES": node})
    assert rank.returncode == 1, rank.describe()
    return rank.stderr


@pytest.mark.parametrize("option, code, words", [
    ("no_xrc", errno.ENOSYS, "softhca0 has no XRC. Use an adapter that has it"),
    ("no_device", errno.ENODEV, "no RDMA device found. Check that the adapter's driver")])
def test_a_node_without_xrc_says_so_everywhere(start_site, option, code, words):
    site = start_site(2, **{option: "n1"})
    with refused(code, words):
        site.attach("n1", "job")
    assert words in job_error(site, "n1")
    assert words in failed_checks(site, "n1")["xrc"]
    assert words in site.ctl("n1", "device", "show").stdout
    assert words in site.log("n1")
    site.wait_for_metrics("n1", {'xrcm_rail_up{rail="default"}': 0})
    site.ctl("n0", "node", "check")


def test_a_port_that_is_down_is_named_until_it_comes_back(site):
    words = "port softhca0/1 is down. Check its cable"
    site.fault("port-down", "n1")
    with refused(errno.ENETDOWN, words):
        site.attach("n1", "job")
    assert words in job_error(site, "n1")
    assert words in failed_checks(site, "n1")["port"]
    step, detail = site.ping("n1", "n0", status=1)
    assert step == "local qp" and words in detail
    step, detail = site.ping("n0", "n1", status=1)
    assert step == "remote qp" and words in detail
    site.wait_for_metrics("n1", {'xrcm_rail_up{rail="default"}': 0})

    site.fault("port-up", "n1")
    site.ctl("n1", "node", "check")
    site.wait_for_metrics("n1", {'xrcm_rail_up{rail="default"}': 1})
    site.attach("n1", "job")


def test_a_daemon_that_is_not_running_is_named_with_the_remedy(site):
    site.fault("stop-daemon", "n1", close_sockets=True)
    for told in (job_error(site, "n1"), failed_checks(site, "n1")["daemon"],
                 site.ctl("n1", "qp", "show", status=1).stderr):
        assert re.search("is not running.*systemctl start xrcmd", told), told
    step, detail = site.ping("n0", "n1", status=1)
    assert step == "control" and "check that it runs" in detail


def test_node_check_finds_a_low_memlock_limit(start_site):
    site = start_site(1, wrapper=["prlimit", "--memlock=65536"])
    assert list(failed_checks(site, "n0")) == ["memlock"]


@pytest.mark.asan
@pytest.mark.parametrize("link", ["ib", "roce"])
def test_peer_ping_crosses_the_fabric_and_leaves_nothing(start_site, link):
    site = start_site(2, link=link)
    assert [(row["STEP"], row["RESULT"]) for row in site.table("n0", "peer", "ping", "n1")] == [
        ("control", "ok"), ("local qp", "ok"), ("remote qp", "ok"), ("fabric", "ok")]
    assert site.status("n1")["delivered_bytes"] >= 4096
    site.wait_until_empty()
    assert "unknown node" in site.ctl("n0", "peer", "ping", "n9", status=1).stderr
    assert "has no rail" in site.ctl("n0", "peer", "ping", "n1", "rail", "x", status=1).stderr


def gid_of(site, node):
    return site.table(node, "device", "show")[0]["GID"].removeprefix("::ffff:")


CROSSED_RAILS = {"n0": '[[rail]]\ndevice = "softhca0"', "n1": '[[rail]]\ndevice = "softhca1"'}


@pytest.mark.parametrize("link, rails", [("ib", 1), ("roce", 2)],
                         ids=["cut fabric", "crossed rails"])
def test_nodes_that_reach_each_other_only_over_tcp_are_told_both_gids(start_site, link, rails):
    site = start_site(2, link=link, rails=rails, config=CROSSED_RAILS if rails == 2 else None)
    if rails == 1:
        site.fault("fabric-cut", "n1")
    words = [*(gid_of(site, node) for node in site.nodes), "resolving the address"]

    step, detail = site.ping("n0", "n1", status=1)
    assert step == "remote qp" and all(word in detail for word in words), detail

    sender, target = Rank(site, "n0", 0), Rank(site, "n1", 1)
    sender.create_endpoint()

    def told():
        with pytest.raises(Refused) as caught:
            sender.resolve(addresses=[target.address], flags=CONNECT, timeout_ms=500)
        return all(word in caught.value.message for word in words)
    # On a loaded machine, the time may be up before the first attempt has failed.
    site.wait_until(told, "the error")


def test_a_fabric_without_ip_that_drops_packets_is_told_by_the_first_message(start_site):
    site = start_site(2, no_ip=True)
    site.fault("fabric-cut", "n1")
    gids = [gid_of(site, node) for node in site.nodes]
    step, detail = site.ping("n0", "n1", status=1)
    assert step == "fabric" and all(word in detail for word in [*gids, "RDMA read"]), detail

    sender, target = Rank(site, "n0", 0), Rank(site, "n1", 1)
    sender.create_endpoint()
    assert sender.request(sender.reach(target), text="lost")["verdict"] == "unknown"
    told = sender.event("connection lost")["message"]
    assert all(word in told for word in [*gids, "xrcctl peer ping"]), told


def test_a_gid_subnet_that_matches_no_gid_is_named(start_site):
    site = start_site(2, link="roce", config={"n1": '[[rail]]\ngid_subnet = "192.0.2.0/24"'})
    words = "softhca0/1 has no RoCE v2 GID in 192.0.2.0/24"
    assert words in job_error(site, "n1")
    assert words in failed_checks(site, "n1")["port"]
    assert words in site.ping("n0", "n1", status=1)[1]


def test_peer_ping_takes_hostlists_and_goes_on_after_a_failure(start_site):
    site = start_site(3)
    assert [(row["NODE"], row["RESULT"], row["STEP"])
            for row in site.table("n0", "peer", "ping", "n2", "n[0-2]", "rail", "default")] == [
        (node, "ok", "fabric") for node in ("n2", "n0", "n1")]
    assert list(site.json("n0", "peer", "ping", "n[1]")) == ["nodes"]
    assert list(site.json("n0", "peer", "ping", "rail", "default", "node", "n1")) == ["steps"]

    site.fault("port-down", "n1")
    nodes = site.json("n0", "peer", "ping", "n[1-20]", status=1)["nodes"]
    assert [node["node"] for node in nodes if node["ok"]] == ["n2"] and len(nodes) == 20
    assert "is down" in nodes[0]["steps"][-1]["detail"] and "unknown node" in nodes[2]["error"]
    assert site.ctl("n0", "peer", "ping", "n1,n2", status=1).stderr == (
        "xrcctl: ping failed for 1 of 2 nodes: n1\n")
    site.wait_for_objects(rc_qps=0)

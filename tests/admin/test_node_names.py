"""One file serves nodes whose lists, host names and certificates spell their names differently."""

import errno
import socket

import pytest

from certificates import issue, make_authority
from harness import Rank
from hosts import start_hosts

SHORT, FULL = ["n0", "n1"], ["n0.lab.test", "n1.lab.test"]

# The host names, [peers], each certificate's DNS name by its file, and what the daemons call the
# nodes. The launcher calls them n0 and n1 throughout.
CLUSTERS = {
    "full names in the list": (SHORT, 'nodes = "n[0-1].lab.test"', zip(SHORT, SHORT), FULL),
    "full names everywhere": (FULL, 'nodes = "n[0-1].lab.test"', zip(FULL, FULL), FULL),
    "full names in certificates": (FULL, 'nodes = "n[0-1]"', zip(FULL, FULL), SHORT),
    "capitals in the list": (SHORT, 'nodes = "N[0-1]"', zip(SHORT, SHORT), ["N0", "N1"]),
    "capitals in host names": (["N0", "N1"], 'nodes = "n[0-1]"', zip(SHORT, SHORT), SHORT),
    "other host names": (
        ["rack7.lab.test", "rack3.lab.test"], 'nodes = "n[0-1]"\nhostnames = "rack7,rack3"',
        [("rack7", "rack7.lab.test"), ("rack3", "rack3.lab.test")], SHORT),
}


@pytest.mark.parametrize("what", CLUSTERS)
def test_nodes_find_themselves_and_each_other(start_site, tree, tmp_path, what):
    hosts, peers, certificates, names = CLUSTERS[what]
    # The nodes share a network, so each listens on its own address.
    peers += '\nlisten = "{node}"'
    site = start_hosts(start_site, tree, make_authority(tmp_path / "site", "Site", 90), hosts,
                       peers, dict(certificates))
    for node, name, other in zip(site.nodes, names, reversed(site.nodes)):
        assert site.json(node, "node", "show")["node"] == name
        site.ctl(node, "node", "check")
        assert site.ping(node, other)[0] == "fabric"

    sender, target = Rank(site, "n0", 0), Rank(site, "n1", 1)
    assert target.address[0] == names[1]
    spellings = ["n1", "N1", "n1.lab.test"]
    for spelling in spellings:
        sender.send(sender.reach([spelling, *target.address[1:]]), spelling)
    assert target.texts(3) == spellings
    assert site.objects("n1")["recv_qps"] == 1
    assert [qp["peer"] for qp in site.show("n1", "qp", "node", "n0")] == [names[0]]
    stranger = ["n10", *target.address[1:]]
    assert sender.refusal("resolve", addresses=[stranger]).errno == errno.EHOSTUNREACH
    sender.disconnect(node="N1.LAB.TEST")
    site.wait_for_objects("n1", recv_qps=0)


def test_evicting_a_node_that_has_left_the_list_spares_its_namesake(start_site):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        site = start_site(2, config={"n0": f"""
            peers.nodes = "n[0-1],n1.office"
            peers.addresses."n1.office" = "127.0.0.1:{deaf.getsockname()[1]}"
        """})
        site.ping("n0", "n1.office", status=1)
    site.attach("n0", "job")
    site.attach("n1", "job").connect("n0")
    lines = site.config("n0").read_text().replace(",n1.office", "").splitlines()
    site.config("n0").write_text("\n".join(line for line in lines if "office" not in line))
    assert "reloaded" in site.reload("n0")
    assert site.json("n0", "peer", "evict", "n1.office")["receive_qps"] == 0
    site.ctl("n0", "peer", "evict", "n1.never-dialled", status=1)
    assert site.json("n0", "peer", "evict", "N1")["receive_qps"] == 1


def test_a_certificate_for_the_same_short_name_in_another_domain_is_refused(site):
    issue(site.tls, "n0", "n0.lab.test").install(site.tls, "n0")
    assert "reloaded" in site.reload("n0")
    for name in ("n1.office.test", "n1.lab.test.office.test", "*.lab.test", "n0.lab.test"):
        issue(site.tls, name).install(site.tls, "n1")
        site.fault("restart-daemon", "n1")
        assert "its certificate does not name n1" in site.ping("n0", "n1", status=1)[1], name
        assert "n0 refuses this node" in site.ping("n1", "n0", status=1)[1], name

    issue(site.tls, "N1.Lab.Test").install(site.tls, "n1")
    site.fault("restart-daemon", "n1")
    site.ping("n0", "n1")
    site.ping("n1", "n0")


@pytest.mark.parametrize("name", ["n1", "n1.lab"])
def test_a_shorter_name_is_refused_where_certificates_have_full_ones(
        start_site, tree, tmp_path, name):
    site = start_hosts(start_site, tree, make_authority(tmp_path / "site", "Site", 90), FULL,
                       'nodes = "n[0-1].lab.test"\nlisten = "{node}"',
                       dict(zip(FULL, [FULL[0], name])))
    assert "its certificate does not name n1.lab.test" in site.ping("n0", "n1", status=1)[1]


def test_a_reload_that_respells_this_node_is_refused(site):
    site.edit_config("n0", "n[0-1]", "N[0-1]")
    assert "calls this node N0, not n0; a new name needs a restart" in site.reload("n0")
    site.ping("n0", "n1")

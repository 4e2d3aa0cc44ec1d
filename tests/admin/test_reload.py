"""The configuration and the certificates, as the daemon starts and as it reloads them."""

import errno
import shutil
import socket
import ssl
import subprocess

import pytest

from admin_site import refused
from certificates import issue
from harness import AllToAll, wait_until

EXPIRY = "xrcm_certificate_expiry_timestamp_seconds"


def check_config(tree, path, text):
    path.write_bytes(text.encode())
    return subprocess.run([tree / "bin/xrcmd", "--check-config", "--config", path],
                          capture_output=True, text=True)


@pytest.mark.parametrize("start, newline", [("", "\n"), ("\ufeff", "\r\n")])
def test_check_config_names_the_line_of_each_mistake(tree, tmp_path, start, newline):
    path = tmp_path / "xrcmd.toml"
    lines = ["[peers]", 'nodes = "n[001-500],gpu[1-4]"', "[[rail]]", "sl = 3"]
    assert check_config(tree, path, start + newline.join(lines)).returncode == 0

    checked = check_config(tree, path, start + newline.join([*lines, "pkey = 0", "colour = 1"]))
    assert checked.returncode == 1
    assert f"{path}:5: rail.pkey: expected an integer from 1 to 65535, found 0" in checked.stderr
    assert f"{path}:6: rail.colour: unknown key" in checked.stderr


def test_the_shipped_file_passes_with_its_defaults_spelled_out(tree, tmp_path):
    shipped = (tree / "share/xrcm/xrcmd.toml").read_text()
    spelled_out = "\n".join(line[1:] if line[1:2].isalpha() and line[0] == "#" else line
                            for line in shipped.splitlines())
    assert "\nport = 7473" in spelled_out
    for text in (shipped, spelled_out):
        checked = check_config(tree, tmp_path / "xrcmd.toml", text)
        assert checked.returncode == 0, checked.stderr


def start_alone(site, text):
    """A daemon that is started by hand, with no more than `text` and a directory of its own."""
    (site.scratch / "alone.toml").write_text(
        f'node.runtime_dir = "run"\nmetrics.listen = ""\n{text}')
    return site.spawn("n0", "xrcmd", "--config", "alone.toml")


def test_the_defaults_serve_one_node_with_one_adapter(start_cluster):
    cluster = start_cluster(1, no_daemons=True)
    start_alone(cluster, "")
    env = f"XRCM_SOCKET={cluster.scratch}/run/xrcmd.sock"
    wait_until(lambda: cluster.run("n0", "env", env, "xrcctl", "node", check=False).returncode == 0,
               "the daemon")
    cluster.run("n0", "env", env, "xrcctl", "node", "check")
    cluster.run_job("env", env, "XRCM_NODES=" + socket.gethostname().split(".")[0],
                    "xrcm-bench", "alltoall", "--seconds", 0.1, ranks_per_node=2)


@pytest.mark.parametrize("text, words", [
    ('peers.nodes = "n[1-2]"', "peers.nodes: lacks this node, n0"),
    ('peers.nodes = "n[0-1]"\ntls.ca = "absent.crt"', "absent.crt"),
    ("limits.qps = 1", "alone.toml:5: limits.qps: unknown key")])
def test_a_daemon_does_not_start_on_settings_that_it_cannot_keep(start_cluster, text, words):
    daemon = start_alone(start_cluster(1, no_daemons=True),
                         f'node.name = "n0"\npeers.listen = "127.0.0.1"\n{text}')
    assert daemon.wait() == 1
    assert words in daemon.stderr


def test_a_rails_settings_and_the_timers_reach_the_qps(start_site):
    site = start_site(2, link="roce", rails=2, config="""
        timers = { ack_timeout = 18, retry_count = 5, rnr_retry = 6, min_rnr_timer = 3 }
        [[rail]]
        name = "fast"
        gid_subnet = "10.1.0.0/16"
        sl = 3
        traffic_class = 106
        pkey = 0xffff
        [[rail]]
        name = "slow"
        device = "softhca0"
        port = 1
    """)
    here, there = site.attach("n0", "job"), site.attach("n1", "job")
    assert here.attached["port"]["device"] == "softhca1"
    assert site.attach("n0", "job", rail="slow").attached["port"]["device"] == "softhca0"
    assert here.attached["timers"] == {"timeout": 18, "retry_cnt": 5, "rnr_retry": 6,
                                       "min_rnr_timer": 3}
    connected = here.connect("n1")
    receiver = there.call("QueryReceiveQp", qpn=connected["receive_qpn"])["attributes"]
    assert receiver["min_rnr_timer"] == 3
    for route in (connected["path"]["ah_attr"], receiver["ah_attr"]):
        assert (route["sl"], route["traffic_class"]) == (3, 106)


@pytest.mark.asan
def test_a_reload_applies_new_limits_and_a_bad_one_keeps_the_old(start_site):
    site = start_site(1, config="limits.qps_per_user = 1")
    client = site.attach("n0", "job")
    client.create_qp()
    site.edit_config("n0", "qps_per_user = 1", "qps_per_user = 2")
    site.reload("n0")
    client.create_qp()

    site.edit_config("n0", "qps_per_user = 2", "qps_per_user = 3\ncolour = 1")
    assert "limits.colour: unknown key" in site.reload("n0")
    site.config("n0").unlink()
    assert "No such file" in site.reload("n0")
    with refused(errno.EDQUOT, "limit of 2 "):
        client.create_qp()
    assert site.status("n0")["starts"] == 1
    assert sum(count for series, count in site.metrics("n0").items() if '"reload"' in series) == 2


def test_a_reload_adds_a_node(start_site):
    site = start_site(2)
    whole = site.config("n0").read_text()
    site.config("n0").write_text("\n".join(
        line for line in whole.replace("n[0-1]", "n0").splitlines() if "n1 =" not in line))
    site.fault("restart-daemon", "n0")
    assert "unknown node" in site.ctl("n0", "peer", "ping", "n1", status=1).stderr
    site.config("n0").write_text(whole)
    site.reload("n0")
    site.ping("n0", "n1")


def test_a_reload_says_what_needs_a_restart_and_leaves_that_alone(start_site):
    site = start_site(2)
    site.edit_config("n0", "plaintext = false", "plaintext = true")
    assert "restart" in site.reload("n0")
    assert site.json("n0", "node", "show")["tls"]
    site.ping("n0", "n1")


def presented_certificate(site, node):
    """What a new connection to the node's peer port is shown."""
    context = ssl.create_default_context(cafile=site.tls / "ca.crt")
    context.load_cert_chain(site.tls / "n1.crt", site.tls / "n1.key")
    context.set_alpn_protocols(["h2"])
    with socket.create_connection(site.peer_address(node).split(":")) as tcp:
        with context.wrap_socket(tcp, server_hostname=node) as tls:
            return ssl.DER_cert_to_PEM_cert(tls.getpeercert(binary_form=True))


def links(site):
    return [[line for line in site.log(node).splitlines() if "link to" in line]
            for node in site.nodes]


@pytest.mark.asan
def test_certificates_are_renewed_under_a_job_without_dropping_a_connection(site):
    job = AllToAll(site, ranks_per_node=1)
    qps = [[qp["qpn"] for qp in site.show(node, "qp")] for node in site.nodes]
    before, expiry = links(site), site.metrics("n0")[EXPIRY]
    assert all(before)

    site.ctl("n0", "cert", "issue", "--dir", site.tls, "--days", 100, "n[0-1]")
    for node in site.nodes:
        site.reload(node)
    assert presented_certificate(site, "n0") == (site.tls / "n0.crt").read_text()
    assert site.metrics("n0")[EXPIRY] < expiry
    site.ping("n0", "n1")
    assert links(site) == before
    assert [[qp["qpn"] for qp in site.show(node, "qp")] for node in site.nodes] == qps
    job.wait_for_traffic()
    job.finish()


def test_a_bad_certificate_is_not_loaded_in_place_of_a_good_one(site):
    good = (site.tls / "n0.crt").read_text()
    own = issue(site.tls, "n0")
    site.ctl("n0", "cert", "init", "--dir", "foreign")
    for words, identity in [
            ("expired", issue(site.tls, "n0", days=(-9, -1))),
            ("name", issue(site.tls, "n1")),
            ("tls.ca", issue(site.scratch / "foreign", "n0")),
            ("n0.key", own._replace(key=issue(site.tls, "n0").key)),
            ("n0.crt", own._replace(certificate=own.certificate[:200]))]:
        identity.install(site.tls, "n0")
        assert words in site.reload("n0")
        assert presented_certificate(site, "n0") == good
    site.ping("n0", "n1")


def test_node_check_fails_once_the_certificate_has_expired(start_site):
    site = start_site(1)
    issue(site.tls, "n0", days=(-9, -1)).install(site.tls, "n0")
    site.fault("restart-daemon", "n0")
    checked = site.ctl("n0", "node", "check", status=1)
    assert checked.stderr.startswith("xrcctl: certificate: ") and "expired" in checked.stderr

    site.ctl("n0", "cert", "issue", "--dir", site.tls, "n0")
    site.reload("n0")
    site.ctl("n0", "node", "check")


def test_the_authority_is_replaced_node_by_node(site):
    old, new = shutil.copytree(site.tls, site.scratch / "old"), site.scratch / "new"
    site.ctl("n0", "cert", "init", "--dir", new)

    def trust(*authorities):
        (site.tls / "ca.crt").write_text("".join((one / "ca.crt").read_text()
                                                 for one in authorities))
        for node in site.nodes:
            site.reload(node)

    def new_streams_work():
        site.fault("break-streams", "n0")
        for pair in (("n0", "n1"), ("n1", "n0")):
            wait_until(lambda: site.run(pair[0], "xrcctl", "peer", "ping", pair[1],
                                        check=False).returncode == 0, "a new stream")

    trust(old, new)
    for node in site.nodes:
        site.ctl(node, "cert", "issue", "--dir", new, "--out", site.tls, node)
        site.reload(node)
        new_streams_work()
    trust(new)
    new_streams_work()

    # A node that kept the old authority's certificate is now shut out.
    for name in ("n1.crt", "n1.key"):
        shutil.copy(old / name, site.tls)
    (site.tls / "ca.crt").write_text((old / "ca.crt").read_text() + (new / "ca.crt").read_text())
    site.fault("restart-daemon", "n1")
    assert site.ping("n1", "n0", status=1)[0] == "control"

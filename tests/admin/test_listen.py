"""The addresses to listen on: what the daemon accepts, and what `--check-config` says of them."""

import pathlib
import socket
import subprocess

import pytest

from certificates import make_authority
from hosts import private_network, start_hosts


def listening(pid):
    """The IPv4 addresses and ports that have a listener in the process's network namespace."""
    rows = [line.split() for line in pathlib.Path(f"/proc/{pid}/net/tcp").read_text().splitlines()]
    ends = [row[1].split(":") for row in rows if row[3] == "0A"]
    return {(socket.inet_ntoa(bytes.fromhex(ip)[::-1]), int(port, 16)) for ip, port in ends}


def test_an_interface_stands_for_its_addresses(start_site, tree, tmp_path):
    directory = make_authority(tmp_path / "site", "Site", 90)
    site = start_hosts(start_site, tree, directory, ["n0"], 'nodes = "n0"\nlisten = "eth0"',
                       {"n0": "n0"})
    site.ctl("n0", "node", "check")
    site.edit_config("n0", 'metrics.listen = ""', 'metrics.listen = "eth0:9000"')
    site.reload("n0")
    pid = site.daemon_pid("n0")
    expected = {("192.0.2.1", 7473), ("192.0.2.2", 7473), ("192.0.2.1", 9000)}
    # The others are the simulator's.
    site.wait_until(lambda: expected == {end for end in listening(pid) if end[1] in (7473, 9000)},
                    lambda: f"{expected} among {listening(pid)}")


def check_config(tree, directory, text, node="n0"):
    (directory / "xrcmd.toml").write_text(f'node.name = "{node}"\npeers.nodes = "n[0-1]"\n{text}')
    return subprocess.run(
        [*private_network(directory, ["n0"]), tree / "bin/xrcmd", "--check-config", "--config",
         "xrcmd.toml"], cwd=directory, capture_output=True, text=True)


@pytest.mark.parametrize("address", ["eth0", "eth0:7500", "{node}", "192.0.2.2", "0.0.0.0", "[::]"])
def test_check_config_passes_what_the_daemon_can_listen_on(tree, tmp_path, address):
    checked = check_config(tree, tmp_path, f'peers.listen = "{address}"')
    assert (checked.returncode, checked.stderr) == (0, "")


@pytest.mark.parametrize("text, words", [
    ('peers.listen = "eth9"', "peers.listen: eth9 is neither a network interface here nor a known"),
    ('peers.listen = "bare0"', "peers.listen: the interface bare0 has no IP address"),
    ('peers.listen = "192.0.2.9"', "peers.listen: 192.0.2.9 is not an address of this host"),
    ('metrics.listen = "eth0:7473"', "metrics.listen: port 7473 is also the port for peers")])
def test_check_config_refuses_the_rest_on_a_node_and_only_there(tree, tmp_path, text, words):
    checked = check_config(tree, tmp_path, text)
    assert checked.returncode == 1 and f"xrcmd.toml: {words}" in checked.stderr, checked.stderr
    elsewhere = check_config(tree, tmp_path, text, node="admin")
    assert elsewhere.returncode == 0 and words not in elsewhere.stderr


def test_an_address_for_metrics_that_the_node_lacks_is_only_a_warning(tree, tmp_path):
    checked = check_config(tree, tmp_path, 'metrics.listen = "eth9"')
    assert checked.returncode == 0
    assert "warning: xrcmd.toml: metrics.listen: eth9 is neither" in checked.stderr

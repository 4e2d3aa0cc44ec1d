"""Nodes that have host names of their own and one configuration file, as a real cluster's do."""

import shlex

from certificates import issue

# Names are looked up in the test's own hosts file and nowhere else.
PRIVATE_NETWORK = """
PATH=$PATH:/usr/sbin
mount --bind "$0/hosts" /etc/hosts
mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf
mount --bind /dev/null /etc/resolv.conf
ip -batch - <<END
link set lo up
link add eth0 type veth peer name bare0
address add 192.0.2.1/24 dev eth0
address add 192.0.2.2/24 dev eth0
link set eth0 up
END
exec "$@"
"""

# In place of xrcmd: $2 is the file that the simulator wrote, in the node's directory.
DAEMON = """#!/bin/sh -e
here=${{0%/*}}
cp "$here/xrcmd.toml" "$2"
exec unshare --uts sh -ec 'hostname "$0"; exec "$@"' "$(cat "$here/$XRCM_NODE.host")" {xrcmd} "$@"
"""


def private_network(directory, host_names=()):
    """A command prefix. Host i is 127.0.1.(i+1), also as ni and ni.lab.test. The interface eth0
    has two addresses, and bare0 has none."""
    (directory / "hosts").write_text("127.0.0.1 localhost\n" + "".join(
        f"127.0.1.{index + 1} {name} {name.split('.')[0]} n{index} n{index}.lab.test\n"
        for index, name in enumerate(host_names)))
    (directory / "nsswitch.conf").write_text("hosts: files\n")
    return ["unshare", "--map-current-user", "--keep-caps", "--net", "--mount",
            "sh", "-ec", PRIVATE_NETWORK, str(directory)]


def start_hosts(start_site, tree, directory, host_names, peers, certificates):
    """The simulator's n0, n1, ... have `host_names`. `peers` is the [peers] table. `certificates`
    gives each file's DNS name, by the file's name; `directory` holds their authority."""
    for file, name in certificates.items():
        issue(directory, name).install(directory, file)
    (directory / "xrcmd.toml").write_text(f"""
        node.runtime_dir = "run"
        metrics.listen = ""
        [tls]
        ca = "{directory}/ca.crt"
        cert = "{directory}/{{node}}.crt"
        key = "{directory}/{{node}}.key"
        [peers]
        {peers}
    """)
    for index, name in enumerate(host_names):
        (directory / f"n{index}.host").write_text(name)
    daemon = directory / "xrcmd"
    daemon.write_text(DAEMON.format(xrcmd=shlex.quote(str(tree / "bin/xrcmd"))))
    daemon.chmod(0o755)
    return start_site(len(host_names), xrcmd=daemon, wrapper=private_network(directory, host_names))

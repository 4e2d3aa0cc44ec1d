"""Debian's own verbs programs, unchanged, between two simulated nodes."""

import gzip
import os
import pathlib
import re

import pytest

from harness import Cluster, Process, wait_until

PYVERBS_TESTS = pathlib.Path("/usr/share/doc/rdma-core/tests")


class Island:
    """A cluster whose programs have a network and a /tmp of their own.

    The servers listen on every address, and leave files with fixed names in /tmp.
    """

    def __init__(self, cluster):
        self.cluster = cluster
        self.tmp = cluster.scratch / "tmp"
        kept = [path for path in (cluster.dir, cluster.tree.root) if path.is_relative_to("/tmp")]
        script = """
            ip link set lo up
            mkdir "$0"
            for path; do mkdir -p "$0${path#/tmp}"; mount --bind "$path" "$0${path#/tmp}"; done
            mount --rbind "$0" /tmp
            echo ready
            exec cat"""
        root = os.geteuid() == 0
        self.holder = Process(["unshare", "--net", "--mount", *([] if root else ["-r"]),
                               "sh", "-ec", script, self.tmp, *kept], cwd="/",
                              env={"PATH": "/usr/sbin:/usr/bin"})
        self.holder.expect("ready")
        self.enter = ["nsenter", "--target", self.holder.pid, "--net", "--mount",
                      *([] if root else ["--user", "--preserve-credentials"])]

    def listening(self):
        tables = pathlib.Path(f"/proc/{self.holder.pid}/net").glob("tcp*")
        return any(line.split()[3] == "0A"
                   for table in tables for line in table.read_text().splitlines())

    def pair(self, command):
        """Runs a server on n0 and its client on n1. Returns what the client printed."""
        for _ in range(10):
            server = self.cluster.spawn("n0", *self.enter, *command.split())
            wait_until(lambda: self.listening() or server.returncode is not None, server.describe)
            client = self.cluster.spawn("n1", *self.enter, *command.split(), "127.0.0.1")
            client.wait()
            server.wait()
            # perftest gives up when other work disturbs its measurement of the processor's clock.
            if "Correlation coefficient" not in client.stderr + server.stderr:
                break
        assert client.returncode == server.returncode == 0, client.describe() + server.describe()
        self.cluster.wait_until_empty()
        return client.stdout


@pytest.fixture(scope="module")
def islands(tree):
    made = {}

    def island(link, no_memlock_limit=False):
        key = link, no_memlock_limit
        if key not in made:
            made[key] = Island(Cluster(tree, 2, link=link, no_daemons=True,
                                       no_memlock_limit=no_memlock_limit))
        return made[key]

    yield island
    for each in made.values():
        each.holder.kill()
        each.cluster.close()


@pytest.mark.parametrize("link, lines", [
    ("ib", [r"link_layer:\s+InfiniBand", r"port_lid:\s+2"]),
    ("roce", [r"link_layer:\s+Ethernet", r"::ffff:10.0.0.2, RoCE v2"]),
])
def test_ibv_devinfo(islands, link, lines):
    output = islands(link).cluster.run("n1", "ibv_devinfo", "-v").stdout
    for line in [r"hca_id:\s+softhca0", r"\sXRC\n", "PORT_ACTIVE ", *lines]:
        assert re.search(line, output), output


@pytest.mark.parametrize("link, command, success", [
    ("ib", "ibv_xsrq_pingpong", "success"),
    ("ib", "ibv_xsrq_pingpong -e", "success"),
    ("roce", "ibv_xsrq_pingpong -g 3 -s 65536", "success"),
    ("ib", "ibv_rc_pingpong -c", "1000 iters"),
    ("ib", "ibv_rc_pingpong -e -N -n 100", "100 iters"),
    ("roce", "ibv_rc_pingpong -g 3", "1000 iters"),
    ("ib", "ibv_srq_pingpong -c", "1000 iters"),
    ("roce", "ibv_srq_pingpong -g 3 -e -n 100", "100 iters"),
])
def test_pingpong(islands, link, command, success):
    output = islands(link).pair(command)
    assert success in output and "invalid data" not in output


def perftests():
    for transport in ("XRC", "RC"):
        for verb in ("send", "write", "read", "atomic"):
            yield "ib", f"ib_{verb}_bw -c {transport}"
            # The write test spins on memory, so on busy cores each turn takes a time slice.
            yield "ib", f"ib_{verb}_lat -c {transport}" + (" -n 50" if verb == "write" else "")
    yield "roce", "ib_write_bw -c XRC -x 3 -q 4 -b -n 500"
    yield "roce", "ib_send_bw -c XRC -e -s 512"
    yield "roce", "ib_send_lat -c XRC -I 64 -s 64"
    yield "ib", "ib_read_bw -c XRC -l 4 -m 1024 -s 1048576 -n 128"
    yield "ib", "ib_atomic_bw -c XRC -A CMP_AND_SWAP"
    yield "ib", "ib_send_bw -c RC --use-srq -b -n 500"
    for command in ("ib_send_bw -c XRC -a", "ib_read_lat -c XRC -a", "ib_write_bw -c XRC -D 4"):
        yield pytest.param("ib", command, marks=pytest.mark.full)


@pytest.mark.parametrize("link, command", list(perftests()))
def test_perftest(islands, link, command):
    # With -a, it registers 16 MiB.
    output = islands(link, no_memlock_limit="-a" in command.split()).pair(command)
    assert re.search(r"#bytes +#iterations.*\n +\d+ +[1-9]\d* +\d", output), output


def pair_over_librdmacm(island, server_command, client_command):
    """The server is on n0. Nothing shows when it listens, so a rejected client tries again."""
    cluster = island.cluster
    server = cluster.spawn("n0", *island.enter, *server_command.split())
    clients = []

    def served():
        clients.append(cluster.run("n1", *island.enter, *client_command.split(), check=False))
        return clients[-1].returncode == 0 or server.returncode is not None

    wait_until(served, lambda: server.describe() + clients[-1].describe())
    server.wait()
    return server, clients[-1]


@pytest.mark.parametrize("link, server_command, client_command, success", [
    ("ib", "rping -s -a 10.0.0.1 -C 9 -V", "rping -c -a 10.0.0.1 -C 9 -V -v", "rdma-ping-8"),
    ("roce", "rping -s -q -C 9 -V", "rping -c -q -a 10.0.0.1 -C 9 -V -v", "rdma-ping-8"),
    ("ib", "ucmatose -c 20 -m", "ucmatose -s 10.0.0.1 -c 20 -m", "return status 0"),
    ("roce", "rdma_server", "rdma_client -s 10.0.0.1", "end 0"),
    ("ib", "rdma_xserver -c x", "rdma_xclient -c x -s 10.0.0.1", "end 0"),
])
def test_librdmacms_examples(islands, link, server_command, client_command, success):
    server, client = pair_over_librdmacm(islands(link), server_command, client_command)
    assert client.returncode == server.returncode == 0, client.describe() + server.describe()
    assert success in client.stdout
    islands(link).cluster.wait_until_empty()


@pytest.mark.parametrize("link, command", [
    ("ib", "ib_send_bw -R"), ("roce", "ib_read_lat -R"), ("roce", "ib_write_bw -R -q 4 -n 500")])
def test_perftest_over_librdmacm(islands, link, command):
    for _ in range(10):
        server, client = pair_over_librdmacm(islands(link), command, f"{command} 10.0.0.1")
        if "Correlation coefficient" not in client.stderr + server.stderr:
            break
    assert client.returncode == server.returncode == 0, client.describe() + server.describe()
    assert re.search(r"#bytes +#iterations.*\n +\d+ +[1-9]\d* +\d", client.stdout), client.stdout
    islands(link).cluster.wait_until_empty()


@pytest.mark.parametrize("link", ["ib", "roce"])
def test_rdma_cores_own_suite(islands, link):
    """Its six XRC tests pass, and nothing fails. It skips what the device refuses, such as ODP."""
    island = islands(link, no_memlock_limit=True)  # One of its CQs takes 128 MiB.
    suite = island.tmp / "tests"
    suite.mkdir()
    for path in PYVERBS_TESTS.glob("*.py*"):
        if not path.name.startswith(("test_mlx5", "test_efa")):
            data = path.read_bytes()
            (suite / path.name.removesuffix(".gz")).write_bytes(
                gzip.decompress(data) if path.suffix == ".gz" else data)
    report = island.cluster.run("n0", *island.enter, "/usr/bin/python3", "/tmp/tests/run_tests.py",
                                "--dev", "softhca0", "-v").stderr
    results = re.findall(r"^(test\w+) \(.*?\.\.\. (\w+)", report, re.MULTILINE | re.DOTALL)
    passed = [name for name, result in results if result == "ok"]
    assert len([name for name in passed if "xrc" in name]) == 6 and len(passed) >= 50, report
    assert ("test_odp_xrc_traffic", "skipped") in results

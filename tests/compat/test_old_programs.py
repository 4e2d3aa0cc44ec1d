"""Programs that were written for a release work with today's library and daemon."""

import json
import os
import shlex
import subprocess

import pytest


def check_ring(cluster, launcher):
    lines = cluster.run_job(*launcher.words, ranks_per_node=2).stdout.splitlines()
    assert sorted(lines) == [f"rank {rank} got hello from rank {(rank - 1) % 4}"
                             for rank in range(4)]


def check_put(cluster, launcher):
    target = cluster.spawn("n1", *launcher.words)
    cluster.run("n0", *launcher.words, "n1", "hello")
    target.wait(check=True)
    assert target.stdout == "n1 got hello\n"


@pytest.mark.parametrize("name, check", [("ring", check_ring), ("put", check_put)],
                         ids=["ring", "put"])
def test_an_old_example_runs_as_it_was_compiled(start_mixed, tree, old, name, check):
    cluster = start_mixed(tree, tree)
    launcher = cluster.launcher(old / f"libexec/example_{name}")
    check(cluster, launcher)
    launcher.assert_libraries(tree)


@pytest.mark.parametrize("source, compiler, check", [
    ("ring.cc", ["g++", "-std=c++20"], check_ring),
    ("put.c", ["cc"], check_put),
], ids=["ring", "put"])
def test_an_old_example_compiles_with_todays_headers(start_mixed, tree, old, tmp_path, source,
                                                     compiler, check):
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "xrcm"], text=True,
                                    env={**os.environ, "PKG_CONFIG_PATH": tree / "lib/pkgconfig"})
    program = tmp_path / "program"
    subprocess.run([*compiler, "-Wall", "-Werror", "-MD", old / "source/examples" / source,
                    *shlex.split(flags), "-o", program], check=True)
    [dependencies] = tmp_path.glob("*.d")
    headers = map(os.path.realpath, dependencies.read_text().split())
    assert os.path.realpath(tree / "include/xrcm/xrcm.h") in headers

    cluster = start_mixed(tree, tree)
    launcher = cluster.launcher(program)
    check(cluster, launcher)
    launcher.assert_libraries(tree)


def test_the_old_provider_works_on_todays_library(start_mixed, tree, old):
    """They are separate packages, so one can be upgraded without the other."""
    cluster = start_mixed(tree, tree)
    launcher = cluster.launcher("fi_pingpong")
    pingpong = shlex.join(["env", f"FI_PROVIDER_PATH={old / 'lib/libfabric'}", *launcher.words,
                           "-p", "xrcm", "-e", "rdm", "-m", "tagged", "-c", "-I", "3"])
    # Its server listens on a fixed port of every address, hence the network namespace.
    script = f"""
        ip link set lo up
        xrcm-sim on n1 -- {pingpong} >/dev/null &
        until ss -Hltn | grep -q .; do kill -0 $! && sleep 0.02; done
        {pingpong} 127.0.0.1
        wait $!"""
    cluster.run("n0", "unshare", "--map-root-user", "--net", "sh", "-ec", script)
    assert all(node["delivered_bytes"] > 3 << 20 for node in cluster.status().values())
    assert launcher.loaded("libxrcm-fi.so") == {(old / "lib/libfabric/libxrcm-fi.so").resolve()}
    launcher.assert_libraries(tree)


def test_either_xrcctl_operates_either_daemon(start_mixed, tree, old, version):
    cluster = start_mixed(old, tree)
    for node, peer, xrcctl in [("n0", "n1", tree / "bin/xrcctl"), ("n1", "n0", old / "bin/xrcctl")]:
        def ask(*words):
            return json.loads(cluster.run(node, xrcctl, "--json", "--timeout", 60, *words).stdout)
        assert (ask("node", "show")["version"] == version) == (node == "n0")
        assert {step["ok"] for step in ask("peer", "ping", peer)["steps"]} == {True}
        assert ask("node", "drain")["draining"]
        assert not ask("node", "resume")["draining"]

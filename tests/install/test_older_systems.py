"""The installed trees in a root that has only an older system's libraries. These tests download
Debian 11's packages and conda-forge's, and one builds xrcm again.

Debian 11 has glibc 2.31, rdma-core 33, libfabric 1.11 and systemd 247.
"""

import json
import os
import shutil
import subprocess

import pytest

from commands import HOSTS, ROOT, needed, run, shared_symbols, too_new

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("install"),
              pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")]


@pytest.fixture(scope="module")
def debian_11(tmp_path_factory):
    base = tmp_path_factory.mktemp("debian-11")
    mirror = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian",
                 "Codename: bookworm").split()[0]
    (base / "sources.list").write_text(f"deb {mirror} bullseye main\n")
    for directory in ("lists/partial", "archives/partial"):
        (base / directory).mkdir(parents=True)
    apt = ["apt-get", "-qq", *(f"-o{option}" for option in (
        f"Dir::Etc::SourceList={base}/sources.list", "Dir::Etc::SourceParts=-",
        f"Dir::Cache={base}", f"Dir::State={base}", "Dir::State::status=/dev/null",
        "Debug::NoLocking=1"))]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", "dash",
                    "libfabric-bin", "libsystemd0"], check=True)
    for archive in base.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", archive, base / "root")
    # The package's own script would make this link.
    [psm] = base.glob("root/usr/lib/libpsm1/libpsm_infinipath.so.1.*")
    shutil.copy(psm, base / "root/usr/lib/x86_64-linux-gnu/libpsm_infinipath.so.1")
    return base / "root"


def exercise(root, tree, glibc):
    def inside(*command):
        return run("bwrap", "--unshare-all", "--die-with-parent", "--bind", root, "/",
                   "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp",
                   # The loader of conda-forge's sysroot does not look in Debian's directories.
                   "--setenv", "LD_LIBRARY_PATH", "/lib/x86_64-linux-gnu:/usr/lib/x86_64-linux-gnu",
                   "--ro-bind", tree, "/opt/xrcm", *command,
                   PATH="/usr/bin:/bin:/opt/xrcm/bin", LD_BIND_NOW="1")

    assert f"version {glibc}" in inside("/lib/x86_64-linux-gnu/libc.so.6")
    assert "libfabric: 1.11" in inside("fi_info", "--version")
    assert not list(root.rglob("libstdc++.so*"))

    totals = json.loads(inside("xrcm-sim", "run", "--nodes", "2", "--ranks-per-node", "2", "--",
                               "xrcm-bench", "alltoall", "--json"))
    assert totals["sent"] == totals["received"] > 0
    on_a_node = ["xrcm-sim", "run", "--nodes", "1", "--"]
    assert "softhca0" in inside(*on_a_node, "xrcctl", "node", "check")
    assert json.loads(inside("xrcm-bench", "wireup", "--nodes", "2", "--ranks-per-node", "1",
                             "--rounds", "1", "--json"))
    # The client gives up at once if the server does not listen yet.
    pingpong = "fi_pingpong -p xrcm -e rdm -c -I 10 -S 65536"
    assert "64k" in inside(*on_a_node, "sh", "-c", f"{pingpong} & until {pingpong} 127.0.0.1; do "
                                                   "kill -0 $! || exit; done; wait $!")


def test_debians_build_runs_on_glibc_2_34(debian_11, tmp_path):
    subprocess.run(["micromamba", "create", "-qy", "-r", tmp_path / "mamba", "-p", tmp_path / "env",
                    "--override-channels", "-c", "conda-forge", "--no-deps",
                    "sysroot_linux-64=2.34"], check=True)
    root = shutil.copytree(debian_11, tmp_path / "root", symlinks=True)
    for library in tmp_path.glob("env/*/sysroot/lib64/*.so.*"):
        run("cp", "--remove-destination", library, root / "lib/x86_64-linux-gnu")
    run("cp", "--remove-destination", root / "lib/x86_64-linux-gnu/ld-linux-x86-64.so.2",
        root / "lib64")
    subprocess.run([ROOT / "tools/install", tmp_path / "tree"], check=True)
    exercise(root, tmp_path / "tree", "2.34")


def test_the_conda_build_needs_glibc_2_28_and_runs_on_debian_11(debian_11, tmp_path):
    subprocess.run([ROOT / "tools/install", "--conda", tmp_path / "tree"], check=True,
                   env={**os.environ, "LD_LIBRARY_PATH": "/a/loaded/module"})
    assert too_new(tmp_path / "tree", GLIBC=(2, 28)) == set()
    for name in ("libxrcm.so.0", "libxrcm-protobuf-c.so.0", "libfabric/libxrcm-fi.so"):
        library = tmp_path / "tree/lib" / name
        assert shared_symbols(library) == []
        assert all(HOSTS.match(other) or other.startswith("libxrcm") for other in needed(library))
    exercise(debian_11, tmp_path / "tree", "2.31")

"""The RPMs and the tarball of tools/package. tests/vm has the Debian packages."""

import json
import os
import pathlib
import re
import shutil
import subprocess

import pytest

from commands import HOSTS, ROOT, run, too_new

pytestmark = pytest.mark.xdist_group("install")

BUSYBOX = (pathlib.Path(os.environ.get("XDG_CACHE_HOME", pathlib.Path.home() / ".cache"))
           / "xrcm/unpacked/busybox-static/bin/busybox")
UNITS = "xrcmd.socket xrcmd-handover.socket xrcmd.service"


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("packages")
    subprocess.run([ROOT / "tools/package", directory, "rpm", "tar"], check=True)
    return directory


@pytest.fixture(scope="module")
def unpacked(packages, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tarball")
    run("tar", "-xf", *packages.glob("xrcm-*-linux-*.tar.gz"), cwd=directory)
    top, = directory.iterdir()
    return top.rename(directory / "any name")


class System:
    """An empty root for the real rpm, with a shell, and systemd's commands that only log."""

    def __init__(self, root, packages):
        self.root, self.rpms = root, sorted(packages.glob("*.rpm"))
        for directory in ("bin", "usr/bin", "run/systemd/system"):
            (root / directory).mkdir(parents=True)
        shutil.copy(BUSYBOX, root / "bin/sh")
        for name in ("systemctl", "systemd-sysusers"):
            (root / "bin" / name).write_text(f'#!/bin/sh\necho {name} "$@" >>/calls\n')
            (root / "bin" / name).chmod(0o755)

    def rpm(self, *arguments):
        """Returns what the packages' scripts called."""
        (self.root / "calls").write_text("")
        as_root = ["unshare", "--map-root-user"] if os.geteuid() else []
        run(*as_root, "rpm", "--root", self.root, "--dbpath", "/db", "--nodeps", *arguments)
        return (self.root / "calls").read_text().splitlines()


@pytest.fixture
def system(packages, tmp_path):
    return System(tmp_path / "root", packages)


def run_main_job(bin_directory):
    totals = json.loads(run(bin_directory / "xrcm-sim", "run", "--nodes", "2", "--ranks-per-node",
                            "1", "--", bin_directory / "xrcm-bench", "alltoall", "--json"))
    assert totals["sent"] == totals["received"] > 0


def test_the_tarball_runs_where_it_is_unpacked_and_asks_little_of_its_host(unpacked):
    assert too_new(unpacked) == set()
    run_main_job(unpacked / "bin")


def test_the_rpms_require_only_the_hosts_libraries_and_offer_only_libxrcm(packages):
    rpms = list(packages.glob("*.rpm"))
    assert sorted(run("rpm", "-qp", "--qf", "%{NAME}\n", *rpms).split()) == [
        "libxrcm", "libxrcm-devel", "libxrcm-fi", "xrcm"]
    required, provided = (set(re.findall(r"(?m)^[^(\n]+\.so[.\d]*", run("rpm", "-qp", flag, *rpms)))
                          for flag in ("--requires", "--provides"))
    assert {"libibverbs.so.1", "libfabric.so.1", "libsystemd.so.0"} <= required
    assert {name for name in required if not HOSTS.match(name)} == provided == {"libxrcm.so.0"}


def test_the_rpms_hold_the_whole_tree_and_run_from_usr(system, unpacked):
    system.rpm("--install", *system.rpms)
    usr = system.root / "usr"
    for path in unpacked.rglob("*"):
        name = str(path.relative_to(unpacked))
        assert any(place.exists() for place in (
            usr / "lib/xrcm" / name, usr / name, usr / name.replace("lib/", "lib64/", 1))), name
    assert [path for path in usr.rglob("*") if not path.exists()] == []
    assert (usr / "lib64/libfabric/libxrcm-fi.so").is_file()
    assert "ExecStart=/usr/bin/xrcmd\n" in (usr / "lib/systemd/system/xrcmd.service").read_text()
    run_main_job(usr / "bin")


def test_an_upgrade_only_restarts_the_daemon_and_a_removal_stops_it(system):
    assert system.rpm("--install", *system.rpms) == [
        "systemd-sysusers xrcm.conf", f"systemctl --quiet enable {UNITS}",
        "systemctl daemon-reload", "systemctl start xrcmd.service"]
    configuration = system.root / "etc/xrcm/xrcmd.toml"
    configuration.write_text("# edited\n")

    # This runs the scripts of both the new package and the old, as for another version.
    assert system.rpm("--reinstall", *system.rpms) == [
        "systemd-sysusers xrcm.conf", "systemctl daemon-reload",
        "systemctl try-restart xrcmd.service"]
    assert configuration.read_text() == "# edited\n"

    assert system.rpm("--erase", "xrcm", "libxrcm", "libxrcm-devel", "libxrcm-fi") == [
        f"systemctl --quiet disable {UNITS}", f"systemctl stop {UNITS}", "systemctl daemon-reload"]
    assert not (system.root / "usr/lib/xrcm").exists()


def test_in_an_image_the_units_are_enabled_and_not_started(system):
    (system.root / "run/systemd/system").rmdir()
    assert system.rpm("--install", *system.rpms) == [
        "systemd-sysusers xrcm.conf", f"systemctl --quiet enable {UNITS}"]

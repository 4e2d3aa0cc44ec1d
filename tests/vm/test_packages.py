"""What tools/package makes, seen from outside. test_systemd.py installs it."""

import json
import subprocess

import pytest

# With the guest's tests, so that the packages are made once.
pytestmark = pytest.mark.xdist_group("vm")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_there_is_a_package_for_each_part(packages):
    assert {path.name.split("_")[0] for path in packages.iterdir()} == {
        "xrcm", "libxrcm0", "libxrcm-dev", "libxrcm-fi", "xrcm-bench", "xrcm-sim"}


def test_lintian_finds_no_error(packages):
    run("lintian", "--fail-on", "error", *packages.glob("*.deb"))


def test_the_packaged_simulator_and_benchmarks_find_their_parts(packages, tmp_path):
    for package in packages.iterdir():
        run("dpkg-deb", "--extract", package, tmp_path)
    library, = tmp_path.glob("usr/lib/*/libxrcm.so")
    env = {"PATH": f"{tmp_path}/usr/bin:/usr/bin:/bin", "LD_LIBRARY_PATH": library.parent}
    totals = json.loads(run("xrcm-sim", "run", "--nodes", "2", "--ranks-per-node", "1", "--",
                            "xrcm-bench", "alltoall", "--json", env=env))
    assert totals["sent"] == totals["received"] > 0
    assert json.loads(run("xrcm-bench", "wireup", "--nodes", "2", "--ranks-per-node", "1",
                          "--rounds", "1", "--json", env=env))
    assert "provider: xrcm" in run("xrcm-sim", "run", "--nodes", "1", "--",
                                   "fi_info", "--provider", "xrcm", env=env)

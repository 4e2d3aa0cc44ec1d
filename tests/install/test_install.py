"""tools/install, and the tree that it gives."""

import json
import os
import pathlib
import re
import subprocess

import pytest

ROOT = pathlib.Path(__file__).parents[2]

# One worker, so that the tree is installed once.
pytestmark = pytest.mark.xdist_group("install")

PROGRAM = """
#include <fcntl.h>
#include <stdio.h>
#include <xrcm/xrcm.h>

int main(void) {
  struct xrcm_domain *domain;
  uint32_t qpn;
  if (xrcm_open_domain("installed", O_CREAT, NULL, &domain) || xrcm_create_rcv_qp(domain, &qpn)) {
    puts(xrcm_last_error());
    return 1;
  }
  printf("a receive QP on %s\\n", ibv_get_device_name(xrcm_context(domain)->device));
  return xrcm_close_domain(domain);
}
"""


def run(*command, cwd="/", **variables):
    """In an environment that knows nothing of the build."""
    done = subprocess.run(command, cwd=cwd, env={"PATH": "/usr/bin:/bin", **variables},
                          capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed by a relative name under a strict umask, then moved."""
    base = tmp_path_factory.mktemp("install")
    subprocess.run([ROOT / "tools/install", "first place"], cwd=base, umask=0o077, check=True)
    return (base / "first place").rename(base / "moved")


def test_the_tree_is_whole_and_readable_by_everyone(prefix):
    for name in ("bin/xrcmd", "bin/xrcctl", "bin/xrcm-sim", "bin/xrcm-bench", "lib/libxrcm.so",
                 "lib/libsofthca.so", "lib/libfabric/libxrcm-fi.so", "include/xrcm/xrcm.h",
                 "share/xrcm/proto/xrcm/v1/client.proto", "share/man/man8/xrcmd.8",
                 "lib/systemd/system/xrcmd.service"):
        assert (prefix / name).is_file(), name
    for path in prefix.rglob("*"):
        assert path.resolve().is_relative_to(prefix.resolve())
        runs = path.is_dir() or path.relative_to(prefix).parts[0] in ("bin", "libexec")
        assert path.stat().st_mode & 0o777 == (0o755 if runs else 0o644), path


def test_libraries_are_searched_for_only_in_the_trees_own_lib(prefix):
    for name in ("bin/xrcm-bench", "lib/libfabric/libxrcm-fi.so", "libexec/xrcm/xrcm-compare"):
        search = run("patchelf", "--print-rpath", prefix / name).strip()
        assert os.path.normpath(search.replace("$ORIGIN", os.path.dirname(name))) == "lib"


def test_the_moved_tree_runs_the_main_job(prefix):
    totals = json.loads(run(prefix / "bin/xrcm-sim", "run", "--nodes", "2", "--ranks-per-node", "2",
                            "--", prefix / "bin/xrcm-bench", "alltoall", "--json"))
    assert totals["ranks"] == 4
    assert totals["sent"] == totals["received"] > 0


def test_a_c_program_builds_with_pkg_config_and_runs(prefix, tmp_path):
    (tmp_path / "program.c").write_text(PROGRAM)
    run("sh", "-c", "cc -std=c99 -Wall -Werror program.c $(pkg-config --cflags --libs xrcm)",
        cwd=tmp_path, PKG_CONFIG_PATH=prefix / "lib/pkgconfig")
    assert run(prefix / "bin/xrcm-sim", "run", "--nodes", "1", "--",
               tmp_path / "a.out") == "a receive QP on softhca0\n"


def test_the_packages_version_is_the_daemons(prefix):
    version = run("pkg-config", "--modversion", "xrcm", PKG_CONFIG_PATH=prefix / "lib/pkgconfig")
    assert version.strip() in run(prefix / "bin/xrcmd", "--version").split()


def test_the_shipped_configuration_is_valid_with_its_defaults_spelt_out(prefix, tmp_path):
    shipped = prefix / "share/xrcm/xrcmd.toml"
    text, keys = re.subn(r"^#(?=\w+ = )", "", shipped.read_text(), flags=re.MULTILINE)
    assert keys > 0
    (tmp_path / "xrcmd.toml").write_text(text)
    for path in (shipped, tmp_path / "xrcmd.toml"):
        run(prefix / "bin/xrcmd", "--config", path, "--check-config")


def test_systemd_accepts_the_units_and_rates_the_sandbox_at_3_or_better(prefix, tmp_path):
    units = prefix / "lib/systemd/system"
    # systemd looks for a bare command only in the system's own directories.
    for unit in units.iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("=xrcmd\n", "=/bin/true\n")
                                          .replace("=xrcmd --", "=/bin/true --"))
    run("systemd-analyze", "verify", "--man=no", "--recursive-errors=no", *tmp_path.iterdir())
    report = run("systemd-analyze", "security", "--offline=true", units / "xrcmd.service")
    assert float(re.search(r"Overall exposure level.*: ([\d.]+)", report)[1]) <= 3.0


def test_the_daemon_is_told_the_true_size_of_its_store(prefix):
    unit = (prefix / "lib/systemd/system/xrcmd.service").read_text()
    size, told = re.findall(r"^(?:FileDescriptorStoreMax|Environment=FDSTORE)=(\d+)", unit, re.M)
    assert size == told


def test_a_prefix_that_cannot_be_written_is_refused():
    done = subprocess.run([ROOT / "tools/install", f"{os.devnull}/xrcm"], capture_output=True)
    assert done.returncode == 1 and b"cannot write to /dev/null/xrcm" in done.stderr

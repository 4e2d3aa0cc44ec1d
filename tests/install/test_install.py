"""tools/install, and the tree that it gives."""

import json
import os
import re
import subprocess

import pytest

from commands import ROOT, elf_files, needed, run, shared_symbols, too_new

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
    for path in elf_files(prefix):
        name = path.relative_to(prefix)
        search = run("patchelf", "--print-rpath", path).replace("$ORIGIN", str(name.parent))
        places = [os.path.normpath(place) for place in search.strip().split(":") if place]
        if name.parts[0] != "lib":
            assert places == ["lib/xrcm", "lib"], name
        else:
            assert places == (["lib"] if name.name == "libxrcm-fi.so" else []), name


def test_the_tree_asks_only_for_what_rocky_9_and_ubuntu_22_04_have(prefix):
    assert too_new(prefix) == set()


def test_the_trees_libraries_win_over_those_of_a_loaded_module(prefix):
    listing = run("ldd", prefix / "bin/xrcmd", LD_LIBRARY_PATH="/usr/lib/x86_64-linux-gnu")
    loaded = dict(re.findall(r"(\S+) => (\S+)", listing))
    brought = {path.name for path in (prefix / "lib/xrcm").iterdir()} & set(loaded)
    assert "libstdc++.so.6" in brought
    assert [name for name in brought if not loaded[name].startswith(str(prefix))] == []


@pytest.mark.parametrize("name, others", [
    ("libxrcm.so.0", {"ibverbs"}),
    ("libfabric/libxrcm-fi.so", {"xrcm", "ibverbs", "fabric"}),
    ("libsofthca.so", set()),
])
def test_what_a_rank_loads_brings_no_library_that_can_clash(prefix, name, others):
    path = prefix / "lib" / name
    libraries = {name[3:].split(".")[0] for name in needed(path) if name.startswith("lib")}
    assert libraries - {"c", "m", "gcc_s"} == others
    assert shared_symbols(path) == []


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


def test_cmake_finds_the_moved_tree_and_refuses_a_later_version(prefix, tmp_path):
    (tmp_path / "program.c").write_text(PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.16)
        project(program C)
        find_package(xrcm 99 QUIET)
        if(xrcm_FOUND)
          message(FATAL_ERROR "took ${xrcm_VERSION} for 99")
        endif()
        find_package(xrcm 0.1 REQUIRED)
        find_package(xrcm REQUIRED)
        add_executable(program program.c)
        target_link_libraries(program xrcm::xrcm)""")
    run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert run(prefix / "bin/xrcm-sim", "run", "--nodes", "1", "--",
               tmp_path / "build/program") == "a receive QP on softhca0\n"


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


def test_every_symbol_of_every_program_is_found(prefix):
    programs = [path for path in elf_files(prefix) if "lib" not in path.relative_to(prefix).parts]
    assert len(programs) >= 5
    assert [line for path in programs for line in run("ldd", "-r", path).splitlines()
            if "undefined" in line or "not found" in line] == []

"""tools/setup, tools/install and tools/package name the cause of a refusal, and change nothing."""

import os
import subprocess

import pytest

from commands import ROOT


def refusal(directory, *command):
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=60,
                          env={"PATH": "/usr/bin:/bin", "HOME": directory,
                               "MAMBA_EXE": directory / "no-micromamba"})
    assert done.returncode != 0 and list(directory.iterdir()) == []
    return done.stderr


@pytest.mark.parametrize("command, cause", [
    ("setup build colour", 'no group "colour"'),
    ("install", "give one PREFIX"),
    ("install a b", "give one PREFIX"),
    ("install --cond a", "no option --cond"),
    ("install --conda a", "micromamba is not on PATH"),
    ("package", "give a DIR"),
    ("package out rpm zip", 'no format "zip"'),
    ("package --conda out deb", "--conda cannot make them"),
    ("package --conda out", "micromamba is not on PATH"),
    ("package /dev/null/out", "cannot write to /dev/null/out"),
])
def test_bad_input(tmp_path, command, cause):
    tool, *arguments = command.split()
    assert cause in refusal(tmp_path, ROOT / "tools" / tool, *arguments)


def test_on_another_system_setup_lists_the_packages_and_points_to_conda(tmp_path):
    release = tmp_path / "os-release"
    release.write_text('ID="rocky"\nVERSION_ID="9.4"\n')
    (tmp_path / "home").mkdir()
    rocky = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", release,
             os.path.realpath("/etc/os-release")]
    message = refusal(tmp_path / "home", *rocky, ROOT / "tools/install", "prefix")
    for words in ("not Debian 12", "libgrpc++-dev", "install --conda", "XRCM_HAVE_PACKAGES=1"):
        assert words in message
    subprocess.run([*rocky, "env", "XRCM_HAVE_PACKAGES=1", ROOT / "tools/setup", "build"],
                   check=True)

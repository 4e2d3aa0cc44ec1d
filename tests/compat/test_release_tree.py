"""tools/release-tree, where it cannot build."""

import os
import shutil
import subprocess

from releases import NO_HISTORY, ROOT


def test_a_tarball_is_told_that_it_lacks_the_history(tmp_path):
    (tmp_path / "tools").mkdir()
    for name in ("release-tree", "releases.txt"):
        shutil.copy(ROOT / "tools" / name, tmp_path / "tools")
    done = subprocess.run([tmp_path / "tools/release-tree"], capture_output=True, text=True,
                          env={**os.environ, "XDG_CACHE_HOME": tmp_path / "cache"})
    assert done.returncode == NO_HISTORY and "git history lacks release" in done.stderr
    assert not (tmp_path / "cache").exists()


def test_an_unknown_release_is_refused():
    done = subprocess.run([ROOT / "tools/release-tree", "0.0.7"], capture_output=True, text=True)
    assert done.returncode == 2 and "has no release 0.0.7" in done.stderr

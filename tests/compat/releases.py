"""The releases in tools/releases.txt, and their trees."""

import pathlib
import re
import subprocess

from harness import Tree

ROOT = pathlib.Path(__file__).parents[2]
VERSIONS = re.findall(r"(?m)^\d\S*", (ROOT / "tools/releases.txt").read_text())
NO_HISTORY = 3  # The exit status of tools/release-tree.


class NoHistory(Exception):
    """The release cannot be built, because git history lacks its commit."""


def release_tree(version, *flags):
    """The release's installed tree. The first call on a machine builds it."""
    done = subprocess.run([ROOT / "tools/release-tree", *flags, version],
                          capture_output=True, text=True)
    if done.returncode == NO_HISTORY:
        raise NoHistory(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    return Tree(pathlib.Path(done.stdout.strip()))

"""A release's own tests of the library and of xrcctl pass with today's binaries in their place."""

import os
import shutil
import subprocess
import sys

import pytest

from harness import Tree

pytestmark = pytest.mark.full

LIBRARY = "lib/libxrcm.so.0"
OF_THE_LIBRARY = ["cluster/test_contract.py", "cluster/test_connections.py",
                  "cluster/test_verdicts.py"]

# Tests that a release's daemon fails with any library, because softhca has since become stricter.
FAULTS_OF_OLD_DAEMONS = {
    # It passes undefined mask bits on to the device, which now refuses them with EOPNOTSUPP.
    "0.1.0": ["cluster/test_contract.py::test_modify_needs_exactly_the_masks_of_the_state_table"],
}


@pytest.mark.parametrize("old_files, tests", [
    pytest.param([], [*OF_THE_LIBRARY, "admin/test_xrcctl.py"], id="all-new"),
    pytest.param([LIBRARY], OF_THE_LIBRARY, id="old-library"),
    pytest.param(["bin/xrcmd"], OF_THE_LIBRARY, id="old-daemon"),
])
def test_the_releases_own_tests_pass(tree, old, version, tmp_path, old_files, tests):
    mixed = Tree.copy(tree, tmp_path / "tree")
    for name in ["libexec/test_rank", *old_files]:
        (mixed / name).unlink()
        shutil.copy(old / name, mixed / name)
    if "bin/xrcmd" in old_files:
        tests = tests + [f"--deselect={test}" for test in FAULTS_OF_OLD_DAEMONS.get(version, [])]
    # They run from a copy, so that Python writes nothing into the cache of releases.
    source = shutil.copytree(old / "source/tests", tmp_path / "tests")
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", *tests], cwd=source,
                          env={**env, "XRCM_TREE": mixed}, capture_output=True, text=True,
                          timeout=1800)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr

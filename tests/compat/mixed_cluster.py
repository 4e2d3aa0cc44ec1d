"""A simulated cluster whose nodes have different releases installed."""

import pathlib
import re
import shutil
import tempfile

from harness import Cluster


class MixedCluster(Cluster):
    """Node i runs the daemon of the tree `installed[i]`. The simulator and the device are today's.

    A node's installation is a symbolic link, named for the node, to a tree. xrcm-sim starts a
    script in place of xrcmd, and the script follows the link of the node that it finds itself on.
    """

    def __init__(self, tree, installed, **options):
        self._links = pathlib.Path(tempfile.mkdtemp(prefix="xrcm-installed."))
        self._traces = 0
        for index, installation in enumerate(installed):
            (self._links / f"n{index}").symlink_to(installation)
        script = self._links / "xrcmd"
        script.write_text(f'#!/bin/sh\nexec "{self._links}/$XRCM_NODE/bin/xrcmd" "$@"\n')
        script.chmod(0o755)
        try:
            super().__init__(tree, len(installed), xrcmd=script, **options)
        except BaseException:
            shutil.rmtree(self._links)
            raise

    def install(self, node, tree, fault="restart-daemon"):
        """Replaces a node's files and restarts its daemon, as a package does."""
        # A rename, so that a process that starts meanwhile finds one tree or the other.
        (self._links / "next").symlink_to(tree)
        (self._links / "next").replace(self._links / node)
        self.fault(fault, node)

    def assert_daemons(self, *trees):
        """Checks by /proc that node i runs the xrcmd of trees[i]."""
        running = [pathlib.Path(f"/proc/{node['daemon_pid']}/exe").resolve()
                   for node in self.status().values()]
        assert running == [(tree / "bin/xrcmd").resolve() for tree in trees]

    def launcher(self, program, library=None):
        """Starts a program with the libxrcm of the tree `library`, or else with its node's."""
        self._traces += 1
        return Launcher(program, library or f"{self._links}/$XRCM_NODE",
                        self.scratch / f"loader{self._traces}")

    def close(self):
        try:
            super().close()
        finally:
            shutil.rmtree(self._links, ignore_errors=True)


class Launcher:
    """`words` start the program. The dynamic loader binds all its symbols at once, so that a
    missing one fails even if it is never called, and records in `traces` what it loads."""

    def __init__(self, program, prefix, traces):
        traces.mkdir()
        self._traces = traces
        self.words = ("sh", "-c", f'LD_LIBRARY_PATH="$(realpath "{prefix}/lib")" LD_BIND_NOW=1 '
                      f'LD_DEBUG=libs LD_DEBUG_OUTPUT="{traces}/trace" exec "$0" "$@"', program)

    def loaded(self, name):
        """The paths from which its processes loaded the shared library `name`."""
        text = "".join(trace.read_text() for trace in self._traces.iterdir())
        paths = re.findall(rf"(?m)calling init: (.*/{re.escape(name)})$", text)
        return {pathlib.Path(path).resolve() for path in paths}

    def assert_libraries(self, *trees):
        """Checks that its processes loaded the libxrcm of each of these trees, and no other."""
        assert self.loaded("libxrcm.so.0") == {(tree / "lib/libxrcm.so.0").resolve()
                                               for tree in trees}

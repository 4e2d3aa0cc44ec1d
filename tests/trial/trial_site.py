"""A simulated cluster whose nodes xrcm-trial and xrcm-report reach with a stand-in for ssh."""

import contextlib
import os
import pathlib
import shutil

from harness import Cluster, Process, wait_until

HERE = pathlib.Path(__file__).parent
# Root runs the commands as an ordinary user.
UID = 2001 if os.geteuid() == 0 else None
# Such as a Python 3.9, the oldest that the commands support.
PYTHON = os.environ.get("XRCM_TEST_PYTHON")

LONG_JOB = ["--ranks-per-node", 1, "--", "xrcm-bench", "alltoall", "--seconds", 600,
            "--pause-ms", 10]
WAITING_JOB = ["--", "sh", "-c", 'echo "$XRCM_SOCKET"; exec cat']


def processes_naming(text):
    """The command lines that hold this text, by pid."""
    found = {}
    for path in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if str(text) in (line := path.read_text(errors="replace").replace("\0", " ")):
                found[int(path.parent.name)] = line
    return found


def parent_of(pid):
    return int(pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


class Site(Cluster):
    def __init__(self, tree, nodes=2, *, no_daemons=True, **options):
        super().__init__(tree, nodes, no_daemons=no_daemons, **options)
        self.rsh = shutil.copy(HERE / "rsh", self.scratch)
        self.tmp = self.scratch / "tmp"
        for name in ["tmp", *self.nodes, *(f"{node}.session" for node in self.nodes)]:
            (self.scratch / name).mkdir()
            (self.scratch / name).chmod(0o1777)

    def start(self, program, *arguments, env=None, uid=UID, under=()):
        """On a host that is none of the nodes. A later option overrides those given here.

        `under` is a command that runs the rest."""
        user = {} if uid is None else {"user": uid, "group": uid, "extra_groups": []}
        address = [] if "--installed" in arguments else ["--address", "127.0.0.1"]
        process = Process(
            [*under, *([PYTHON, "-I"] if PYTHON else []), self.tree / "bin" / program, "--hosts",
             ",".join(self.nodes), "--rsh", self.rsh, "--tmpdir", self.tmp, *address, *arguments],
            env={"PATH": self.env["PATH"], "XRCM_SIM": str(self.dir), "HOME": str(self.scratch),
                 "TEST_SITE": str(self.scratch), **(env or {})},
            cwd=self.scratch, start_new_session=True, **user)
        self._processes.append(process)
        return process

    def trial(self, *arguments, status=0, **how):
        process = self.start("xrcm-trial", *arguments, **how)
        assert process.wait() == status, process.describe()
        return process

    def start_long_job(self, **how):
        trial = self.start("xrcm-trial", *LONG_JOB, **how)
        wait_until(lambda: "have connected" in trial.stderr or trial.returncode is not None,
                   "the job")
        assert trial.returncode is None, trial.describe()
        return trial

    def on_login(self, node, script):
        (self.scratch / f"{node}.login").write_text(script)

    def files(self, node):
        return list((self.scratch / node).iterdir())

    def pids(self, node, kind):
        """Those of the node's "daemon", "agent" or "keeper" processes."""
        if kind != "daemon":
            # A child of the agent has the same command line until it runs its own program.
            parents = {}
            for pid in processes_naming(f"--agent {node} {self.tmp}/"):
                with contextlib.suppress(OSError):
                    parents[pid] = parent_of(pid)
            keepers = [pid for pid, parent in parents.items() if parent not in parents]
            agents = [pid for pid, parent in parents.items() if parent in keepers]
            return keepers if kind == "keeper" else agents
        return [pid for pid in processes_naming(f"xrcmd --config {self.tmp}/")
                if f"XRCM_NODE={node}\0" in pathlib.Path(f"/proc/{pid}/environ").read_text()]

    def leftovers(self):
        return [*processes_naming(self.tmp).values(),
                *(path for node in self.nodes for path in self.files(node))]

    def wait_until_clean(self):
        wait_until(lambda: not self.leftovers(), lambda: f"the end of {self.leftovers()}")
        self.wait_until_empty()

"""A simulated cluster, driven through xrcm-sim as a user would drive it."""

import contextlib
import http.client
import json
import os
import pathlib
import re
import resource
import shutil
import tempfile

from .process import Process
from .wait import DEADLINE, wait_until

SANITIZER_REPORT = re.compile(r"ERROR: \w+Sanitizer|: runtime error: ")

# Debian's `ulimit -l` for an ordinary user. Root's processes get it too, so that all see the same.
MEMLOCK_LIMIT = 8 << 20
WITHOUT_IPC_LOCK = ["setpriv", "--bounding-set", "-ipc_lock"] if os.geteuid() == 0 else []


def flags(options):
    """{"no_ip": True, "mtu": ["n0=1024", "n1=512"]} is --no-ip --mtu n0=1024 --mtu n1=512."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, dict):
            value = [f"{key}={item}" for key, item in value.items()]
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if item is True:
                words.append(flag)
            elif item is not False and item is not None:
                words += [flag, str(item)]
    return words


class Cluster:
    """Nodes n0, n1, ..., up until close(), which also fails if a daemon crashed or a sanitizer
    reported anything.

    Options are the flags of `xrcm-sim up`: link="roce", no_daemons=True, mtu={"n1": 1024}.
    `config` is TOML text for every node, or a dictionary of node to text. `wrapper` is a command
    that xrcm-sim runs under. A command's first word is looked for in the tree's bin/ and libexec/,
    then on PATH.
    """

    def __init__(self, tree, nodes=2, *, config=None, allow_crashes=False, wrapper=(), **options):
        hard_limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        assert not 0 <= hard_limit < MEMLOCK_LIMIT, "the tests need `ulimit -l` of 8192 or more"
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (MEMLOCK_LIMIT, hard_limit))
        self.tree = tree
        self.nodes = [f"n{index}" for index in range(nodes)]
        self.allow_crashes = allow_crashes
        self._processes = []
        self._final_logs = None
        # Short enough for socket paths, and open to every user.
        self.scratch = pathlib.Path(tempfile.mkdtemp(prefix="xrcm-test."))
        self.scratch.chmod(0o1777)

        self.env = {name: value for name, value in os.environ.items()
                    if not name.startswith(("XRCM_", "SLURM_", "PMIX_", "SOFTHCA_"))}
        self.env["PATH"] = f"{tree / 'bin'}:{tree / 'libexec'}:{os.environ['PATH']}"
        if tree.asan:
            self.env["ASAN_OPTIONS"] = f"log_path={self.scratch}/sanitizer.log"
            self.env["UBSAN_OPTIONS"] = "print_stacktrace=1"

        texts = config if isinstance(config, dict) else {"": config} if config else {}
        options["config"] = []
        for node, text in texts.items():
            path = self.scratch / f"extra{node}.toml"
            path.write_text(text)
            options["config"].append(f"{node}={path}" if node else path)

        # The cluster ends when cat's input does, so it cannot outlive this process.
        self._up = Process(
            [*WITHOUT_IPC_LOCK, *wrapper, tree / "bin/xrcm-sim", "up", "--nodes", nodes,
             "--log-dir", self.scratch, *flags(options),
             "--", "sh", "-c", 'echo "$XRCM_SIM"; exec cat'], env=self.env)
        try:
            self.dir = pathlib.Path(self._up.readline())
        except BaseException:
            self._up.kill()
            shutil.rmtree(self.scratch)
            raise
        self.env["XRCM_SIM"] = str(self.dir)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    # Processes. Each of these takes env (added variables), uid (needs root), cwd, find_leaks,
    # and keep_ipc_lock, which leaves root its exemption from the limit on pinned memory.

    def spawn(self, node, *command, **how):
        """Starts a command on a node. The Process's pid is the command's own."""
        return self._start(["on", node], command, **how)

    def run(self, node, *command, check=True, timeout=DEADLINE, input=None, **how):
        """Runs a command on a node to its end. Returns the Process: stdout, stderr, returncode."""
        process = self.spawn(node, *command, **how)
        if input is not None:
            process.write(input)
        process.wait(timeout, check)
        return process

    def spawn_job(self, *command, ranks_per_node=1, nodes=None, domain=None, mpi=False,
                  provider=None, **how):
        """Starts `xrcm-sim run`, or `xrcm-sim mpirun`."""
        options = flags({"ranks_per_node": ranks_per_node, "nodes": nodes, "domain": domain,
                         "provider": provider})
        return self._start(["mpirun" if mpi else "run", *options], command, **how)

    def run_job(self, *command, check=True, timeout=DEADLINE, **how):
        process = self.spawn_job(*command, **how)
        process.wait(timeout, check)
        return process

    def sim(self, *arguments, check=True, **how):
        """Runs xrcm-sim with any arguments, in this cluster."""
        process = self._start(arguments, (), **how)
        process.wait(check=check)
        if check and not process.stderr:
            self._processes.remove(process)
        return process

    def _start(self, arguments, command, env=None, uid=None, cwd=None, find_leaks=True,
               keep_ipc_lock=False):
        env = {**self.env, **{name: str(value) for name, value in (env or {}).items()}}
        program = command and shutil.which(command[0], path=env["PATH"])
        # The device brings the sanitizer into other people's programs; their leaks are theirs.
        foreign = program and not str(program).startswith(str(self.tree))
        if self.tree.asan and (foreign or not find_leaks):
            env["ASAN_OPTIONS"] += ":detect_leaks=0"
        user = {} if uid is None else {"user": uid, "group": uid, "extra_groups": []}
        words = [self.tree / "bin/xrcm-sim", *arguments, *(["--", *command] if command else [])]
        if command and uid is None and not keep_ipc_lock:
            words = WITHOUT_IPC_LOCK + words
        process = Process(words, env=env, cwd=cwd or self.scratch, **user)
        self._processes.append(process)
        return process

    # State and faults.

    def objects(self, node=None, all=False):
        """The devices' own counts: of one node, or a dictionary of every node's."""
        nodes = json.loads(self.sim("objects", "--json", *flags({"all": all})).stdout)
        return nodes[node] if node else nodes

    def totals(self):
        """objects(), summed over the nodes."""
        nodes = list(self.objects().values())
        return {kind: sum(node[kind] for node in nodes) for kind in nodes[0]}

    def status(self, node=None):
        nodes = json.loads(self.sim("status", "--json").stdout)
        return nodes[node] if node else nodes

    def socket(self, node):
        return self.status(node)["socket"]

    def daemon_pid(self, node):
        return self.status(node)["daemon_pid"]

    def scrape(self, node):
        with contextlib.closing(http.client.HTTPConnection(self.status(node)["metrics"])) as web:
            web.request("GET", "/metrics")
            return web.getresponse().read().decode()

    def metrics(self, node):
        samples = [line.rsplit(" ", 1) for line in self.scrape(node).splitlines() if line[0] != "#"]
        return {series: float(value) for series, value in samples}

    def signal_daemon(self, node, signal):
        os.kill(self.daemon_pid(node), signal)

    def fault(self, kind, node, **options):
        """fault("kill-daemon", "n0", env={"XRCMD_FAULT_POINT": "x"}, starts=2)"""
        self.sim("fault", kind, node, *flags(options))

    def log(self, node):
        """All that the node's daemons have logged."""
        return (self.scratch / f"{node}.log").read_text(errors="replace")

    # Waiting.

    wait_until = staticmethod(wait_until)

    def wait_for_objects(self, node=None, timeout=DEADLINE, **counts):
        """Until a node, or else the sum of all, has these counts: wait_for_objects(recv_qps=1)."""
        def reached():
            return counts.items() <= (self.objects(node) if node else self.totals()).items()
        wait_until(reached, lambda: f"{counts} on {node or 'all nodes'}: {self.objects()}", timeout)

    def wait_until_empty(self, node=None, timeout=DEADLINE):
        self.wait_for_objects(node, timeout, domains=0, srqs=0, send_qps=0, recv_qps=0, rc_qps=0)

    def wait_for_daemon(self, node, starts=1, timeout=DEADLINE):
        """Until the node's daemon is ready, in its start number `starts` or a later one."""
        def ready():
            status = self.status(node)
            return status["state"] == "running" and status["starts"] >= starts
        wait_until(ready, lambda: f"start {starts} of {node}: {self.status(node)}", timeout)

    # The end.

    def _logs(self):
        if self._final_logs is not None:
            return self._final_logs
        files = sorted([*self.scratch.glob("n*.log"), *self.scratch.glob("sanitizer.log.*")])
        return ([(path.name, path.read_text(errors="replace")) for path in files] +
                [("stderr of " + " ".join(process.command).partition("xrcm-sim ")[2][:100],
                  process.stderr)
                 for process in [self._up, *self._processes] if process.stderr])

    def log_tails(self):
        """(title, text) pairs for the report of a failure."""
        return [(title, text[-8000:]) for title, text in self._logs()[:40]]

    def kill_processes(self):
        for process in self._processes:
            process.kill()

    def close(self):
        if self._final_logs is not None:
            return
        try:
            self.kill_processes()
            self._up.wait(check=True)
        finally:
            self._up.kill()
            self._final_logs = self._logs()
            shutil.rmtree(self.scratch, ignore_errors=True)
        for title, text in self._final_logs:
            if report := SANITIZER_REPORT.search(text):
                raise AssertionError(f"sanitizer report in {title}:\n{text[report.start():]}")
            crash = re.search(
                r"^xrcm-sim: the daemon (exited with status [1-9]|was killed by (?!SIGKILL|SIGTERM)"
                r"|did not stop).*", text, re.MULTILINE)
            if crash and not self.allow_crashes:
                raise AssertionError(f"{title}:\n{text[:crash.end()][-4000:]}")

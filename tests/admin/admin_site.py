"""A simulated cluster as its operator and its users meet it."""

import base64
import contextlib
import json
import pathlib
import re
import shutil
import signal

import pytest

from harness import Cluster, caller, wait_until

ALICE, BOB, DAEMON_USER = 61001, 61002, 61003


@contextlib.contextmanager
def refused(errno, pattern=""):
    with pytest.raises(caller.Refused) as caught:
        yield
    assert caught.value.errno == errno, caught.value
    assert re.search(pattern, caught.value.message), caught.value


def table(text):
    """The rows of one of xrcctl's tables, cut at the columns of its heading."""
    heading, *lines = text.splitlines()
    columns = list(re.finditer(r"\S+", heading))
    starts = [column.start() for column in columns]
    rows = []
    for line in lines:
        assert all(line[start - 2:start] == "  " and line[start] != " " for start in starts[1:]), (
            f"not aligned:\n{text}")
        rows.append({column[0]: line[start:end].rstrip()
                     for column, start, end in zip(columns, starts, starts[1:] + [None])})
    return rows


def attach_as(connection, domain, job, name=b"", mpi_rank=None):
    """Attaches with a job's labels."""
    encoded = base64.b64encode(name.encode() if isinstance(name, str) else name).decode()
    return connection.attach(domain, labels={"job": job, "job_name": encoded, "mpi_rank": mpi_rank})


class Site(Cluster):
    def __init__(self, tree, stubs, *args, **options):
        self._callers = []
        super().__init__(tree, *args, **options)
        self._stubs = stubs
        self._status = self.status()
        self.tls = self.dir / "tls"

    def socket(self, node):
        return self._status[node]["socket"]

    def caller(self, node, options=()):
        """A connection from the test's own process."""
        self._callers.append(caller.Caller(self.socket(node), options))
        return self._callers[-1]

    def caller_process(self, node, wrapper=(), socket=None, **how):
        script = self.scratch / "caller.py"
        if not script.exists():
            shutil.copy(caller.__file__, script)
            script.chmod(0o644)
        return caller.CallerProcess(self.spawn(
            node, *wrapper, "/usr/bin/python3", "-B", script, socket or self.socket(node),
            env={"PYTHONPATH": self._stubs.path}, **how))

    def attach(self, node, domain, **fields):
        return self.caller(node).attach(domain, **fields)

    def ctl(self, node, *words, status=0, **how):
        process = self.run(node, "xrcctl", *words, check=False, **how)
        assert process.returncode == status, process.describe()
        return process

    def json(self, node, *words, **how):
        return json.loads(self.ctl(node, "--json", *words, **how).stdout)

    def show(self, node, kind, *filters, **how):
        return self.json(node, kind, "show", *filters, **how)[kind + "s"]

    def table(self, node, *words, **how):
        return table(self.ctl(node, *words, **how).stdout)

    def ping(self, node, *words, status=0):
        """The last step, as (name, detail)."""
        step = self.json(node, "peer", "ping", *words, "--timeout", 60, status=status)["steps"][-1]
        assert step["ok"] == (status == 0)
        return step["name"], step["detail"]

    def open_files(self, node):
        files = []
        for entry in pathlib.Path(f"/proc/{self.daemon_pid(node)}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                files.append(str(entry.readlink()))
        return files

    def config(self, node):
        return pathlib.Path(self._status[node]["config"])

    def peer_address(self, node):
        return self._status[node]["listen"]

    def edit_config(self, node, old, new):
        text = self.config(node).read_text()
        assert old in text, text
        self.config(node).write_text(text.replace(old, new))

    def reload(self, node):
        """Returns what the daemon logs about it."""
        start = len(self.log(node))
        self.signal_daemon(node, signal.SIGHUP)
        wait_until(lambda: re.search(r"reload.*\n", self.log(node)[start:]), "the reload")
        return self.log(node)[start:]

    def wait_for_log(self, node, pattern):
        return wait_until(lambda: re.search(pattern, self.log(node)), f"{pattern} in the log")

    def wait_for_metrics(self, node, expected):
        wait_until(lambda: expected.items() <= self.metrics(node).items(),
                   lambda: f"{expected} in {self.metrics(node)}")

    def close(self):
        for connection in self._callers:
            connection.close()
        super().close()

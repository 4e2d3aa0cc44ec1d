"""Runs inside the guest, as root: starts processes for the host, and carries their streams.

Each message is a line of JSON on a virtio serial port, and has the `id` of a process. The host
sends "start", "input" (empty at its end) and "signal". The agent answers with "pid", "output"
(empty at the end of a `stream`) and "status". Bytes travel as Latin-1. remote.py is the other end.
"""

from __future__ import annotations

import fcntl
import json
import os
import select
import subprocess
import time

CHUNK = 1 << 16


class Agent:
    def __init__(self, port: int) -> None:
        self.port = port
        self.unparsed = b""
        self.children: dict[int, subprocess.Popen[bytes]] = {}
        # By descriptor: the process and its stream, 1 or 2; and the process of each pidfd.
        self.outputs: dict[int, tuple[int, int]] = {}
        self.ends: dict[int, int] = {}
        self.inputs: dict[int, int] = {}
        self.backlogs: dict[int, list[bytes]] = {}

    def tell(self, **message: object) -> None:
        line = json.dumps(message).encode() + b"\n"
        while line:
            line = line[os.write(self.port, line):]

    def start(self, id: int, command: list[str], env: dict[str, str], uid: int) -> None:
        (stdin, feed), (output, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
        user = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"] if uid else []
        # env(1) reports a missing program as a shell would.
        child = subprocess.Popen([*user, "env", *command], env={**os.environ, **env}, cwd="/tmp",
                                 stdin=stdin, stdout=stdout, stderr=stderr)
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        for descriptor in (feed, output, errors):
            os.set_blocking(descriptor, False)
        self.children[id], self.inputs[id], self.backlogs[feed] = child, feed, []
        self.outputs.update({output: (id, 1), errors: (id, 2)})
        self.ends[os.pidfd_open(child.pid)] = id
        self.tell(id=id, pid=child.pid)

    def read_requests(self) -> None:
        if not (data := os.read(self.port, CHUNK)):
            raise SystemExit("the host has gone")
        *lines, self.unparsed = (self.unparsed + data).split(b"\n")
        for request in map(json.loads, lines):
            id = request["id"]
            if "start" in request:
                self.start(id, **request["start"])
            elif "signal" in request and id in self.children:
                os.kill(self.children[id].pid, request["signal"])
            elif "input" in request and id in self.inputs:
                self.backlogs[self.inputs[id]].append(request["input"].encode("latin-1"))
                if not request["input"]:
                    del self.inputs[id]

    def write_input(self, feed: int) -> None:
        """A process that does not read must not hold up the others, hence the backlog."""
        backlog = self.backlogs[feed]
        if not (data := backlog.pop(0)):
            del self.backlogs[feed]
            os.close(feed)
            return
        try:
            if rest := data[os.write(feed, data):]:
                backlog.insert(0, rest)
        except BrokenPipeError:
            pass

    def read_output(self, descriptor: int) -> None:
        id, stream = self.outputs[descriptor]
        try:
            data = os.read(descriptor, fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ))
        except BlockingIOError:
            return
        self.tell(id=id, stream=stream, output=data.decode("latin-1"))
        if not data:
            del self.outputs[descriptor]
            os.close(descriptor)

    def reap(self, pidfd: int) -> None:
        id = self.ends.pop(pidfd)
        os.close(pidfd)
        # All that it wrote reaches the host before the news of its end.
        for descriptor in [each for each, (owner, _) in self.outputs.items() if owner == id]:
            self.read_output(descriptor)
        if id in self.inputs:
            self.backlogs[self.inputs.pop(id)].append(b"")
        self.tell(id=id, status=self.children.pop(id).wait())

    def serve(self) -> None:
        while True:
            readable, writable, _ = select.select(
                [self.port, *self.outputs, *self.ends],
                [feed for feed, backlog in self.backlogs.items() if backlog], [])
            for feed in writable:
                self.write_input(feed)
            for descriptor in self.outputs.keys() & readable:
                self.read_output(descriptor)
            for pidfd in self.ends.keys() & readable:
                self.reap(pidfd)
            # Last, since a new process may be given the descriptors that were closed above.
            if self.port in readable:
                self.read_requests()


def open_port() -> int:
    """The driver learns of its port, and of the host's end, some time after it has loaded."""
    while not (names := [name for name in os.listdir("/dev") if name.startswith("vport")]):
        time.sleep(0.05)
    port = os.open(f"/dev/{names[0]}", os.O_RDWR)
    # A write waits for the host's end, where a read would report that there is none.
    os.write(port, b"ready\n")
    return port


if __name__ == "__main__":
    Agent(open_port()).serve()

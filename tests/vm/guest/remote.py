"""The host's end of agent.py: a guest's processes, behind as much of Popen as Process uses."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import threading
from typing import Any, Optional


class Channel:
    """One thread reads the agent's messages. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self.ready = threading.Event()
        self.closed = False
        self._connection = connection
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        self._ids = itertools.count()
        self._processes: dict[int, "RemotePopen"] = {}
        threading.Thread(target=self._read, daemon=True).start()

    def add(self, process: "RemotePopen") -> int:
        with self._lock:
            id = next(self._ids)
            self._processes[id] = process
            if self.closed:
                process.abandon()
            return id

    def send(self, **message: object) -> None:
        # If the guest has gone, the reader ends every process.
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def _read(self) -> None:
        with contextlib.suppress(OSError), self._connection.makefile("rb") as lines:
            lines.readline()
            self.ready.set()
            for line in lines:
                if line.endswith(b"\n"):
                    message = json.loads(line)
                    self._processes[message["id"]].take(message)
        with self._lock:
            self.closed = True
            for process in self._processes.values():
                process.abandon()
        self._connection.close()
        self.ready.set()


class Input:
    """A process's standard input."""

    def __init__(self, channel: Channel, id: int) -> None:
        self._channel, self._id = channel, id

    def write(self, text: str) -> None:
        if text:
            self._channel.send(id=self._id, input=text.encode().decode("latin-1"))

    def flush(self) -> None:
        """Nothing is buffered."""

    def close(self) -> None:
        self._channel.send(id=self._id, input="")


class GuestPid:
    """Not an int, so that it can never be given to os.kill and hit a process of the host."""

    def __init__(self, process: "RemotePopen") -> None:
        self._process = process

    def __str__(self) -> str:
        self._process.started.wait()
        return str(self._process.number)

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def thread_stats(self) -> list[str]:
        cat = RemotePopen(["sh", "-c", f"cat /proc/{self}/task/*/stat"], self._process.channel)
        with cat.stdout, cat.stderr:
            return cat.stdout.readlines()


class RemotePopen:
    """All three streams are pipes of text, whatever the other arguments of Popen say."""

    def __init__(self, command: list[str], channel: Channel, env: Optional[dict[str, str]] = None,
                 uid: int = 0, **_: object) -> None:
        self.command, self.channel = command, channel
        self.pid = GuestPid(self)
        self.number: Optional[int] = None
        self.started, self._ended = threading.Event(), threading.Event()
        self._status: Optional[int] = None
        (output, stdout), (errors, stderr) = os.pipe(), os.pipe()
        self.stdout, self.stderr = open(output, errors="replace"), open(errors, errors="replace")
        self._streams = {1: open(stdout, "wb"), 2: open(stderr, "wb")}
        self._id = channel.add(self)
        self.stdin = Input(channel, self._id)
        channel.send(id=self._id, start={"command": command, "env": env or {}, "uid": uid})

    def take(self, message: dict[str, Any]) -> None:
        if "pid" in message:
            self.number = message["pid"]
            self.started.set()
        elif "status" in message:
            self._status = message["status"]
            self._ended.set()
        elif message["output"]:
            self._streams[message["stream"]].write(message["output"].encode("latin-1"))
            self._streams[message["stream"]].flush()
        else:
            self._streams[message["stream"]].close()

    def abandon(self) -> None:
        """The guest has gone, and the process with it."""
        for stream in self._streams.values():
            stream.close()
        if self._status is None:
            self._status = -signal.SIGKILL
        self.started.set()
        self._ended.set()

    def poll(self) -> Optional[int]:
        return self._status

    def wait(self, timeout: Optional[float] = None) -> Optional[int]:
        # Process.kill waits with no timeout, but a guest's kernel can hang.
        timeout = 600 if timeout is None else timeout
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired(self.command, timeout)
        return self._status

    def send_signal(self, number: int) -> None:
        self.channel.send(id=self._id, signal=int(number))

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

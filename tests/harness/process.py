"""A child process that a test talks to by lines, always with a deadline."""

import contextlib
import os
import pathlib
import queue
import re
import signal
import subprocess
import threading

from .wait import DEADLINE, wait_until


class Process:
    """Its output is collected as it comes, so it never blocks on a full pipe.

    `stdout` and `stderr` are all that it has written so far. `popen` starts it; the guest has one
    of its own.
    """

    def __init__(self, command, popen=subprocess.Popen, **popen_options):
        self.command = [str(word) for word in command]
        self._popen = popen(
            self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
            text=True, errors="replace", **popen_options)
        self.pid = self._popen.pid
        self._out, self._err = [], []
        self._unread = queue.SimpleQueue()
        self._readers = [threading.Thread(target=target, daemon=True)
                         for target in (self._read_stdout, self._read_stderr)]
        for reader in self._readers:
            reader.start()

    def _read_stdout(self):
        with self._popen.stdout as lines:
            for line in lines:
                self._out.append(line)
                self._unread.put(line)
        self._unread.put(None)

    def _read_stderr(self):
        with self._popen.stderr as lines:
            for line in lines:
                self._err.append(line)

    @property
    def stdout(self):
        return "".join(self._out)

    @property
    def stderr(self):
        return "".join(self._err)

    @property
    def returncode(self):
        """None while it runs; minus the signal if one killed it."""
        return self._popen.poll()

    def describe(self):
        state = "is running" if self.returncode is None else f"ended with {self.returncode}"
        return (f"`{' '.join(self.command)}` {state}\n"
                f"stdout: {self.stdout[-4000:]}\nstderr: {self.stderr[-4000:]}")

    def write(self, text):
        self._popen.stdin.write(text)
        self._popen.stdin.flush()

    def send(self, line):
        self.write(f"{line}\n")

    def close_stdin(self):
        try:
            self._popen.stdin.close()
        except BrokenPipeError:
            pass

    def readline(self, timeout=DEADLINE):
        """The next line of standard output, without its newline."""
        try:
            line = self._unread.get(timeout=timeout)
        except queue.Empty:
            raise AssertionError(f"no line in {timeout} s: {self.describe()}") from None
        if line is None:
            self._unread.put(None)
            self._readers[1].join(1)
            raise AssertionError(f"no more output: {self.describe()}")
        return line.removesuffix("\n")

    def expect(self, pattern, timeout=DEADLINE):
        """Skips lines of standard output until one matches, and returns the match."""
        while not (match := re.search(pattern, self.readline(timeout))):
            pass
        return match

    def send_signal(self, signal):
        self._popen.send_signal(signal)

    def kill(self):
        """SIGKILL; returns once it is dead."""
        self._popen.kill()
        self._popen.wait()
        self.close_stdin()

    def wait(self, timeout=DEADLINE, check=False):
        """Closes its standard input, waits for its end, and returns its return code."""
        self.close_stdin()
        try:
            self._popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"no end in {timeout} s: {self.describe()}") from None
        for reader in self._readers:
            reader.join(5)  # A child that it left behind may hold the pipes open.
        if check and self.returncode != 0:
            raise AssertionError(self.describe())
        return self.returncode


class HostPid(int):
    """What stopped() needs of a process. A guest's pid has the same methods."""

    def send_signal(self, number):
        os.kill(self, number)

    def thread_stats(self):
        return [task.read_text() for task in pathlib.Path(f"/proc/{self}/task").glob("*/stat")]


@contextlib.contextmanager
def stopped(*pids):
    """Keeps processes stopped, from the moment that each of their threads is."""
    def is_stopped(pid):
        return all(stat.rpartition(")")[2].split()[0] == "T" for stat in pid.thread_stats())
    pids = [HostPid(pid) if isinstance(pid, int) else pid for pid in pids]
    try:
        for pid in pids:
            pid.send_signal(signal.SIGSTOP)
            wait_until(lambda: is_stopped(pid), f"process {pid} to stop")
        yield
    finally:
        for pid in pids:
            pid.send_signal(signal.SIGCONT)

"""Ends all that a process has started, even what has left its session or lost its parent."""

import contextlib
import os
import signal
import time
from pathlib import Path

# One that is stuck in a driver, or has become another user's, outlasts SIGKILL.
_KILL_SECONDS = 5


def await_descendants(seconds: float) -> bool:
    """Reaps them, and returns whether none is left. The caller must have called adopt_orphans()."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
    deadline = time.monotonic() + seconds
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            if (left := deadline - time.monotonic()) <= 0:
                return False
            signal.sigtimedwait({signal.SIGCHLD}, left)
    except ChildProcessError:
        return True


def kill_descendants() -> None:
    """It repeats, since one may fork between the listing and the signal."""
    deadline = time.monotonic() + _KILL_SECONDS
    pause = 0.0
    while not await_descendants(pause) and time.monotonic() < deadline:
        signal_descendants(signal.SIGKILL)
        pause = 0.2


def signal_descendants(number: int) -> None:
    children: dict[int, list[int]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(process.name))
    pending = children.pop(os.getpid(), [])
    while pending:
        pid = pending.pop()
        pending += children.pop(pid, [])
        with contextlib.suppress(OSError):
            os.kill(pid, number)

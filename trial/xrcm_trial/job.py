"""Runs the user's command on the launcher's host, and ends it if the launcher is killed.

A *keeper* process stands between the two. It passes on signals and the exit status. If the launcher
dies, the keeper ends every process that the command has started.
"""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Callable, NoReturn

from .system import ENDING_SIGNALS, adopt_orphans, end_with_parent, exit_status, say

_FORWARDED = {*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2}
_LAUNCHER_DIED = signal.SIGRTMIN
_AWAITED = {*_FORWARDED, signal.SIGCHLD, _LAUNCHER_DIED}
# Time for mpirun or srun to end their ranks on other nodes.
_GRACE_SECONDS = 5


def run_job(words: list[str], env: dict[str, str], meanwhile: Callable[[], None]) -> int:
    """Returns the command's exit status. It leaves the signals that it forwards blocked."""
    launcher = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    if (keeper := os.fork()) == 0:
        _keep_job(launcher, words, env, set(mask))
    while True:
        caught = signal.sigtimedwait(_AWAITED, 0.5)
        # A signal from the terminal has no sender, and has reached the command already.
        if caught and caught.si_signo in _FORWARDED and caught.si_pid != 0:
            os.kill(keeper, caught.si_signo)
        pid, status = os.waitpid(keeper, os.WNOHANG)
        if pid:
            return exit_status(os.waitstatus_to_exitcode(status))
        meanwhile()


def _keep_job(launcher: int, words: list[str], env: dict[str, str], mask: set[int]) -> NoReturn:
    status = 125
    try:
        end_with_parent(launcher, _LAUNCHER_DIED)
        adopt_orphans()
        _close_own_descriptors()
        status = _wait_for_job(launcher, _start_job(words, env, mask))
    except OSError as error:
        say(f"cannot run {words[0]!r}: {error.strerror}")
        status = 127 if isinstance(error, FileNotFoundError) else 126
    finally:
        os._exit(status)


def _close_own_descriptors() -> None:
    """The agents' input must end with the launcher. What the launcher inherited is the job's."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not os.get_inheritable(fd):
                os.close(fd)


def _start_job(words: list[str], env: dict[str, str], mask: set[int]) -> "subprocess.Popen[bytes]":
    keeper = os.getpid()

    def prepare_child() -> None:
        end_with_parent(keeper, signal.SIGTERM)
        for number in ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return subprocess.Popen(words, env=env, close_fds=False, preexec_fn=prepare_child)


def _wait_for_job(launcher: int, job: "subprocess.Popen[bytes]") -> int:
    while True:
        caught = signal.sigwaitinfo(_AWAITED)
        if os.getppid() != launcher:
            _end_descendants()
            return 1
        if caught.si_signo in _FORWARDED and caught.si_pid == launcher:
            os.kill(job.pid, caught.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == job.pid:
                job.returncode = os.waitstatus_to_exitcode(ended[1])
                return exit_status(job.returncode)


def _end_descendants() -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    _signal_descendants(signal.SIGTERM)
    with contextlib.suppress(ChildProcessError):  # None is left.
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            if time.monotonic() > deadline:
                _signal_descendants(signal.SIGKILL)
            signal.sigtimedwait({signal.SIGCHLD}, 0.2)


def _signal_descendants(number: int) -> None:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = int((stat / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.name))
    pending = children.pop(os.getpid(), [])
    while pending:
        pid = pending.pop()
        pending += children.pop(pid, [])
        with contextlib.suppress(OSError):
            os.kill(pid, number)

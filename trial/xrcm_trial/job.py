"""Runs the user's command on the launcher's host, and leaves none of its processes behind.

A *keeper* process stands between the two. It passes on signals and the exit status. When the
command ends or the launcher dies, the keeper ends every process that the command has started.
"""

import contextlib
import os
import signal
from typing import Callable, NoReturn

from .descendants import await_descendants, kill_descendants, signal_descendants
from .system import (ENDING_SIGNALS, adopt_orphans, end_with_parent, exit_status, rename_process,
                     say)

_FORWARDED = {*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2}
_LAUNCHER_DIED = signal.SIGRTMIN
_AWAITED = {*_FORWARDED, signal.SIGCHLD, _LAUNCHER_DIED}
_SI_KERNEL = 0x80
# Time for a filter, such as the gzip of `job > >(gzip)`, to finish after the command.
_LINGER_SECONDS = 2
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
        if caught and caught.si_signo in _FORWARDED and not _has_reached_job(caught):
            os.kill(keeper, caught.si_signo)
        pid, status = os.waitpid(keeper, os.WNOHANG)
        if pid:
            return exit_status(os.waitstatus_to_exitcode(status))
        meanwhile()


def _has_reached_job(caught: signal.struct_siginfo) -> bool:
    """A terminal signals the whole process group, but tells only a session's leader of a hangup."""
    if caught.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid():
        return False
    return caught.si_code == _SI_KERNEL


def _keep_job(launcher: int, words: list[str], env: dict[str, str], mask: set[int]) -> NoReturn:
    status = 125
    try:
        end_with_parent(launcher, _LAUNCHER_DIED)
        adopt_orphans()
        _close_own_descriptors()
        status = _wait_for_job(launcher, _start_job(words, env, mask))
        if not await_descendants(_LINGER_SECONDS if os.getppid() == launcher else 0):
            signal_descendants(signal.SIGTERM)
            await_descendants(_GRACE_SECONDS)
            kill_descendants()
    except OSError as error:
        say(f"cannot start {words[0]!r}: {error.strerror}")
    finally:
        os._exit(status)


def _close_own_descriptors() -> None:
    """The agents' input must end with the launcher. What the launcher inherited is the job's."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not os.get_inheritable(fd):
                os.close(fd)


def _start_job(words: list[str], env: dict[str, str], mask: set[int]) -> int:
    """The job stays in the launcher's process group, for the terminal's sake. The keeper leaves it
    before the job runs, so that it outlives a kill of that group or of the launcher's name."""
    keeper = os.getpid()
    held, release = os.pipe()
    if (job := os.fork()) == 0:
        end_with_parent(keeper, signal.SIGTERM)
        os.close(release)
        os.read(held, 1)
        _exec_job(words, env, mask)
    os.setsid()
    rename_process("trial-keeper")
    os.close(release)
    return job


def _exec_job(words: list[str], env: dict[str, str], mask: set[int]) -> NoReturn:
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has set them to be ignored.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        os.execvpe(words[0], words, env)
    except OSError as error:
        say(f"cannot run {words[0]!r}: {error.strerror}")
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _wait_for_job(launcher: int, job: int) -> int:
    while True:
        caught = signal.sigwaitinfo(_AWAITED)
        if os.getppid() != launcher:
            return 1
        if caught.si_signo in _FORWARDED and caught.si_pid == launcher:
            os.kill(job, caught.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == job:
                return exit_status(os.waitstatus_to_exitcode(ended[1]))

"""What the launcher and the agent both need: the installed tree, errors, text and signals."""

import ctypes
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

PREFIX = Path(__file__).resolve().parents[4]

ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


class Failure(Exception):
    """Its text is a whole message for the user."""


class Interrupted(BaseException):
    """A signal has asked this process to end."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.status = 128 + number


def program(name: str) -> str:
    return str(PREFIX / "bin" / name)


def printable(text: str) -> str:
    """Escapes all that a terminal would act on, except newlines and tabs."""
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1]
                   for each in text)


def say(text: str) -> None:
    try:
        print(f"{Path(sys.argv[0]).name}: {printable(text)}", file=sys.stderr, flush=True)
    except OSError:
        pass  # The terminal may have gone, and the clean-up must still happen.


def exit_status(returncode: int) -> int:
    """As a shell gives it."""
    return returncode if returncode >= 0 else 128 - returncode


def ignore_ending_signals() -> None:
    for number in ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def hear_of_children() -> None:
    """A parent that ignores SIGCHLD passes that on, and no child could then be waited for."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def raise_on_ending_signals() -> None:
    """Only the first signal raises Interrupted, so that a second cannot cut the clean-up short."""
    def interrupt(number: int, _: object) -> NoReturn:
        ignore_ending_signals()
        raise Interrupted(number)
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, interrupt)


def end_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    """Called in a new child, which then gets that signal when `parent` dies."""
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Descendants that lose their parent become children of this process, and not of init."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def rename_process(name: str) -> None:
    _libc.prctl(_PR_SET_NAME, name.encode())


def create_memory_file(name: str) -> int:
    """Through libc, because conda's Pythons have no os.memfd_create()."""
    if (fd := int(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        raise Failure(f"cannot create a file in memory: {os.strerror(ctypes.get_errno())}")
    return fd

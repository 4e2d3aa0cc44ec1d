"""tools/guest: runs one command in a fresh guest, with its streams and its exit status."""

import argparse
import contextlib
import os
import sys
import threading
from pathlib import Path
from typing import Iterable, Protocol

from . import NOBODY, Guest, Nodes, install_tree


class Sink(Protocol):
    def write(self, text: str, /) -> object: ...
    def flush(self) -> None: ...


def forward(lines: Iterable[str], sink: Sink) -> None:
    for line in lines:
        with contextlib.suppress(BrokenPipeError):
            sink.write(line)
            sink.flush()


def run(guest: Guest, command: list[str], uid: int) -> int:
    process = guest.popen(command, uid)

    def feed() -> None:
        # Not sys.stdin, whose lock this thread would still hold when the interpreter ends.
        forward(open(os.dup(0), errors="replace"), process.stdin)
        process.stdin.close()

    threading.Thread(target=feed, daemon=True).start()
    outputs = [threading.Thread(target=forward, args=pair, daemon=True)
               for pair in ((process.stdout, sys.stdout), (process.stderr, sys.stderr))]
    for thread in outputs:
        thread.start()
    status = process.wait(threading.TIMEOUT_MAX) or 0
    for thread in outputs:
        thread.join(2)  # A child that it left behind may hold the pipes open.
    return status if status >= 0 else 128 - status


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="tools/guest", description="Runs a command in a fresh QEMU guest that has testhca0 "
        "and testhca1, with xrcm and its test programs on the PATH. A fault that the kernel "
        "reports fails it too. XRCM_TREE names a tree to use, and skips the build.")
    parser.add_argument("--daemons", action="store_true",
                        help="start n0's daemon, and n1's on XRCM_SOCKET=/run/n1/xrcmd.sock")
    parser.add_argument("--user", action="store_true", help="run as nobody, and not as root")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="[--] COMMAND...")
    options = parser.parse_args()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("a command is needed, such as ibv_devinfo")

    with Guest.booted(Path(os.environ["XRCM_TREE"])) as guest:
        guest.load_testhca()
        install_tree(guest)
        if options.daemons:
            Nodes(guest)
        status = run(guest, command, NOBODY if options.user else 0)
        guest.check_kernel_log()
        return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (AssertionError, OSError) as error:
        sys.exit(f"tools/guest: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

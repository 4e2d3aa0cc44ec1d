"""A trial's xrcmd, and the part of systemd that it needs: readiness and the descriptor store.

The agent owns it. The store keeps a job's QPs alive from one daemon to the next; see sd_notify(3).
"""

import fcntl
import os
import resource
import signal
import socket
from pathlib import Path
from typing import NoReturn, Optional

from .system import end_with_parent, program

_FIRST_PASSED_FD = 3
_MOST_FDS_IN_A_MESSAGE = 253


class Daemon:
    def __init__(self, config: Path) -> None:
        self._config = config
        self.log = config.with_name("xrcmd.log")
        self.notifications = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.notifications.bind(str(config.with_name("notify")))
        self.notifications.setblocking(False)
        self.pid: Optional[int] = None
        self.ready = False
        self._stored: list[tuple[str, int]] = []
        # Passing the descriptors on takes a second copy of each.
        self._capacity = min(4096, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)

    def start(self) -> None:
        self.read_notifications()  # The last daemon may have parked something as it died.
        self.ready = False
        agent = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            self._exec(agent)

    def _exec(self, agent: int) -> NoReturn:
        try:
            end_with_parent(agent)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 1)
            os.dup2(1, 2)
            # First out of the way, since one may now have the number that another is to get.
            beyond = _FIRST_PASSED_FD + len(self._stored)
            copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, beyond) for _, fd in self._stored]
            for number, copy in enumerate(copies, _FIRST_PASSED_FD):
                os.dup2(copy, number)
            environment = {name: value for name, value in os.environ.items()
                           if not name.startswith(("WATCHDOG_", "JOURNAL_STREAM"))}
            environment.update(NOTIFY_SOCKET=str(self._config.with_name("notify")),
                               FDSTORE=str(self._capacity), LISTEN_PID=str(os.getpid()),
                               LISTEN_FDS=str(len(copies)),
                               LISTEN_FDNAMES=":".join(name for name, _ in self._stored))
            if not copies:
                del environment["LISTEN_PID"]
            os.execve(program("xrcmd"), ["xrcmd", "--config", str(self._config)], environment)
        except OSError as error:
            os.write(2, f"cannot run {program('xrcmd')}: {error.strerror}\n".encode())
        finally:
            os._exit(127)

    def read_notifications(self) -> None:
        while True:
            try:
                data, ancillary, _, _ = self.notifications.recvmsg(
                    4096, socket.CMSG_SPACE(4 * _MOST_FDS_IN_A_MESSAGE), socket.MSG_CMSG_CLOEXEC)
            except BlockingIOError:
                return
            fds = [fd for _, _, packed in ancillary for fd in memoryview(packed).cast("i")]
            fields = dict(line.partition("=")[::2] for line in data.decode().splitlines())
            name = fields.get("FDNAME", "stored")
            self.ready |= "READY" in fields
            if "FDSTOREREMOVE" in fields:
                fds += [fd for each, fd in self._stored if each == name]
                self._stored = [entry for entry in self._stored if entry[0] != name]
            elif "FDSTORE" in fields:
                self._stored += [(name, fd) for fd in fds]
                fds = []
            for fd in fds:  # That is also the answer to BARRIER.
                os.close(fd)

    def poll(self) -> Optional[int]:
        """Returns the daemon's return code, once, if it has ended."""
        if self.pid is None:
            return None
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if pid == 0:
            return None
        self.pid = None
        return os.waitstatus_to_exitcode(status)

    def send_signal(self, number: int) -> None:
        if self.pid is not None:
            os.kill(self.pid, number)

    def stop(self) -> None:
        """It has nothing to save, and SIGKILL also ends a daemon that is stopped or stuck."""
        if self.pid is not None:
            self.send_signal(signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self.pid = None

    def last_words(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-5:])

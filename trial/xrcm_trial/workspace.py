"""What a trial holds on one node besides its daemon: a directory, a TCP port and a key.

The agent owns it, and removes the directory when it ends.
"""

import errno
import fcntl
import os
import random
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path
from typing import Optional

from .system import Failure, create_memory_file, end_with_parent, program

# Names the host that made a directory. It is written once the directory is locked.
_HOST_FILE = "host"
# A directory that lacks that file for so long was being made or removed when its agent was killed.
_UNNAMED_SECONDS = 600
# Longer than a job runs. Nothing is gained by less, since the keys end with the trial.
_CERTIFICATE_DAYS = "365"


class Workspace:
    def __init__(self, directory: Path) -> None:
        remove_abandoned(directory.parent)
        try:
            directory.mkdir(0o700)
        except FileExistsError:
            raise Failure(f"{directory} exists already, so two of the nodes share "
                          f"{directory.parent}; give --tmpdir a directory of which each node has "
                          "its own") from None
        except OSError as error:
            raise Failure(f"cannot create {directory}: {error.strerror}; see --tmpdir") from None
        self.directory = directory
        try:
            self._lock = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            (directory / _HOST_FILE).write_text(socket.gethostname())
        except OSError as error:
            raise Failure(f"cannot use {directory}: {error.strerror}; see --tmpdir") from None

    def reserve_port(self, host: Optional[str], ports: Optional[list[int]]) -> int:
        """Binds a free port, on all addresses if there is no `host`, and keeps it until the end."""
        try:
            family, address = _listening_address(host)
            self._reservation = socket.socket(family)
            if family == socket.AF_INET6:
                self._reservation.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            candidates = list(range(ports[0], ports[1] + 1)) if ports else [0]
            random.shuffle(candidates)
            if not any(self._try_binding(address, port) for port in candidates):
                raise Failure("no TCP port is free" + (" among those of --ports" if ports else ""))
        except OSError as error:
            raise Failure(f"cannot listen on {host or 'any address'}: {error.strerror}") from None
        # This lets a process of the same user, the daemon, bind the port too. Set before the bind,
        # it would let this socket share the port of that user's other trial.
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        return int(self._reservation.getsockname()[1])

    def _try_binding(self, address: str, port: int) -> bool:
        try:
            self._reservation.bind((address, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        return True

    def make_certificate(self, node: str) -> str:
        """Makes an authority that signs for this node alone, and returns its certificate.

        With an authority on each node no key has to travel, which matters because Slurm does not
        encrypt a step's input. The authority's key is deleted, and the node's is kept in memory.
        """
        tls, agent = self.directory / "tls", os.getpid()
        for verb in (["init"], ["issue", node]):
            done = subprocess.run(
                [program("xrcctl"), "cert", *verb, "--dir", str(tls), "--days", _CERTIFICATE_DAYS],
                stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
                preexec_fn=lambda: end_with_parent(agent))
            if done.returncode != 0:
                raise Failure(f"cannot make a certificate: {done.stderr.strip()}")
        key = create_memory_file("xrcm-trial-key")
        os.fchmod(key, 0o600)
        os.write(key, (tls / f"{node}.key").read_bytes())
        self.key = f"/proc/{os.getpid()}/fd/{key}"
        self.certificate = str((tls / f"{node}.crt").rename(self.directory / "node.crt"))
        authority = (tls / "ca.crt").read_text()
        shutil.rmtree(tls)
        return authority


def _listening_address(host: Optional[str]) -> tuple[int, str]:
    if host:
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        return family, str(address[0])
    return (socket.AF_INET6, "::") if socket.has_dualstack_ipv6() else (socket.AF_INET, "0.0.0.0")


def remove_abandoned(parent: Path) -> None:
    """Removes this user's directories from trials whose processes were all killed at once."""
    for path in parent.glob("xrcm-trial.*"):
        if not re.fullmatch(r"xrcm-trial\.[0-9a-f]{16}", path.name):
            continue
        try:
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            continue
        try:
            if os.fstat(lock).st_uid == os.getuid() and _is_this_hosts(path):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
        except OSError:
            pass  # It is in use.
        finally:
            os.close(lock)


def _is_this_hosts(directory: Path) -> bool:
    """On a shared file system, another host's lock may not be visible here."""
    file = directory / _HOST_FILE
    if file.exists() and (host := file.read_bytes()):
        return host == socket.gethostname().encode()
    return time.time() - directory.stat().st_mtime > _UNNAMED_SECONDS

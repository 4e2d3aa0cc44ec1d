"""A QEMU guest with Debian's kernel and systemd as PID 1, which runs processes for the host.

It has no network and no disk. It sees the host's /usr under a writable layer, a built tree as
/opt/xrcm, and `share` as /share. The processors are emulated, so it needs no /dev/kvm.
"""

import contextlib
import re
import socket
import tempfile
import time
from pathlib import Path
from typing import Callable, Iterator, Mapping, Optional, TypeVar, Union

from harness import Process, Tree, wait_until

from .image import kernel_image, make_initramfs
from .remote import Channel, RemotePopen

T = TypeVar("T")

# Seconds. Emulation on a busy machine is slow.
DEADLINE = 300

KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet loglevel=5 panic=-1 oops=panic mitigations=off",
    # On a busy host the kernel's checks of its timers fail, and it stops or takes a slower clock.
    "no_timer_check tsc=reliable",
    # With random addresses, QEMU would translate each library again for each process.
    "norandmaps",
    # Poison and red zones, so that a use after free or an overflow in testhca is reported.
    "slub_debug=FZP,kmalloc-*")
# Anything worse stops the guest.
COMPLAINT = re.compile(r"WARNING:|BUG[: ]|blocked for more than")


def exported(path: Path, tag: str, readonly: bool) -> list[str]:
    escaped = str(path).replace(",", ",,")
    return ["-virtfs", f"local,path={escaped},mount_tag={tag},security_model=none,multidevs=remap"
            + (",readonly=on" if readonly else "")]


class Guest:
    """Boots in the background: see wait_for_boot(). Every user must be able to read `tree`."""

    def __init__(self, directory: Path, tree: Path) -> None:
        self.share = directory / "share"
        self.share.mkdir()
        self.share.chmod(0o755)
        initramfs = make_initramfs(directory / "initramfs")
        ours, theirs = socket.socketpair()
        with theirs:
            self._qemu = Process([
                # So that the guest cannot outlive a test run that is killed.
                "setpriv", "--pdeathsig", "KILL",
                "qemu-system-x86_64", "-accel", "tcg", "-smp", "2", "-m", "2048", "-nic", "none",
                # Newer processors' features, AVX and fast string moves, are slow to emulate.
                "-cpu", "Westmere",
                "-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot",
                "-kernel", kernel_image(), "-initrd", initramfs,
                "-append", " ".join(KERNEL_ARGUMENTS),
                "-chardev", f"socket,id=agent,fd={theirs.fileno()}",
                "-device", "virtio-serial-pci,max_ports=2",
                "-device", "virtserialport,chardev=agent",
                *exported(Path("/usr"), "usr", readonly=True),
                *exported(tree, "tree", readonly=True),
                *exported(self.share, "share", readonly=False)], pass_fds=[theirs.fileno()])
        self._channel = Channel(ours)

    @classmethod
    @contextlib.contextmanager
    def booted(cls, tree: Path) -> Iterator["Guest"]:
        """A guest on a copy of `tree`, so that a build cannot change it meanwhile."""
        with tempfile.TemporaryDirectory(prefix="xrcm-guest.") as directory:
            guest = cls(Path(directory), Tree.copy(tree, Path(directory, "tree")).root)
            try:
                guest.wait_for_boot()
                yield guest
            finally:
                guest.close()

    def wait_for_boot(self) -> None:
        if not self._channel.ready.wait(DEADLINE) or self._channel.closed:
            raise AssertionError(f"the guest did not boot: {self._qemu.describe()}")

    def popen(self, command: list[str], uid: int = 0) -> RemotePopen:
        """For a caller that reads both outputs itself."""
        return RemotePopen(command, self._channel, uid=uid)

    def spawn(self, *command: object, env: Optional[Mapping[str, object]] = None,
              uid: int = 0) -> Process:
        """Starts a command in /tmp. `env` holds added variables."""
        return Process(command, popen=RemotePopen, channel=self._channel, uid=uid,
                       env={name: str(value) for name, value in (env or {}).items()})

    def run(self, script: str, check: bool = True) -> str:
        """Runs bash text as root, stopping at its first failure. Returns all that it printed."""
        process = self.spawn("bash", "-c", f"set -euo pipefail; exec 2>&1; {script}")
        status = process.wait(DEADLINE)
        if self._channel.closed:
            raise AssertionError(f"the guest stopped during:\n{script}\n{self._qemu.describe()}")
        if check and status != 0:
            raise AssertionError(f"status {status} from:\n{script}\n{process.stdout}")
        return process.stdout

    def wait_until(self, condition: Callable[[], T], what: Union[str, Callable[[], str]]) -> T:
        """Asking takes the guest's processors, so it rests for twice as long in between."""
        def restfully() -> T:
            start = time.monotonic()
            if not (value := condition()):
                time.sleep(2 * (time.monotonic() - start))
            return value
        return wait_until(restfully, what, DEADLINE)

    def load_testhca(self) -> None:
        self.run("insmod /root/testhca.ko")

    def unload_testhca(self) -> None:
        self.run("rmmod testhca")

    def check_kernel_log(self) -> None:
        """Fails if the kernel has reported a fault since the last check."""
        log = self.run("dmesg --read-clear")
        if complaint := COMPLAINT.search(log):
            raise AssertionError(f"the kernel reported:\n{log[complaint.start():][:8000]}")

    def close(self) -> None:
        self._qemu.kill()

"""A QEMU guest with Debian's kernel and systemd as PID 1, which runs shell commands for tests.

It has no network and no disk. It sees the host's /usr under a writable layer, and `share` as
/share. The processor is emulated, so it needs no /dev/kvm.
"""

import itertools
import os
import pathlib
import shutil
import subprocess
import time

from harness import Process, wait_until

CACHE = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
UNPACKED = CACHE / "xrcm/unpacked"
KERNEL = UNPACKED / "linux-image-amd64"
MODULES = "virtio_pci 9pnet_virtio 9p overlay autofs4 veth crc32_generic rdma_ucm rdma_rxe"

# Seconds. Emulation on a busy machine is slow.
DEADLINE = 600

ETC = {
    "passwd": "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "hostname": "n0\n",
    "hosts": "127.0.0.1 localhost\n",
    "machine-id": "0123456789abcdef0123456789abcdef\n",
    # Takes the number of a script from the console, and answers with its status.
    "agent": """stty -echo
                echo agent-ready
                while read -r n; do
                  (set -euo pipefail; source /share/$n.sh) </dev/null >/share/$n.out 2>&1
                  echo "agent-done $n $?"
                done""",
    "systemd/system/agent.service": """[Unit]
        Wants=systemd-journald.service
        After=systemd-journald.service
        [Service]
        ExecStart=/bin/bash /etc/agent
        Environment=PATH=/usr/sbin:/usr/bin:/share/tree/libexec PAGER=cat
        StandardInput=tty-force
        LimitMEMLOCK=infinity""",
}


def make_initramfs(root, version):
    (root / "bin").mkdir(parents=True)
    shutil.copy(UNPACKED / "busybox-static/bin/busybox", root / "bin")
    shutil.copy(pathlib.Path(__file__).with_name("init"), root)

    listing = subprocess.check_output(
        ["/sbin/modprobe", "-C", "/dev/null", "-d", KERNEL, "-S", version, "--show-depends", "-a",
         *MODULES.split()], text=True)
    modules = dict.fromkeys(pathlib.Path(line.removeprefix("insmod ").strip())
                            for line in listing.splitlines() if line.startswith("insmod "))
    (root / "modules").mkdir()
    for module in modules:
        shutil.copy(module, root / "modules")
    (root / "modules/order").write_text("".join(f"{module.name}\n" for module in modules))

    (root / "etc/systemd/system").mkdir(parents=True)
    for name, text in ETC.items():
        (root / "etc" / name).write_text(text)
    for name in ("alternatives", "libibverbs.d"):
        shutil.copytree(f"/etc/{name}", root / "etc" / name, symlinks=True)
    for name in ("ld.so.cache", "os-release"):
        shutil.copy(f"/etc/{name}", root / "etc")

    archive = root.with_suffix(".cpio")
    subprocess.run(["sh", "-c", 'find . | cpio --quiet -o -H newc -R 0:0 >"$0"', archive],
                   cwd=root, check=True)
    return archive


class Guest:
    def __init__(self, directory):
        images = list(KERNEL.glob("boot/vmlinuz-*"))
        assert images, f"no kernel in {KERNEL}: run tools/setup"
        initramfs = make_initramfs(directory / "initramfs", images[0].name.removeprefix("vmlinuz-"))
        self.share = directory / "share"
        self.share.mkdir()
        self._numbers = itertools.count()
        self._qemu = Process([
            # So that the guest cannot outlive a test run that is killed.
            "setpriv", "--pdeathsig", "KILL",
            "qemu-system-x86_64", "-accel", "tcg", "-m", "1024", "-nic", "none",
            # Newer processors' features, AVX and fast string moves, are slow to emulate.
            "-cpu", "Westmere",
            "-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot",
            "-kernel", images[0], "-initrd", initramfs,
            # Under load, the kernel's check of the emulated timer can fail and stop the boot.
            # With random addresses, QEMU would translate each library again for each process.
            "-append", "console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off no_timer_check "
                       "norandmaps",
            "-virtfs", "local,path=/usr,mount_tag=usr,security_model=none,readonly=on,"
                       "multidevs=remap",
            "-virtfs", f"local,path={self.share},mount_tag=share,security_model=none"])

    def add_tree(self, tree):
        shutil.copytree(tree, self.share / "tree", symlinks=True)

    def wait_for_boot(self):
        self._qemu.expect("agent-ready", DEADLINE)

    def run(self, script, check=True):
        """Runs bash text as root, stopping at its first failure. Returns all that it printed."""
        number = next(self._numbers)
        (self.share / f"{number}.sh").write_text(script)
        self._qemu.send(number)
        status = self._qemu.expect(rf"agent-done {number} (\d+)", DEADLINE)[1]
        output = (self.share / f"{number}.out").read_text(errors="replace")
        assert not check or status == "0", f"status {status} from:\n{script}\n{output}"
        return output

    def wait_until(self, condition, what):
        """Asking takes the guest's one processor, so it rests for twice as long in between."""
        def restfully():
            start = time.monotonic()
            if not (value := condition()):
                time.sleep(2 * (time.monotonic() - start))
            return value
        return wait_until(restfully, what, DEADLINE)

    def close(self):
        self._qemu.kill()

"""What the guest boots: Debian's kernel, and an initramfs with its modules and its /etc."""

import os
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
TESTHCA = HERE.parents[2] / "sim/testhca"
UNPACKED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xrcm/unpacked"
KERNEL = UNPACKED / "linux-image-amd64"
MODULES = ("virtio_pci virtio_console 9pnet_virtio 9p overlay autofs4 veth crc32_generic rdma_ucm "
           "rdma_rxe")

ETC = {
    "passwd": "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/tmp:/bin/sh\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "hostname": "n0\n",
    "hosts": "127.0.0.1 localhost n0\n",
    "machine-id": "0123456789abcdef0123456789abcdef\n",
    # It sets no LimitMEMLOCK, so an ordinary user's processes get the default.
    "systemd/system/agent.service": """[Unit]
        Wants=systemd-journald.service
        After=systemd-journald.service
        SuccessAction=poweroff-immediate
        FailureAction=poweroff-immediate
        [Service]
        ExecStartPre=/usr/bin/ip link set lo up
        ExecStart=/usr/bin/python3 -I -S /etc/agent.py
        Environment=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/opt/xrcm/libexec PAGER=cat
        StandardOutput=tty
        OOMPolicy=continue""",
}
# The host's files that its /usr needs.
BORROWED = ("alternatives", "libibverbs.d", "openmpi", "ld.so.cache", "os-release")


def kernel_image() -> Path:
    images = list(KERNEL.glob("boot/vmlinuz-*"))
    if not images:
        raise FileNotFoundError(f"no kernel in {KERNEL}: run tools/setup guest")
    return images[0]


def add_modules(directory: Path) -> None:
    """The file `order` lists those to load at boot. testhca waits until it is asked for."""
    release = kernel_image().name.removeprefix("vmlinuz-")
    listing = subprocess.check_output(
        ["/sbin/modprobe", "-C", "/dev/null", "-d", str(KERNEL), "-S", release, "--show-depends",
         "-a", *MODULES.split()], text=True)
    modules = dict.fromkeys(Path(line.removeprefix("insmod ").strip())
                            for line in listing.splitlines() if line.startswith("insmod "))
    directory.mkdir()
    for module in modules:
        shutil.copy(module, directory)
    (directory / "order").write_text("".join(f"{module.name}\n" for module in modules))

    # The lock is for two guests that start at once.
    subprocess.run(["flock", ".", "sh", "-c", 'make -s -j2 >&2 && cp .build/testhca.ko "$0"',
                    directory], cwd=TESTHCA, check=True)


def add_etc(directory: Path) -> None:
    (directory / "systemd/system").mkdir(parents=True)
    for name, text in ETC.items():
        (directory / name).write_text(text)
    shutil.copy(HERE / "agent.py", directory)
    for source in (Path("/etc", name) for name in BORROWED):
        if source.is_dir():
            shutil.copytree(source, directory / source.name, symlinks=True)
        elif source.exists():
            shutil.copy(source, directory)


def make_initramfs(root: Path) -> Path:
    (root / "bin").mkdir(parents=True)
    add_modules(root / "modules")
    add_etc(root / "etc")
    shutil.copy(UNPACKED / "busybox-static/bin/busybox", root / "bin")
    shutil.copy(HERE / "init", root)
    archive = root.with_suffix(".cpio")
    # Whatever the host's umask, the guest's ordinary users have to read /etc.
    subprocess.run(["sh", "-c", 'chmod -R a+rX . && find . | cpio --quiet -o -H newc -R 0:0 >"$0"',
                    archive], cwd=root, check=True)
    return archive

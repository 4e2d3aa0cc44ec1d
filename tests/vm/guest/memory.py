"""tools/guest-memory: the daemon's memory for a receive QP, and a rotation's leak, with libmlx5."""

import argparse
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

from harness import Rank, Stubs, Tree

from . import DEADLINE, NOBODY, Guest, Nodes, install_tree

# The first QPs and rotations also pay for threads, caches and buffers, which then stay.
WARM_UP_QPS = 1024
WARM_UP_ROTATIONS = 2
# For the daemon to give back the memory that a burst of requests took.
SETTLE_SECONDS = 2


def daemon_bytes(nodes: Nodes) -> int:
    time.sleep(SETTLE_SECONDS)
    status = nodes.guest.run(f"cat /proc/{nodes.serving_pid('n0')}/status")
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", status)[0])


def measure(nodes: Nodes, qps: int, rotations: int) -> dict[str, int]:
    guest = nodes.guest
    guest.run("systemctl stop n1-xrcmd.service n1-xrcmd{,-handover}.socket")
    rank = Rank(nodes, "n0", domain="job")
    spare = [rank.create_rcv_qp() for _ in range(WARM_UP_ROTATIONS + rotations)]
    peer = guest.spawn("/usr/bin/python3", "/share/fake_peer.py", NOBODY, "job")

    def connect(count: int) -> int:
        peer.send(count)
        peer.readline(10 * DEADLINE)
        return daemon_bytes(nodes)

    def rotate(count: int) -> int:
        """Releasing one adopted QP moves all the others."""
        for _ in range(count):
            done = nodes.metrics("n0")["xrcm_rotations_total"]
            rank.unreg_rcv_qp(qpn=spare.pop())
            guest.wait_until(lambda: nodes.metrics("n0")["xrcm_rotations_total"] == done + 1,
                             "a rotation")
        return daemon_bytes(nodes)

    few, many = connect(WARM_UP_QPS), connect(qps)
    peer.kill()
    nodes.kill_daemon("n0")
    adopted = daemon_bytes(nodes)
    early, late = rotate(WARM_UP_ROTATIONS), rotate(rotations)
    held = WARM_UP_QPS + qps
    if (found := nodes.resources()["testhca0"]["qp"]) != held:
        raise AssertionError(f"the kernel has {found} QPs, not {held}")
    return {"receive_qps": held, "bytes_per_qp": (many - few) // qps, "daemon_bytes": many,
            "daemon_bytes_after_restart": adopted,
            "leaked_bytes_per_moved_qp": (late - early) // (rotations * held)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/guest-memory", description=(
        "Measures, in the QEMU guest and with libmlx5, the daemon's memory for each receive QP and "
        "what a rotation leaks for each QP that it moves. Prints JSON."))
    parser.add_argument("--qps", type=int, default=16000, help="receive QPs to add (16000)")
    parser.add_argument("--rotations", type=int, default=5, help="rotations to measure (5)")
    options = parser.parse_args()
    if not (1 <= options.qps <= 100_000 and options.rotations >= 1):
        parser.error("--qps takes 1 to 100000, and --rotations at least 1")
    # Past this, the daemon restarts itself to free what has leaked.
    if (WARM_UP_QPS + options.qps) * (WARM_UP_ROTATIONS + options.rotations) > 450_000:
        parser.error("that would move more than 450000 QPs: ask for fewer QPs or rotations")

    tree = Path(os.environ["XRCM_TREE"])
    with Guest.booted(tree) as guest:
        Stubs(Tree(tree), guest.share)
        shutil.copy(Path(__file__).with_name("fake_peer.py"), guest.share)
        guest.load_testhca()
        install_tree(guest)
        figures = measure(Nodes(guest), options.qps, options.rotations)
        guest.check_kernel_log()
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    try:
        main()
    except (AssertionError, OSError) as error:
        sys.exit(f"tools/guest-memory: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

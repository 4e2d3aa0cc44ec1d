"""tools/demo --kernel: the main job on a real kernel and libmlx5, through the death of a daemon."""

import sys
import time
from pathlib import Path

from . import AllToAll, Guest, Nodes, install_tree
from .nodes import DEVICES

RANKS_PER_NODE = 2
START = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - START:3.0f} s] {text}", flush=True)


def show_qps(nodes: Nodes, when: str) -> list[list[int]]:
    say(f"The kernel's QPs {when}, by `rdma resource`:")
    numbers = []
    for node in nodes.nodes:
        send, receive = nodes.qps(node, "send_qps"), nodes.qps(node, "recv_qps")
        print(f"{'':10}{node} ({DEVICES[node]}): {len(send)} XRC send, {len(receive)} XRC receive")
        numbers += [send, receive]
    return numbers


def show_traffic(job: AllToAll) -> None:
    for _ in range(3):
        job.wait_for_traffic()
    delivered = zip(job.nodes.nodes, job.nodes.delivered_bytes())
    say("Delivered so far: " + ", ".join(f"{count:,} bytes to {node}" for node, count in delivered))


def run(guest: Guest) -> None:
    guest.load_testhca()
    say(f"Linux {guest.run('uname -r').strip()} is up, with two testhca devices")
    install_tree(guest)
    nodes = Nodes(guest)
    say("xrcmd serves n0 and n1, under its systemd units")
    before = nodes.resources()

    job = AllToAll(nodes, RANKS_PER_NODE, pause_ms=50)
    say(f"{len(job.ranks)} ranks of an ordinary user exchange checked messages through libmlx5")
    qps = show_qps(nodes, "under the job")
    show_traffic(job)

    say(f"Killing n0's daemon, pid {nodes.serving_pid('n0')}, with SIGKILL")
    nodes.kill_daemon("n0")
    say(f"Its successor, pid {nodes.serving_pid('n0')}, has adopted the receive QPs")
    if show_qps(nodes, "after the kill") != qps:
        raise AssertionError("the QPs are not those from before the kill")
    show_traffic(job)

    totals = job.finish()
    say(f"The job has ended: {totals['sent']:,} messages sent and {totals['received']:,} received, "
        f"{totals['rdma_checks']:,} RDMA and {totals['atomic_checks']:,} atomic checks")
    nodes.wait_until_empty()
    guest.wait_until(lambda: nodes.resources() == before, "the kernel's counts to return")
    show_qps(nodes, "after the job")
    guest.check_kernel_log()


def main(tree: Path) -> int:
    say("Building testhca, and booting Debian's kernel under QEMU's emulation")
    try:
        with Guest.booted(tree) as guest:
            run(guest)
    except (AssertionError, OSError) as error:
        say(f"FAILED: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    say("PASSED: no message was lost, duplicated, reordered, corrupt or misdelivered")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

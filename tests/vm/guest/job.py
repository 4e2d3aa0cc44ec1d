"""The main job, `xrcm-bench alltoall`, on the guest's two nodes and as an ordinary user."""

import json
import signal
from typing import Any

from harness.alltoall import FAULTS

from .machine import DEADLINE
from .nodes import Nodes


DOMAIN = "alltoall"


class AllToAll:
    """Runs until finish(). Every rank has connected once it is constructed."""

    def __init__(self, nodes: Nodes, ranks_per_node: int = 2, pause_ms: int = 500) -> None:
        self.nodes = nodes
        places = [node for node in nodes.nodes for _ in range(ranks_per_node)]
        job = {"XRCM_SIZE": len(places), "XRCM_NODES": "n[0-1]", "XRCM_DOMAIN": DOMAIN}
        # The ranks poll, and would otherwise keep a starting daemon from the two processors.
        self.ranks = [
            nodes.spawn(node, "nice", "-n19", "xrcm-bench", "alltoall", "--json", "--seconds", 3600,
                        "--timeout", DEADLINE, "--pause-ms", pause_ms,
                        env={**job, "XRCM_RANK": rank})
            for rank, node in enumerate(places)]

        def connected() -> bool:
            self.check_running()
            return "have connected" in self.ranks[0].stderr
        nodes.guest.wait_until(connected, "the job to connect")

    def check_running(self) -> None:
        for rank in self.ranks:
            if rank.returncode is not None:
                raise AssertionError(rank.describe())

    def wait_for_traffic(self) -> None:
        """Until each node has received more, by its device's count."""
        before = self.nodes.delivered_bytes()

        def more() -> bool:
            self.check_running()
            return all(now > then for now, then in zip(self.nodes.delivered_bytes(), before))
        self.nodes.guest.wait_until(more, "more traffic")

    def finish(self) -> dict[str, Any]:
        """Ends the job, checks that it saw no fault, and returns its totals."""
        self.check_running()
        self.ranks[0].send_signal(signal.SIGUSR1)
        for rank in self.ranks:
            rank.wait(DEADLINE, check=True)
        totals = json.loads(self.ranks[0].stdout)
        if (any(totals[fault] for fault in FAULTS) or totals["ranks"] != len(self.ranks)
                or not totals["sent"] == totals["received"] > 0):
            raise AssertionError(f"the job saw a fault: {totals}")
        return totals

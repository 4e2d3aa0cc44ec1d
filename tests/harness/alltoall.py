"""The main job, as background traffic that must come through whatever a test does meanwhile."""

import json
import signal

FAULTS = ("lost", "duplicated", "reordered", "corrupt", "misdelivered")


class AllToAll:
    """Runs `xrcm-bench alltoall` on every node until finish(). It has connected once constructed.

        job = AllToAll(cluster, ranks_per_node=2)
        cluster.fault("kill-daemon", "n0")
        job.wait_for_traffic()
        job.finish()

    `program` is the words that start xrcm-bench. The other options are those of Cluster.spawn_job.
    """

    def __init__(self, cluster, ranks_per_node=2, pause_ms=10, program=("xrcm-bench",), **how):
        self.cluster = cluster
        self.nodes = cluster.nodes[:how.get("nodes")]
        self.ranks = len(self.nodes) * ranks_per_node
        self.process = cluster.spawn_job(
            *program, "alltoall", "--json", "--seconds", 3600, "--pause-ms", pause_ms,
            ranks_per_node=ranks_per_node, **how)
        cluster.wait_until(lambda: "connected" in self._running().stderr, "the job to connect")

    def _running(self):
        ended = self.process.returncode is not None or "xrcm-sim: rank" in self.process.stderr
        assert not ended, self.process.describe()
        return self.process

    def wait_for_traffic(self):
        """Until each of the job's nodes has received more, by its device's count."""
        def delivered():
            self._running()
            status = self.cluster.status()
            return [status[node]["delivered_bytes"] for node in self.nodes]
        before = delivered()
        self.cluster.wait_until(lambda: all(map(int.__gt__, delivered(), before)), "more traffic")

    def stop(self):
        """Ends the job, and returns its totals whatever they are."""
        self._running().send_signal(signal.SIGUSR1)
        self.process.wait()
        assert self.process.stdout, self.process.describe()
        return json.loads(self.process.stdout)

    def finish(self):
        """Ends the job, checks that it saw no fault, and returns its totals."""
        totals = self.stop()
        assert self.process.returncode == 0, self.process.describe()
        assert [totals[fault] for fault in FAULTS] == [0] * len(FAULTS), totals
        assert totals["ranks"] == self.ranks and totals["sent"] == totals["received"] > 0, totals
        return totals

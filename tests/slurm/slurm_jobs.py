"""Batch jobs that run until a test ends them, and what the daemons show of them."""

import json
import pathlib
import tempfile

from harness import wait_until

ENDLESS = "xrcm-bench alltoall --json --seconds 3600 --pause-ms 20"
# Two ranks on each of n0 and n1.
FOUR_RANKS = ("--nodelist=n[0-1]", "--nodes=2", "--ntasks-per-node=2")


def show(slurm, node, kind, *filters, **how):
    listing = slurm.run(node, "xrcctl", "--json", kind, "show", *filters, **how)
    return json.loads(listing.stdout)[kind + "s"]


def domain_names(slurm, node, *filters, **how):
    return sorted(row["domain"]["name"] for row in show(slurm, node, "domain", *filters, **how))


class BatchJob:
    """A script on FOUR_RANKS, in a directory of its own. `how` is for Slurm.sbatch."""

    def __init__(self, slurm, script, *options, **how):
        self.slurm = slurm
        self.directory = pathlib.Path(tempfile.mkdtemp(dir=slurm.scratch))
        self.directory.chmod(0o777)
        self.id = slurm.sbatch(f"cd {self.directory}; {script}", *FOUR_RANKS, *options, **how)

    @property
    def output(self):
        return self.slurm.output(self.id)

    def wait_for_output(self, text, count=1):
        def printed():
            ended = self.slurm.job_state(self.id) in ("COMPLETED", "FAILED")
            found = self.output.count(text) >= count
            assert found or not ended, f"job {self.id} has ended: {self.output}"
            return found
        wait_until(printed, lambda: f"{count} of {text!r} from job {self.id}: {self.output}")

    def clients(self, node):
        return show(self.slurm, node, "client", "job", self.id)

    def cancel(self):
        """Returns once the epilog has run on every node."""
        self.slurm.login("scancel", self.id, user="root")
        self.slurm.wait_for_job(self.id, "CANCELLED")


class BenchJob(BatchJob):
    """`xrcm-bench alltoall` under srun."""

    def __init__(self, slurm, *options, srun="srun", **how):
        super().__init__(slurm, f"{srun} {ENDLESS}", *options, **how)
        self.wait_for_output("have connected")

    def finish(self):
        """The benchmark's exit status says that no message was lost, damaged or misdelivered."""
        self.slurm.login("scancel", "--signal=USR1", self.id, user="root")
        self.slurm.wait_for_job(self.id)
        totals = json.loads(self.output[self.output.index("{"):])
        assert totals["ranks"] == 4 and totals["sent"] == totals["received"] > 0


class MpiJob(BatchJob):
    """Ranks that have traded with the other node, and do so again at finish()."""

    def __init__(self, slurm, launcher, program, *options, **how):
        super().__init__(slurm, f"{launcher} {program} again 100000", *options, **how)
        self.wait_for_output("ready", 4)

    def finish(self):
        (self.directory / "go").touch()
        self.slurm.wait_for_job(self.id)

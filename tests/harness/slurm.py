"""Debian's Slurm, on the nodes of a simulated cluster.

Slurm and MUNGE run in network, mount, UTS and PID namespaces of their own, from the packages that
tools/setup unpacks. So nothing is installed on the host, and nothing outlives the cluster. The
devices and xrcm's daemons stay outside, and a pid that xrcctl shows is one that a test can signal.
"""

import os
import pathlib
import subprocess

from .cluster import Cluster
from .process import Process
from .wait import DEADLINE, wait_until

HERE = pathlib.Path(__file__).parent
UNPACKED = pathlib.Path(os.environ.get("XDG_CACHE_HOME", pathlib.Path.home() / ".cache"),
                        "xrcm/unpacked")
PACKAGES = ["slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins", "munge"]
UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child"]

# They exist only inside the namespaces.
USERS = {"alice": 2001, "bob": 2002}

# Open MPI over xrcm or not at all, between nodes that reach each other on loopback.
OPEN_MPI = {"OMPI_MCA_pml": "cm", "OMPI_MCA_mtl": "ofi",
            "OMPI_MCA_mtl_ofi_provider_include": "xrcm", "FI_XRCM_YIELD": "1",
            "OMPI_MCA_oob_tcp_if_include": "lo", "OMPI_MCA_if_retain_loopback": "1",
            "OMPI_MCA_hwloc_base_binding_policy": "none"}

CONFIGURATION = """\
ClusterName=sim
SlurmctldHost=ctl
SlurmUser=root
StateSaveLocation={directory}/state
SlurmctldLogFile={directory}/slurmctld.log
SlurmdSpoolDir={directory}/spool-%n
SlurmdLogFile={directory}/slurmd-%n.log
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdParameters=config_overrides
TmpFS=/var/tmp
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog=/etc/slurm/task-prolog
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
MessageTimeout=60
NodeName=n[0-{last}] Port=[17000-{last_port}] CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""
EPILOG = "Epilog={tree}/libexec/xrcm/xrcm-epilog\n"
# With a shorter interval, slurmctld never gets to ping a node that was resumed.
HEALTH_CHECK = "HealthCheckProgram={tree}/libexec/xrcm/xrcm-health\nHealthCheckInterval=3\n"


class Slurm(Cluster):
    """A Cluster whose nodes have 8 CPUs each in Slurm's one partition.

        slurm.login("srun", "-N2", "xrcm-bench", "alltoall", user="bob").stdout

    Slurm runs the shipped epilog unless the cluster has `no_daemons`, and the shipped health check
    if it has `health_check`. Every node sees `scratch`, where commands start. /var/tmp is each
    node's own: see local(). The device's variables reach a task through a TaskProlog, and its
    daemon is in /run/xrcm.
    """

    @staticmethod
    def why_unavailable():
        """None if Slurm can run here."""
        if os.geteuid() != 0:
            return "Slurm needs root"
        if not all((UNPACKED / package).is_dir() for package in PACKAGES):
            return "Slurm is not unpacked: run `tools/setup unpack`"
        trial = subprocess.run(
            [*UNSHARE, "--mount-proc", "mount", "-t", "overlay", "-o",
             f"lowerdir={UNPACKED}/munge/usr:/usr", "overlay", "/usr"],
            capture_output=True, text=True)
        if trial.returncode != 0:
            return f"Slurm needs namespaces and overlayfs: {' '.join(trial.stderr.split())}"
        return None

    def __init__(self, tree, nodes=3, health_check=False, **options):
        self._init = None
        super().__init__(tree, nodes, **options)
        self._directory = self.scratch / "slurm"
        try:
            self._write_usr()
            self._write_etc(("" if options.get("no_daemons") else EPILOG) +
                            (HEALTH_CHECK if health_check else ""))
            self._write_nodes()
            layers = [self._directory / "usr", *(UNPACKED / name / "usr" for name in PACKAGES)]
            self._init = Process([*UNSHARE, HERE / "slurm-init", self._directory,
                                  ":".join(map(str, layers)), *self.nodes],
                                 env={"PATH": "/usr/sbin:/usr/bin"})
            self._init_pid = self._init.readline()
            self.wait_until_idle()
        except BaseException:
            print(*(f"{title}:\n{text}" for title, text in self.log_tails()), sep="\n")
            self.close()
            raise

    def _write(self, name, text, mode=0o644):
        path = self._directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)

    def _link(self, name, target):
        path = self._directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)

    def _write_usr(self):
        # Debian's packages make these links when they are installed.
        for daemon in ("slurmctld", "slurmd", "slurmstepd"):
            self._link(f"usr/sbin/{daemon}", f"{daemon}-wlm")

    def _write_etc(self, hooks):
        self._write("etc/hosts", f"127.0.0.1 localhost\n10.77.0.1 ctl {' '.join(self.nodes)}\n")
        users = {"root": 0, **USERS, "nobody": 65534}.items()
        self._write("etc/passwd", "".join(f"{name}:x:{uid}:{uid}::{self.scratch}:/bin/bash\n"
                                          for name, uid in users))
        self._write("etc/group", "".join(f"{name}:x:{uid}:\n" for name, uid in users))
        last = len(self.nodes) - 1
        self._write("etc/slurm/slurm.conf", (CONFIGURATION + hooks).format(
            tree=self.tree, directory=self._directory, last=last, last_port=17000 + last))
        self._write("etc/slurm/task-prolog", '#!/bin/sh\ncat "/etc/slurm/$SLURMD_NODENAME.env"\n',
                    0o755)

    def _write_nodes(self):
        for node in ["ctl", *self.nodes]:
            self.local(node).mkdir(parents=True)
            self.local(node).chmod(0o1777)
        for node, status in self.status().items():
            self._write(f"etc/slurm/{node}.env", "".join(
                f"export {line}\n" for line in self.run(node, "env").stdout.splitlines()
                if line.startswith(("LD_PRELOAD=", "SOFTHCA_", "FI_PROVIDER_PATH="))))
            self._link(f"run/{node}", status.get("runtime_dir", "/run/xrcm"))

    def local(self, node):
        """What the node sees as /var/tmp, which is also its TMPDIR. The login host is "ctl"."""
        return self._directory / "local" / node

    def spawn_login(self, *command, user="alice", env=None):
        """Starts a command on the login host. Use scancel to signal a job."""
        uid = USERS.get(user, 0)
        env = {"PATH": f"{self.tree}/bin:{self.tree}/libexec:/usr/bin", "HOME": self.scratch,
               "USER": user, "TMPDIR": "/var/tmp", **OPEN_MPI, **(env or {})}
        process = Process(
            ["nsenter", "--target", self._init_pid, "--net", "--mount", "--uts", "--pid",
             "--setuid", uid, "--setgid", uid, "env", "--chdir", self.scratch, *command],
            env={name: str(value) for name, value in env.items()})
        self._processes.append(process)
        return process

    def login(self, *command, check=True, timeout=DEADLINE, **how):
        """Runs a command on the login host to its end, and returns the Process."""
        process = self.spawn_login(*command, **how)
        process.wait(timeout, check)
        if check and not process.stderr:
            self._processes.remove(process)
        return process

    def sbatch(self, script, *options, **how):
        """Submits a shell command, and returns the job's number."""
        return int(self.login("sbatch", "--parsable", "--open-mode=append", *options, "--wrap",
                              script, **how).stdout)

    def output(self, job):
        """What a batch job has printed so far."""
        path = self.scratch / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def job_state(self, job):
        return self.login("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").stdout.strip()

    def wait_for_job(self, job, state="COMPLETED"):
        """Until the job has this state. Any other final state fails at once."""
        def reached():
            now = self.job_state(job)
            assert now in (state, "PENDING", "CONFIGURING", "RUNNING", "COMPLETING"), (
                f"job {job} is {now}: {self.output(job)}")
            return now == state
        wait_until(reached, lambda: f"job {job} to be {state}: {self.output(job)}")

    def node_states(self):
        """{"n0": ("idle", "none"), ...}: each node's state and reason."""
        lines = self.login("sinfo", "-hN", "-o", "%N %T %E").stdout.splitlines()
        return {node: (state, reason)
                for node, state, reason in (line.split(" ", 2) for line in lines)}

    def wait_until_idle(self):
        """Until no node has a job or an epilog running, or is drained."""
        wait_until(lambda: {state for state, _ in self.node_states().values()} == {"idle"},
                   lambda: f"idle nodes: {self.node_states()}")

    def reset(self):
        """Cancels every job and resumes every node, for the next test."""
        self.login("scancel", "--partition", "all", user="root")
        for node, (state, _) in self.node_states().items():
            if state.startswith("drain"):
                self.login("scontrol", "update", f"NodeName={node}", "State=RESUME", user="root")
        self.wait_until_idle()

    def _logs(self):
        logs = super()._logs()
        if self._final_logs is not None:
            return logs
        files = [*self.scratch.glob("slurm/slurm*.log"), *self.scratch.glob("slurm-*.out")]
        return [(path.name, path.read_text(errors="replace")) for path in sorted(files)] + logs

    def close(self):
        try:
            if self._init:
                self._init.wait()
        finally:
            super().close()

"""The commands that start the agents: one srun for all nodes, or a remote shell for each."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from typing import Optional

from .messages import MARK
from .system import program

# BatchMode, because a prompt for each of many nodes is of no use.
DEFAULT_REMOTE_SHELL = "ssh -x -T -o BatchMode=yes -o ConnectTimeout=30"

# The agent runs under this script, which outlives it. If the agent fails or is killed, the script
# removes its directory and tells the launcher, which would not learn from srun which node it was.
# It is one line without single quotes, so that any login shell passes it on unchanged.
_AGENT_SCRIPT = (
    'trap : HUP INT QUIT TERM USR1 USR2; node=${1:-$SLURMD_NODENAME}; '
    '"$3" -I "$4" --agent "$node" "$2" && exit; status=$?; [ -O "$2" ] && rm -rf "$2"; '
    f'echo "{MARK}:$node:=' r'{\"kind\": \"ended\", \"status\": $status}"')

# srun reads the job's own options, such as its tasks and their memory, from other SLURM_ variables.
_SLURM_VARIABLES_FOR_AGENTS = re.compile(r"SLURM_(JOB_?ID|CONF\w*|CLUSTER_NAME|JWT|SACK\w*)")


@dataclass
class Transport:
    """A command whose standard input and output lead to the agents of `nodes`."""

    nodes: list[str]
    words: list[str]
    env: Optional[dict[str, str]] = None


def _agent_command(node: str, directory: str) -> list[str]:
    return ["/bin/sh", "-c", _AGENT_SCRIPT, "xrcm-trial", node, directory, sys.executable,
            program("xrcm-trial")]


def remote_shells(shell: list[str], nodes: list[str], directory: str) -> list[Transport]:
    return [Transport([node], [*shell, node, "exec " + shlex.join(_agent_command(node, directory))])
            for node in nodes]


def slurm_step(nodes: list[str], directory: str) -> Transport:
    """A step that may use all of the job's CPUs and memory, and takes none from other steps."""
    env = {name: value for name, value in os.environ.items()
           if not name.startswith(("SLURM_", "SRUN_"))
           or _SLURM_VARIABLES_FOR_AGENTS.fullmatch(name)}
    return Transport(nodes, [
        "srun", "--job-name=xrcm-trial", f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}",
        f"--ntasks={len(nodes)}", "--ntasks-per-node=1", "--overlap", "--whole", "--mem=0",
        "--gres=none", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--chdir=/",
        "--input=all", "--kill-on-bad-exit=0", "--wait=0", "--quiet",
        *_agent_command("", directory)], env)


def _ask_slurm(*words: str) -> str:
    try:
        return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True,
                              errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def slurm_addresses(nodes: list[str]) -> dict[str, str]:
    """Each node's NodeAddr, where Slurm tells: its name for a node need not be one in DNS."""
    listing = _ask_slurm("sinfo", "--all", "--noheader", "--Node", f"--nodes={','.join(nodes)}",
                         "--format=%N %o")
    return dict(re.findall(r"^(\S+) ([\w.:-]+)$", listing, re.MULTILINE))


def slurm_counts_overlapping_steps() -> bool:
    """Before 22.05, a step with --overlap shares its CPUs only with steps that have it too."""
    version = re.search(r"(\d+)\.\d+", _ask_slurm("srun", "--version"))
    return version is not None and int(version[1]) < 22

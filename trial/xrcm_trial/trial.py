"""xrcm-trial: runs a job over daemons of the user's own. See xrcm-trial(1)."""

import argparse
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Callable, Optional

from .agents import Agents, Command
from .environment import job_path, job_variables
from .job import run_job
from .options import Parser, Site, add_site_options, positive_integer, read_site
from .system import (Failure, Interrupted, hear_of_children, ignore_ending_signals, program,
                     raise_on_ending_signals, say)

# As env(1) and timeout(1) have it, so that it stands apart from most jobs' own.
_TRIAL_FAILED = 125
_MAX_RANKS_PER_NODE = 1024
_LOG_BYTES = 16 << 20


def parse_command_line() -> tuple[argparse.Namespace, Site]:
    parser = Parser(prog="xrcm-trial", allow_abbrev=False,
                    usage="%(prog)s [OPTION...] -- COMMAND [ARGUMENT...]",
                    description="Starts your own xrcm daemons, without root, runs COMMAND over "
                                "them, and removes them. See xrcm-trial(1).",
                    epilog="example: salloc -N2 -n8 xrcm-trial -- srun xrcm-bench alltoall")
    add_site_options(parser, "how long each stage of the start may take")
    parser.add_argument("--ranks-per-node", metavar="N", type=positive_integer,
                        help="run N copies of COMMAND on each node, and not one here")
    parser.add_argument("--log-dir", metavar="DIR", type=Path,
                        help="keep the daemons' logs, as DIR/NODE.log")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("there is no COMMAND to run")
    if (options.ranks_per_node or 0) > _MAX_RANKS_PER_NODE:
        parser.error(f"--ranks-per-node: the most is {_MAX_RANKS_PER_NODE}")
    if options.log_dir and not (options.log_dir.is_dir() and os.access(options.log_dir, os.W_OK)):
        parser.error(f"--log-dir: {str(options.log_dir)!r} is not a writable directory")
    try:
        return options, read_site(options)
    except Failure as failure:
        parser.error(str(failure))


def check_nodes(agents: Agents, timeout: int) -> None:
    """Finds now what would otherwise make the job hang: a port that is down, or a firewall."""
    def ask_all(words: Callable[[int], list[str]]) -> list[Command]:
        commands = [agents.spawn(node, [program("xrcctl"), *words(index)],
                                 {"XRCM_SOCKET": agents.socket})
                    for index, node in enumerate(agents.nodes)]
        agents.finish(commands, timeout)
        return commands

    for command in ask_all(lambda _: ["node", "check", "--json"]):
        # The limit on locked memory is the user's, and may be enough for the job.
        _require_checks(agents, command, "is not fit for a job", tolerated="memlock")
    if len(agents.nodes) > 1:
        following = agents.nodes[1:] + agents.nodes[:1]
        for command, peer in zip(ask_all(lambda at: ["peer", "ping", following[at], "--json"]),
                                 following):
            _require_checks(agents, command, f"cannot reach {peer}")


def _require_checks(agents: Agents, command: Command, problem: str, tolerated: str = "") -> None:
    if command.status == 0:
        return
    try:
        start = command.text.index("{")
        answer = json.JSONDecoder().raw_decode(command.text, start)[0]
        checks = answer.get("steps") or answer["checks"]
    except (ValueError, KeyError):
        reason = agents.failures.get(command.node) or command.text.strip() or "xrcctl timed out"
        raise Failure(f"{command.node} {problem}: {reason}") from None
    for check in checks:
        if not check.get("ok") and check["name"] != tolerated:
            advice = (". If a firewall or another network is in the way, see --ports and --address"
                      if check["name"] == "control" else "")
            raise Failure(f"{command.node} {problem}: {check['name']}: {check['detail']}{advice}")


def run_here(agents: Agents, words: list[str], added: dict[str, str]) -> int:
    """The job goes on when a node is lost, since it may have no more need of that node."""
    told: set[str] = set()

    def tell_of_failures() -> None:
        agents.read_messages(0)
        for node in sorted(agents.failures.keys() - told):
            told.add(node)
            say(f"{node} has lost its daemon: {agents.failures[node]}")

    return run_job(words, {**os.environ, **added}, tell_of_failures)


def run_ranks(agents: Agents, words: list[str], added: dict[str, str], per_node: int) -> int:
    """Returns the status of the first rank that fails, which ends the job."""
    def write_output(stream: int, data: bytes) -> None:
        file = sys.stdout.buffer if stream == 1 else sys.stderr.buffer
        file.write(data)
        file.flush()

    passed = {name: value for name, value in os.environ.items()
              if name.startswith(("XRCM_", "FI_"))}
    env = {"XRCM_DOMAIN": "trial", **passed, **added, "XRCM_NODES": ",".join(agents.nodes),
           "XRCM_SIZE": str(per_node * len(agents.nodes))}
    ranks = []
    for rank in range(per_node * len(agents.nodes)):
        node = agents.nodes[rank // per_node]
        ranks.append(agents.spawn(node, words, {**env, "XRCM_RANK": str(rank), "XRCM_NODE": node},
                                  os.getcwd(), write_output))
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)

    def first_failure() -> Optional[int]:
        return next((rank.status for rank in ranks if rank.status), None)

    while not (agents.failures or first_failure() or all(map(agents.has_ended, ranks))):
        agents.read_messages(60)
    for node, why in agents.failures.items():
        raise Failure(f"{node}: {why}")
    status = first_failure() or 0
    agents.finish(ranks, 2)  # The others may have something to say about it.
    return status


def save_logs(agents: Agents, directory: Path) -> None:
    commands = [agents.spawn(node, ["tail", "-c", str(_LOG_BYTES), agents.log], {})
                for node in agents.nodes]
    agents.finish(commands, 20)
    for command in commands:
        if command.status == 0:
            try:
                (directory / f"{command.node}.log").write_bytes(command.output)
            except OSError as error:
                say(f"cannot keep the log of {command.node}: {error}")


def main() -> int:
    hear_of_children()
    agents = None
    try:
        raise_on_ending_signals()
        options, site = parse_command_line()
        name = options.command[0]
        if not options.ranks_per_node and not shutil.which(name, path=job_path()):
            exists = "/" in name and os.path.exists(name)
            say(f"cannot run {name!r}: {'it is not executable' if exists else 'no such command'}")
            return 126 if exists else 127
        agents = Agents(site, say)
        agents.connect()
        try:
            agents.start_daemons()
            check_nodes(agents, site.timeout)
            added = job_variables(site, agents.socket)
            if options.ranks_per_node:
                return run_ranks(agents, options.command, added, options.ranks_per_node)
            return run_here(agents, options.command, added)
        finally:
            ignore_ending_signals()
            if options.log_dir:
                save_logs(agents, options.log_dir)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (Failure, OSError) as failure:
        say(str(failure))
        return _TRIAL_FAILED
    except Interrupted as interrupted:
        return interrupted.status
    finally:
        ignore_ending_signals()
        if agents:
            agents.close()

"""The options that xrcm-trial and xrcm-report share: which nodes, and how their daemons run."""

import argparse
import ipaddress
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from typing import NoReturn, Optional

from .config import read_user_config
from .hostlist import expand_hostlist
from .system import Failure, program, say
from .transport import DEFAULT_REMOTE_SHELL

# A socket's path has 107 bytes, of which the trial's directory and the socket's name take 48.
_MAX_TMPDIR_BYTES = 59


@dataclass
class Site:
    nodes: list[str]
    remote_shell: Optional[list[str]]  # None under Slurm.
    tmpdir: str
    addresses: dict[str, str]  # Empty without --address.
    ports: Optional[tuple[int, int]]
    configs: dict[str, str]  # By node, and under "" for all others.
    timeout: int


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{message}\nSee `{self.prog} --help`.")
        sys.exit(2)


def positive_integer(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999999")
    return int(text)


def add_site_options(parser: Parser, timeout_help: str) -> None:
    add = parser.add_argument
    add("--hosts", metavar="LIST",
        help="reach these nodes, such as 'n[1-4]', with ssh (default: the Slurm allocation)")
    add("--rsh", metavar="COMMAND", help="the remote shell for --hosts, in place of ssh")
    add("--config", metavar="[NODE=]FILE", action="append", default=[],
        help="the daemons' [[rail]], [timers], [limits] and [log], for all nodes or for one")
    add("--address", metavar="PATTERN",
        help="where the daemons listen and dial, such as '{node}-ib' (default: the node's name)")
    add("--ports", metavar="FIRST-LAST", help="TCP ports to choose from (default: any free one)")
    add("--tmpdir", metavar="DIR", default="/tmp",
        help="a directory of which each node has its own (default: /tmp)")
    add("--timeout", metavar="SECONDS", type=positive_integer, default=120,
        help=f"{timeout_help} (default: 120)")


def read_site(options: argparse.Namespace) -> Site:
    """Checks all that can be checked before anything starts."""
    for name in ("xrcmd", "xrcctl"):
        if not os.access(program(name), os.X_OK):
            raise Failure(f"{program(name)} is missing; install all of xrcm")
    nodes = _read_nodes(options.hosts)
    return Site(nodes, _read_remote_shell(options.hosts, options.rsh), _read_tmpdir(options.tmpdir),
                _read_addresses(options.address, nodes), _read_ports(options.ports),
                _read_configs(options.config, nodes), options.timeout)


def _read_nodes(hosts: Optional[str]) -> list[str]:
    source = "--hosts"
    if hosts is None:
        source = "SLURM_JOB_NODELIST"
        if source not in os.environ or "SLURM_JOB_ID" not in os.environ:
            raise Failure("this is not inside a Slurm allocation; run it under salloc or sbatch, "
                          "or name the nodes with --hosts")
        hosts = os.environ[source]
    try:
        return expand_hostlist(hosts)
    except Failure as failure:
        raise Failure(f"{source}: {failure}") from None


def _read_remote_shell(hosts: Optional[str], command: Optional[str]) -> Optional[list[str]]:
    if hosts is None:
        if command is not None:
            raise Failure("--rsh needs --hosts")
        if not shutil.which("srun"):
            raise Failure("srun is not on the PATH")
        return None
    try:
        words = shlex.split(DEFAULT_REMOTE_SHELL if command is None else command)
    except ValueError as error:
        raise Failure(f"--rsh: {command!r} cannot be split into words: {error}") from None
    if not words or not shutil.which(words[0]):
        raise Failure(f"the remote shell {''.join(words[:1])!r} is not a program on the PATH; "
                      "see --rsh")
    return words


def _read_tmpdir(path: str) -> str:
    if not path.startswith("/") or not path.isprintable() or re.search("[{}]", path):
        raise Failure(f"--tmpdir: {path!r} is not an absolute path without braces or control "
                      "characters")
    path = os.path.normpath(path)
    if len(path.encode()) > _MAX_TMPDIR_BYTES:
        raise Failure(f"--tmpdir: {path!r} is longer than the {_MAX_TMPDIR_BYTES} bytes that leave "
                      "room for a socket's name")
    return path


def _read_addresses(pattern: Optional[str], nodes: list[str]) -> dict[str, str]:
    if pattern is None:
        return {}
    addresses = {node: pattern.replace("{node}", node) for node in nodes}
    for address in addresses.values():
        try:
            ipaddress.ip_address(address)
        except ValueError:
            if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,62}(\.[\w-]{1,63})*", address, re.ASCII):
                raise Failure(f"--address: {address!r} is not a host name or an IP address; only "
                              "{node} is replaced") from None
    return addresses


def _read_ports(text: Optional[str]) -> Optional[tuple[int, int]]:
    if text is None:
        return None
    ends = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not ends or not 1024 <= int(ends[1]) <= int(ends[2]) <= 65535:
        raise Failure(f"--ports: {text!r} is not a range within 1024-65535")
    return int(ends[1]), int(ends[2])


def _read_configs(arguments: list[str], nodes: list[str]) -> dict[str, str]:
    configs = {}
    for argument in arguments:
        node, equals, path = argument.partition("=")
        if not equals or "/" in node:
            node, path = "", argument
        elif node not in nodes:
            raise Failure(f"--config: {node!r} is not one of the nodes")
        if node in configs:
            raise Failure(f"--config: there are two files for {node or 'all nodes'}")
        configs[node] = read_user_config(path)
    return configs

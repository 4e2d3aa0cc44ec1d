"""xrcm-report: checks an adapter on two nodes, and writes one file. See xrcm-report(1)."""

import argparse
import os
import re
import time

from .agents import Agents
from .checks import Checks
from .options import Parser, Site, add_site_options, positive_integer, read_site
from .report_file import FAILED, OK, SKIPPED, ReportFile, Step
from .system import (Failure, Interrupted, hear_of_children, ignore_ending_signals,
                     raise_on_ending_signals, say)

_MAX_RANKS_PER_NODE = 256
_STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*"|'[^'\n]*')|#.*""")


def parse_command_line() -> tuple[argparse.Namespace, Site, ReportFile]:
    parser = Parser(prog="xrcm-report", allow_abbrev=False, usage="%(prog)s [OPTION...]",
                    description="Checks and measures xrcm on two nodes, without root, and writes "
                                "one file to attach to a bug report. See xrcm-report(1).",
                    epilog="example: salloc -N2 --exclusive xrcm-report")
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="a new file (default: xrcm-report-DATE-TIME.txt)",
        default=time.strftime("xrcm-report-%Y%m%d-%H%M%S.txt"))
    add("--installed", action="store_true", help="use the nodes' own daemons, and start none")
    add("--restart", action="store_true",
        help="with --installed, as root: also restart and kill the first node's daemon")
    add("--seconds", metavar="N", type=positive_integer, default=2,
        help="the length of each benchmark (default: 2)")
    add("--ranks-per-node", metavar="N", type=positive_integer, default=4,
        help="in the all-to-all jobs (default: 4)")
    add_site_options(parser, "how long a command may take; conformance gets five times that")
    options = parser.parse_args()
    if options.restart and not options.installed:
        parser.error("--restart needs --installed; the report's own daemons are always restarted")
    if options.installed and (options.config or options.address or options.ports):
        parser.error("--config, --address and --ports are for the report's own daemons, and "
                     "--installed starts none")
    if options.ranks_per_node > _MAX_RANKS_PER_NODE:
        parser.error(f"--ranks-per-node: the most is {_MAX_RANKS_PER_NODE}")
    try:
        site = read_site(options)
        if len(site.nodes) < 2 or (options.hosts and len(site.nodes) > 2):
            source = "--hosts" if options.hosts else "the allocation"
            raise Failure(f"a report needs two nodes, and {source} has {len(site.nodes)}")
        del site.nodes[2:]
        return options, site, ReportFile(options.output, _heading(options, site))
    except Failure as failure:
        parser.error(str(failure))


def _heading(options: argparse.Namespace, site: Site) -> list[str]:
    # Not the command line: a remote shell's options may hold a password.
    how = os.path.basename(site.remote_shell[0]) if site.remote_shell else "srun"
    lines = [f"xrcm-report of {time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime())}",
             f"Nodes: {' and '.join(site.nodes)}, reached with {how}",
             f"Daemons: {'the installed ones' if options.installed else 'started for this report'}"]
    for node, text in site.configs.items():
        lines.append(f"Configuration of {node or 'the nodes'}:")
        settings = _STRING_OR_COMMENT.sub(r"\1", text)  # A comment may hold anything.
        lines += (f"  {line.rstrip()}" for line in settings.splitlines() if line.strip())
    return lines


def main() -> int:
    hear_of_children()
    options, site, file = parse_command_line()
    agents = Agents(site, lambda text: file.steps.append(Step("unexpected", FAILED, text)),
                    public=True)
    try:
        raise_on_ending_signals()
        Checks(agents, file, installed=options.installed,
               may_restart=options.restart or not options.installed, timeout=options.timeout,
               seconds=options.seconds, ranks_per_node=options.ranks_per_node).run_all()
        status = 0
    except Interrupted as interrupted:
        status = interrupted.status
    except OSError as error:
        say(str(error))
        status = 1
    finally:
        ignore_ending_signals()
        agents.close()
    try:
        file.save()
    except OSError as error:
        say(f"cannot write {options.output!r}: {error.strerror}")
        return 1
    bad = sum(step.result not in (OK, SKIPPED) for step in file.steps)
    say(f"wrote {options.output!r}; {bad} of {len(file.steps)} steps did not pass")
    return status or int(bad > 0)

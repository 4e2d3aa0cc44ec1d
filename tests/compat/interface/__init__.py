"""Lists the public interface of an installed tree, by asking its own files and programs.

A survey is a function of a tree and a scratch directory. It gives one line of text for each thing
that a user may rely on. The lines of each release are kept in ../released/VERSION/SURVEY.txt, and
every later tree must give them all.
"""

import collections
import pathlib
import re
import tempfile

from . import commands, configuration, environment, library, protocol, reports

RELEASED = pathlib.Path(__file__).parents[1] / "released"
RANGE = re.compile(r"(.*) (\d+)\.\.(\d+)")


def installed_files(tree, _scratch):
    for folder in ("bin", "include", "lib", "share"):
        yield from (str(path.relative_to(tree)) for path in (tree / folder).rglob("*")
                    if not path.is_dir())


SURVEYS = {
    "files": installed_files,
    "symbols": library.exported_symbols,
    "c-api": library.c_declarations,
    "cpp-api": library.cpp_declarations,
    "protocol": protocol.declarations,
    "served-rpcs": protocol.served_rpcs,
    "commands": commands.command_lines,
    "environment": environment.variables,
    "configuration": configuration.keys,
    "metrics": reports.metrics,
    "json": reports.json_keys,
    "json-of-simulations": reports.json_keys_of_simulations,
}
SLOW_SURVEYS = {"json-of-simulations"}


def survey(name, tree):
    with tempfile.TemporaryDirectory(prefix="xrcm-survey.") as scratch:
        return sorted(set(SURVEYS[name](tree, pathlib.Path(scratch))))


def released_path(name, version):
    return RELEASED / version / f"{name}.txt"


def missing(released, present):
    """The released lines that `present` lacks. A range such as "1..7" at the end may be wider."""
    ranges = collections.defaultdict(list)
    for match in filter(None, map(RANGE.fullmatch, present)):
        ranges[match[1]].append((int(match[2]), int(match[3])))

    def is_kept(line):
        if match := RANGE.fullmatch(line):
            return any(least <= int(match[2]) and int(match[3]) <= most
                       for least, most in ranges[match[1]])
        return line in present
    return [line for line in released if not is_kept(line)]

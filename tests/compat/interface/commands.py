"""The survey of subcommands, flags and filters, from each program's own help."""

import re

from .programs import output_of

FLAG = r"(?<![\w-])--?[a-zA-Z][\w-]*"


def _walk_cli11(program, *words):
    """CLI11 prints its help from the tables that it parses with, so the help is the truth."""
    name = " ".join([program.name, *words])
    yield name
    text = output_of(program, *words, "--help").partition("\nUsage:")[2]
    for heading, body in re.findall(r"(?m)^(\S.*):\n((?: .*\n|\n)*)", text):
        if heading in ("Examples", "Positionals"):
            continue
        for entry, operand in re.findall(r"(?m)^  (\S+)( \S)?", body):
            if not entry.startswith("-"):
                yield from _walk_cli11(program, *words, entry)
                continue
            yield from (f"{name} {flag}{' VALUE' if operand else ''}"
                        for flag in re.findall(FLAG, entry))


def _walk_xrcctl(program):
    def accepted_flags(command, synopsis):
        """xrcctl's help is written apart from its parser, so each flag is also tried."""
        for flags, value in re.findall(rf"({FLAG}(?:, {FLAG})?)( [A-Z]+\b)?", synopsis):
            for flag in flags.split(", "):
                output_of(program, *command, flag, *["1"] * bool(value), "--help")
                yield " ".join(["xrcctl", *command, flag, *["VALUE"] * bool(value)])

    overview = output_of(program, "help")
    commands, options = re.search(r"(?s)Commands:\n(.*?)\nOptions:\n(.*?)\n\n", overview).groups()
    yield from accepted_flags([], options)
    for command in re.findall(r"(?m)^  (\w+) (\w+)", commands):
        name = " ".join(["xrcctl", *command])
        yield name
        synopsis, details = output_of(program, *command, "--help").split("\n", 1)
        yield from accepted_flags(command, synopsis)
        for filters in re.findall(r"Filters: (.*)", details):
            yield from (f"{name} {key} VALUE" for key in filters.split(", "))


def command_lines(tree, _scratch):
    for name in ("xrcmd", "xrcm-bench", "xrcm-sim"):
        yield from _walk_cli11(tree / "bin" / name)
    yield from _walk_xrcctl(tree / "bin/xrcctl")

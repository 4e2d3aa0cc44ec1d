"""Slurm's syntax for lists of nodes, such as "n[01-04,9],gpu1", with xrcmd's rules for a name."""

import re

from .system import Failure

# Every daemon is told of every node's authority, and TLS names them all in each handshake.
MAX_NODES = 512
_MAX_NAME = 253


def expand_hostlist(text: str) -> list[str]:
    """Keeps the order, and drops repeats."""
    if not re.fullmatch(r"(?:[^][]|\[[^][]*\])*", text):
        raise Failure(f"the brackets in {text!r} do not match")
    names: list[str] = []
    for item in re.findall(r"(?:[^][,\s]|\[[^][]*\])+", text):
        expanded = [""]
        for index, part in enumerate(re.split(r"[][]", item)):
            endings = _expand_ranges(part) if index % 2 else [part]
            _check_count(len(names) + len(expanded) * len(endings))
            expanded = [start + ending for start in expanded for ending in endings]
        names += expanded
    for name in names:
        if len(name) > _MAX_NAME or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
            raise Failure(f"{name!r} is not a node name, which starts with a letter or a digit and "
                          f"holds at most {_MAX_NAME} of those, '-', '_' and '.'")
    if not names:
        raise Failure("the list names no node")
    return list(dict.fromkeys(names))


def _expand_ranges(text: str) -> list[str]:
    numbers: list[str] = []
    for each in text.split(","):
        if not (ends := re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", each.strip())):
            raise Failure(f"{each!r} in brackets is not a number or a range such as 01-16")
        first, last = int(ends[1]), int(ends[2] or ends[1])
        if first > last:
            raise Failure(f"the range {each!r} runs backwards")
        _check_count(len(numbers) + last - first + 1)
        numbers += (str(number).zfill(len(ends[1])) for number in range(first, last + 1))
    return numbers


def _check_count(count: int) -> None:
    if count > MAX_NODES:
        raise Failure(f"the list names more than {MAX_NODES} nodes, the most for a trial")

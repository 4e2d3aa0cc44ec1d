"""The messages between the launcher and its agents: JSON objects, each with a "kind".

To an agent, a message is one line. srun gives its input to every agent, so "to" lists the nodes
that are meant. From an agent, a message is one or more frames, each a line:

    xrcm-trial:NODE:+PIECE      more follows
    xrcm-trial:NODE:=PIECE      the last piece

srun mixes the agents' output, and keeps only lines of up to 1 KiB whole. Text without the mark,
such as a login script's, is no message.
"""

import json
import re
from typing import Any, Optional

Message = dict[str, Any]

MARK = "xrcm-trial"
_PIECE_BYTES = 700  # With the longest name of a node, a frame still fits in 1 KiB.
_FRAME = re.compile(MARK + r":([\w.-]+):([+=])(.*)")


def encode_request(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def encode_frames(node: str, message: Message) -> list[bytes]:
    text = json.dumps(message)
    return [f"{MARK}:{node}:{'+' if at + _PIECE_BYTES < len(text) else '='}"
            f"{text[at:at + _PIECE_BYTES]}\n".encode() for at in range(0, len(text), _PIECE_BYTES)]


class Lines:
    """Cuts a stream of bytes into lines."""

    def __init__(self) -> None:
        self._rest = b""

    def add(self, data: bytes) -> list[bytes]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        return lines


class FrameReader:
    """Joins the frames of any number of agents."""

    def __init__(self) -> None:
        self._pieces: dict[str, str] = {}

    def add(self, line: bytes) -> Optional[tuple[str, Message]]:
        """Returns the node and its message, if this line completes one."""
        if not (frame := _FRAME.search(line.decode(errors="replace"))):
            return None
        node, last, piece = frame[1], frame[2] == "=", frame[3]
        text = self._pieces.pop(node, "") + piece
        if not last:
            self._pieces[node] = text
            return None
        # An agent that is killed within a message leaves half of it before the shell's "ended".
        for candidate in (text, piece):
            try:
                return node, json.loads(candidate)
            except ValueError:
                pass
        return None

"""The configuration of a trial's daemon: the user's own TOML, and then the trial's tables."""

import json
import re
import subprocess
from pathlib import Path
from typing import Optional

from .system import Failure, program

_MAX_BYTES = 1 << 20
_OWN_TABLES = re.compile(r"^[ \t]*\[?[ \t]*(node|peers|tls|metrics)[ \t]*[].=]", re.MULTILINE)


def read_user_config(path: str) -> str:
    """Returns the text of a --config file, once xrcmd has accepted it."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise Failure(f"{path!r} is larger than 1 MiB")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise Failure(f"cannot read {path!r}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Failure(f"{path!r} is not UTF-8 text") from None
    if table := _OWN_TABLES.search(text):
        raise Failure(f"{path!r} has [{table[1]}], which the trial sets itself; it may have "
                      "[[rail]], [timers], [limits] and [log]")
    checked = subprocess.run([program("xrcmd"), "--check-config", "--config", "/dev/stdin"],
                             input=text + '\n[node]\nname = "any"\n', capture_output=True,
                             encoding="utf-8", errors="replace")
    if checked.returncode != 0:
        raise Failure(checked.stderr.strip().replace("/dev/stdin", repr(path)))
    return text


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def write_config(directory: Path, node: str, *, user_text: str, listen: Optional[str], port: int,
                 addresses: dict[str, str], authorities: str, certificate: str, key: str) -> Path:
    def quote(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)  # TOML has JSON's strings and arrays.

    (directory / "ca.crt").write_text(authorities)
    lines = [user_text,
             "[node]", f"name = {quote(node)}", f"runtime_dir = {quote(str(directory))}",
             "[tls]", 'ca = "ca.crt"', f"cert = {quote(certificate)}", f"key = {quote(key)}",
             "[metrics]", 'listen = ""',
             "[peers]", f"nodes = {quote(list(addresses))}",
             f"listen = {quote(join_address(listen or '::', port))}",
             "[peers.addresses]",
             *(f"{quote(name)} = {quote(address)}" for name, address in addresses.items())]
    path = directory / "xrcmd.toml"
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path

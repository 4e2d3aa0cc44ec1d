"""The survey of configuration keys, from what `xrcmd --check-config` says about mistakes."""

import re

from .programs import output_of


def keys(tree, scratch):
    """The daemon answers an unknown key with those that it knows, and a value of the wrong type
    with the type and range that it wants. No key takes a floating-point number."""
    path = scratch / "xrcmd.toml"

    def mistakes(heading, names):
        path.write_text(heading + "\n" + "".join(f"{name} = 0.5\n" for name in names))
        return output_of(tree / "bin/xrcmd", "--check-config", "--config", path, status=1)

    def walk(heading):
        listing = re.search(r"unknown key;.*(?:tables|takes) (.*)", mistakes(heading, ["unknown"]))
        if not listing:
            return  # The user chooses this table's keys.
        for name in listing[1].split(", "):
            key, wanted = re.search(rf"(\S*{name}): expected (.*), found",
                                    mistakes(heading, [name])).groups()
            if table := re.search(r"\[.*\]", wanted):
                yield table[0]
                yield from walk(table[0])
            elif limits := re.search(r"integer from (\d+) to (\d+)", wanted):
                yield f"{key}: integer {limits[1]}..{limits[2]}"
            else:
                yield f"{key}: {'boolean' if 'true' in wanted else 'string'}"

    return walk("")

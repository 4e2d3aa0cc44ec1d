"""Writes the lists of a release's interface. tools/release-interface runs this."""

import sys

from releases import release_tree

from . import SURVEYS, released_path, survey

[version] = sys.argv[1:]
# Only the optimised tree has the release's simulator, which is part of its interface.
tree = release_tree(version, "--optimised")
for name in SURVEYS:
    lines = survey(name, tree)
    path = released_path(name, version)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    print(f"{path}: {len(lines)} lines")

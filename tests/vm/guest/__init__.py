"""A QEMU guest with a real kernel, for the tests, tools/guest and tools/demo. See machine.py first.
"""

from .job import AllToAll
from .machine import DEADLINE, Guest
from .nodes import NOBODY, Nodes, install_tree

__all__ = ["AllToAll", "DEADLINE", "Guest", "NOBODY", "Nodes", "install_tree"]

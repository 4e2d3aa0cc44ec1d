"""Starts simulated clusters and processes on them, for tests. See cluster.py first."""

from .alltoall import AllToAll
from .cluster import Cluster
from .process import Process, stopped
from .rank import Rank, Refused
from .slurm import Slurm
from .tree import Stubs, Tree
from .wait import DEADLINE, SHORT_TIMEOUT_MS, wait_until

__all__ = ["AllToAll", "Cluster", "DEADLINE", "Process", "Rank", "Refused", "SHORT_TIMEOUT_MS",
           "Slurm", "Stubs", "Tree", "stopped", "wait_until"]

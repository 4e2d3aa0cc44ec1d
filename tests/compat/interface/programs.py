"""Runs the programs that the surveys ask."""

import subprocess

from harness import DEADLINE


def output_of(*command, status=0, timeout=DEADLINE):
    """Standard output and then standard error. The command must exit with `status`."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout)
    assert done.returncode == status, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout + done.stderr

"""The commands that boot a guest of their own."""

import json
import os
import pathlib
import re

import pytest
from harness import Process

from guest import DEADLINE

pytestmark = pytest.mark.xdist_group("vm")

TOOLS = pathlib.Path(__file__).parents[2] / "tools"


@pytest.mark.full
def test_the_demo_shows_the_kernels_counts_and_its_verdict():
    demo = Process([TOOLS / "demo", "--kernel"])
    demo.wait(3 * DEADLINE, check=True)
    counts = re.findall(r"(\d+) XRC send, (\d+) XRC receive", demo.stdout)
    assert counts == [("4", "4")] * 4 + [("0", "0")] * 2
    assert "SIGKILL" in demo.stdout and "PASSED" in demo.stdout.splitlines()[-1]


@pytest.mark.full
def test_a_command_in_a_fresh_guest_has_its_streams_and_its_status():
    script = "cat; id -un; xrcctl node show >&2; ibv_devices; exit 3"
    command = Process([TOOLS / "guest", "--daemons", "--user", "--", "sh", "-c", script])
    command.send("grüß")
    assert command.wait(3 * DEADLINE) == 3, command.describe()
    assert command.stdout.startswith("grüß\nnobody\n") and "testhca1" in command.stdout
    assert "n0" in command.stderr


@pytest.mark.full
def test_the_memory_benchmark_gives_its_figures():
    benchmark = Process([TOOLS / "guest-memory", "--qps", 2000, "--rotations", 2])
    benchmark.wait(3 * DEADLINE, check=True)
    figures = json.loads(benchmark.stdout)
    assert figures["bytes_per_qp"] > 0 and figures["leaked_bytes_per_moved_qp"] > 0


@pytest.mark.parametrize("command", [
    "demo --kernel --json", "demo --json --kernel", "guest", "guest-memory --qps 0"])
def test_a_wrong_command_line_is_refused_with_the_usage(command):
    name, *arguments = command.split()
    process = Process([TOOLS / name, *arguments], env={**os.environ, "XRCM_TREE": "/nonexistent"})
    assert process.wait() == 2 and f"usage: tools/{name}" in process.stderr

"""`domain why` and `top` on running MPI jobs."""

import fcntl
import json
import os
import pathlib
import pty
import struct
import subprocess
import termios

import pytest

from admin_site import ALICE, DAEMON_USER, attach_as, table
from harness import Rank, stopped, wait_until

TOP = ["top", "--interval", 0.2]


@pytest.fixture(scope="module")
def start_mpi_job(tree):
    """Starts waits.c with a rank on each node, as Slurm's job 4711. Returns the ranks' pids."""
    program = tree / "libexec/waits"
    subprocess.run(["mpicc", pathlib.Path(__file__).with_name("waits.c"), "-o", program],
                   env={**os.environ, "OMPI_CC": "gcc"}, check=True)

    def start(site, mode):
        job = site.spawn_job(program, mode, mpi=True, find_leaks=False, env={
            "HOME": site.scratch, "SLURM_JOB_ID": 4711, "SLURM_JOB_NAME": "my job"})
        pids = dict(map(int, job.readline().split()) for _ in site.nodes)
        return [pids[rank] for rank in range(len(pids))]
    return start


def wait_for_why(site, node, *expected):
    """`expected` is the kind and node of each finding about processes. Returns those findings."""
    def findings():
        return [finding for finding in site.json(node, "domain", "why", "job", 4711)["findings"]
                if finding["kind"] not in ("peer-down", "broken-connection")]

    def complete():
        found = findings()
        return [(one["kind"], one["node"]) for one in found] == list(expected) and found
    return wait_until(complete, lambda: f"{expected}, and not {findings()}")


@pytest.mark.asan
def test_why_follows_waits_across_nodes_to_their_cause(start_site, start_mpi_job):
    site = start_site(3)
    pids = start_mpi_job(site, "chain")
    names = [f"rank {rank} (pid {pid} on n{rank})" for rank, pid in enumerate(pids)]
    waits = [("waiting", "n0"), ("waiting", "n1")]

    cause, first, second = wait_for_why(site, "n0", ("awaited", "n2"), *waits)
    assert cause["detail"].startswith(f"{names[2]} is waited for, and itself waits for nothing")
    assert first["detail"] == f"{names[0]} waits to receive from {names[1]}"
    assert second["awaited"]["mpi_rank"] == 2 and cause["pids"] == [pids[0]]

    with stopped(pids[2]):
        wait_for_why(site, "n2", ("stopped", "n2"))
        # A daemon that has restarted finds the counters again.
        site.fault("kill-daemon", "n1")
        wait_for_why(site, "n0", ("stopped", "n2"), *waits)
        [row] = [row for row in site.table("n0", "domain", "why") if row["FINDING"] == "stopped"]
        assert (row["RANKS"], row["PIDS"], row["DETAIL"]) == (
            "2", str(pids[0]), f"{names[2]} is stopped by a signal")
        [job] = site.json("n2", *TOP, "--count", 1)["jobs"]
        assert (job["processes"], job["stopped"]) == (1, 1)

    site.fault("partition", "n2", reset=True)
    silent, *_ = wait_for_why(site, "n0", ("no-answer", "n2"), *waits)
    assert "xrcctl peer ping n2" in silent["detail"]


def test_why_finds_ranks_that_wait_for_each_other(site, start_mpi_job):
    pids = start_mpi_job(site, "cycle")
    cycle, *_ = wait_for_why(site, "n1", ("wait-cycle", "n1"), ("waiting", "n1"), ("waiting", "n0"))
    assert cycle["detail"].endswith(f"rank 1 (pid {pids[1]} on n1) -> rank 0 (pid {pids[0]} on n0)")
    [peer] = [peer for peer in site.json("n0", *TOP, "--count", 1)["peers"] if peer["waiting"]]
    assert peer["node"] == "n1" and int(peer["longest_wait_ms"]) >= 1000

    site.ctl("n0", "domain", "destroy", "job", 4711)
    assert site.objects("n0")["recv_qps"] == 0


def test_why_names_a_stopped_process_that_keeps_no_counters(site):
    here, there = Rank(site, "n0", 0, "4711.0"), Rank(site, "n1", 1, "4711.0")
    here.reach(there)
    with stopped(there.pid):
        [finding] = wait_for_why(site, "n0", ("stopped", "n1"))
    assert finding["detail"] == f"pid {there.pid} on n1 is stopped by a signal"
    assert "Nothing waits" in site.ctl("n0", "domain", "why").stdout


@pytest.mark.root
def test_under_hidepid_xrcctl_sees_the_state_that_the_daemon_cannot(start_site):
    hide = 'mount -t proc -o hidepid=2 proc /proc && exec "$@"'
    site = start_site(1, daemon_uid=DAEMON_USER,
                      wrapper=["unshare", "--mount", "sh", "-c", hide, "-"])
    rank = Rank(site, "n0", 0, uid=ALICE)
    with stopped(rank.pid):
        [client] = site.caller("n0").call("ListActivity")["clients"]
        assert client["state"] == ""
        [row] = site.table("n0", "domain", "why", uid=ALICE)
    assert row["DETAIL"] == f"pid {rank.pid} on n0 is stopped by a signal"


@pytest.mark.asan
def test_top_shows_traffic_and_puts_trouble_first(site, start_mpi_job):
    idle = Rank(site, "n0", 0, "idle")
    start_mpi_job(site, "talk")

    def report_with_traffic():
        reports = site.ctl("n0", *TOP, "--count", 2, "--json").stdout.splitlines()
        assert len(reports) == 2
        report = json.loads(reports[1])
        return report["jobs"][0].get("rates", {}).get("messages_received") and report
    report = wait_until(report_with_traffic, "traffic")
    busy, quiet = report["jobs"]
    assert (busy["job"], busy["name"], quiet["job"], quiet["name"]) == (4711, "my job", 0, "idle")
    assert int(busy["pinned_bytes"]) > 0 and "rates" not in quiet
    rates = busy["rates"]
    # A reading may fall between a message's two counts.
    assert rates["bytes_sent"] == pytest.approx(1000 * rates["messages_sent"], abs=1000 / 0.2)
    assert (report["peers"][0]["node"], report["peers"][0]["rates"]) == ("n1", rates)

    with stopped(idle.pid):
        _, jobs, peers = site.ctl("n0", *TOP, "--count", 1).stdout.split("\n\n")
    assert [(row["JOB"], row["STOPPED"], row["NAME"]) for row in table(jobs)] == [
        ("-", "1", "idle"), ("4711", "-", '"my job"')]
    assert table(peers)[0]["PEER"] == "n1"
    assert len(site.json("n0", *TOP, "--count", 1, "job", 4711)["jobs"]) == 1


def test_top_outlasts_a_restart_and_ends_with_its_reader(start_site):
    site = start_site(1)
    top = site.spawn("n0", "xrcctl", *TOP, "--json")
    assert json.loads(top.readline())["jobs"] == []
    site.fault("kill-daemon", "n0")
    site.attach("n0", "new")
    wait_until(lambda: json.loads(top.readline())["jobs"], "the new domain")
    piped = site.run("n0", "sh", "-c", "xrcctl top --interval 0.1 | head -n 7").stdout
    assert piped.startswith("n0 at ") and "\x1b" not in piped


def test_top_fits_the_terminal_and_leaves_it_as_it_was(start_site, tree):
    site = start_site(1)
    caller = site.caller("n0")
    for job in range(1, 30):
        attach_as(caller, "shared", job, "long" * 20)
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb", 0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 12, 60, 0, 0))
        modes = termios.tcgetattr(terminal)
        top = subprocess.Popen([tree / "bin/xrcctl", "-s", site.socket("n0"), *map(str, TOP)],
                               stdin=terminal, stdout=terminal, env={**site.env, "TERM": "xterm"})
        os.set_blocking(ours, False)
        shown = bytearray()

        def has_two_reports():
            shown.extend(screen.read(65536) or b"")
            return shown.count(b"PEER") >= 2
        try:
            wait_until(has_two_reports, "two reports")
        finally:
            top.terminate()
            top.wait()
        assert termios.tcgetattr(terminal) == modes

    first, *later = shown.decode().split("\r\x1b[11A\x1b[J")
    assert later and "\x1b" not in "".join([first, *later])
    assert len(first.splitlines()) == 11 and max(map(len, first.splitlines())) == 60

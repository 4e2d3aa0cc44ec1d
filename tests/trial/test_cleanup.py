"""xrcm-trial leaves no process and no file, however it or a part of it ends."""

import contextlib
import os
import pathlib
import random
import signal
import time

import pytest

from harness import wait_until
from trial_site import LONG_JOB, WAITING_JOB, parent_of, processes_naming

# It starts a process that leaves the session and its parent. Both have $0 in their command lines.
STRAY = """(setsid sh -c "echo started; while sleep 0.1; do :; done; : $0" &); """
STRAY_JOB = ["--", "sh", "-c", STRAY + "while sleep 0.1; do :; done"]

# Runs its arguments as the leader of a session on a terminal. It types each line of its own input
# there, copies what is printed, and hangs up when its input ends.
TERMINAL = ["/usr/bin/python3", "-c", """if True:
    import os, pty, select, signal, sys
    child, terminal = pty.fork()
    if child == 0:
        # A test run in the background, or under nohup, starts with these ignored.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        os.execv(sys.argv[1], sys.argv[1:])
    while data := os.read(ready := select.select([0, terminal], [], [])[0][0], 4096):
        os.write(terminal if ready == 0 else 1, data)
    os.close(terminal)
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))"""]

# An agent that gets SIGTERM before it has noted its new directory, or a child that writes there.
INTERRUPTED_AGENT = ["/usr/bin/python3", "-B", "-c", """if True:
    import signal, subprocess, sys
    sys.path.insert(0, sys.argv[1])
    from xrcm_trial import agent, workspace

    def make_and_interrupt(directory):
        workspace.Workspace(directory)
        subprocess.Popen(["sh", "-c", 'while mkdir -p "$0"; do :; done', directory / "tls"])
        signal.raise_signal(signal.SIGTERM)
    agent.Workspace = make_and_interrupt
    sys.exit(agent.main("n0", sys.argv[2]))"""]


@pytest.mark.parametrize("victims", ["launcher", "group", "name"])
def test_sigkill_ends_the_daemons_and_all_of_the_job(site, victims):
    def name(pid):
        return pathlib.Path(f"/proc/{pid}/comm").read_text()

    trial = site.start("xrcm-trial", *STRAY_JOB, site.tmp)
    assert trial.readline() == "started"
    children = [pid for pid in processes_naming(f"--rsh {site.rsh}") if pid != trial.pid]
    assert [parent_of(pid) for pid in children] == [trial.pid]
    for pid in {"launcher": [trial.pid], "group": [-trial.pid],
                "name": [pid for pid in [*children, trial.pid] if name(pid) == name(trial.pid)]
                }[victims]:
        os.kill(pid, signal.SIGKILL)
    site.wait_until_clean()


@pytest.mark.parametrize("where", [[], ["--ranks-per-node", 1]], ids=["here", "ranks"])
def test_what_the_job_leaves_running_ends_with_the_trial(site, where):
    trial = site.start("xrcm-trial", "--hosts", "n0", *where, "--", "sh", "-c",
                       STRAY + "until [ -e end ]; do sleep 0.1; done; exit 3", site.tmp)
    assert trial.readline() == "started"
    (site.scratch / "end").touch()
    assert trial.wait() == 3 and site.leftovers() == []


@pytest.mark.parametrize("victim", ["agent", "keeper"])
def test_sigkill_on_a_node_ends_all_that_its_ranks_have_started(site, victim):
    job = STRAY_JOB if victim == "agent" else [
        "--", "sh", "-c", "(echo started; while sleep 0.1; do :; done); :"]
    trial = site.start("xrcm-trial", "--hosts", "n0", "--ranks-per-node", 1, *job, site.tmp)
    assert trial.readline() == "started"
    os.kill(*site.pids("n0", victim), signal.SIGKILL)
    assert trial.wait() == 125 and "n0: the agent ended with status 137" in trial.stderr
    site.wait_until_clean()


def test_the_job_reads_the_terminal_and_gets_its_interrupt_and_its_hangup(site):
    trial = site.start("xrcm-trial", "--hosts", "n0", "--", "sh", "-c", """
        trap 'echo interrupted' INT; trap 'exit 9' HUP
        echo started; read -r line; echo "read $line"; while :; do sleep 0.1; done""",
                       under=TERMINAL)
    trial.expect("started")
    trial.send("this")
    trial.expect("read this")
    trial.write("\x03")
    trial.expect("interrupted")
    assert trial.wait() == 9 and trial.stdout.count("interrupted") == 1
    assert site.leftovers() == []


def test_a_kill_at_any_moment_of_the_start_leaves_nothing(site, full, pytestconfig):
    began = time.monotonic()
    site.start_long_job().kill()
    start_seconds = time.monotonic() - began
    choices = random.Random(pytestconfig.getoption("--seed"))
    for _ in range(40 if full else 3):
        site.wait_until_clean()
        trial = site.start("xrcm-trial", *LONG_JOB)
        time.sleep(choices.uniform(0, start_seconds))
        victims = [trial.pid, *site.pids("n1", "keeper"), *site.pids("n1", "agent")]
        os.kill(choices.choice(victims), choices.choice([signal.SIGKILL, signal.SIGTERM]))
        assert trial.wait() != 0
    site.wait_until_clean()


def test_an_agent_cleans_up_after_a_step_that_was_cut_short(site):
    """It runs without its script here, which may have finished by then if the keeper was killed."""
    agent = site.spawn("n0", *INTERRUPTED_AGENT, site.tree / "share/xrcm/python",
                       site.scratch / "n0/trial")
    agent.send('{"kind": "prepare", "to": ["n0"]}')
    assert agent.wait() == 128 + signal.SIGTERM
    assert site.leftovers() == []


def test_sigkill_of_the_process_group_ends_the_ranks_on_the_nodes(site):
    trial = site.start_long_job()
    os.killpg(trial.pid, signal.SIGKILL)
    site.wait_until_clean()


def test_a_signal_goes_to_the_job_which_keeps_its_daemons_and_hears_of_a_lost_node(site):
    trial = site.start("xrcm-trial", "--", "sh", "-c", """
        trap '"$0" n0 "XRCM_SOCKET=$XRCM_SOCKET xrcctl node check"; exit $((40 + $?))' TERM
        echo started; while sleep 0.1; do :; done""", site.rsh)
    assert trial.readline() == "started"
    os.kill(*site.pids("n1", "agent"), signal.SIGKILL)
    wait_until(lambda: "n1 has lost its daemon: the agent ended with status 137" in trial.stderr,
               trial.describe)
    assert site.files("n1") == []
    trial.send_signal(signal.SIGTERM)
    assert trial.wait() == 40
    site.wait_until_clean()


def test_the_next_trial_removes_what_was_left_when_everything_was_killed_at_once(site):
    trial = site.start("xrcm-trial", *WAITING_JOB)
    trial.readline()
    everything = processes_naming(site.tmp)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in everything:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
    wait_until(lambda: not processes_naming(site.tmp), "their end")
    assert len(site.leftovers()) == 2
    # As if its agent had been killed long ago, just as it made or removed the directory.
    (unnamed,) = site.files("n1")
    (unnamed / "host").unlink()
    os.utime(unnamed, (0, 0))
    site.trial("--", "sh", "-c", "kill -KILL $$", status=137)
    assert site.leftovers() == []

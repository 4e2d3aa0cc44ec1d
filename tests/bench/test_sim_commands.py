"""xrcm-sim's commands: environments, exit statuses, errors, and what they leave behind."""

import json
import os
import pathlib
import select
import shutil
import signal
import subprocess

import pytest
from harness import DEADLINE, Process, wait_until


@pytest.fixture
def sim(tree):
    env = {name: value for name, value in os.environ.items() if not name.startswith("XRCM_")}

    def sim(*arguments, program=tree / "bin/xrcm-sim", **how):
        return subprocess.run([program, *arguments], env=env, cwd="/", capture_output=True,
                              text=True, timeout=DEADLINE, **how)
    return sim


def descendants(pid):
    parents = {}
    for path in pathlib.Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(path.parent.name)] = int(path.read_text().rpartition(")")[2].split()[1])
        except (FileNotFoundError, ProcessLookupError):
            continue
    found = [pid]
    for ancestor in found:
        found += [child for child, parent in parents.items() if parent == ancestor]
    return found[1:]


@pytest.mark.parametrize("script, code", [("exit 0", 0), ("exit 7", 7), ("kill -TERM $$", 143)])
def test_up_exits_with_the_status_of_its_command(sim, script, code):
    assert sim("up", "--no-daemons", "--", "sh", "-c", script).returncode == code


def test_up_without_a_command_runs_a_shell_that_finds_xrcm_sim(sim):
    result = sim("up", "--nodes", "12", "--no-daemons", input="xrcm-sim objects --json\n")
    empty = {"domains": 0, "srqs": 0, "send_qps": 0, "recv_qps": 0, "rc_qps": 0}
    assert list(json.loads(result.stdout).items()) == [(f"n{i}", empty) for i in range(12)]


@pytest.mark.parametrize("ending", ["command", "SIGTERM", "SIGKILL", "group", "supervisor"])
def test_nothing_is_left_behind(tree, ending):
    script = ('xrcm-sim on n1 -- setsid sleep 1000 & env -i setsid sleep 1000 & '
              'echo "$XRCM_SIM"; exec cat')
    if ending == "supervisor":  # Only the supervisor can trace a process with no environment.
        script = script.replace("env -i", "")
    up = Process([tree / "bin/xrcm-sim", "up", "--", "sh", "-c", script], start_new_session=True)
    directory = pathlib.Path(up.readline())
    pids = descendants(up.pid)
    assert len(pids) == 7  # The supervisor, the broker, two daemons and the script's three.
    wait_until(lambda: sum(pathlib.Path(f"/proc/{pid}/comm").read_text() == "sleep\n"
                           for pid in pids) == 2)
    processes = [os.pidfd_open(pid) for pid in pids]

    {"command": up.close_stdin,
     "SIGTERM": lambda: up.send_signal(signal.SIGTERM),
     "SIGKILL": lambda: up.send_signal(signal.SIGKILL),
     "group": lambda: os.killpg(up.pid, signal.SIGKILL),
     "supervisor": lambda: os.kill(pids[0], signal.SIGKILL)}[ending]()

    for process in processes:
        assert select.select([process], [], [], DEADLINE)[0]
        os.close(process)
    up.wait()
    assert not directory.exists()


def test_run_gives_each_rank_its_place_and_each_job_a_fresh_domain(start_cluster):
    cluster = start_cluster(3, no_daemons=True)
    show = ["sh", "-c", "echo $XRCM_RANK $XRCM_NODE $XRCM_SIZE $XRCM_NODES $XRCM_DOMAIN"]
    lines = sorted(cluster.run_job(*show, nodes=2, ranks_per_node=2).stdout.splitlines())
    domain = lines[0].split()[-1]
    assert lines == [f"{rank} n{rank // 2} 4 n0,n1 {domain}" for rank in range(4)]
    assert domain not in cluster.run_job(*show).stdout
    assert cluster.run_job(*show, nodes=1, domain="mine").stdout == "0 n0 1 n0 mine\n"


def test_run_waits_for_all_ranks_and_reports_the_first_failure(sim):
    run = ["run", "--nodes", "3", "--no-daemons"]
    result = sim(*run, "--", "sh", "-c", "[ $XRCM_RANK != 1 ] || exit 3; echo done")
    assert (result.returncode, result.stdout) == (3, "done\ndone\n")
    assert "rank 1 on n1 exited with status 3" in result.stderr
    result = sim(*run, "--kill-on-failure", "--", "sh", "-c",
                 "[ $XRCM_RANK != 1 ] || exit 3; exec sleep 1000")
    assert result.returncode == 3


def test_device_flags_reach_the_nodes_that_they_name(start_cluster):
    cluster = start_cluster(3, no_daemons=True, link="roce", rails=2, mtu=[2048, "n1=512"],
                            no_device="n2")
    for node, mtu in ("n0", "2048"), ("n1", "512"):
        lines = [line.split() for line in cluster.run(node, "ibv_devinfo").stdout.splitlines()]
        assert [line[1] for line in lines if line[:1] == ["active_mtu:"]] == [mtu, mtu]
        assert ["link_layer:", "Ethernet"] in lines
    assert "No IB devices" in cluster.run("n2", "ibv_devinfo", check=False).stderr


@pytest.mark.parametrize("arguments, code, message", [
    ("status", 1, "no enclosing cluster"),
    ("up --nodes 0", 2, "--nodes"),
    ("up --nodes 65", 2, "need --direct"),
    ("up --mtu n0=1000", 2, "--mtu"),
    ("up --qp-limit n2=5", 2, "no node 'n2'"),
    ("up --config /absent.toml", 2, "/absent.toml"),
    ("run --nodes 2", 2, "A command after --"),
    ("up --no-daemons -- absent-program", 127, "cannot run absent-program"),
    ("up --no-daemons -- xrcm-sim on n2 -- true", 1, "no node 'n2'"),
    ("up --no-daemons -- xrcm-sim fault corrupt n2", 1, "no node 'n2'"),
    ("up --no-daemons -- xrcm-sim fault melt n0", 2, "melt"),
    ("up --no-daemons -- xrcm-sim fault kill-daemon n0", 1, "--no-daemons"),
    ("up --no-daemons -- xrcm-sim run --nodes 3 -- true", 1, "has only 2"),
    ("up --no-daemons -- xrcm-sim run --link roce -- true", 2, "enclosing cluster"),
])
def test_a_mistake_gets_an_error_that_names_it(sim, arguments, code, message):
    result = sim(*arguments.split())
    assert (result.returncode, result.stdout) == (code, "")
    assert message in result.stderr


def test_a_tree_works_from_a_path_with_spaces(sim, tree, tmp_path):
    moved = tmp_path / "a b:c"
    for part in "bin/xrcm-sim", "lib/libsofthca.so":
        (moved / part).parent.mkdir(parents=True)
        shutil.copy(tree / part, moved / part)
    result = sim("run", "--no-daemons", "--", "ibv_devices", program=moved / "bin/xrcm-sim")
    assert result.stdout.count("softhca0") == 2, result.stderr


@pytest.mark.root
def test_a_cluster_needs_no_root(sim):
    result = sim("up", "--", "xrcm-sim", "status", "--json", user=61001, group=61001)
    assert result.returncode == 0, result.stderr
    assert [node["state"] for node in json.loads(result.stdout).values()] == ["running"] * 2

"""What libxrcm takes from its process, and how it bears that process's shortages and forks."""

import errno
import json
import pathlib
import re
import subprocess

import pytest
from harness import Rank, stopped, wait_until
from harness.rank import CONNECT, NOWAIT


def probe(node, scenario):
    done = node.run("n0", "host_probe", scenario)
    assert [line for line in done.stderr.splitlines() if not line.startswith("softhca:")] == []
    return json.loads(done.stdout)


def test_it_is_small_and_loads_only_the_c_runtime_and_libibverbs(tree):
    library = tree / "lib/libxrcm.so.0"
    # What is mapped, without the symbol table. It includes nghttp2, protobuf-c and libstdc++.
    sizes = subprocess.run(["size", library], check=True, capture_output=True, text=True).stdout
    assert int(sizes.splitlines()[1].split()[3]) <= 1_000_000
    dynamic = subprocess.run(["readelf", "-d", library], check=True, capture_output=True,
                             text=True).stdout
    assert "soname: [libxrcm.so.0]" in dynamic
    needed = set(re.findall(r"Shared library: \[lib([\w+]+)\.so", dynamic))
    assert needed - {"c", "m", "gcc_s"} == {"ibverbs"}


def test_two_threads_serve_every_domain_sleep_while_idle_and_end_with_the_last(node):
    found = probe(node, "threads")
    assert sorted(name.split()[0] for name in found["busy"]) == ["xrcm-events", "xrcm-verbs"]
    assert found["idle"] == found["busy"]
    assert found["closed"] == {}
    # Five domains, each with its file, a socket, an eventfd and a context's two; and the loop's.
    assert found["descriptors"] - found["descriptors_before"] <= 5 * 5 + 2
    assert found["descriptors_after"] == found["descriptors_before"]


def test_a_lack_of_descriptors_is_emfile_until_there_are_enough(node):
    *failures, last = probe(node, "no-descriptors")
    assert len(failures) >= 5 and set(failures) == {errno.EMFILE}
    assert last == 0


def test_it_needs_one_thread_and_does_without_the_second(node):
    assert probe(node, "no-threads") == [errno.EAGAIN, 0, 0]


@pytest.mark.asan
def test_each_allocation_of_a_healthy_job_may_fail(node):
    """The job then gets ENOMEM, or the library tries again and the job succeeds."""
    outcomes = probe(node, "no-memory")
    assert set(outcomes) == {"0", str(errno.ENOMEM)}
    assert min(outcomes.values()) > 50


def test_a_forked_child_runs_jobs_of_its_own(node):
    assert probe(node, "fork") == [0] * 10


@pytest.mark.asan
@pytest.mark.tsan
def test_a_domain_closes_only_after_its_queues_and_endpoints_have_let_go(node):
    assert probe(node, "races") > 0


def test_destroying_an_endpoint_waits_for_no_daemon_and_no_other_endpoint(start_cluster):
    """The busy endpoint has a connect's verbs waiting on the device, which is slow."""
    cluster = start_cluster(2, modify_us=300_000)
    rank, target = Rank(cluster, "n0"), Rank(cluster, "n1", 0)
    connected = rank.create_endpoint()
    rank.resolve(addresses=[target.address], flags=CONNECT)
    with stopped(cluster.daemon_pid("n0")):
        # One job of the verbs thread, which moves 20 QPs to INIT.
        rank.create_endpoint()
        rank.resolve(addresses=[[f"far{index}", 0] for index in range(20)], flags=CONNECT | NOWAIT)
        rank.poll()
        cluster.wait_for_objects("n0", send_qps=21)
        queued = rank.create_endpoint()
        rank.resolve(addresses=[target.address], flags=CONNECT | NOWAIT)
        rank.poll()
        for endpoint in (queued, connected):
            rank.destroy_endpoint(endpoint=endpoint)
        assert cluster.objects("n0")["send_qps"] == 20
        wait_until(lambda: "xrcm-verbs" in threads_in_nanosleep(rank.pid), "the job to go on", 3)
    cluster.wait_for_objects("n1", recv_qps=0)


def threads_in_nanosleep(pid):
    """softhca makes a slow verb's caller sleep."""
    tasks = pathlib.Path(f"/proc/{pid}/task").iterdir()
    return [(task / "comm").read_text().strip() for task in tasks
            if "nanosleep" in (task / "wchan").read_text()]

"""What libxrcm tells the daemon of its process: a runtime's counters, its job and its rank."""

import contextlib
import errno

import pytest
from harness import wait_until
from harness.caller import Caller

pytestmark = pytest.mark.usefixtures("stubs")


class Probe:
    """Drives counters_probe.c, which has opened its domain."""

    def __init__(self, cluster, env=None):
        self.process = cluster.spawn("n0", "counters_probe", env=env)
        assert self.ask("open") == 0

    def ask(self, line):
        self.process.send(line)
        return int(self.process.readline())


@pytest.fixture
def node(start_cluster):
    return start_cluster(1)


def call(cluster, method):
    with contextlib.closing(Caller(cluster.socket("n0"))) as caller:
        return caller.call(method)


def sent(cluster):
    """For each client: its count of messages, or None if it shares no counters."""
    return [int(client["traffic"]["messages_sent"]) if "traffic" in client else None
            for client in call(cluster, "ListActivity")["clients"]]


@pytest.mark.asan
def test_counters_keep_their_values_from_one_domain_to_the_next(node):
    probe = Probe(node)
    assert probe.ask("count 2") == 3 and sent(node) == [None]
    assert (probe.ask("share"), probe.ask("share")) == (0, errno.EBUSY)
    assert probe.ask("count 1") == 3 and sent(node) == [3]
    assert probe.ask("fork") == 0 and sent(node) == [3]

    assert probe.ask("close") == 0 and probe.ask("count 1") == 3
    assert probe.ask("open") == probe.ask("share") == 0 and sent(node) == [4]
    assert probe.ask("destroy") == 0 and sent(node) == [None]
    assert probe.ask("share") == 0 and sent(node) == [0]


def test_a_client_that_was_ended_leaves_its_slot_alone(node):
    stays, ended = Probe(node, {"SLURM_JOB_ID": 1}), Probe(node, {"SLURM_JOB_ID": 2})
    assert ended.ask("share") == 0 and ended.ask("count 1") == 2
    node.run("n0", "xrcctl", "domain", "destroy", "job", "2")
    wait_until(lambda: ended.ask("share") == errno.ESTALE, "the loss")
    successor = Probe(node)
    assert successor.ask("share") == 0 and successor.ask("count 2") == 3
    assert ended.ask("count 1") == 2 and ended.ask("destroy") == 0
    assert set(sent(node)) == {None, 2}
    assert stays.ask("share") == 0


@pytest.mark.asan
def test_nodes_that_do_not_fit_share_one_entry(node):
    probe = Probe(node)
    assert probe.ask("share") == 0 and probe.ask("count 1030") == 1020
    peers = {peer["node"]: int(peer["traffic"]["messages_sent"])
             for peer in call(node, "ListActivity")["peers"]}
    assert peers == {"": 11, **{f"x{number}": 1 for number in range(1019)}}


@pytest.mark.asan
def test_the_daemon_takes_no_name_or_size_from_damaged_counters(node):
    probe = Probe(node)
    assert probe.ask("share") == 0
    for byte in (0xff, 0x1b, ord("a")):
        assert probe.ask(f"scribble {byte}") == 0
        reply = call(node, "ListActivity")
        assert [peer["node"] for peer in reply["peers"]] == [""]
        assert [(client["oldest"]["node"], client["oldest"]["age_ms"])
                for client in reply["clients"]] == [("", "0")]
    assert probe.ask("count 1") == 2 and probe.ask("close") == 0


def test_each_launcher_gives_the_job_and_the_rank(node):
    batch = {"SLURM_JOB_ID": 7, "SLURM_JOB_NAME": "wing"}
    # What srun gives the helper that another launcher starts on each node.
    helper = {**batch, "SLURM_PROCID": 1, "PMIX_RANK": 1}
    for env, expected in [
            ({}, (0, "", None)),
            ({**batch, "SLURM_PROCID": 0}, (7, "wing", 0)),
            ({"PMIX_NAMESPACE": "slurm.pmix.8.2", "PMIX_RANK": 3}, (8, "", 3)),
            ({**helper, "PMI_RANK": 1, "OMPI_COMM_WORLD_RANK": 4}, (7, "wing", 4)),
            ({**helper, "PMI_RANK": 5}, (7, "wing", 5)),
            ({**helper, "PMI_ID": 6}, (7, "wing", 6)),
            ({**helper, "OMPI_COMM_WORLD_RANK": 4, "XRCM_RANK": 9}, (7, "wing", 9)),
            ({"SLURM_JOB_ID": "7x", "SLURM_JOB_NAME": "wing", "XRCM_RANK": -1,
              "PMI_RANK": 1 << 32}, (0, "", None))]:
        probe = Probe(node, env)
        [client] = call(node, "ListClients")["clients"]
        assert (client["job"], client["job_name"], client.get("mpi_rank")) == expected, env
        assert probe.ask("close") == 0

    Probe(node, {**batch, "SLURM_JOB_NAME": "w\udcff" + "é" * 5000})
    assert call(node, "ListClients")["clients"][0]["job_name"].startswith("w")

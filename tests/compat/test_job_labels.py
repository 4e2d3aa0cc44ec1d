"""Jobs' labels beside a daemon of release 0.1.0, which has none."""

import contextlib
import json

import pytest

from harness import Rank, caller


@pytest.fixture(scope="session")
def version():
    return "0.1.0"


def list_jobs(cluster, node, kind):
    rows = json.loads(cluster.run(node, "xrcctl", "--json", kind, "show").stdout)[kind + "s"]
    return sorted(row["registrations"][0]["job"] if kind == "qp" else row["job"] for row in rows)


def test_what_the_old_daemon_stored_gets_the_job_in_its_domains_name(start_mixed, tree, old):
    cluster = start_mixed(old, old)
    sender, target = Rank(cluster, "n0", 0, "4711.0"), Rank(cluster, "n1", 1, "4711.0")
    sender.reach(target)
    cluster.install("n1", tree)
    assert list_jobs(cluster, "n1", "client") == list_jobs(cluster, "n1", "qp") == [4711]
    cluster.run("n1", "xrcctl", "domain", "destroy", "job", 4711)
    assert cluster.objects("n1")["recv_qps"] == 0


def test_the_old_daemon_opens_labelled_rows_and_is_never_given_a_job(start_mixed, tree, old, stubs):
    cluster = start_mixed(tree, tree)
    with contextlib.closing(caller.Caller(cluster.socket("n0"))) as connection:
        client = connection.attach("shared", labels={"job": 7, "mpi_rank": 1})
        client.connect("n0")
    cluster.install("n0", old)
    assert list_jobs(cluster, "n0", "client") == [0]
    # It would ignore the job, and destroy the whole domain.
    refused = cluster.run("n0", "xrcctl", "domain", "destroy", "shared", "job", 8, check=False)
    assert refused.returncode == 1 and "knows no jobs" in refused.stderr
    cluster.run("n0", "xrcctl", "domain", "why")

    with contextlib.closing(caller.Caller(cluster.socket("n1"))) as connection:
        neighbour = connection.attach("shared")
        [there] = connection.call("FetchActivity", domain=neighbour.attached["domain"],
                                  nodes=["n0"], timeout_ms=60_000)["nodes"]
        assert "is of release 0.1" in there["error"]["message"]
        neighbour.detach()

    cluster.install("n0", tree)
    assert list_jobs(cluster, "n0", "client") == list_jobs(cluster, "n0", "qp") == [7]
    cluster.run("n0", "xrcctl", "domain", "destroy", "job", 7)

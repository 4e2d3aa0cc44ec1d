"""xrcctl's verbs against real daemons."""

import errno
import json
import os
import re
import types

import pytest

from admin_site import Site, refused, table
from harness.caller import connection, destination
from harness import stopped, wait_until

WAIT_LONG = {"timeout_ms": 600_000}
UID, PID = str(os.getuid()), str(os.getpid())


@pytest.fixture(scope="module")
def still(tree, stubs):
    """Two jobs that stand still on n0 and n1, for the tests that only look. n2 is idle."""
    with Site(tree, stubs, 3) as site:
        here, there = site.attach("n0", "job.1"), site.attach("n1", "job.1")
        other = site.caller_process("n0").attach("job.1")
        here.publish(rank=4, srqn=40)
        other.reserve(41)
        shared = here.create_qp()
        other.call("RegisterReceiveQp", qpn=shared)
        served = there.connect("n0", endpoint=3)["receive_qpn"]
        outgoing = here.connect("n1", endpoint=2)["receive_qpn"]
        site.attach("n0", "job.2").create_qp()
        yield types.SimpleNamespace(site=site, there=there, shared=shared, served=served,
                                    outgoing=outgoing, other_pid=other.caller.process.pid)


def without_ages(rows):
    assert all(re.fullmatch(r"(\d+m)?\d+s", row.pop("AGE")) for row in rows)
    return [list(row.values()) for row in rows]


def test_node_show(still):
    status = still.site.json("n0", "node", "show")
    expected = {"node": "n0", "pid": still.site.daemon_pid("n0"), "draining": False, "tls": True,
                "restartable": True, "domains": 2, "clients": 3, "queues": 2, "receive_qps": 3,
                "connections": 1, "waiting_requests": 0, "peers_configured": 2, "peers_up": 1}
    assert expected.items() <= status.items()
    printed = still.site.ctl("n0", "node").stdout
    lines = dict(re.split(r"  +", line) for line in printed.splitlines())
    assert {"state": "serving", "receive QPs": "3",
            "peers": "1 up, 2 configured"}.items() <= lines.items()


def test_device_show(still):
    [row] = still.site.table("n0", "device")
    assert {"RAIL": "default", "DEVICE": "softhca0", "PORT": "1", "LINK": "InfiniBand",
            "STATE": "active", "MTU": "4096", "RECEIVE-QPS": "3",
            "ADOPTS": "yes"}.items() <= row.items()
    assert row["GID"].startswith("fe80::")
    assert int(row["MAX-QPS"]) == still.site.show("n0", "device")[0]["max_qp"] > 0


def test_domain_show(still):
    assert without_ages(still.site.table("n0", "domain", "show")) == [
        ["job.1", UID, "default", "2", "2", "2", "1", "0"],
        ["job.2", UID, "default", "1", "0", "1", "0", "0"]]


def test_client_show(still):
    [row] = still.site.table("n1", "client", "show")
    assert without_ages([row]) == [
        ["job.1", UID, "default", PID, f"{int(still.there.id):016x}", "yes", "0", "0", "1"]]


def test_queue_show(still):
    assert without_ages(still.site.table("n0", "queue", "show")) == [
        ["job.1", UID, "default", "4", "0", "40", PID, "yes"],
        ["job.1", UID, "default", "-", "-", "41", str(still.other_pid), "no"]]


def test_qp_show_gives_state_peer_age_and_every_holder(still):
    shared, served = without_ages(still.site.table("n0", "qp", "show", "domain", "job.1"))
    assert shared[3:-1] == [str(still.shared), "RESET", "-", "-", "no"]
    assert set(shared[-1].split(",")) == {f"pid:{PID}", f"pid:{still.other_pid}"}
    assert served[3:] == [str(still.served), "RTR", "n1", "1003", "no",
                          f"node:n1/{int(still.there.id):016x}/3"]


def test_connection_show(still):
    assert without_ages(still.site.table("n0", "connection", "show")) == [
        ["job.1", UID, "default", PID, "2", "n1", "established", "1", "1002", str(still.outgoing)]]


def test_peer_show(still):
    assert [(row["NODE"], row["STATE"], row["CONNECTIONS"], row["RECEIVE-QPS"])
            for row in still.site.table("n0", "peer", "show")] == [("n1", "up", "1", "1"),
                                                                   ("n2", "idle", "0", "0")]


def test_filters_narrow_tables_and_json_alike(still):
    for kind, filters, count in [
            ("device", ["default"], 1), ("device", ["rail", "other"], 0),
            ("domain", ["job.2"], 1), ("domain", ["job"], 0), ("domain", ["prefix", "job."], 2),
            ("domain", ["job.1", "uid", UID, "rail", "default"], 1), ("domain", ["uid", 61000], 0),
            ("client", ["pid", PID], 2), ("client", ["pid", PID, "domain", "job.2"], 1),
            ("queue", ["rank", 4], 1), ("queue", ["rank", 0], 0), ("queue", ["pid", PID], 1),
            ("qp", ["state", "reset"], 2), ("qp", ["node", "n1"], 1),
            ("qp", ["qpn", hex(still.served)], 1), ("qp", ["pid", still.other_pid], 1),
            ("connection", ["node", "n2"], 0), ("connection", ["state", "established"], 1),
            ("peer", ["n2"], 1), ("peer", ["state", "up"], 1)]:
        assert len(still.site.show("n0", kind, *filters)) == count, (kind, filters)
        assert len(still.site.table("n0", kind, "show", *filters)) == count, (kind, filters)


def test_a_list_longer_than_a_page_is_whole(site):
    site.attach("n0", "job")
    site.attach("n1", "job").call("Connect", patience=WAIT_LONG,
                                  connections=[connection("n0", n) for n in range(1100)])
    assert sorted(qp["peer_qpn"] for qp in site.show("n0", "qp")) == list(range(1000, 2100))
    assert len(site.table("n1", "connection", "show")) == 1100


def test_node_check_passes_on_a_healthy_node(still):
    checked = still.site.ctl("n0", "node", "check")
    results = {row["CHECK"]: row["RESULT"] for row in table(checked.stdout)}
    assert results.keys() >= {"daemon", "xrc", "port", "memlock", "certificate"}
    assert set(results.values()) == {"ok"} and checked.stderr == ""


def test_drain_refuses_new_domains_and_serves_running_jobs(site):
    job, remote = site.attach("n0", "running"), site.attach("n1", "running")
    # On a busy machine, the time may run out before the daemon's first answer.
    wait_until(lambda: "goes on draining" in site.ctl("n0", "node", "drain", "--wait", "-t", 0.3,
                                                      status=1).stderr, "the timeout of the wait")
    waiter = site.spawn("n0", "xrcctl", "node", "drain", "--wait")
    with refused(errno.EBUSY, "draining.*xrcctl node resume"):
        site.attach("n0", "new")
    latecomer = site.attach("n0", "running")
    remote.connect("n0")
    job.detach()

    wait_until(lambda: "waiting for 1 domain" in waiter.stderr, "the wait to begin")
    site.fault("kill-daemon", "n0")
    with refused(errno.EBUSY):
        site.attach("n0", "new")
    assert waiter.returncode is None
    site.caller("n0").call("Detach", client_id=latecomer.id)
    waiter.wait(check=True)
    assert waiter.stdout == "n0 refuses new domains, and has 0 domains.\n"

    assert not site.json("n0", "node", "resume")["draining"]
    site.attach("n0", "new")


def test_resume_ends_a_wait_for_the_drain(site):
    site.attach("n0", "running")
    waiter = site.spawn("n0", "xrcctl", "node", "drain", "--wait")
    wait_until(lambda: "waiting" in waiter.stderr, "the wait to begin")
    site.ctl("n0", "node", "resume")
    assert waiter.wait() == 1 and "resumed" in waiter.stderr


@pytest.mark.asan
def test_domain_destroy_frees_everything_and_may_be_repeated(site):
    doomed, remote = site.attach("n0", "7.0"), site.attach("n1", "7.0")
    doomed.create_qp()
    remote.connect("n0")
    for name in ("7.1", "7.2", "70.0"):
        site.attach("n0", name)

    assert site.ctl("n0", "domain", "destroy", "7.0").stdout == (
        f'Destroyed "7.0" of uid {UID} on rail default.\n')
    assert (site.objects("n0")["domains"], site.objects("n0")["recv_qps"]) == (3, 0)
    with refused(errno.ESTALE, "an operator"):
        doomed.create_qp()
    assert site.ctl("n0", "domain", "destroy", "7.0").stdout == "No such domain; nothing to do.\n"
    destroyed = site.json("n0", "domain", "destroy", "prefix", "7.")["destroyed"]
    assert [domain["name"] for domain in destroyed] == ["7.1", "7.2"]
    for words in ([], [""], ["prefix", ""], ["uid", UID]):
        site.ctl("n0", "domain", "destroy", *words, status=2)
    assert site.objects("n0")["domains"] == 1


@pytest.mark.asan
def test_peer_evict_releases_what_a_dead_node_holds(site):
    here, there = site.attach("n0", "job"), site.attach("n1", "job")
    here.connect("n1")
    there.connect("n0")
    there.connect("n0", endpoint=1)
    site.fault("partition", "n1", reset=True)
    [down] = wait_until(lambda: site.show("n0", "peer", "state", "down"), "n1 to be down")
    assert down["last_error"] and site.objects("n0")["recv_qps"] == 2

    assert site.ctl("n0", "peer", "evict", "n1").stdout == (
        "Released 1 connection to n1 and 2 receive QPs for it.\n")
    site.wait_for_objects("n0", recv_qps=0)
    assert site.json("n0", "peer", "evict", "n1") == {"connections": 0, "receive_qps": 0}
    assert "unknown node" in site.ctl("n0", "peer", "evict", "n9", status=1).stderr


def wait_for_findings(site, *expected):
    """`expected` is (kind, node, words in the detail) for every finding of `domain why` on n0."""
    def findings():
        return site.json("n0", "domain", "why", "job")["findings"]

    def complete():
        found = findings()
        return len(found) == len(expected) and all(
            (one["kind"], one["node"]) == (kind, node) and words in one["detail"]
            for one, (kind, node, words) in zip(found, expected))
    wait_until(complete, lambda: f"{expected}, and not {findings()}")


@pytest.mark.asan
def test_domain_why_follows_a_job_that_hangs_for_one_reason_after_another(site):
    assert site.ctl("n0", "domain", "why").stdout == "No domain on this node.\n"
    assert "no such domain" in site.ctl("n0", "domain", "why", "job", status=1).stderr
    here = site.attach("n0", "job")
    resolved = here.begin("Resolve", destinations=[destination("n1", 42)], patience=WAIT_LONG)
    connected = here.begin("Connect", connections=[connection("n1")], patience=WAIT_LONG)
    wait_for_findings(site, ("pending-connect", "n1", "no process on n1 has opened"),
                      ("unpublished", "n1", "no process on n1 has opened"))

    there = site.attach("n1", "job")
    connected()
    wait_for_findings(site, ("unpublished", "n1", "rank 42 has not published"))
    [row] = site.table("n0", "domain", "why", "prefix", "j")
    assert [row[column] for column in ("FINDING", "NODE", "RANKS", "PIDS")] == [
        "unpublished", "n1", "42", PID]

    there.publish(rank=42, srqn=1)
    resolved()
    assert site.ctl("n0", "domain", "why", "job").stdout == (
        "Nothing waits and nothing is broken in 1 domain on this node.\n")

    there.detach()
    broken = ("broken-connection", "n1", "the domain ended there")
    wait_for_findings(site, broken)
    site.fault("partition", "n1", reset=True)
    site.fault("port-down", "n0")
    wait_for_findings(site, broken, ("peer-down", "n1", "xrcctl peer ping n1"),
                      ("port-down", "n0", "softhca0/1"))


def test_domain_why_sums_up_a_nodes_ranks_and_the_rounds_of_a_wait(site):
    here = site.attach("n0", "job")
    wanted = [destination("n1", rank) for rank in [*range(128), 200]]
    here.begin("Resolve", destinations=wanted, patience=WAIT_LONG)
    wait_until(lambda: here.caller.call("GetStatus")["waiting_requests"], "the wait")
    # Until then there is a finding about the peer too.
    wait_until(lambda: here.caller.call("GetStatus")["peers_up"], "the stream to n1")
    [row] = site.table("n0", "domain", "why")
    assert row["RANKS"] == "0-127,200"

    here.call("Resolve", destinations=[destination("n0", 1)],
              patience={**WAIT_LONG, "answer_within_ms": 300})
    here.begin("Resolve", destinations=[destination("n0", 1)], patience=WAIT_LONG)
    [finding] = wait_until(
        lambda: here.caller.call("ExplainDomain", filter={"node": "n0"})["findings"], "the wait")
    assert int(finding["age_ms"]) >= 300


def test_a_stopped_daemon_fails_the_health_check_in_time(start_site):
    site = start_site(1)
    with stopped(site.daemon_pid("n0")):
        checked = site.ctl("n0", "node", "check", "--timeout", 0.2, "--json", status=1)
    assert checked.stderr.startswith("xrcctl: daemon: xrcmd did not answer within 0.2 s")
    assert [check["ok"] for check in json.loads(checked.stdout)["checks"]] == [False]


AWKWARD_NAMES = ["../../escaped", "/etc/passwd", "a b", "-", "--json", "uid", "it's \"so\"",
                 "'; DROP TABLE rows; --", "one\nxrcmd: forged line", "\x1b[2J\x1b]0;title\x07",
                 "\x9b31m", "\u202egnp.exe", "%s%n{}{0}", "$(id)`id`\\", "a:b", "作业"]


@pytest.mark.asan
def test_awkward_names_stay_text(site):
    here, there = site.caller("n0"), site.caller("n1")
    for name in [*AWKWARD_NAMES, "nul\0a", "nul\0b"]:
        here.attach(name, exclusive=True).publish(rank=0, srqn=len(name))
        remote = there.attach(name)
        assert remote.resolve("n0", 0)["srqn"] == len(name)
        remote.connect("n0")
    site.fault("kill-daemon", "n0")

    assert {domain["domain"]["name"] for domain in site.show("n0", "domain")} == {
        *AWKWARD_NAMES, "nul\0a", "nul\0b"}
    printed = site.ctl("n0", "domain", "show", "--json").stdout
    for words in (["domain"], ["client"], ["queue"], ["qp"], ["domain", "why"]):
        printed += (text := site.ctl("n0", *words).stdout)
        assert len(table(text)) == len(AWKWARD_NAMES) + 2
    assert r'"one\nxrcmd: forged line"' in printed
    for name in AWKWARD_NAMES:
        printed += (text := site.ctl("n0", "domain", "destroy", "--", name).stdout)
        assert text.startswith("Destroyed") and text.count("\n") == 1
    assert site.objects("n0")["domains"] == 2

    for line in (printed + site.log("n0") + site.log("n1")).split("\n"):
        assert line.isprintable() and not line.startswith("xrcmd: forged"), line
    assert not list(site.dir.rglob("escaped*"))

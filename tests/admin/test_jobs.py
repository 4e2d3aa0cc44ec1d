"""Objects carry their Slurm job and MPI rank, and are found and destroyed by the job's number."""

import errno
import os
import subprocess
import types

import pytest

from admin_site import ALICE, BOB, DAEMON_USER, Site, attach_as, refused, table
from harness.caller import Client, destination
from harness import wait_until

UID = str(os.getuid())
ASSIGNED = 1 << 31


def populate(site):
    """Jobs 7 and 8 share the domain "libfabric". Job 7 spans n0 and n1, and job 8 is on n0."""
    clients = types.SimpleNamespace(
        first=attach_as(site.caller("n0"), "libfabric", 7, "lammps", 0),
        second=attach_as(site.caller("n0"), "libfabric", 7, "lammps", 1),
        remote=attach_as(site.caller("n1"), "libfabric", 7, "lammps", 2),
        other=attach_as(site.caller("n0"), "libfabric", 8, "my run", 0))
    for srqn, client in enumerate([clients.first, clients.second, clients.other], 1):
        client.call("PublishQueue", incarnation=client.reserve(srqn), assign_rank=True)
    clients.second.connect("n1")
    clients.remote.connect("n0")
    clients.other.create_qp()
    return clients


@pytest.fixture(scope="module")
def two_jobs(tree, stubs):
    with Site(tree, stubs, 3) as site:
        populate(site)
        plain = site.attach("n0", "plain")
        plain.call("PublishQueue", incarnation=plain.reserve(9), assign_rank=True)
        yield site


def columns(site, kind, *names, filters=("domain", "libfabric")):
    return sorted(tuple(row[name] for name in names)
                  for row in site.table("n0", kind, "show", *filters))


def test_tables_show_the_job_and_the_mpi_rank(two_jobs):
    assert columns(two_jobs, "domain", "JOB", "MPI-RANKS", "JOB-NAME") == [
        ("7,8", "0-1", 'lammps,"my run"')]
    assert columns(two_jobs, "client", "JOB", "MPI-RANK", "JOB-NAME") == [
        ("7", "0", "lammps"), ("7", "1", "lammps"), ("8", "0", '"my run"')]
    # A QP that serves a connection has the labels of its sender.
    assert columns(two_jobs, "qp", "JOB", "MPI-RANK", "PEER") == [("7", "2", "n1"), ("8", "0", "-")]
    assert columns(two_jobs, "connection", "JOB", "MPI-RANK") == [("7", "1")]
    assert "JOB" not in two_jobs.ctl("n0", "client", "show", "domain", "plain").stdout


def test_an_assigned_rank_is_never_shown_as_an_mpi_rank(two_jobs):
    assert columns(two_jobs, "queue", "JOB", "RANK") == [("7", "0"), ("7", "1"), ("8", "0")]
    [plain] = two_jobs.show("n0", "queue", "domain", "plain")
    assert columns(two_jobs, "queue", "RANK", filters=["domain", "plain"]) == [
        (hex(plain["queue"]["key"]["rank"]),)]
    [queue] = two_jobs.show("n0", "queue", "rank", 1)
    assigned = queue["queue"]["key"]["rank"]
    assert assigned >= ASSIGNED and queue["mpi_rank"] == 1
    assert two_jobs.show("n0", "queue", "rank", assigned)[0]["mpi_rank"] == 1


def test_every_show_takes_a_job(two_jobs):
    for kind, counts in [("device", [1, 1, 0]), ("domain", [1, 1, 0]), ("client", [2, 1, 0]),
                         ("queue", [2, 1, 0]), ("qp", [1, 1, 0]), ("connection", [1, 0, 0]),
                         ("peer", [1, 0, 0])]:
        assert [len(two_jobs.show("n0", kind, "job", job)) for job in (7, 8, 70)] == counts, kind
    for kind, rank, count in [("client", 1, 1), ("qp", 2, 1), ("qp", 0, 0), ("connection", 0, 0)]:
        assert len(two_jobs.show("n0", kind, "job", 7, "rank", rank)) == count, kind

    counts = {"clients": 2, "queues": 2, "receive_qps": 1, "connections": 1}
    jobs = [{"job": 7, "job_name": "lammps", "mpi_ranks": [0, 1]}]
    assert {**counts, "jobs": jobs}.items() <= two_jobs.show("n0", "domain", "job", 7)[0].items()
    assert counts.items() <= two_jobs.json("n0", "node", "show", "job", 7).items()
    assert two_jobs.show("n0", "device", "job", 8)[0]["receive_qps"] == 1


def test_a_bad_job_changes_nothing(two_jobs):
    for job in ("0", "7_1", "7.0", "4294967303", "lammps", ""):
        told = two_jobs.ctl("n0", "domain", "destroy", "job", job, status=2).stderr
        assert "job takes a number" in told or "job needs a value" in told
    with refused(errno.EINVAL, "no job has the number 0"):
        two_jobs.caller("n0").call("DestroyDomain", filter={"job": 0})
    assert two_jobs.objects("n0")["domains"] == 2


@pytest.mark.asan
def test_labels_and_counter_slots_survive_a_restart(site):
    clients = populate(site)
    slots = [client.attached["counter_slot"]
             for client in (clients.first, clients.second, clients.other)]
    assert slots == [1, 2, 3]
    clients.first.detach()

    def labels():
        return [columns(site, "client", "JOB", "MPI-RANK", "JOB-NAME"),
                columns(site, "qp", "JOB", "MPI-RANK")]
    before = labels()
    site.fault("kill-daemon", "n0")
    assert labels() == before
    caller = site.caller("n0")
    resumed = Client(caller, caller.call("Attach", client_id=clients.other.id))
    assert resumed.attached["counter_slot"] == 3
    assert [caller.attach("libfabric").attached["counter_slot"] for _ in range(2)] == [1, 4]


@pytest.mark.asan
def test_destroying_a_job_spares_the_others_in_its_domain(site):
    clients = populate(site)
    waiting = clients.first.begin("Resolve", destinations=[destination("n1", 5)],
                                  patience={"timeout_ms": 600_000})
    wait_until(lambda: site.json("n0", "node", "show", "job", 7)["waiting_requests"], "the wait")
    assert site.json("n0", "domain", "why", "job", 8)["findings"] == []

    assert site.ctl("n0", "domain", "destroy", "job", 7).stdout == (
        f'Ended the clients of job 7 in "libfabric" of uid {UID} on rail default, which has '
        "others.\n")
    with refused(errno.ESTALE):
        waiting()
    with refused(errno.ESTALE):
        clients.second.create_qp()
    site.wait_for_objects("n1", recv_qps=0)
    site.ctl("n1", "domain", "destroy", "job", 7)
    site.wait_for_objects("n0", recv_qps=1)
    assert columns(site, "queue", "JOB") == [("8",)]
    clients.other.create_qp()

    assert "nothing to do" in site.ctl("n0", "domain", "destroy", "job", 7).stdout
    assert "nothing to do" in site.ctl("n0", "domain", "destroy", "prefix", "x", "job", 8).stdout
    assert site.ctl("n0", "domain", "destroy", "job", 8).stdout.startswith('Destroyed "libfabric"')
    site.wait_until_empty()


def test_without_a_label_the_domains_name_gives_the_job(start_site):
    site = start_site(1)
    caller = site.caller("n0")
    for name in ("12.0.0", "12.mpi", "slurm.pmix.12.3", "12", "120.0", "012.0", "x12.0"):
        caller.attach(name)
    attach_as(caller, "12.mine", 13)
    destroyed = site.json("n0", "domain", "destroy", "job", 12)["destroyed"]
    assert [domain["name"] for domain in destroyed] == ["12.0.0", "12.mpi", "slurm.pmix.12.3"]


@pytest.mark.root
def test_without_a_label_the_cgroup_gives_the_job(start_site):
    site = start_site(1, wrapper=["unshare", "--mount"])
    adopted = site.caller_process("n0")
    # Only the cluster's own mount namespace sees the substitute.
    cgroup = site.scratch / "cgroup"
    cgroup.write_text("0::/system.slice/slurmstepd.scope/job_4711/step_extern/user/task_0\n")
    subprocess.run(["nsenter", f"--mount=/proc/{site.daemon_pid('n0')}/ns/mnt", "mount", "--bind",
                    cgroup, f"/proc/{adopted.process.pid}/cgroup"], check=True)
    adopted.attach("libfabric")
    attach_as(adopted, "labelled", 5)
    assert columns(site, "client", "DOMAIN", "JOB", filters=()) == [("labelled", "5"),
                                                                    ("libfabric", "4711")]


@pytest.mark.root
def test_a_jobs_number_opens_nothing_of_another_users(start_site):
    site = start_site(2, daemon_uid=DAEMON_USER)
    for node in site.nodes:
        alice = attach_as(site.caller_process(node, uid=ALICE), "secret", 7, "hers", 0)
    alice.connect("n0")
    bob = site.caller_process("n0", uid=BOB)

    for kind in ("device", "domain", "client", "queue", "qp", "connection", "peer"):
        assert site.show("n0", kind, "job", 7, uid=BOB) == [], kind
    assert site.json("n0", "node", "show", "job", 7, uid=BOB)["clients"] == 0
    assert "no such domain" in site.ctl("n0", "domain", "why", "job", 7, uid=BOB, status=1).stderr
    assert "only root" in site.ctl("n0", "domain", "destroy", "job", 7, uid=BOB, status=1).stderr
    assert bob.call("ListActivity", filter={"job": 7, "uid": ALICE})["clients"] == []

    # Claiming her job and her domain's name gives him only his own client.
    attach_as(bob, "secret", 7)
    assert [client["domain"]["uid"] for client in site.show("n0", "client", "job", 7, uid=BOB)] == [
        BOB]
    with refused(errno.ENOENT, "can see no domain"):
        bob.call("FetchActivity", domain={"uid": ALICE, "name": "secret", "rail": "default"},
                 nodes=["n1"])
    [there] = bob.call("FetchActivity", domain={"uid": BOB, "name": "secret", "rail": "default"},
                       nodes=["n1"])["nodes"]
    assert there["clients"] == [] and "error" not in there


@pytest.mark.asan
def test_a_jobs_name_stays_text(start_site):
    site = start_site(1)
    names = {b"\x1b[2J\x1b]0;title\x07": "\x1b[2J\x1b]0;title\x07", b"a\nxrcmd: b": "a\nxrcmd: b",
             b'../x"} 1': '../x"} 1', "\u202egnp.exe".encode(): "\u202egnp.exe",
             b"caf\xe9": r"caf\xe9", "作".encode() * 1000: "作" * 42}
    for job, name in enumerate(names, 1):
        attach_as(site.caller("n0"), "shared", job, name)
    site.fault("kill-daemon", "n0")
    assert {client["job_name"] for client in site.show("n0", "client")} == set(names.values())

    assert len(table(printed := site.ctl("n0", "client").stdout)) == len(names)
    top = ["top", "--count", 1, "--interval", 0.1]
    for words in (["domain"], ["client", "--json"], top, [*top, "--json"],
                  ["domain", "destroy", "job", 2]):
        printed += site.ctl("n0", *words).stdout
    assert all(line.isprintable() for line in (printed + site.log("n0")).split("\n"))
    assert "gnp" not in site.log("n0") + site.scrape("n0")

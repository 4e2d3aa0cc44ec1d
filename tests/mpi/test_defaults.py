"""What works with no settings: any node name, and launches that talk to each other."""

import copy
import json

import pytest
from test_provider import RENDEZVOUS, Peer, tally, transfer

LONGEST_NAME = "z9-Az_." * 9 + "z"


@pytest.mark.parametrize("length", [51, 52, 64])
def test_any_node_name_works(start_cluster, length):
    name = LONGEST_NAME[:length]
    cluster = start_cluster(1, plaintext=True, no_memlock_limit=True,
                            config=f'[node]\nname = "{name}"\n[peers]\nnodes = ["{name}", "n0"]')
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n0")
    transfer(sender, [receiver], RENDEZVOUS)
    receiver.process.kill()
    cluster.wait_for_objects(srqs=1)
    sender.post("send", [receiver])
    assert sender.wait(receiver) == tally(failed=1)
    assert f"xrcm://{name}:" in sender.ask("error")


def test_a_peer_with_another_protocol_version_fails_at_once(cluster):
    sender, receiver = Peer(cluster, "n0"), Peer(cluster, "n1")
    *start, version, _ = receiver.address.split(",")
    receiver.address = ",".join([*start, "40"])
    cluster.fault("partition", "n1")  # So the answer cannot come from the peer's daemon.
    sender.post("send", [receiver])
    assert sender.wait(receiver) == tally(failed=1)
    error = sender.ask("error")
    assert "speaks version 40 " in error and f"this process version {version};" in error


def test_a_job_spawns_workers(roomy_cluster, each_mpi):
    job = each_mpi.launch(roomy_cluster, "spawn")
    job.wait(check=True)
    assert sorted(job.stdout.splitlines()) == ["worker on n0", "worker on n1"]
    assert all(node["delivered_bytes"] > 100_000 for node in roomy_cluster.status().values())
    roomy_cluster.wait_until_empty()


def launch_through_a_server(cluster, mpi):
    """Open MPI's launches meet through a server, whatever the transport. Each has one node here,
    because 4.1.4 loses its launchers on other nodes when they ask that server, over TCP too."""
    uri = cluster.scratch / "server"
    env = {"TMPDIR": cluster.scratch, "OMPI_MCA_pml": "cm", "OMPI_MCA_mtl": "ofi",
           "OMPI_MCA_btl": "self", "OMPI_MCA_mtl_ofi_provider_include": "xrcm",
           "OMPI_MCA_oob_tcp_if_include": "lo"}
    if mpi.name == "debian":
        server = ["ompi-server", "--no-daemonize"]
        launcher = ["mpirun", "--ompi-server", f"file:{uri}"]
    else:
        server = [mpi.prefix / "bin/prte", "--allow-run-as-root"]
        launcher = [mpi.prefix / "bin/prun", "--dvm-uri", f"file:{uri}"]
    running = cluster.spawn("n0", *server, "--report-uri", uri, env=env)
    cluster.wait_until(lambda: uri.exists() and uri.read_text(), "the server")
    if mpi.name != "debian":
        running.expect("DVM ready")
    return [cluster.spawn(node, *launcher, "--allow-run-as-root", "--bind-to", "none", "-n", 1,
                          "xrcm-sim", "on", node, "--", mpi.program, side, "port", env=env)
            for node, side in [("n0", "accept"), ("n1", "connect")]]


def test_two_launches_connect(roomy_cluster, each_mpi):
    cluster = roomy_cluster
    if each_mpi.name == "mpich":
        jobs = [each_mpi.launch(cluster, side, "port") for side in ("accept", "connect")]
    else:
        jobs = launch_through_a_server(cluster, each_mpi)
    for job in jobs:
        job.wait(check=True)
        assert job.stdout == "met\n"
    assert all(node["delivered_bytes"] >= 100_000 for node in cluster.status().values())
    cluster.wait_until_empty()


def test_mpirun_sets_no_domain_unless_asked(cluster):
    show = ["sh", "-c", "echo ${XRCM_DOMAIN-none}"]
    assert cluster.run_job(*show, mpi=True, nodes=1).stdout == "none\n"
    assert cluster.run_job(*show, mpi=True, nodes=1, domain="x").stdout == "x\n"


def test_a_slurm_job_has_one_domain_and_other_launches_share_one(start_cluster):
    cluster = start_cluster(1, no_memlock_limit=True)
    step0, step1, mpirun, spawned, named = (Peer(cluster, "n0", **env) for env in [
        {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0},
        {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 1, "PMIX_NAMESPACE": "slurm.pmix.7.1"},
        {"SLURM_JOB_ID": 7, "PMIX_NAMESPACE": "918355969"},
        {"PMIX_NAMESPACE": "918355970"},
        {"SLURM_JOB_ID": 7, "XRCM_DOMAIN": "mine"}])
    shown = cluster.run("n0", "xrcctl", "--json", "domain", "show").stdout
    domains = json.loads(shown)["domains"]
    assert sorted(each["domain"]["name"] for each in domains) == ["7.mpi", "libfabric", "mine"]
    transfer(step0, [step1])
    transfer(mpirun, [spawned])
    named.post("send", [step0])
    assert named.wait(step0) == tally(failed=1)
    assert "the same XRCM_DOMAIN" in named.ask("error")


@pytest.mark.root
def test_users_cannot_reach_each_other(roomy_cluster, monkeypatch):
    cluster, spawn = roomy_cluster, roomy_cluster.spawn
    ours, neighbour = Peer(cluster, "n0"), Peer(cluster, "n1")
    monkeypatch.setattr(cluster, "spawn", lambda *words, **how: spawn(*words, uid=65534, **how))
    theirs = Peer(cluster, "n1")
    # Ranks of two domains can be the same by chance. Only the first 8 bytes, the id, differ then.
    alike = copy.copy(theirs)
    alike.address = ",".join(theirs.address.split(",")[:8] + neighbour.address.split(",")[8:])
    for target in (theirs, alike):
        ours.post("send", [target])
        assert ours.wait(target) == tally(failed=1)
    assert theirs.ask("extra") == neighbour.ask("extra") == "no"

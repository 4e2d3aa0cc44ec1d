"""A job under real Slurm, from its start to its epilog."""

import contextlib
import os
import pathlib
import re
import shlex
import signal

import pytest

from harness import stopped, wait_until
from harness.slurm import USERS
from slurm_jobs import ENDLESS, BatchJob, BenchJob, MpiJob, domain_names, show

DOCS = pathlib.Path(__file__).parents[2] / "docs"
NODES = ("n0", "n1")
# Slurm's proctrack/linuxproc follows parents, so it loses a process that is started like this.
# It must let go of the step's pipes, or the step never ends.
ESCAPE = "sh -c %s -" % shlex.quote(
    'setsid -f "$@" </dev/null >>"../slurm-$SLURM_JOB_ID.out" 2>&1; exec sleep 3600')


def ranks(job, node):
    return sorted(client["mpi_rank"] for client in job.clients(node))


def pids(job):
    return [client["pid"] for node in NODES for client in job.clients(node)]


@pytest.mark.parametrize("mpi, domain", [("none", "{}.0.0"), ("pmix", "slurm.pmix.{}.0")])
def test_a_step_is_found_by_its_job_and_has_slurms_ranks(slurm, mpi, domain):
    name = "my \x1b[2J run"
    job = BenchJob(slurm, f"--job-name={name}", srun=f"srun --mpi={mpi} -m cyclic")
    assert [ranks(job, node) for node in NODES] == [[0, 2], [1, 3]]
    for node in NODES:
        assert domain_names(slurm, node, "job", job.id) == [domain.format(job.id)]
        assert {client["job_name"] for client in job.clients(node)} == {name}
    assert "\x1b" not in slurm.run("n0", "xrcctl", "client", "show", "job", job.id).stdout
    job.finish()
    slurm.wait_until_empty()


@pytest.mark.parametrize("launcher, domain, placed", [
    ("srun --mpi=pmix", "{}.mpi", [[0, 1], [2, 3]]),
    ("mpirun --map-by node", "libfabric", [[0, 2], [1, 3]]),
], ids=["srun", "mpirun"])
def test_an_mpi_job_is_found_by_its_job_and_has_mpis_ranks(slurm, mpi_program, launcher, domain,
                                                           placed):
    # With either placement, each rank's partner must be reached through the adapter.
    job = MpiJob(slurm, launcher, mpi_program, env={"FI_XRCM_SHM": "no"})
    assert [ranks(job, node) for node in NODES] == placed
    for node in NODES:
        assert domain_names(slurm, node) == [domain.format(job.id)]
        assert domain_names(slurm, node, "job", job.id) == [domain.format(job.id)]
        assert len(show(slurm, node, "qp", "job", job.id)) == slurm.objects(node)["recv_qps"] > 0
    job.finish()
    slurm.wait_until_empty()


def test_two_users_share_nodes_and_a_domain_name_but_nothing_else(slurm):
    jobs = {user: BenchJob(slurm, user=user, env={"XRCM_DOMAIN": "same"}) for user in USERS}
    assert slurm.objects("n0")["domains"] == 2
    for user, job in jobs.items():
        seen = show(slurm, "n0", "client", uid=USERS[user])
        assert [client["job"] for client in seen] == [job.id] * 2
    assert show(slurm, "n0", "client", "job", jobs["alice"].id, uid=USERS["bob"]) == []

    jobs["bob"].cancel()
    slurm.wait_for_objects("n0", domains=1, srqs=2, send_qps=4, recv_qps=4)
    jobs["alice"].finish()
    slurm.wait_until_empty()


def test_scancel_leaves_nothing_of_an_mpi_job(slurm, mpi_program):
    job = MpiJob(slurm, "srun --mpi=pmix", mpi_program)
    assert slurm.totals()["recv_qps"] > 0
    job.cancel()
    slurm.wait_until_empty()
    slurm.wait_until_idle()


def test_a_requeued_job_starts_again_in_a_new_domain(slurm):
    job = BenchJob(slurm, "--requeue")
    assert domain_names(slurm, "n1") == [f"{job.id}.0.0"]
    slurm.login("scontrol", "requeue", job.id)
    slurm.wait_for_job(job.id, "PENDING")
    slurm.wait_until_empty()

    # Slurm would otherwise hold it for two minutes.
    slurm.login("scontrol", "update", f"JobId={job.id}", "StartTime=now+2", user="root")
    job.wait_for_output("have connected", 2)
    assert domain_names(slurm, "n1", "job", job.id) == [f"{job.id}.0.1"]
    job.finish()
    slurm.wait_until_empty()


@pytest.mark.parametrize("srun", ["srun", "srun --mpi=pmix", "XRCM_DOMAIN=mine srun"])
def test_the_epilog_ends_the_domain_of_ranks_that_escaped(slurm, srun):
    job = BenchJob(slurm, srun=f"{srun} {ESCAPE}")
    with stopped(*pids(job)):
        job.cancel()
        assert [domain_names(slurm, node) for node in NODES] == [[], []]
        slurm.wait_for_objects(recv_qps=0, srqs=4)
    # They learn of it, and exit.
    slurm.wait_until_empty()
    slurm.wait_until_idle()


def test_the_epilog_of_an_mpirun_job_spares_another_in_the_same_domain(slurm, mpi_program):
    other = MpiJob(slurm, "mpirun", mpi_program)
    others_qps = slurm.totals()["recv_qps"]
    job = MpiJob(slurm, f"mpirun {ESCAPE}", mpi_program)
    assert domain_names(slurm, "n0") == ["libfabric"]
    assert slurm.totals()["recv_qps"] > others_qps
    escaped = pids(job)
    with stopped(*escaped):
        job.cancel()
        for node in NODES:
            assert [client["job"] for client in show(slurm, node, "client")] == [other.id] * 2
        slurm.wait_for_objects(recv_qps=others_qps)
        other.finish()
    for pid in escaped:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    slurm.wait_until_empty()


def test_the_epilog_spares_another_user_who_has_the_jobs_number(slurm):
    job = BatchJob(slurm, "srun true; echo started; sleep 3600")
    job.wait_for_output("started")
    outside = slurm.spawn_job(*ENDLESS.split(), nodes=2, uid=USERS["bob"],
                              env={"SLURM_JOB_ID": job.id})
    wait_until(lambda: "have connected" in outside.stderr, outside.describe)
    job.cancel()
    assert [len(job.clients(node)) for node in NODES] == [1, 1]
    outside.send_signal(signal.SIGUSR1)
    outside.wait(check=True)
    slurm.wait_until_empty()


def test_the_epilog_drains_a_node_whose_daemon_is_down(slurm):
    slurm.fault("stop-daemon", "n2", close_sockets=True)
    try:
        slurm.login("srun", "--nodelist=n2", "true")
        wait_until(lambda: slurm.node_states()["n2"] == ("drained", "Epilog error"),
                   slurm.node_states)
    finally:
        slurm.fault("start-daemon", "n2")


def test_the_commands_on_the_slurm_page_succeed(slurm, mpi_program):
    page = (DOCS / "slurm.md").read_text().replace("./app", f"{mpi_program} swap 8")
    commands = re.findall(r"(?m)^(?:srun|sbatch) .*", page)
    assert len(commands) == 4
    (slurm.scratch / "go").touch()
    for command in commands:
        program, *words = shlex.split(command, comments=True)
        if program == "srun":
            slurm.login(program, *words)
        else:
            slurm.wait_for_job(int(slurm.login(program, "--parsable", *words).stdout))
    scripts = re.findall(r"(?m)^\w+=/usr/(.*)", page)
    assert [(slurm.tree / script).is_file() for script in scripts] == [True, True]

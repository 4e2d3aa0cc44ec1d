"""xrcm-trial and xrcm-report inside allocations of a real Slurm, on nodes without daemons."""

import re
import shlex

import pytest

from harness import wait_until
from trial_site import processes_naming

pytestmark = pytest.mark.xdist_group("trial-slurm")

OPTIONS = "--tmpdir /var/tmp"
TRIAL = f"xrcm-trial {OPTIONS} --"
LONG_JOB = "srun xrcm-bench alltoall --seconds 600 --pause-ms 10"


@pytest.fixture(scope="module")
def slurm_options():
    return {"no_daemons": True}


def directories(slurm):
    return [path for node in slurm.nodes for path in slurm.local(node).glob("xrcm-trial.*")]


def wait_for_output(slurm, job, text):
    wait_until(lambda: text in slurm.output(job), lambda: f"{text!r} in {slurm.output(job)}")


def wait_until_clean(slurm, names):
    def leftovers():
        return [*directories(slurm), *(line for name in names for line in processes_naming(name))]
    wait_until(lambda: not leftovers(), lambda: f"the end of {leftovers()}")
    slurm.wait_until_empty()


def test_the_jobs_own_steps_get_every_cpu_and_its_status_is_the_allocations(slurm):
    script = "srun --immediate=5 xrcm-bench alltoall --rounds 5 && exit 3"
    job = slurm.login("salloc", "--quiet", "-N3", "--ntasks-per-node=2", "--cpus-per-task=4",
                      "--job-name", "$(x);\033[2J", *TRIAL.split(), "sh", "-c", script, check=False,
                      env={"SRUN_CPUS_PER_TASK": 4, "SLURM_LABELIO": 1, "SLURM_EXPORT_ENV": "NONE"})
    assert job.returncode == 3 and "36 (18 send, 18 receive)" in job.stdout, job.describe()
    assert directories(slurm) == []


def test_two_users_share_the_nodes_and_scancel_or_sigkill_removes_each_trial(slurm):
    nodes = ["-N2", "-n2", "--nodelist=n[0-1]"]
    alice = slurm.sbatch(f"{TRIAL} {LONG_JOB}", *nodes)
    # The shell outlives the launcher, so that it is not Slurm that cleans up.
    bob = slurm.sbatch(f"{TRIAL} {LONG_JOB} & until [ -e kill ]; do sleep 0.1; done; "
                       "kill -KILL $!; sleep 600", *nodes, user="bob")
    for job in (alice, bob):
        wait_for_output(slurm, job, "have connected")
    assert slurm.totals()["domains"] == 4
    names = {path.name: path.stat().st_uid for path in directories(slurm)}
    assert sorted(names.values()) == [2001, 2002]

    slurm.login("scancel", alice)
    slurm.wait_for_job(alice, "CANCELLED")
    assert [path.stat().st_uid for path in directories(slurm)] == [2002, 2002]
    slurm.wait_for_objects(domains=2, recv_qps=4)

    (slurm.scratch / "kill").touch()
    wait_until_clean(slurm, names)
    assert slurm.job_state(bob) == "RUNNING"


@pytest.mark.full
@pytest.mark.parametrize("allocator", ["salloc", "sbatch"])
@pytest.mark.parametrize("ending", ["kill -KILL $launcher", "scancel $SLURM_JOB_ID"])
def test_the_agents_clean_up_although_slurm_ends_the_job_at_once(slurm, allocator, ending):
    script = f"export launcher=$$; exec {TRIAL} sh -c 'touch ran; {ending}; sleep 600'"
    for _ in range(3):
        if allocator == "salloc":
            slurm.login("salloc", "-N3", "--kill-command", "sh", "-c", script, check=False)
        else:
            slurm.sbatch(script, "-N3")
        wait_until((slurm.scratch / "ran").exists, "the job")
        (slurm.scratch / "ran").unlink()
        slurm.wait_until_idle()
        assert directories(slurm) == []


@pytest.mark.full
def test_the_next_trial_removes_what_slurms_sigkill_has_left(slurm):
    job = slurm.sbatch(f"{TRIAL} {LONG_JOB}", "-N3", "-n3")
    wait_for_output(slurm, job, "have connected")
    slurm.login("scancel", "--signal=KILL", job)
    slurm.wait_until_idle()
    slurm.wait_until_empty()
    ranks = slurm.login("salloc", "-N3", "xrcm-trial", *OPTIONS.split(), "--ranks-per-node", 2,
                        "--", "xrcm-bench", "alltoall", "--rounds", 5)
    assert "36 (18 send, 18 receive)" in ranks.stdout and directories(slurm) == []


@pytest.mark.full
def test_a_signal_to_every_step_leaves_the_daemons_alone(slurm):
    job = slurm.sbatch(f"{TRIAL} sh -c {shlex.quote(f'{LONG_JOB}; srun xrcctl node check')}",
                       "-N2", "-n2")
    wait_for_output(slurm, job, "have connected")
    slurm.login("scancel", "--signal=USR1", job)
    slurm.wait_for_job(job)
    assert re.search(r"^lost:? +0$", slurm.output(job), re.MULTILINE)
    assert "xrcm-trial:" not in slurm.output(job)


@pytest.mark.full
@pytest.mark.parametrize("launcher", ["mpirun", "srun --mpi=pmix"])
def test_an_mpi_program_runs_over_the_trial(slurm, launcher):
    before = slurm.status("n1")["delivered_bytes"]
    job = slurm.sbatch(f"unset OMPI_MCA_pml OMPI_MCA_mtl OMPI_MCA_mtl_ofi_provider_include; "
                       f"{TRIAL} {launcher} /usr/bin/python3 -m mpi4py.bench ringtest -n 100000",
                       "-N2", "-n2", "--nodelist=n[0-1]")
    slurm.wait_for_job(job)
    assert slurm.status("n1")["delivered_bytes"] >= before + 100000
    assert directories(slurm) == []


@pytest.mark.full
def test_a_node_that_fails_to_start_is_named(slurm):
    slurm.local("n1").chmod(0o755)
    try:
        job = slurm.login("salloc", "--quiet", "-N3", *TRIAL.split(), "true", check=False)
    finally:
        slurm.local("n1").chmod(0o1777)
    assert job.returncode == 125 and "n1: cannot create /var/tmp/xrcm-trial." in job.stderr
    assert directories(slurm) == []


@pytest.mark.full
def test_a_report_takes_two_nodes_of_the_allocation(slurm):
    job = slurm.login("salloc", "-N3", "xrcm-report", *OPTIONS.split(), "--seconds", 1, "-o", "r",
                      timeout=600)
    assert "Nodes: n0 and n1, reached with srun" in (slurm.scratch / "r").read_text()
    assert "8 QPs adopted twice" in job.stdout and directories(slurm) == []

"""A failure stays with its endpoint, crashes no MPI, and explains itself in one line."""

import re
import shutil

import pytest
from harness import SHORT_TIMEOUT_MS, stopped

CRASH = re.compile(r"Segmentation|signal 11|SIGSEGV|signal: Aborted", re.IGNORECASE)
IMPATIENT = {"FI_XRCM_TIMEOUT_MS": SHORT_TIMEOUT_MS}


def notices(process):
    # Open MPI 5 ends its own messages with a NUL.
    return re.findall(r"^\0?xrcm on \S+: (.*)", process.stderr, re.MULTILINE)


@pytest.mark.asan
@pytest.mark.in_flight
def test_queues_and_counters(start_cluster):
    run = start_cluster(1, no_memlock_limit=True).run("n0", "provider_test",
                                                      "--gtest_filter=Failures.*")
    assert "PASSED  ] 3 tests" in run.stdout


def expect_explained(job, pattern, nodes=2):
    """The job fails without a crash, and no node explains the cause more than once."""
    assert job.wait() not in (0, 128 + 11), job.describe()
    assert not CRASH.search(job.stdout + job.stderr), job.describe()
    print("\n".join(["", f"status {job.returncode}", *notices(job)]))
    # A rank may also notice that its peer has ended, since the first failure ends the job.
    causes = [line for line in notices(job) if "its process has ended" not in line]
    assert 1 <= len(causes) <= nodes, job.describe()
    assert all(re.search(pattern, line) for line in causes), causes


def start_swap(cluster, mpi, mode="swap", size=4):
    return mpi.launch(cluster, mode, size, ranks_per_node=2, env=IMPATIENT)


@pytest.fixture
def starting_cluster(start_cluster, each_mpi):
    """For a failure of MPI_Init on n0. MPICH would leave other nodes' ranks waiting, over any
    provider, so it gets only that node."""
    return start_cluster(1 if each_mpi.name == "mpich" else 2)


def test_no_daemon(starting_cluster, each_mpi):
    starting_cluster.fault("stop-daemon", "n0", close_sockets=True)
    expect_explained(start_swap(starting_cluster, each_mpi), "n0/run/xrcmd.sock.*systemctl start",
                     nodes=1)


def test_a_daemon_that_does_not_answer(starting_cluster, each_mpi):
    with stopped(starting_cluster.daemon_pid("n0")):
        expect_explained(start_swap(starting_cluster, each_mpi),
                         "n0/run/xrcmd.sock.*systemctl status", nodes=1)


def test_a_closed_port(cluster, each_mpi):
    (cluster.scratch / "go").touch()
    cluster.fault("partition", "n1", reset=True)
    expect_explained(start_swap(cluster, each_mpi),
                     r"xrcm://n\d.*cannot be reached.*xrcctl peer ping n\d")


def test_a_wrong_certificate(cluster, each_mpi):
    (cluster.scratch / "go").touch()
    for words in (["init"], ["issue", "n1"]):
        cluster.run("n1", "xrcctl", "cert", *words, "--dir", "other-ca")
    for name in ("n1.crt", "n1.key"):
        shutil.copy(cluster.scratch / "other-ca" / name, cluster.dir / "tls")
    cluster.fault("restart-daemon", "n1")
    expect_explained(start_swap(cluster, each_mpi), r"xrcm://n\d.*certificate.*xrcctl peer ping")


def test_a_node_that_is_missing_from_the_configuration(cluster, each_mpi):
    (cluster.scratch / "go").touch()
    config = cluster.dir / cluster.status("n0")["config"]
    text = re.sub(r"(?m)^ *n1 = .*\n", "", config.read_text()).replace("n[0-1]", "n0")
    config.write_text(text)
    cluster.fault("restart-daemon", "n0")
    expect_explained(start_swap(cluster, each_mpi),
                     r"xrcm://n1.*peers.nodes.*add it|xrcm://n0.*not in peers.nodes")


@pytest.mark.parametrize("mode, size", [
    ("again", 4), *(pytest.param(*case, marks=pytest.mark.full)
                    for case in [("swap", 4), ("again", 100_000)])])
def test_a_cut_fabric(start_cluster, each_mpi, mode, size):
    cluster = start_cluster(2, config="[timers]\nack_timeout = 11", no_memlock_limit=True)
    job = start_swap(cluster, each_mpi, mode, size)
    for _ in range(4):
        job.expect("ready")
    cluster.fault("fabric-cut", "n1")
    (cluster.scratch / "go").touch()
    expect_explained(job, r"xrcm://n\d.*(no path.*Check IPoIB|fabric.*xrcctl peer ping)")


def test_only_a_user_who_asked_for_xrcm_hears_that_it_cannot_start(start_cluster):
    cluster = start_cluster(1, no_daemons=True)

    def heard(*words, **env):
        return notices(cluster.run("n0", "fi_info", *words, check=False, env=env))

    assert heard() == heard(FI_PROVIDER="^tcp,xrcm") == heard(FI_PROVIDER="xrcm2,tcp") == []
    assert len(heard("-p", "xrcm")) == len(heard(FI_PROVIDER="tcp,XRCM")) == 1
    assert len(heard(OMPI_MCA_mtl_ofi_provider_include="xrcm")) == 1


@pytest.mark.parametrize("each_mpi", ["debian", pytest.param("openmpi", marks=pytest.mark.full)],
                         indirect=True)
def test_open_mpi_can_ask_for_xrcm_in_a_file(start_cluster, each_mpi):
    cluster = start_cluster(1, no_daemons=True)
    (cluster.scratch / "mca.conf").write_text("mtl_ofi_provider_include = xrcm\n")
    wrapper = ["env", "-u", "FI_PROVIDER", "-u", "OMPI_MCA_mtl_ofi_provider_include",
               "-u", "OMPI_MCA_btl_ofi_provider_include",
               f"OMPI_MCA_mca_base_param_files={cluster.scratch}/mca.conf"]
    expect_explained(each_mpi.launch(cluster, "swap", 4, wrapper=wrapper), "systemctl start")


def test_the_ranks_of_a_launch_print_one_line_and_the_next_launch_its_own(start_cluster):
    cluster = start_cluster(1, no_daemons=True)

    def launch(name):
        job = cluster.run_job("fi_info", "-p", "xrcm", ranks_per_node=2, check=False,
                              env={"PMIX_NAMESPACE": name, "TMPDIR": cluster.scratch})
        return len(notices(job))

    assert launch("first") == launch("second") == 1
    # The ranks do not follow a link in the place of their file, and then each prints.
    record, = cluster.scratch.glob("xrcm-notices.*")
    record.unlink()
    record.symlink_to("elsewhere")
    assert launch("third") == 2 and not record.exists()


def test_a_users_text_stays_text(start_cluster):
    run = start_cluster(1, no_daemons=True).run(
        "n0", "env", "XRCM_SOCKET=/%s%n\x1b[2J\nx", "fi_info", "-p", "xrcm", check=False)
    line, = notices(run)
    assert r"/%s%n\x1b[2J\nx" in line.lower().replace("[2j", "[2J")

"""xrcm-trial with --hosts, as an ordinary user."""

import contextlib
import os
import pathlib
import re
import signal
import socket
import subprocess

import pytest

from harness import wait_until
from trial_site import UID, WAITING_JOB, Site, processes_naming


def end_long_jobs(site, *trials):
    for pid, line in processes_naming("xrcm-bench alltoall --seconds 600").items():
        with contextlib.suppress(OSError):
            if line.startswith("xrcm-bench") and site.scratch.samefile(f"/proc/{pid}/cwd"):
                os.kill(pid, signal.SIGUSR1)
    for trial in trials:
        trial.wait(check=True)
        assert re.search(r"^lost:? +0$", trial.stdout, re.MULTILINE), trial.stdout


def test_a_job_runs_over_three_nodes_and_leaves_only_the_logs_asked_for(start_cluster):
    site = start_cluster(3, kind=Site)
    trial = site.trial("--hosts", "n[0-2]", "--log-dir", site.scratch, "--ranks-per-node", 2, "--",
                       "xrcm-bench", "alltoall", "--rounds", 20)
    assert "36 (18 send, 18 receive)" in trial.stdout
    assert site.leftovers() == []
    site.wait_until_empty()
    for node in site.nodes:
        assert site.status(node)["delivered_bytes"] > 0
        assert f"is serving {node}" in site.log(node)


def test_the_job_gets_its_words_input_and_variables_and_gives_its_status(site):
    odd = "a b'\"$(touch x)\033[2J"
    trial = site.start("xrcm-trial", "--", "sh", "-c", 'printf "%s\n" "$0"; cat; env; exit 7', odd,
                       env={"OMPI_MCA_btl": "self", "FI_PROVIDER_PATH": "/mine"})
    trial.send("input")
    assert (trial.wait(), trial.stderr) == (7, "")
    first, second, *rest = trial.stdout.splitlines()
    assert (first, second) == (odd, "input")
    env = dict(line.partition("=")[::2] for line in rest)
    assert env["XRCM_SOCKET"].startswith(f"{site.tmp}/xrcm-trial.")
    assert env["FI_PROVIDER_PATH"] == f"{site.tree}/lib/libfabric:/mine"
    assert env["OMPI_MCA_btl"] == "self"

    page = (pathlib.Path(__file__).parents[2] / "docs/mpi.md").read_text()
    table = "".join(re.findall(r"^\| (?:Open MPI [45]\S* \| (?:`--mca|The same)|MPICH with).*",
                               page, re.MULTILINE))
    documented = {**{f"OMPI_MCA_{name}": value
                     for name, value in re.findall(r"--mca (\w+) ([\w,]+)", table)},
                  **dict(re.findall(r"([A-Z0-9_]+)=(\w+)", table)), "OMPI_MCA_btl": "self"}
    assert len(documented) >= 12 and documented.items() <= env.items()


@pytest.mark.parametrize("mpi", ["debian", pytest.param("mpich", marks=pytest.mark.full),
                                 pytest.param("openmpi", marks=pytest.mark.full)])
def test_mpirun_needs_no_settings_for_xrcm(site, mpi):
    if mpi != "debian" and "XRCM_TEST_MPIS" not in os.environ:
        pytest.skip("needs XRCM_TEST_MPIS: see Tests in docs/mpi.md")
    prefix = pathlib.Path("/usr" if mpi == "debian" else f"{os.environ['XRCM_TEST_MPIS']}/{mpi}")
    program = site.scratch / "checks"
    subprocess.run([prefix / "bin/mpicc", "-pthread", f"-Wl,-rpath,{prefix}/lib", "-o", program,
                    pathlib.Path(__file__).parents[1] / "mpi/checks.c"], check=True,
                   env={**os.environ, "OMPI_CC": "gcc", "MPICH_CC": "gcc"})
    for node in site.nodes:
        site.on_login(node, "export FI_XRCM_YIELD=1")
    # Only what it takes to start ranks on the simulated nodes, and one -x of the user's own.
    hosts = ["--host", "n0,n1", "--bind-to", "none", "-x", "HOME",
             "--mca", "mpi_yield_when_idle", 1]
    launch = {
        "debian": [*hosts, "--mca", "plm_rsh_agent", site.rsh, "--mca", "oob_tcp_if_include", "lo",
                   "--mca", "if_base_do_not_resolve", 1, "--mca", "plm_rsh_no_tree_spawn", 1],
        "openmpi": [*hosts, "--prefix", prefix, "--prtemca", "plm_ssh_agent", site.rsh],
        "mpich": ["-launcher", "rsh", "-launcher-exec", site.rsh, "-iface", "lo",
                  "-hosts", "n0,n1"],
    }[mpi]
    # Open MPI 5's launchers refuse loopback, so they get a network of their own.
    network = [] if mpi != "openmpi" else [
        "unshare", "--map-current-user", "--keep-caps", "--net", "sh", "-ec", """
        PATH=$PATH:/usr/sbin; ip link set lo up; ip link add near type veth peer name far
        ip address add 192.0.2.1/24 dev near; ip link set near up; ip link set far up
        exec "$@" """, "sh"]
    trial = site.trial("--", *network, prefix / "bin/mpirun", *launch, "-n", 2, program,
                       "collectives", "one-sided")
    assert re.findall(r"(collectives|one-sided) ok", trial.stdout) == ["collectives", "one-sided"]
    assert all(site.status(node)["delivered_bytes"] > 10_000 for node in site.nodes)
    site.wait_until_clean()


def test_two_trials_share_the_nodes_and_a_job_outlives_its_daemon(site):
    first, second = site.start_long_job(), site.start_long_job(uid=UID and UID + 1)
    assert site.totals()["domains"] == 4
    daemons = site.pids("n0", "daemon")
    assert len(daemons) == 2
    for pid in daemons:
        os.kill(pid, signal.SIGKILL)
    for trial in (first, second):
        wait_until(lambda: "n0: xrcmd was killed by signal 9, and is being started" in trial.stderr,
                   trial.describe)
    end_long_jobs(site, first, second)
    site.wait_until_clean()


def test_one_user_runs_two_trials_and_no_key_is_in_a_file_or_a_command_line(site):
    trials = [site.start("xrcm-trial", *WAITING_JOB) for _ in range(2)]
    assert len({trial.readline() for trial in trials}) == 2
    for node in site.nodes:
        assert [path.stat().st_mode & 0o777 for path in site.files(node)] == [0o700, 0o700]
        files = [path for path in (site.scratch / node).rglob("*") if path.is_file()]
        assert any(b"BEGIN CERTIFICATE" in path.read_bytes() for path in files)
        assert not any(b"PRIVATE KEY" in path.read_bytes() for path in files)
    for pid, line in processes_naming(site.tmp).items():
        assert "PRIVATE KEY" not in line + pathlib.Path(f"/proc/{pid}/environ").read_text()
    assert [trial.wait() for trial in trials] == [0, 0]
    assert site.leftovers() == []


def test_the_first_rank_that_fails_ends_the_job_with_its_status(site):
    trial = site.trial("--ranks-per-node", 2, "--", "sh", "-c",
                       '[ $XRCM_RANK = 3 ] || { sleep 600; : $0; }; seq 50000; exit 9', site.tmp,
                       status=9)
    assert trial.stdout.split() == [str(number) for number in range(1, 50001)]
    site.wait_until_clean()


def test_ranks_that_print_much_do_not_hold_up_the_start_of_the_rest(site):
    trial = site.trial("--hosts", "n0", "--ranks-per-node", 8, "--", "sh", "-c",
                       "head -c 200000 /dev/zero", "x" * 100_000)
    assert len(trial.stdout) == 8 * 200_000


def test_hosts_may_be_addresses_or_names_in_any_case(site):
    wrapper = site.scratch / "by-other-names"
    wrapper.write_text(f"""#!/bin/sh
        if [ $1 = 127.0.0.1 ]; then node=n0; else node=n1; fi; exec {site.rsh} $node "$2" """)
    wrapper.chmod(0o755)
    trial = site.trial("--hosts", "127.0.0.1,GPU_1.Example.org", "--rsh", wrapper,
                       "--ranks-per-node", 1, "--", "xrcm-bench", "alltoall", "--rounds", 2)
    assert "8 (4 send, 4 receive)" in trial.stdout


def test_a_parent_that_ignores_sigchld_still_gets_the_jobs_status(site):
    site.trial("--", "sh", "-c", "exit 7", status=7, under=["env", "--ignore-signal=CHLD"])


def test_a_daemon_that_is_killed_again_as_it_starts_is_started_once_more(site):
    real = site.scratch / "xrcmd"
    real.touch()
    stand_in = site.scratch / "dies-the-second-time"
    stand_in.write_text(f"""#!/bin/sh
        echo >>"$HOME/starts"; [ $(wc -l <"$HOME/starts") != 2 ] || kill -KILL $$
        exec {real} "$@" """)
    stand_in.chmod(0o755)
    site.on_login("n0", f"mount --bind {site.tree}/bin/xrcmd {real}\n"
                        f"mount --bind {stand_in} {site.tree}/bin/xrcmd")
    trial = site.start("xrcm-trial", *WAITING_JOB)
    trial.readline()
    os.kill(*site.pids("n0", "daemon"), signal.SIGKILL)
    wait_until(lambda: trial.stderr.count("\n") >= 2, trial.describe)
    assert trial.stderr.count("is being started again") == 2
    wait_until(lambda: (site.files("n0")[0] / "xrcmd.log").read_text().count("is serving") == 2,
               "a third daemon")


def test_a_node_that_cannot_start_is_named_and_nothing_is_left(site):
    def refusal(*options):
        trial = site.trial(*options, "--", "touch", "ran", status=125)
        assert not (site.scratch / "ran").exists()
        site.wait_until_clean()
        return trial.stderr

    assert "n7: rsh ended with status 255. rsh said:\nrsh: no route to n7\\x1b[2J" in refusal(
        "--hosts", "n0,n7")
    site.on_login("n1", 'mount -t tmpfs none "$(dirname "$(command -v xrcm-sim)")/../share"')
    assert re.search("n1: .*each node needs xrcm.*No module named", refusal(), re.DOTALL)
    site.on_login("n1", 'mount --bind /bin/false "$(command -v xrcmd)"')
    assert "n1: xrcmd exited with status 1" in refusal()
    site.on_login("n1", 'mount --bind "$TEST_SITE/n0" "$TEST_SITE/tmp"')
    assert f"two of the nodes share {site.tmp}" in refusal()
    site.on_login("n1", 'mount -t tmpfs -o size=4k none "$TEST_SITE/tmp"; echo >"$TEST_SITE/tmp/x"')
    assert "No space left on device; see --tmpdir" in refusal()
    site.on_login("n1", "cat >/dev/null")
    assert "n1 did not start its agent in 1 s" in refusal("--hosts", "n1", "--timeout", 1)
    site.on_login("n1", "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "no TCP port is free" in refusal("--ports", f"{port}-{port}")
    site.fault("fabric-cut", "n1")
    assert "n0 cannot reach n1: remote qp: " in refusal()
    site.fault("port-down", "n1")
    assert "n1 is not fit for a job: port: " in refusal()


def test_bad_input_is_named_and_starts_nothing(site):
    site.on_login("n0", 'touch "$TEST_SITE/tmp/started"')
    (site.scratch / "peers.toml").write_text("[peers]\nport = 1\n")
    (site.scratch / "wrong.toml").write_text("\n[[rail]]\npkey = 0\n")
    cases = [
        (["--hosts", "n0,n[1"], "brackets"),
        (["--hosts", "n[3-1]"], "runs backwards"),
        (["--hosts", "n[0-99999999999]"], "more than 512"),
        (["--hosts", ""], "names no node"),
        (["--hosts=n0,-oProxyCommand=x"], "is not a node name"),
        (["--hosts", "n0,a;b\033[2J]["], "brackets"),
        (["--hosts", "n0,../x\033c"], r"'../x\x1bc' is not a node name"),
        (["--rsh", "no-such-shell"], "'no-such-shell' is not a program"),
        (["--rsh", "ssh '"], "cannot be split"),
        (["--tmpdir", "tmp"], "absolute"),
        (["--tmpdir", "/" + "x" * 80], "longer than"),
        (["--address", "{host}"], "only {node} is replaced"),
        (["--ports", "80-90"], "1024-65535"),
        (["--timeout", "0"], "whole number"),
        (["--log-dir", "missing"], "not a writable directory"),
        (["--config", "missing"], "cannot read 'missing'"),
        (["--config", "peers.toml"], "has [peers]"),
        (["--config", "wrong.toml"], "'wrong.toml':3: rail.pkey"),
        (["--config", "n5=wrong.toml"], "'n5' is not one of the nodes"),
        (["--agent"], "unrecognized"),
        (["--\033c"], r"--\x1bc")]
    for options, cause in cases:
        message = site.trial(*options, "--", "true", status=2).stderr
        assert cause in message and "\033" not in message
    assert "no COMMAND" in site.trial(status=2).stderr
    assert "no such command" in site.trial("--", "no-such-job", status=127).stderr
    assert "not executable" in site.trial("--", "./wrong.toml", status=126).stderr
    outside = site.run("n0", "xrcm-trial", "--", "true", check=False)
    assert outside.returncode == 2 and "not inside a Slurm allocation" in outside.stderr
    assert site.leftovers() == []

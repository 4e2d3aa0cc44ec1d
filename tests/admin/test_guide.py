"""The commands in the operator's guide and the files in the configuration page, as printed.

xrcm-sim stands in for systemd and Slurm. tests/vm and tests/slurm have the real ones.
"""

import errno
import os
import pathlib
import re
import signal
import subprocess
import textwrap

import pytest

from admin_site import ALICE, BOB, refused
from harness import wait_until

DOCS = pathlib.Path(__file__).parents[2] / "docs"

STAND_INS = """
systemctl() {
  case $1 in
    reload) kill -HUP "$DAEMON_PID" ;;
    restart) xrcm-sim fault restart-daemon n0 ;;
    kill) xrcm-sim fault kill-daemon n0 ;;
    *) false ;;
  esac
}
srun() { xrcm-sim run "$1" "$2" --ranks-per-node "$4" -- "${@:5}"; }
"""
# These need a real node: they install packages, or ask the journal or the kernel.
NOT_HERE = re.compile(r"(?m)^(tools/package|apt-get|journalctl|rdma) .*\n")


def blocks(page, language):
    found = re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", (DOCS / page).read_text())
    return [textwrap.dedent(block) for block in found]


def block_with(words):
    [block] = [block for block in blocks("operations.md", "sh") if words in block]
    return block


def follow(site, block, **env):
    """Runs a block of the guide on n0, with its paths and nodes changed to this cluster's."""
    runtime_dir = os.path.dirname(site.socket("n0"))
    for printed, here in [
            ("/root/", "./"), ("/etc/xrcm/", "./etc/"),
            ("n[001-500]", "n[0-1]"), ("n001", "n0"), ("n002", "n1"),
            ("-o xrcm", f"-o {os.getuid()}"), ("--owner xrcm", f"--owner {os.getuid()}"),
            ("--seconds 60", "--seconds 2"),
            ("--ro-bind /run/xrcm ", f"--clearenv --ro-bind {site.tree}/bin /usr/local/bin "
                                     f"--setenv PATH /usr/local/bin --ro-bind {runtime_dir} ")]:
        block = block.replace(printed, here)
    # A block that starts a job in the background must fail if the job does.
    block = re.sub(r"(?m)^wait\b", "wait $!", NOT_HERE.sub("", block))
    return site.run("n0", "bash", "-ec", STAND_INS + block, env={
        "DAEMON_PID": site.daemon_pid("n0"), "SLURM_JOB_ID": 7, **env}).stdout


@pytest.mark.root
def test_every_command_in_the_guide_succeeds(site):
    printed = "".join(follow(site, block) for block in blocks("operations.md", "sh"))
    assert "n0 accepts new domains" in printed
    assert site.status("n0")["starts"] == 4
    site.wait_until_empty()


def test_the_guides_certificates_let_the_nodes_connect(site):
    follow(site, block_with("cert init"))
    follow(site, block_with("install -D"))
    tls = site.scratch / "etc/tls"
    assert sorted(path.name for path in tls.iterdir()) == ["ca.crt", "n0.crt", "n0.key"]
    follow(site, block_with("--owner"))
    for node in site.nodes:
        site.edit_config(node, str(site.tls), str(tls))
        assert "reloaded" in site.reload(node)
        site.ctl(node, "node", "check")
    site.ping("n0", "n1")


def test_every_configuration_in_the_docs_is_valid(tree, tmp_path):
    samples = blocks("operations.md", "toml") + blocks("configuration.md", "toml")
    assert len(samples) > 5
    for sample in samples:
        (tmp_path / "xrcmd.toml").write_text(sample)
        subprocess.run([tree / "bin/xrcmd", "--check-config", "--config", "xrcmd.toml"],
                       cwd=tmp_path, check=True)


def container(site, *paths):
    """A command prefix. Inside are only programs, `paths`, and the node's socket directory in its
    usual place. The user is root there, and the caller outside."""
    words = ["sh", "-c", 'exec bwrap --ro-bind "${XRCM_SOCKET%/*}" /run/xrcm "$@"', "-",
             "--unshare-all", "--uid", 0, "--die-with-parent", "--proc", "/proc",
             "--unsetenv", "XRCM_SOCKET", "--chdir", "/"]
    for path in ("/usr", "/lib", "/lib64", site.tree, *paths):
        words += ["--ro-bind-try", path, path]
    return words


@pytest.mark.root
def test_a_client_in_a_container_is_its_user_and_process_on_the_host(start_site, stubs):
    site = start_site(1)
    site.caller_process("n0", uid=BOB).attach("job")
    inside = site.caller_process("n0", container(site, stubs.path, site.scratch / "caller.py"),
                                 socket="/run/xrcm/xrcmd.sock", uid=ALICE)
    client = inside.attach("job", exclusive=True)
    client.create_qp()
    [seen] = site.show("n0", "client", "uid", ALICE)
    for kind in ("pid", "mnt"):
        assert os.readlink(f"/proc/{seen['pid']}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
    with refused(errno.EPERM):
        inside.call("SetDraining", draining=True)

    inside.process.kill()
    site.wait_for_objects(domains=1, recv_qps=0)


@pytest.mark.root
def test_a_job_with_each_rank_in_a_container_runs_through_a_restart(site):
    # The simulator's counterparts of /dev/infiniband and rdma-core.
    device = site.run("n0", "sh", "-c", "echo $SOFTHCA_SOCKET ${LD_PRELOAD##*:}").stdout.split()
    job = site.spawn_job(*container(site, *device), "xrcm-bench", "alltoall", "--seconds", 3600,
                         "--pause-ms", 20, ranks_per_node=2, uid=ALICE)
    wait_until(lambda: "connected" in job.stderr or job.returncode, "the job to connect")
    site.fault("restart-daemon", "n0")
    wait_until(lambda: [client["attached"] for client in site.show("n0", "client")] == [True] * 2,
               job.describe)
    os.kill(site.show("n0", "client")[0]["pid"], signal.SIGUSR1)
    job.wait(check=True)
    site.wait_until_empty()

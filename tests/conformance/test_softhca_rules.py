"""Runs the GoogleTest programs of this directory, and checks what libsofthca.so exports."""

import errno
import re
import subprocess

import pytest

from harness import DEADLINE


def check_passed(process):
    process.wait(5 * DEADLINE)
    assert process.returncode == 0, process.stdout + process.stderr
    assert re.search(r"PASSED  \] [1-9]", process.stdout), process.stdout


@pytest.mark.in_flight
@pytest.mark.parametrize("link", [pytest.param("ib", marks=pytest.mark.asan), "roce"])
def test_the_kernels_rules_and_the_error_table(start_cluster, link):
    cluster = start_cluster(1, link=link, no_daemons=True)
    check_passed(cluster.spawn("n0", "verbs_conformance", "--gtest_brief=1"))


@pytest.mark.asan
@pytest.mark.parametrize("link", ["ib", "roce"])
def test_librdmacms_rules(start_cluster, link):
    cluster = start_cluster(1, link=link, no_daemons=True)
    check_passed(cluster.spawn("n0", "cm_conformance", "--gtest_brief=1",
                               env={"CONFORMANCE_ADDRESS": "10.0.0.1"}))


@pytest.mark.asan
def test_removing_the_device(start_cluster):
    commands = {"CONFORMANCE_REMOVE_DEVICE": "xrcm-sim fault remove-device n0",
                "CONFORMANCE_ADD_DEVICE": "xrcm-sim fault add-device n0"}
    check_passed(start_cluster(1, no_daemons=True).spawn("n0", "removal_conformance", env=commands))


REGISTER_16_MIB = """
import pyverbs.device, pyverbs.mr, pyverbs.pd, pyverbs.pyverbs_error
try:
    pyverbs.mr.MR(pyverbs.pd.PD(pyverbs.device.Context(name="softhca0")), 16 << 20, 1)
    print(0)
except pyverbs.pyverbs_error.PyverbsRDMAError as error:
    print(error.error_code)"""


@pytest.mark.parametrize("options, prefix, keep_ipc_lock, error", [
    pytest.param({}, [], False, errno.ENOMEM, id="an ordinary user"),
    pytest.param({"no_memlock_limit": True}, [], False, 0, id="the flag"),
    pytest.param({}, [], True, 0, id="CAP_IPC_LOCK", marks=pytest.mark.root),
    pytest.param({}, ["unshare", "--map-root-user"], True, errno.ENOMEM, id="root of a namespace"),
])
def test_who_may_pin_past_the_limit(start_cluster, options, prefix, keep_ipc_lock, error):
    cluster = start_cluster(1, no_daemons=True, **options)
    answer = cluster.run("n0", *prefix, "/usr/bin/python3", "-c", REGISTER_16_MIB,
                         keep_ipc_lock=keep_ipc_lock)
    assert int(answer.stdout) == error


@pytest.mark.parametrize("tests", [
    pytest.param("-*AsRoot*:*160Ranks*:*64000*:*Slowly*", id="faults-options-routes-processes",
                 marks=pytest.mark.asan),
    pytest.param("*AsRoot*", id="users-and-namespaces", marks=pytest.mark.root),
    pytest.param("*160Ranks*", id="160-ranks"),
    pytest.param("*64000*", id="64000-receive-qps"),
    pytest.param("*Slowly*", id="a-connections-retries", marks=pytest.mark.full),
])
def test_fabric(start_cluster, tests):
    # The program starts fabrics of its own. The cluster only preloads the device.
    cluster = start_cluster(1, no_daemons=True)
    check_passed(cluster.spawn("n0", "softhca_test", "--gtest_brief=1", f"--gtest_filter={tests}"))


def exports(library):
    """Functions, each with its default symbol version or ''."""
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return dict(re.findall(r" [TW] (\w+)(?:@@(\S+))?$", listing, re.MULTILINE))


def system_library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


# They only convert values, so the real ones serve.
HARMLESS = re.compile(r"""_str$ | _to_(mult|mbps|ibv_rate)$ | ^ibv_copy_ | _sysfs_
                          | ^ibv_(do|dont)fork_range$""", re.VERBOSE)


@pytest.mark.parametrize("name", ["libibverbs.so", "librdmacm.so"])
def test_no_call_that_takes_an_object_reaches_the_real_library(tree, name):
    public = {symbol for symbol, version in exports(system_library(name)).items()
              if version and "PRIVATE" not in version and re.search("ibv_|rdma_", symbol)}
    assert len(public) > 30
    missing = public - exports(tree / "lib/libsofthca.so").keys()
    assert [symbol for symbol in missing if not HARMLESS.search(symbol)] == []


def test_it_adds_nothing_else_to_a_process(tree):
    library = tree / "lib/libsofthca.so"
    assert not any(exports(library).values())
    assert {symbol for symbol in exports(library) if not re.match(r"_?ibv_|rdma_", symbol)} == {
        "verbs_open_device", "getifaddrs", "brk", "sbrk", "free", "realloc", "malloc_trim",
        "madvise", "mmap", "mmap64", "mremap", "munmap", "shmat", "shmdt", "syscall",
        "getrlimit"}
    dynamic = subprocess.check_output(["readelf", "-d", library], text=True)
    assert set(re.findall(r"NEEDED.*\[lib(.*?)\.so", dynamic)) <= {"c", "m"}


def test_a_call_that_is_not_modelled_is_refused(start_cluster):
    script = """
import os, pyverbs.addr, pyverbs.device, pyverbs.pd, pyverbs.pyverbs_error
pd = pyverbs.pd.PD(pyverbs.device.Context(name="softhca0"))
try:
    pyverbs.addr.AH(pd, attr=pyverbs.addr.AHAttr())
except pyverbs.pyverbs_error.PyverbsRDMAError as error:
    print(os.strerror(error.error_code))"""
    cluster = start_cluster(1, no_daemons=True)
    answer = cluster.run("n0", "/usr/bin/python3", "-c", script).stdout
    assert answer == "Operation not supported\n"


@pytest.mark.parametrize("variables, message", [
    ({"SOFTHCA_NODE": "n9"}, "softhca: SOFTHCA_NODE names no node"),
    ({"SOFTHCA_SOCKET": "/nonexistent"}, "softhca: cannot reach the broker at /nonexistent"),
    ({"SOFTHCA_SOCKET": ""}, "No IB devices found"),
])
def test_a_bad_environment_is_explained(start_cluster, variables, message):
    words = [f"{name}={value}" for name, value in variables.items()]
    process = start_cluster(1, no_daemons=True).run("n0", "env", *words, "ibv_devinfo", check=False)
    assert process.returncode != 0 and message in process.stderr

"""xrcm-report on softhca, as an ordinary user. tests/vm runs it on testhca."""

import os
import re
import signal

import pytest

from trial_site import Site

QUICK = ["--output", "report.txt", "--seconds", 1, "--ranks-per-node", 1]


def read_report(site):
    """The file's text, and the result of each step in its summary."""
    text = (site.scratch / "report.txt").read_text()
    summary = text.partition("== Summary\n")[2].partition("\n\n")[0]
    return text, {re.match(r"(n\d: )?[^:]*", line[11:])[0]: line[:11].strip()
                  for line in summary.splitlines()}


def replace_program(site, node, path, script):
    """On that node only, and for that command only."""
    stand_in = site.scratch / f"{node}.{os.path.basename(path)}"
    stand_in.write_text(f"#!/bin/sh\n{script}\n")
    stand_in.chmod(0o755)
    return f"mount --bind {stand_in} {site.tree / path}\n"


def run_few_conformance_tests(site):
    for node in site.nodes:
        site.on_login(node, "export GTEST_FILTER='*XrcDeath*'")


def test_a_report_has_the_system_and_each_result_and_no_secret(site, full):
    if not full:
        run_few_conformance_tests(site)
    (site.scratch / "my.toml").write_text('# hunter2\n[[rail]]\nname = "default"  # "hunter2"\n')
    report = site.start("xrcm-report", *QUICK, "--rsh", f"{site.rsh} --password=hunter2",
                        "--config", "my.toml", env={"XRCM_TOKEN": "hunter2"})
    report.wait(600, check=True)
    text, results = read_report(site)
    passed = {step for step, result in results.items() if result == "ok"}
    assert passed >= {
        "start the daemons", "n0: peer ping n1", "n1: peer ping n0", "alltoall", "latency",
        "message rate", "bandwidth", "n0: restart and kill the daemon under a job",
        *(f"{node}: {step}" for node in site.nodes for step in (
            "system and devices", "ibv_devinfo", "node check", "device show", "conformance",
            "daemon's log"))}
    assert f"kernel: Linux {os.uname().release}" in text
    assert re.search(r"ibv_devinfo: softhca0 with firmware \d", text)
    assert re.search(r"n1: conformance: [1-9]\d* passed, 0 failed", text)
    assert "2 QPs adopted twice" in text and text.count("is serving n0") == 3
    assert '  [[rail]]\n  name = "default"\n' in text
    assert "hunter2" not in text and "PRIVATE KEY" not in text
    assert site.leftovers() == []
    site.wait_until_empty()


def test_failures_and_timeouts_are_in_the_report_of_installed_daemons(start_cluster):
    site = start_cluster(2, kind=Site, no_daemons=False)
    conformance = "libexec/xrcm/verbs_conformance"
    site.on_login("n0", replace_program(site, "n0", conformance, r"""
        printf '[  FAILED  ] Xrc.Rule (3 ms)\n\033[2J\n'
        printf -- '-----BEGIN PRIVATE KEY-----\nc2VjcmV0\n-----END PRIVATE KEY-----\n'; exit 1"""))
    site.on_login("n1", replace_program(site, "n1", "bin/xrcm-bench", "echo stuck; sleep 600")
                  + replace_program(site, "n1", conformance, "kill -SEGV $$"))
    with open(site.scratch / "n0.login", "a") as login:
        login.write(replace_program(site, "n0", "bin/xrcm-bench", "sleep 600"))
    report = site.start("xrcm-report", *QUICK, "--installed", "--timeout", 3)
    assert report.wait() == 1
    text, results = read_report(site)
    assert results.items() >= {
        "n1: node check": "ok", "n0: peer ping n1": "ok", "alltoall": "TIMED OUT",
        "latency": "skipped", "n0: conformance": "FAILED", "n1: conformance": "FAILED"}.items()
    assert "start the daemons" not in results and site.status("n0")["starts"] == 1
    assert "stuck" in text and "1 failed (Xrc.Rule)" in text and "exit status 139" in text
    assert "c2VjcmV0" not in text and "\033" not in text
    assert site.leftovers() == []


def test_a_node_without_xrc_still_gets_a_report(start_cluster):
    site = start_cluster(2, kind=Site, no_xrc="n1")
    run_few_conformance_tests(site)
    assert site.start("xrcm-report", *QUICK).wait() == 1
    text, results = read_report(site)
    assert results.items() >= {"n0: node check": "ok", "n1: ibv_devinfo": "FAILED",
                               "n1: node check": "FAILED", "alltoall": "skipped"}.items()
    assert "no device offers XRC" in text


def test_what_a_failing_login_says_is_on_the_terminal_and_not_in_the_file(site):
    site.on_login("n1", "set -x; export TOKEN=hunter2; exit 3")
    report = site.start("xrcm-report", *QUICK)
    assert report.wait() == 1 and "TOKEN=hunter2" in report.stderr
    text, results = read_report(site)
    assert results == {"reach the nodes": "FAILED"} and "n1: rsh ended with status 3" in text
    assert "hunter2" not in text


def test_a_report_that_is_killed_says_where_it_was(site):
    report = site.start("xrcm-report", *QUICK, "--seconds", 600)
    report.expect("n1: peer ping")
    site.wait_for_objects(send_qps=4)
    report.send_signal(signal.SIGKILL)
    site.wait_until_clean()
    assert list(read_report(site)[1].items())[-2:] == [("n1: peer ping n0", "ok"),
                                                       ("alltoall", "UNFINISHED")]


@pytest.mark.parametrize("options, cause", [
    (["--hosts", "n0"], "needs two nodes"), (["--restart"], "needs --installed"),
    (["--output", "mine"], "'mine' exists"), (["--output", "no/such"], "cannot create")])
def test_bad_input_writes_no_file(site, options, cause):
    (site.scratch / "mine").write_text("mine")
    before = set(site.scratch.iterdir())
    report = site.start("xrcm-report", *options)
    assert report.wait() == 2 and cause in report.stderr
    assert set(site.scratch.iterdir()) == before and (site.scratch / "mine").read_text() == "mine"

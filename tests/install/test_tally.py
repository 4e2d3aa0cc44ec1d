"""The last lines of tools/test and its exit status, which tools/tally decides."""

import json
import pathlib
import shutil
import subprocess

import pytest

TALLY = pathlib.Path(__file__).parents[2] / "tools/tally"

PASSED = '<testcase classname="a" name="good"/>'


def tally(results, stages, **reports):
    (results / "stages").write_text(stages)
    for stage, cases in reports.items():
        (results / f"{stage}.xml").write_text(f"<testsuite>{cases}</testsuite>")
    done = subprocess.run([TALLY, results], capture_output=True, text=True)
    assert done.stderr == ""
    return done.returncode, done.stdout.splitlines()


def test_a_skip_is_named_with_its_reason_and_fails_nothing(tmp_path):
    skipped = '<testcase classname="a" name="uids"><skipped message="needs root"/></testcase>'
    status, lines = tally(tmp_path, "cluster 0 5\n", cluster=PASSED + skipped)
    assert (status, lines[-2:]) == (
        0, ["skipped (cluster): a.uids: needs root", "1 passed, 0 failed"])


def test_failures_and_errors_are_named_and_counted(tmp_path):
    cases = '<testcase name="x"><failure/></testcase><testcase name="y"><error/></testcase>'
    status, lines = tally(tmp_path, "cluster 1 5\n", cluster=PASSED + cases)
    assert (status, lines[-1]) == (1, "1 passed, 2 failed")
    assert {"failed (cluster): x", "failed (cluster): y"} <= set(lines)


def test_a_stage_that_fails_outside_any_test_counts(tmp_path):
    status, lines = tally(tmp_path, "cluster 3 5\nlint 1 2\n", cluster=PASSED)
    assert (status, lines[-1]) == (1, "1 passed, 2 failed")


def test_a_report_cut_short_counts_as_a_failure(tmp_path):
    (tmp_path / "unit.json").write_text('{"testResult": {')
    status, lines = tally(tmp_path, "unit 137 5\ncluster 0 5\n", cluster=PASSED)
    assert (status, lines[-1]) == (1, "1 passed, 1 failed")


def test_a_program_that_fails_after_its_cases_have_passed_counts(tmp_path):
    report = tmp_path / "a report.xml"
    report.write_text(f"<testsuite>{PASSED}</testsuite>")
    (tmp_path / "asan.json").write_text(json.dumps({
        "id": {"testResult": {"label": "//leaky"}},
        "testResult": {"status": "FAILED",
                       "testActionOutput": [{"name": "test.xml", "uri": report.as_uri()}]}}))
    status, lines = tally(tmp_path, "asan 3 5\n")
    assert (status, lines[-2:]) == (1, ["failed (asan): //leaky", "1 passed, 1 failed"])


@pytest.mark.parametrize("setup, lint, last", [
    ("true", "true", "0 passed, 0 failed"),
    ("false", "true", "0 passed, 1 failed"),
    ("true", "false", "0 passed, 1 failed"),
    ("true", "kill -INT 0", "0 passed, 1 failed"),
    ("kill -TERM $PPID", "true", "0 passed, 1 failed"),
])
def test_the_totals_come_last_however_the_run_goes(tmp_path, setup, lint, last):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("test", "tally"):
        shutil.copy(TALLY.with_name(name), tools)
    for name, script in (("setup", setup), ("lint", lint)):
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    # A session of its own, so that the signals reach nothing else.
    done = subprocess.run(["env", "--default-signal", tools / "test", "lint"],
                          capture_output=True, text=True, start_new_session=True)
    assert done.stdout.splitlines()[-1] == last
    assert (done.returncode == 0) == last.endswith(" 0 failed")

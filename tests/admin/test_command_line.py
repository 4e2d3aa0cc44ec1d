"""What xrcctl does without a daemon: help, mistakes, completion, manual pages and certificates."""

import json
import os
import random
import re
import shlex
import stat
import subprocess

import pytest

from admin_site import DAEMON_USER, attach_as

VERBS = {"node": ["show", "check", "drain", "resume"], "device": ["show"],
         "domain": ["show", "why", "destroy"], "client": ["show"], "queue": ["show"],
         "qp": ["show"], "connection": ["show"], "peer": ["show", "ping", "evict"],
         "cert": ["init", "issue"]}


@pytest.fixture
def xrcctl(tree, tmp_path):
    def run(*words, status=0):
        done = subprocess.run([tree / "bin/xrcctl", *words], cwd=tmp_path, capture_output=True,
                              text=True, env={**os.environ, "XRCM_SOCKET": "absent.sock"})
        assert status is None or done.returncode == status, done
        return done
    return run


def complete(tree, line):
    script = """source "$1"; shift; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _xrcctl
                echo "${COMPREPLY[@]}" """
    return subprocess.run(
        ["bash", "-c", script, "-", tree / "share/bash-completion/completions/xrcctl",
         *line.split(" ")], capture_output=True, text=True, check=True).stdout.split()


def test_every_verb_has_help_a_manual_entry_and_completion(tree, xrcctl):
    overview = xrcctl("--help").stdout
    manual = (tree / "share/man/man1/xrcctl.1").read_text()
    assert complete(tree, "xrcctl ") == [*VERBS, "top", "help"]
    for kind, verbs in VERBS.items():
        assert complete(tree, f"xrcctl --json {kind} ") == [*verbs, "help"]
        for verb in verbs:
            assert f"{kind} {verb}" in overview and f"{kind} {verb}" in manual
            text = xrcctl(kind, verb, "--help").stdout
            assert f"    xrcctl {kind} {verb}" in text
            if filters := re.search(r"Filters: (.*)", text):
                assert complete(tree, f"xrcctl {kind} {verb} ") == filters[1].split(", ")
    filters = re.search(r"Filters: (.*)", xrcctl("top", "--help").stdout)[1].split(", ")
    assert complete(tree, "xrcctl top ") == [*filters, "help"] and '.BR top' in manual
    assert complete(tree, "xrcctl top --count 1 job 7 ") == filters
    assert complete(tree, "xrcctl top --i") == ["--interval"]
    assert complete(tree, "xrcctl node drain --w") == ["--wait"]
    assert complete(tree, "xrcctl -t 5 qp show state RT") == ["RTR", "RTS"]


def test_every_example_in_the_help_runs(site):
    attach_as(site.caller("n0"), "myjob", 4711)
    examples = [example for kind in [*VERBS, "top"] for example in re.findall(
        r"(?m)^    xrcctl (.*)", site.ctl("n0", kind, "help").stdout)]
    assert len(examples) > 20
    for example in sorted(examples, key=lambda example: example.startswith("node")):
        if "drain" in example:
            site.ctl("n0", "domain", "destroy", "myjob")
        site.ctl("n0", *shlex.split(example))


def test_the_manual_pages_are_well_formed(tree):
    pages = [tree / "share/man" / page for page in ("man1/xrcctl.1", "man5/xrcmd.toml.5",
                                                    "man8/xrcmd.8")]
    linted = subprocess.run(["mandoc", "-T", "lint", "-W", "warning", *pages], capture_output=True,
                            text=True)
    assert re.sub(r".*date in the future.*\n", "", linted.stdout) == ""


def test_a_mistake_exits_with_2_and_says_what_would_be_right(xrcctl):
    for words, told in [
            ([], "name an object"), (["qps"], "there are: node, device"),
            (["qp", "list"], "qp has: show"), (["qp", "show", "colour", "red"], "is not a filter"),
            (["qp", "show", "pid"], "pid needs a value"),
            (["qp", "show", "pid", "-1"], "no option"),
            (["qp", "show", "qpn", "4294967296"], "from 0 to 4294967295"),
            (["qp", "show", "state", "fine"], "there are: RESET"),
            (["peer", "ping"], "name a node"), (["peer", "ping", "rail", "a"], "name a node"),
            (["peer", "ping", "n1", "rail"], "rail needs a value"),
            (["peer", "ping", "n1", ""], "cannot be empty"),
            (["peer", "ping", "n[1-"], "is not closed"),
            (["peer", "ping", "n1", "a/b"], "not a node name"),
            (["top", "--count", "0"], "--count takes a number"), (["top", "7"], "is not a filter"),
            (["top", "--interval", "nan"], "--interval takes seconds"),
            (["qp", "--count", "1"], "does not take --count"),
            (["node", "show", "--wait"], "does not take --wait"), (["-t", "nan"], "takes seconds"),
            (["domain", "show", "uid", "nobody at all"], "no user"), (["cert", "init"], "--dir"),
            (["domain", "show", b"\xff"], "UTF-8"),
            (["cert", "issue", "--dir", "ca", "../n1"], "not a node name")]:
        done = xrcctl(*words, status=2)
        assert told in done.stderr and done.stdout == ""


@pytest.mark.asan
def test_random_command_lines_give_a_printable_message(xrcctl, full):
    chance = random.Random(3)
    words = ["domain", "prefix", "uid", "pid", "qpn", "state", "node", "rail", "--", "-", "", "-j",
             "-t", "-jt", "--timeout=", "--wait", "--days", "--j", "-\x1b", "0", "0x", "0x1f",
             "1e999", "-1", "err", "root", "a\nb", "\x1b[2J", b"\xc3", "%n", "x" * 300]
    statuses = set()
    for _ in range(3000 if full else 80):
        kind = chance.choice([kind for kind in VERBS if kind != "cert"])
        done = xrcctl(kind, chance.choice(VERBS[kind]),
                      *chance.choices(words, k=chance.randrange(5)), status=None)
        statuses.add(done.returncode)
        assert done.stderr.startswith("xrcctl: ") and done.stderr.count("\n") == done.returncode
        assert (done.stdout + done.stderr).replace("\n", "").isprintable()
    assert statuses == {1, 2}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.asan
def test_cert_issues_what_openssl_accepts_for_that_name_only(xrcctl, tmp_path):
    xrcctl("cert", "init", "--dir", "ca")
    issued = json.loads(xrcctl("cert", "issue", "--dir", "ca", "--out", "tls", "n[09-10]", "gpu1",
                               "--json").stdout)["certificates"]
    assert [entry["name"] for entry in issued] == ["n09", "n10", "gpu1"]
    assert not (tmp_path / "tls/ca.key").exists()
    assert mode(tmp_path / "ca/ca.key") == mode(tmp_path / "tls/n09.key") == 0o600

    def accepted(name, purpose):
        return subprocess.run(["openssl", "verify", "-x509_strict", "-CAfile", "tls/ca.crt",
                               "-purpose", purpose, "-verify_hostname", name, "tls/n09.crt"],
                              cwd=tmp_path, capture_output=True).returncode == 0
    assert accepted("n09", "sslserver") and accepted("n09", "sslclient")
    assert not accepted("n10", "sslserver")


def test_cert_never_replaces_an_authority(xrcctl, tmp_path):
    assert "xrcctl cert init" in xrcctl("cert", "issue", "--dir", "ca", "n1", status=1).stderr
    xrcctl("cert", "init", "--dir", "ca")
    key = (tmp_path / "ca/ca.key").read_bytes()
    xrcctl("cert", "init", "--dir", "ca", status=1)
    xrcctl("cert", "issue", "--dir", "ca", "ca", status=1)
    assert (tmp_path / "ca/ca.key").read_bytes() == key


@pytest.mark.root
def test_a_renewed_key_keeps_its_owner(xrcctl, tmp_path):
    xrcctl("cert", "init", "--dir", "ca")
    key = tmp_path / "ca/n1.key"
    xrcctl("cert", "issue", "--dir", "ca", "--owner", str(DAEMON_USER), "n1")
    first = key.read_bytes()
    xrcctl("cert", "issue", "--dir", "ca", "n1")
    assert key.read_bytes() != first and key.stat().st_uid == DAEMON_USER

"""Nothing that a release offered has gone. These tests need no git history.

A failure lists the lines of released/VERSION/SURVEY.txt that this tree no longer gives. Restore
what they name: the lists describe what has shipped, and are never edited.
"""

import re

import pytest

from harness import Tree
from interface import SLOW_SURVEYS, SURVEYS, missing, released_path, survey
from interface.programs import output_of
from releases import VERSIONS

# For each survey: a file, a change to its bytes that takes one item away, and that item.
REMOVALS = [
    ("files", "share/man/man8/xrcmd.8", None, None, "xrcmd.8"),
    ("symbols", "lib/libxrcm.so.0", "xrcm_arm_queue\0", "xrcm_arm_qXeue\0", "xrcm_arm_queue@"),
    ("symbols", "lib/libxrcm.so.0", "XRCM_0\0", "XRCM_9\0", "XRCM_0"),
    ("c-api", "include/xrcm/xrcm.h", "XRCM_VERDICT_UNKNOWN,", "OTHER,", "XRCM_VERDICT_UNKNOWN"),
    ("c-api", "include/xrcm/xrcm.h", "uint16_t lid;", "uint32_t lid;", "struct xrcm_port"),
    ("c-api", "include/xrcm/xrcm.h", "uint32_t limit)", "uint64_t limit)", "xrcm_arm_queue"),
    ("cpp-api", "include/xrcm/client.h", "Status Arm(", "Status Other(", "Queue::Arm"),
    ("protocol", "share/xrcm/proto/xrcm/v1/admin.proto", "peers_up = 16", "peers_up = 99",
     "peers_up = 16"),
    ("served-rpcs", "bin/xrcmd", "Admin/EvictPeer\0", "Admin/EvictPeeX\0", "EvictPeer"),
    ("commands", "bin/xrcmd", "--list-fault-points", "--list-fault-poinXs", "--list-fault-points"),
    ("environment", "lib/libxrcm.so.0", "SLURM_STEP_ID\0", "SLURM_STEP_XX\0", "SLURM_STEP_ID"),
    ("environment", "lib/libfabric/libxrcm-fi.so", "mr_cache_count\0", "mr_cache_couXt\0",
     "FI_XRCM_MR_CACHE_COUNT"),
    ("configuration", "bin/xrcmd", "reconnect_ms\0", "reconnect_XX\0", "timers.reconnect_ms"),
    ("metrics", "bin/xrcmd", "xrcm_draining\0", "xrcm_drainiXg\0", "xrcm_draining"),
    ("json", "bin/xrcctl", "peers_configured", "peers_configurXd", ".peers_configured"),
    ("json-of-simulations", "libexec/xrcm/xrcm-compare", "extra_for_post_receive\0",
     "extra_for_post_receiXe\0", "extra_for_post_receive"),
]


def lost_since(version, name, tree):
    released = released_path(name, version).read_text().splitlines()
    assert released
    return missing(released, survey(name, tree))


@pytest.mark.parametrize("name", [
    pytest.param(name, marks=[pytest.mark.full] if name in SLOW_SURVEYS else []) for name in SURVEYS
])
def test_nothing_has_gone(tree, version, name):
    lost = lost_since(version, name, tree)
    assert not lost, f"release {version} had these, and this tree does not:\n" + "\n".join(lost)


@pytest.mark.full
@pytest.mark.parametrize("name, file, before, after, item", REMOVALS,
                         ids=[f"{row[0]}-{row[4]}" for row in REMOVALS])
def test_a_removal_is_noticed(tree, tmp_path, name, file, before, after, item):
    damaged = Tree.copy(tree, tmp_path / "tree")
    path = damaged / file
    content = path.read_bytes()
    path.unlink()
    if before:
        assert before.encode() in content
        path.write_bytes(content.replace(before.encode(), after.encode()))
        path.chmod(0o755)
    lost = lost_since(VERSIONS[0], name, damaged)
    assert lost and all(item in line for line in lost), lost


def test_every_survey_has_a_removal_that_it_must_notice():
    assert {row[0] for row in REMOVALS} == set(SURVEYS)


def test_a_range_may_widen_but_not_narrow():
    released = ["sl: integer 1..15"]
    assert missing(released, ["sl: integer 0..31"]) == []
    for present in ("sl: integer 2..15", "sl: integer 1..7", "other: integer 1..15"):
        assert missing(released, [present]) == released


def test_every_part_states_the_same_version(tree, start_cluster):
    [version] = re.findall(r"(?m)^Version: (.*)", (tree / "lib/pkgconfig/xrcm.pc").read_text())
    for program in ("xrcmd", "xrcctl", "xrcm-bench"):  # xrcm-bench gives the library's.
        assert output_of(tree / "bin" / program, "--version") == f"{program} {version}\n"
    listing = start_cluster(1).run("n0", "fi_info", "--provider", "xrcm").stdout
    assert set(re.findall(r"version: (.*)", listing)) == {version.rpartition(".")[0]}

"""What the daemon tells Prometheus and the log."""

import errno
import os
import pathlib
import re
import shutil
import socket
import subprocess

import pytest

from admin_site import refused
from harness.caller import connection, destination

UNPACKED = pathlib.Path(os.environ.get("XDG_CACHE_HOME", pathlib.Path.home() / ".cache"),
                        "xrcm/unpacked/prometheus/usr/bin")


def promtool(*arguments, input=None):
    program = shutil.which("promtool", path=f"{UNPACKED}:{os.environ['PATH']}")
    assert program, "no promtool: run tools/setup"
    done = subprocess.run([program, *arguments], input=input, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.asan
def test_metrics_follow_a_job_and_pass_promtool(start_site):
    site = start_site(2, config="limits.qps_per_domain = 3")
    here, there = site.attach("n0", "job"), site.attach("n1", "job")
    site.attach("n0", "job").publish(rank=0, srqn=1)
    here.create_qp()
    there.connect("n0")
    here.connect("n1")
    here.call("Connect", connections=[{**connection("n1", generation=2), "repair": True}])
    here.begin("Resolve", destinations=[destination("n1", 5)], patience={"timeout_ms": 600_000})
    here.create_qp()
    with refused(errno.EDQUOT):
        here.create_qp()
    with refused(errno.EDQUOT):
        there.connect("n0", endpoint=1)
    with refused(errno.ENOENT):
        site.attach("n0", "absent", create=False)
    site.ctl("n0", "node", "drain")

    site.wait_for_metrics("n0", {
        'xrcm_receive_qps{rail="default"}': 3,
        'xrcm_device_max_qps{rail="default"}': site.show("n0", "device")[0]["max_qp"],
        "xrcm_domains": 1, "xrcm_clients": 2, "xrcm_queues": 1, "xrcm_connections": 1,
        "xrcm_waiting_requests": 1, "xrcm_draining": 1, "xrcm_repairs_total": 1,
        "xrcm_connect_duration_seconds_count": 2,
        'xrcm_peers{state="up"}': 1, 'xrcm_peers{state="down"}': 0,
        'xrcm_failures_total{operation="receive_qp",reason="quota"}': 1,
        'xrcm_failures_total{operation="accept",reason="quota"}': 1,
        'xrcm_failures_total{operation="attach",reason="not_found"}': 1})
    site.wait_for_metrics("n1", {'xrcm_failures_total{operation="connect",reason="quota"}': 1})
    assert all(series.startswith("xrcm_") for series in site.metrics("n0"))
    promtool("check", "metrics", input=site.scrape("n0"))

    site.fault("kill-daemon", "n0")
    site.fault("partition", "n1", reset=True)
    site.wait_for_metrics("n0", {"xrcm_restarts_total": 1, "xrcm_adopted_qps": 3,
                                 'xrcm_peers{state="up"}': 0, 'xrcm_peers{state="down"}': 1})


def test_no_series_comes_with_a_job(site):
    site.wait_for_metrics("n0", {"xrcm_domains": 0, 'xrcm_rail_up{rail="default"}': 1})
    idle = site.metrics("n0").keys()
    here, there = site.caller("n0"), site.caller("n1")
    for number in range(10):
        there.attach(f"job{number}")
        here.attach(f"job{number}").connect("n1")
    site.wait_for_metrics("n0", {"xrcm_domains": 10})
    assert site.metrics("n0").keys() == idle


def test_one_record_sums_a_domain_up(site):
    here, there = site.attach("n0", "job 7"), site.attach("n1", "job 7")
    here.publish(rank=0, srqn=1)
    here.connect("n1")
    there.connect("n0")
    here.detach()
    site.wait_for_log("n0", r'domain "job 7" \(uid \d+, rail "default"\) ended on n0.*'
                            r"clients 1, queues 1, receive QPs 1, connections 1")


def test_a_repeated_failure_is_logged_with_peer_and_job_at_a_limited_rate(start_site):
    site = start_site(2, config={"n1": "limits.qps_per_domain = 1"})
    site.attach("n1", "job7").create_qp()
    client = site.attach("n0", "job7")
    client.call("Connect", connections=[connection("n1", n) for n in range(1000)])
    for node, peer in (("n0", "n1"), ("n1", "n0")):
        site.wait_for_log(node, rf"job7.*{peer}.*qps_per_domain")
        assert site.log(node).count("qps_per_domain") < 100


def test_strangers_at_the_peer_port_cannot_fill_the_log(site):
    for _ in range(300):
        with socket.create_connection(site.peer_address("n0").split(":")) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
            try:
                stranger.recv(100)
            except ConnectionResetError:
                pass
    site.ping("n1", "n0")
    assert site.log("n0").count("\n") < 100


GUIDE = pathlib.Path(__file__).parents[2] / "docs/operations.md"


def test_the_guide_lists_every_metric_and_its_alerts_use_only_those(site, tmp_path):
    site.wait_for_metrics("n0", {'xrcm_rail_up{rail="default"}': 1})
    served = set(re.findall(r"(?m)^# TYPE (\w+)", site.scrape("n0")))
    guide = GUIDE.read_text()
    assert set(re.findall(r"\bxrcm_[a-z_]+", guide)) == served
    (tmp_path / "rules.yml").write_text(re.search(r"```yaml\n(.*?)```", guide, re.DOTALL)[1])
    promtool("check", "rules", tmp_path / "rules.yml")

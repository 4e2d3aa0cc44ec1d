"""What the daemon tells Prometheus and the log."""

import errno
import json
import os
import pathlib
import re
import shutil
import socket
import subprocess

import pytest

from admin_site import refused
from harness import wait_until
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


def port_checks(site, node, status=0):
    return {check["name"]: (check["ok"], check["detail"])
            for check in site.json(node, "node", "check", status=status)["checks"]
            if check["name"].startswith("port")}


@pytest.mark.asan
def test_the_ports_rate_and_errors_show_while_the_device_has_them(start_site):
    site = start_site(1)
    checks = port_checks(site, "n0")
    assert checks["port"][1].endswith(", 100 Gb/s")
    assert checks["port errors"] == (True, "rail default: none")
    rate = 'xrcm_port_rate_bytes_per_second{rail="default"}'
    downed = 'xrcm_port_errors_total{counter="link_downed",rail="default"}'
    site.wait_for_metrics("n0", {rate: 12.5e9, downed: 0})

    site.fault("port-down", "n0")
    wait_until(lambda: port_checks(site, "n0", status=1)["port errors"]
               == (True, "rail default: link_downed 1"), "the count")
    site.wait_for_metrics("n0", {downed: 1})
    assert rate not in site.metrics("n0")
    site.fault("port-up", "n0")

    [ports] = site.dir.glob("*.sysfs/n0/softhca0/ports")
    shutil.rmtree(ports)
    wait_until(lambda: list(port_checks(site, "n0")) == ["port"], "a port without counters")
    assert "Gb/s" not in port_checks(site, "n0")["port"][1]
    wait_until(lambda: "xrcm_port" not in site.scrape("n0"), "metrics without the port's")


ROOT = pathlib.Path(__file__).parents[2]
ALERTS = ROOT / "deploy/monitoring/alerts.yml"
DASHBOARD = ROOT / "deploy/monitoring/dashboard.json"


def check_query(query, served):
    """Each metric, label and label value that it names is among the series that were served."""
    known = {"instance", "job"}  # Prometheus adds these.
    selectors = re.findall(r"\b(xrcm_\w+)(?:\{([^}]*)\})?", query)
    for name, matchers in selectors:
        series = [each for each in served if each.partition("{")[0] == name]
        assert series, f"no metric {name}"
        known.update(re.findall(r'(\w+)="', "".join(series)))
        for label, values in re.findall(r'(\w+)=~?"([^"$]*)"', matchers):
            for value in values.split("|"):
                assert any(f'{label}="{value}"' in each for each in series), (name, label, value)
    for named in re.findall(r"(?:\bby \(|\bon \(|\{\{(?: \$labels\.)?)([\w, ]+)", query):
        assert set(re.findall(r"\w+", named)) <= known, query
    return {name for name, _ in selectors}


def test_the_guide_the_alerts_and_the_dashboard_fit_the_metrics(site, tmp_path):
    site.wait_for_metrics("n0", {'xrcm_rail_up{rail="default"}': 1})
    served = site.metrics("n0").keys()
    guide = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"\bxrcm_[a-z_]+", guide.partition("## A rank's counters")[0])) == set(
        re.findall(r"(?m)^# TYPE (\w+)", site.scrape("n0")))

    promtool("check", "rules", ALERTS)
    rules = ALERTS.read_text().split("- alert: ")[1:]
    assert set().union(*(check_query(rule, served) for rule in rules))
    assert {rule.split()[0] for rule in rules} == set(re.findall(r"\bXrcm\w+", guide))

    dashboard = json.loads(DASHBOARD.read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    for target in targets:
        assert check_query(target["expr"] + target.get("legendFormat", ""), served)
    assert check_query(dashboard["templating"]["list"][1]["query"], served)
    as_rules = [{"record": f"panel{number}",
                 "expr": target["expr"].replace("$__rate_interval", "5m").replace("$node", ".*")}
                for number, target in enumerate(targets)]
    (tmp_path / "panels.yml").write_text(json.dumps({"groups": [{"name": "a", "rules": as_rules}]}))
    promtool("check", "rules", tmp_path / "panels.yml")


def test_each_alert_fires_for_its_fault_and_only_on_that_node(tmp_path):
    # By alert: a series, its value for each minute on a healthy node, and that on a faulty one.
    errors = 'xrcm_port_errors_total{{rail="a",counter="{}",'.format
    faults = {
        "XrcmDaemonDown": ("up{", "1x60", "0x60"),
        "XrcmDaemonRestarts": ("xrcm_start_time_seconds{", "1x50 2x10", "1+1x60"),
        "XrcmRailDown": ('xrcm_rail_up{rail="a",', "1x60", "0x60"),
        "XrcmLinkSlow": ('xrcm_port_rate_bytes_per_second{rail="a",', "100x60", "25x60"),
        "XrcmLinkFlaps": (errors("link_downed"), "9x30 10x30", "0+1x60"),
        "XrcmLinkErrors": (errors("symbol_error"), "500x30 502x30", "0+1x60"),
        "XrcmPacketsLost": (errors("local_ack_timeout_err"), "0x55 8x5", "0+8x60"),
        "XrcmQpsRunningOut": ('xrcm_receive_qps{rail="a",', "30x60", "45x60"),
        "XrcmConnectsFail": ('xrcm_failures_total{operation="connect",', "0x55 1x5", "0+1x60"),
        "XrcmCertificateExpires": ("xrcm_certificate_expiry_timestamp_seconds{", "9e6x60", "9x60"),
    }
    assert faults.keys() == set(re.findall(r"- alert: (\w+)", ALERTS.read_text()))
    series = [{"series": f'{start}job="xrcm",instance="{node}"}}', "values": values}
              for start, good, bad in [*faults.values(),
                                       ('xrcm_device_max_qps{rail="a",', "100x60", "100x60")]
              for node, values in (("n0", good), ("n1", good), ("n2", bad))]
    firing = {"expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
              "eval_time": "60m",
              "exp_samples": [{"labels": f'{{alertname="{name}",instance="n2"}}', "value": 1}
                              for name in faults]}
    (tmp_path / "test.yml").write_text(json.dumps({
        "rule_files": [str(ALERTS)],
        "tests": [{"interval": "1m", "input_series": series, "promql_expr_test": [firing]}]}))
    promtool("test", "rules", tmp_path / "test.yml")

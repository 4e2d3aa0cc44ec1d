"""Surveys of what the programs report: Prometheus metrics, and the keys of --json output."""

import json
import re

from harness import DEADLINE, Cluster, Rank

from .programs import output_of

JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}


def metrics(tree, _scratch):
    """Each family with its type, and each series with its labels."""
    with Cluster(tree, 2) as cluster:
        cluster.wait_until(lambda: 'xrcm_rail_up{rail="default"}' in cluster.metrics("n0"),
                           "the rail's metrics")
        yield from cluster.metrics("n0")
        for name, kind in re.findall(r"(?m)^# TYPE (\w+) (\w+)", cluster.scrape("n0")):
            yield f"{name} is a {kind}"


def _describe(command, value, path=""):
    """A line for each leaf, such as "xrcctl qp show: .qps[].qpn number"."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _describe(command, item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _describe(command, item, f"{path}[]")
    else:
        yield f"{command}: {path} {JSON_TYPES[type(value)]}"


def _xrcctl_keys(cluster):
    def ask(command, *arguments, node="n0"):
        # `node check` fails under an ordinary user's `ulimit -l`, but still prints its report.
        done = cluster.run(node, "xrcctl", "--json", "--timeout", 60, *command.split(), *arguments,
                           check=command != "node check")
        return list(_describe(f"xrcctl {command}", json.loads(done.stdout)))

    # Every listing needs a row, or its keys would not show.
    here, there = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    here.reach(there)
    there.reach(here)
    here.begin("resolve", addresses=[["n1", 9, 0]])
    cluster.wait_until(lambda: any(".key.rank" in line for line in ask("domain why")),
                       "the look-up to wait")
    for kind in ("node", "device", "domain", "client", "queue", "qp", "connection", "peer"):
        yield from ask(f"{kind} show")
    yield from ask("device show", node="n2")  # It has no XRC, and so shows an error.
    yield from ask("node check")
    yield from ask("domain why")
    yield from ask("peer ping", "n1")
    yield from ask("peer evict", "n1")
    yield from ask("domain destroy", "job")
    yield from ask("node drain", "--wait")
    yield from ask("node resume")
    yield from ask("cert init", "--dir", "ca", "--days", 2)
    yield from ask("cert issue", "--dir", "ca", "--out", "tls", "--days", 1, "n0")


def json_keys(tree, _scratch):
    with Cluster(tree, 3, no_xrc="n2") as cluster:
        for job in ("alltoall", "latency", "rate", "footprint"):
            done = cluster.run_job("xrcm-bench", job, "--json", "--seconds", 0.1, nodes=2)
            yield from _describe(f"xrcm-bench {job}", json.loads(done.stdout))
        yield from _xrcctl_keys(cluster)
        yield from _describe("xrcm-sim status", {"NODE": cluster.status("n1")})
        yield from _describe("xrcm-sim objects", {"NODE": cluster.objects("n1", all=True)})


def json_keys_of_simulations(tree, _scratch):
    for command, *arguments in [("compare", "--quick"), ("instructions",), ("scale", "--peers", 10),
                                ("wireup", "--nodes", 2, "--ranks-per-node", 2, "--rounds", 1)]:
        text = output_of(tree / "bin/xrcm-bench", command, "--json", *arguments,
                         timeout=5 * DEADLINE)
        # Its progress, on standard error, follows the one line of JSON.
        yield from _describe(f"xrcm-bench {command}", json.loads(text.splitlines()[0]))

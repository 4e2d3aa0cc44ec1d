"""Two xrcm nodes in one guest, each with a testhca device and a daemon under systemd."""

import json
from typing import Any, Mapping, Optional

from harness import Process

from .machine import Guest

NOBODY = 65534

# n0 runs the shipped units. n1 runs a copy that differs in its names and paths only.
UNITS = {"n0": "xrcmd", "n1": "n1-xrcmd"}
SOCKETS = {"n0": "/run/xrcm/xrcmd.sock", "n1": "/run/n1/xrcmd.sock"}
DEVICES = {"n0": "testhca0", "n1": "testhca1"}
METRICS_PORTS = {"n0": 9473, "n1": 9474}

CONFIG = """
node = {{ name = "{node}", runtime_dir = "{directory}" }}
rail = [{{ name = "default", device = "{device}" }}]
metrics = {{ listen = "127.0.0.1:{metrics_port}" }}
[peers]
nodes = "n[0-1]"
listen = "127.0.0.1:{port}"
addresses = {{ n0 = "127.0.0.1:7000", n1 = "127.0.0.1:7001" }}
"""

START = r"""
    xrcctl cert init --dir /root/ca
    xrcctl cert issue --dir /root/ca --out /etc/xrcm/tls --owner xrcm 'n[0-1]'
    for unit in $(systemctl show --value -p FragmentPath xrcmd.service xrcmd{,-handover}.socket); do
      sed -E 's/xrcmd(-handover)?\.(socket|service)/n1-&/g
              s,/run/xrcm,/run/n1,
              s/^RuntimeDirectory=.*/RuntimeDirectory=n1/
              s,^Exec.*[=/]xrcmd,& --config /etc/xrcm/n1-xrcmd.toml,' \
        "$unit" >"/run/systemd/system/n1-${unit##*/}"
    done
    systemctl daemon-reload
    systemctl restart xrcmd n1-xrcmd || { journalctl --sync; journalctl -n 30 -o cat; false; }"""

QP_KINDS = {"XRC_INI": "send_qps", "XRC_TGT": "recv_qps", "RC": "rc_qps"}


def install_tree(guest: Guest) -> None:
    """Makes the guest's tree its /usr/local, as `tools/install /usr/local` would."""
    guest.run("""
        mount --bind /opt/xrcm /usr/local
        systemd-sysusers /usr/local/lib/sysusers.d/xrcm.conf
        systemctl daemon-reload""")


class Nodes:
    """n0 and n1, over mutual TLS. The guest must have xrcm installed and testhca loaded.

    Where harness.Cluster has a method of the same name, it does the same, so that Rank and the
    tests of the simulator run here too.
    """

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.nodes = list(UNITS)
        self._processes: list[Process] = []
        script = "mkdir -p /etc/xrcm\n"
        for index, node in enumerate(self.nodes):
            text = CONFIG.format(node=node, directory=SOCKETS[node].rpartition("/")[0],
                                 device=DEVICES[node], metrics_port=METRICS_PORTS[node],
                                 port=7000 + index)
            script += f"cat >/etc/xrcm/{UNITS[node]}.toml <<'END'{text}END\n"
        guest.run(script + START)

    # Processes.

    def spawn(self, node: str, *command: object, env: Optional[Mapping[str, object]] = None,
              uid: int = NOBODY) -> Process:
        """As an ordinary user, unless told otherwise. n0's processes use the default socket."""
        place = {} if node == "n0" else {"XRCM_SOCKET": SOCKETS[node]}
        process = self.guest.spawn(*command, env={**place, **(env or {})}, uid=uid)
        self._processes.append(process)
        return process

    def xrcctl(self, node: str, *arguments: object) -> Any:
        process = self.spawn(node, "xrcctl", *arguments, "--json", uid=0)
        process.wait(check=True)
        return json.loads(process.stdout)

    def kill_processes(self) -> None:
        while self._processes:
            self._processes.pop().kill()

    # The kernel's own view.

    def qps(self, node: str, kind: str) -> list[int]:
        """The numbers of a device's "send_qps", "recv_qps" or "rc_qps"."""
        # Naming the device to `rdma` would list only the QPs of one port, or those with none.
        listed = json.loads(self.guest.run("rdma --json resource show qp"))
        return sorted(qp["lqpn"] for qp in listed
                      if qp["ifname"] == DEVICES[node] and QP_KINDS[qp["type"]] == kind)

    def resources(self) -> dict[str, dict[str, int]]:
        """What `rdma resource` counts for each device: "pd", "cq", "qp", "mr", "ctx" and so on."""
        return {row["ifname"]: {kind: count for kind, count in row.items()
                                if not kind.startswith("if")}
                for row in json.loads(self.guest.run("rdma --json resource show"))}

    def objects(self, node: str) -> dict[str, int]:
        domains, qps, totals = map(json.loads, self.guest.run(f"""
            echo $(</sys/class/infiniband/{DEVICES[node]}/domains)
            rdma --json resource show qp
            rdma --json resource show {DEVICES[node]}""").splitlines())
        kinds = [QP_KINDS[qp["type"]] for qp in qps if qp["ifname"] == DEVICES[node]]
        return {"domains": domains, "srqs": totals[0]["srq"],
                **{kind: kinds.count(kind) for kind in QP_KINDS.values()}}

    def delivered_bytes(self) -> list[int]:
        files = " ".join(f"/sys/class/infiniband/{name}/delivered_bytes"
                         for name in DEVICES.values())
        return [int(count) for count in self.guest.run(f"cat {files}").split()]

    def fault(self, kind: str, node: str) -> None:
        """Pulls the node's cable with "port-down", and puts it back with "port-up"."""
        state = {"port-down": 0, "port-up": 1}[kind]
        self.guest.run(f"echo {state} >/sys/class/infiniband/{DEVICES[node]}/link")

    # The daemons.

    def unit(self, node: str) -> dict[str, str]:
        facts = self.guest.run(
            f"systemctl show -p MainPID,SubState,NFileDescriptorStore {UNITS[node]}.service")
        return dict(line.split("=") for line in facts.split())

    def serving_pid(self, node: str) -> Optional[str]:
        unit = self.unit(node)
        return unit["MainPID"] if unit["SubState"] == "running" else None

    def replace_daemon(self, node: str, script: str) -> None:
        """Runs a script that ends the node's daemon, and waits until a new one serves."""
        old = self.serving_pid(node)
        self.guest.run(script)
        self.guest.wait_until(lambda: self.serving_pid(node) not in (old, None),
                              f"a new daemon on {node} after: {script}")

    def kill_daemon(self, node: str) -> None:
        self.replace_daemon(node, f"systemctl kill --signal KILL {UNITS[node]}")

    def restart_daemon(self, node: str) -> None:
        self.replace_daemon(node, f"systemctl restart {UNITS[node]}")

    def metrics(self, node: str) -> dict[str, float]:
        reply = self.guest.run(rf"""
            exec 3<>/dev/tcp/127.0.0.1/{METRICS_PORTS[node]}
            printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
            cat <&3""")
        samples = [line.rsplit(" ", 1) for line in reply.splitlines() if line.startswith("xrcm_")]
        return {series: float(value) for series, value in samples}

    def log_tails(self) -> list[tuple[str, str]]:
        """(title, text) pairs for the report of a failure."""
        journal = self.guest.run(
            "journalctl --sync; journalctl -n 60 -o short-monotonic -u xrcmd -u n1-xrcmd")
        return [("the daemons", journal),
                *((" ".join(process.command), process.stderr[-4000:])
                  for process in self._processes if process.stderr)]

    # Waiting.

    def wait_for_objects(self, node: Optional[str] = None, **counts: int) -> None:
        """Until a node, or else the sum of both, has these counts."""
        def found() -> dict[str, int]:
            each = [self.objects(name) for name in ([node] if node else self.nodes)]
            return {kind: sum(objects[kind] for objects in each) for kind in counts}
        self.guest.wait_until(lambda: found() == counts,
                              lambda: f"{counts} on {node or 'both nodes'}: {found()}")

    def wait_until_empty(self) -> None:
        """Until neither device has an object of a job, and systemd stores no descriptor."""
        self.wait_for_objects(domains=0, srqs=0, send_qps=0, recv_qps=0, rc_qps=0)
        for node in self.nodes:
            self.guest.wait_until(lambda: self.unit(node)["NFileDescriptorStore"] == "0",
                                  f"an empty descriptor store on {node}")

"""The steps of xrcm-report, in the order of the operator's guide to a first adapter."""

import contextlib
import json
import os
import re
import secrets
import shlex
import signal
import time
from typing import Any, Callable, Iterator, Optional

from .agents import Agents, Command
from .report_file import FAILED, OK, SKIPPED, TIMED_OUT, ReportFile, Step
from .system import PREFIX, Failure, printable, program

# Only these files are read, and no variable, so the report cannot hold a secret of the user's.
_DESCRIBE_SYSTEM = r"""
show() { [ -r "$1" ] && echo "${1#/sys/class/infiniband/}: $(cat "$1" 2>&1)"; }
echo "kernel: $(uname -srvm)"
echo "system: $(. /etc/os-release && echo "$PRETTY_NAME")"
echo "libc: $(getconf GNU_LIBC_VERSION)"
echo "CPUs: $(nproc) of$(sed -n '/^model name/{s/[^:]*://p;q}' /proc/cpuinfo)"
echo "uid: $(id -u), ulimit -l: $(ulimit -l), ulimit -n: $(ulimit -n)"
"$1" --version
rpm -q rdma-core libibverbs libfabric 2>/dev/null
dpkg-query -W rdma-core libibverbs1 libfabric1 2>/dev/null
command -v ofed_info >/dev/null && ofed_info -s
show /sys/fs/selinux/enforce
for device in /sys/class/infiniband/*; do
  [ -e "$device" ] || { echo "the kernel lists no RDMA device"; break; }
  driver=$(readlink "$device/device/driver") && echo "${device##*/}/driver: ${driver##*/}"
  for file in fw_ver hca_type board_id hw_rev device/vendor device/device; do
    show "$device/$file"
  done
  for port in "$device"/ports/*; do
    for file in link_layer state phys_state rate; do show "$port/$file"; done
  done
done
true"""

_KERNEL_LOG = r"""
log=$(dmesg) || exit 127
echo "$log" | grep -iE 'mlx[45]|infiniband|rdma|\bib_|uverbs|qedr' | tail -n 60"""

# Two of the conformance tests crash a child on purpose.
_WITHOUT_CORE_FILES = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh"]
_CONFORMANCE = PREFIX / "libexec/xrcm/verbs_conformance"
_NOT_FOUND = 127
_DAY = 86400  # The most seconds that xrcm-bench takes.


class _Verdict(Exception):
    """Ends a step with a result other than ok."""

    def __init__(self, result: str, remark: str) -> None:
        super().__init__(remark)
        self.result = result


class Checks:
    """A step that fails stops only those that cannot run without it."""

    def __init__(self, agents: Agents, file: ReportFile, *, installed: bool, may_restart: bool,
                 timeout: int, seconds: int, ranks_per_node: int) -> None:
        self._agents, self._file = agents, file
        self._installed, self._may_restart = installed, may_restart
        self._timeout, self._seconds, self._ranks_per_node = timeout, seconds, ranks_per_node
        self._env = {} if installed else {"XRCM_SOCKET": agents.socket}
        self._names = {node: node for node in agents.nodes}  # As each node's daemon has it.
        self._devices: dict[str, str] = {}
        self._started: list[tuple[str, Command]] = []  # The present step's, with their headings.

    def run_all(self) -> None:
        nodes = self._agents.nodes
        if not self._step("reach the nodes", self._agents.connect):
            return
        self._on_each("system and devices", self._describe_system)
        self._on_each("ibv_devinfo", self._describe_devices)
        obstacle = ""
        if not self._installed and not self._step("start the daemons", self._agents.start_daemons):
            obstacle = "the daemons did not start"
        self._on_each("node check", self._check_node, obstacle)
        self._on_each("device show", self._show_devices, obstacle)
        reached = []
        for node, peer in zip(nodes, reversed(nodes)):
            reached.append(self._step(f"{node}: peer ping {peer}", lambda: self._ping(node, peer),
                                      obstacle))
        if not all(reached):
            obstacle = obstacle or "the nodes do not reach each other"
        if not self._step("alltoall", self._run_alltoall, obstacle):
            obstacle = obstacle or "alltoall failed"
        self._step("latency", lambda: self._measure("latency", 8), obstacle)
        self._step("message rate", lambda: self._measure("rate", 8), obstacle)
        self._step("bandwidth", lambda: self._measure("rate", 65536), obstacle)
        self._step(f"{nodes[0]}: restart and kill the daemon under a job", self._check_restart,
                   obstacle or ("" if self._may_restart else "--installed without --restart"))
        # Last, because these take a device through its errors, and might leave it unwell.
        self._on_each("conformance", self._check_conformance)
        self._on_each("daemon's log", self._show_log)
        self._on_each("kernel's log", lambda node: self._collect(node, "dmesg", _KERNEL_LOG))

    # Running steps and their commands.

    def _step(self, title: str, action: Callable[[], Optional[str]], obstacle: str = "") -> bool:
        """`action` returns a remark for the summary, or raises."""
        step = Step(title)
        self._file.steps.append(step)
        self._file.save()
        self._started = []
        began = time.monotonic()
        try:
            if obstacle:
                raise _Verdict(SKIPPED, obstacle)
            step.remark, step.result = action() or "", OK
        except _Verdict as verdict:
            step.remark, step.result = str(verdict), verdict.result
        except Failure as failure:
            step.remark, step.result = str(failure), FAILED
        finally:
            for _, command in self._started:
                self._agents.send_signal(command, signal.SIGKILL)
            step.seconds = time.monotonic() - began
            step.text = "".join(map(_transcribe, self._started))
            self._file.save()
        with contextlib.suppress(OSError):  # The terminal may have gone, or may not take UTF-8.
            print(printable(step.summary()).encode("ascii", "backslashreplace").decode(),
                  flush=True)
        return step.result == OK

    def _on_each(self, title: str, action: Callable[[str], Optional[str]],
                 obstacle: str = "") -> None:
        for node in self._agents.nodes:
            self._step(f"{node}: {title}", lambda: action(node), obstacle)

    def _spawn(self, node: str, words: list[str], shown: str = "", **env: str) -> Command:
        command = self._agents.spawn(node, words, {**self._env, **env})
        shown = shown or shlex.join([os.path.basename(words[0]), *words[1:]])
        self._started.append((f"{node}$ {shown}", command))
        return command

    def _await(self, commands: list[Command], extra_seconds: int = 0) -> None:
        """Raises unless all succeed in time."""
        def failed() -> list[Command]:
            return [each for each in commands if self._agents.has_ended(each) and each.status != 0]

        limit = self._timeout + extra_seconds
        if not self._agents.wait_until(
                lambda: bool(failed()) or all(map(self._agents.has_ended, commands)), limit):
            self._agents.finish(commands, 0)
            raise _Verdict(TIMED_OUT, f"no end in {limit} s")
        for command in failed():
            self._agents.finish(commands, 2)
            if command.status is None:
                raise Failure(f"{command.node} was lost: {self._agents.lost[command.node]}")
            last_line = command.text.strip().rpartition("\n")[2]
            raise Failure(last_line or f"exit status {command.status}")

    def _run(self, node: str, *words: str) -> str:
        command = self._spawn(node, list(words))
        self._await([command])
        return command.text

    def _query(self, node: str, *words: str) -> Any:
        """xrcctl's answer as JSON, which the report shows only if there is none."""
        text = self._run(node, program("xrcctl"), *words, "--json")
        try:
            answer = json.loads(text)
        except ValueError:
            raise Failure("xrcctl did not print JSON") from None
        self._started.pop()
        return answer

    def _collect(self, node: str, name: str, script: str, *arguments: str) -> None:
        """Runs a script that only gathers facts, and exits with 127 if it is not able to."""
        command = self._spawn(node, ["sh", "-c", script, "sh", *arguments], name)
        try:
            self._await([command])
        except Failure as failure:
            if command.status == _NOT_FOUND:
                raise _Verdict(SKIPPED, str(failure)) from None
            raise

    def _spawn_job(self, ranks_per_node: int, *arguments: str) -> tuple[str, list[Command]]:
        nodes = self._agents.nodes
        domain = f"xrcm-report.{secrets.token_hex(4)}"
        words = [program("xrcm-bench"), *arguments, "--timeout",
                 str(min(2 * self._timeout, _DAY))]
        return domain, [
            self._spawn(nodes[rank // ranks_per_node], words,
                        f"xrcm-bench {shlex.join(arguments)}  # rank {rank}", XRCM_DOMAIN=domain,
                        XRCM_RANK=str(rank), XRCM_SIZE=str(2 * ranks_per_node),
                        XRCM_NODES=",".join(self._names.values()))
            for rank in range(2 * ranks_per_node)]

    # The steps.

    def _describe_system(self, node: str) -> None:
        self._collect(node, "uname, /etc/os-release, /sys/class/infiniband", _DESCRIBE_SYSTEM,
                      program("xrcmd"))

    def _describe_devices(self, node: str) -> str:
        self._collect(node, "ibv_devinfo -v", "exec ibv_devinfo -v")
        text = self._started[-1][1].text
        if not re.search(r"^\s*XRC$", text, re.MULTILINE):
            raise Failure("no device offers XRC")
        return ", ".join(f"{name} with firmware {firmware}" for name, firmware in
                         re.findall(r"hca_id:\s*(\S+).*?fw_ver:\s*(\S+)", text, re.DOTALL))

    def _check_node(self, node: str) -> None:
        self._run(node, program("xrcctl"), "node", "show")
        self._names[node] = self._query(node, "node", "show").get("node", node)
        self._run(node, program("xrcctl"), "node", "check")

    def _show_devices(self, node: str) -> str:
        self._run(node, program("xrcctl"), "device", "show")
        for device in self._query(node, "device", "show").get("devices", []):
            if name := device["port"].get("device"):
                self._devices[node] = name
                return name
        raise Failure("no rail has a device")

    def _ping(self, node: str, peer: str) -> None:
        self._run(node, program("xrcctl"), "peer", "ping", self._names[peer])

    def _run_alltoall(self) -> str:
        _, ranks = self._spawn_job(self._ranks_per_node, "alltoall", "--seconds",
                                   str(self._seconds))
        self._await(ranks, self._seconds)
        return f"{len(ranks)} ranks"

    def _measure(self, kind: str, size: int) -> str:
        _, ranks = self._spawn_job(1, kind, "--bytes", str(size), "--seconds", str(self._seconds))
        self._await(ranks, self._seconds)
        return "; ".join(" ".join(line.split()) for line in ranks[0].text.splitlines())

    def _check_restart(self) -> str:
        node = self._agents.nodes[0]
        rails = self._query(node, "device", "show").get("devices", [])
        if not rails or not rails[0].get("can_adopt"):
            raise _Verdict(SKIPPED, "this driver does not let a daemon adopt QPs")
        before = self._count_kernel_qps(node)
        domain, ranks = self._spawn_job(self._ranks_per_node, "alltoall", "--seconds", str(_DAY),
                                        "--pause-ms", "10")
        if not self._agents.wait_until(lambda: "have connected" in ranks[0].text
                                       or any(map(self._agents.has_ended, ranks)), self._timeout):
            raise _Verdict(TIMED_OUT, f"the job did not connect in {self._timeout} s")
        for number in (signal.SIGTERM, signal.SIGKILL):
            if any(map(self._agents.has_ended, ranks)):
                self._await(ranks)
            self._restart_daemon(node, number)
            self._run(node, program("xrcctl"), "qp", "show", "domain", domain)
            qps = self._query(node, "qp", "show", "domain", domain).get("qps", [])
            adopted = sum(qp.get("adopted", False) and qp["state"] == "RTR" for qp in qps)
            if adopted != len(ranks):
                raise Failure(f"after {number.name}, {adopted} QPs are adopted and in RTR, and "
                              f"not {len(ranks)}")
        self._agents.send_signal(ranks[0], signal.SIGUSR1)
        self._await(ranks)
        return f"{len(ranks)} QPs adopted twice; {self._await_release(node, domain, before)}"

    def _restart_daemon(self, node: str, number: int) -> None:
        if not self._installed:
            return self._agents.restart_daemon(node, number)
        old = self._query(node, "node", "show")["pid"]
        verb = ["restart"] if number == signal.SIGTERM else ["kill", "--signal", "KILL"]
        self._run(node, "systemctl", "--no-ask-password", *verb, "xrcmd")
        for _ in self._attempts("no new daemon answers"):
            with contextlib.suppress(Failure):
                if self._query(node, "node", "show")["pid"] != old:
                    return

    def _await_release(self, node: str, domain: str, before: Optional[int]) -> str:
        for _ in self._attempts("the daemon still has the job's domain"):
            if not self._query(node, "domain", "show", "prefix", domain).get("domains"):
                break
        if before is None:
            return "`rdma resource` gives no count of the kernel's QPs to compare"
        for _ in self._attempts(f"the kernel has more than the {before} QPs that it had before "
                                "the job: a leak, unless another job has started"):
            if (self._count_kernel_qps(node) or 0) <= before:
                break
        return "the kernel's count of QPs is back where it began"

    def _count_kernel_qps(self, node: str) -> Optional[int]:
        command = self._spawn(node, ["sh", "-c", "PATH=$PATH:/usr/sbin:/sbin; rdma resource show"],
                              "rdma resource show")
        self._agents.finish([command], self._timeout)
        device = re.escape(self._devices.get(node, ""))
        count = re.search(rf"\b{device}: .*\bqp (\d+)", command.text)
        return int(count[1]) if count else None

    def _attempts(self, failure: str) -> Iterator[None]:
        """For a loop that tries until it leaves. It raises `failure` when the time is over."""
        deadline = time.monotonic() + self._timeout
        pause = 0.1
        while time.monotonic() < deadline:
            yield
            self._agents.wait_until(lambda: False, pause)
            pause = min(2 * pause, 5)
        raise Failure(failure)

    def _check_conformance(self, node: str) -> str:
        device = {"CONFORMANCE_DEVICE": self._devices[node]} if node in self._devices else {}
        command = self._spawn(node, [*_WITHOUT_CORE_FILES, str(_CONFORMANCE), "--gtest_color=no"],
                              _CONFORMANCE.name, **device)
        in_time = self._agents.finish([command], 5 * self._timeout)
        outcomes = re.findall(r"^\[ +(OK|FAILED) +\] ([^\s,]+).* ms\)$", command.text,
                              re.MULTILINE)
        failed = [name for outcome, name in outcomes if outcome == "FAILED"]
        remark = f"{len(outcomes) - len(failed)} passed, {len(failed)} failed"
        if failed:
            remark += f" ({', '.join(failed[:3])}{', ...' if failed[3:] else ''})"
        if not in_time:
            raise _Verdict(TIMED_OUT, f"{remark}, and no end in {5 * self._timeout} s")
        if command.status != 0 or not outcomes:
            raise Failure(remark if failed else f"{remark}, and then exit status {command.status}")
        return remark

    def _show_log(self, node: str) -> None:
        if self._installed:
            self._collect(node, "journalctl -u xrcmd",
                          "journalctl -u xrcmd -n 200 --since -1h --no-pager || exit 127")
        else:
            self._collect(node, "tail xrcmd.log", 'tail -n 200 "$1" || exit 127', self._agents.log)


def _transcribe(started: tuple[str, Command]) -> str:
    heading, command = started
    ending = {0: "", None: "[it had not ended]"}.get(command.status,
                                                     f"[exit status {command.status}]")
    return "".join(f"{part}\n" for part in (heading, command.text.rstrip(), ending) if part)

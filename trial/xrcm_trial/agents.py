"""The launcher's side of the agents: starts them, and their daemons and commands, and ends them.

Nothing happens in the background. Messages move only within read_messages() and the waits.
"""

import contextlib
import os
import secrets
import selectors
import signal
import subprocess
import time
from dataclasses import dataclass, field
from typing import IO, Callable, Optional

from .config import join_address
from .messages import FrameReader, Lines, Message, encode_request
from .options import Site
from .system import Failure, exit_status, say
from .transport import Transport, remote_shells, slurm_addresses, slurm_step

_CLEANUP_SECONDS = 20
_KEPT_ERROR_BYTES = 2000


@dataclass
class Command:
    """A program on a node. Its output is collected here, unless `on_output` takes it."""

    node: str
    number: int
    on_output: Optional[Callable[[int, bytes], None]] = None
    output: bytearray = field(default_factory=bytearray)
    status: Optional[int] = None

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")


class _Link:
    """A running Transport."""

    def __init__(self, transport: Transport) -> None:
        self.nodes = transport.nodes
        self.name = os.path.basename(transport.words[0])
        # In its own session, a Ctrl-C or a kill of the launcher's process group does not reach it.
        # srun would answer either by killing the agents before they could clean up.
        try:
            self.process = subprocess.Popen(
                transport.words, env=transport.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                stderr=subprocess.PIPE, bufsize=0, start_new_session=True)
        except OSError as error:
            raise Failure(f"cannot run {transport.words[0]!r}: {error.strerror}") from None
        assert self.process.stdin and self.process.stdout and self.process.stderr
        self.input, self.output = self.process.stdin, self.process.stdout
        self.error_output = self.process.stderr
        # An agent whose output is not read stops reading requests, so no write may wait.
        os.set_blocking(self.input.fileno(), False)
        self.unsent = bytearray()
        self.lines = Lines()
        self.errors = b""


class Agents:
    def __init__(self, site: Site, warn: Callable[[str], None], public: bool = False) -> None:
        """With `public`, failures are for others to read. What srun, the remote shell or a login
        script has said may hold a secret, and then goes to standard error instead."""
        self.nodes = site.nodes
        # The same on every node, since a job has one XRCM_SOCKET for all its ranks.
        self.directory = os.path.join(site.tmpdir, f"xrcm-trial.{secrets.token_hex(8)}")
        self.socket = f"{self.directory}/xrcmd.sock"
        self.log = f"{self.directory}/xrcmd.log"
        self.lost: dict[str, str] = {}  # The nodes whose agents have gone, and how.
        self.failures: dict[str, str] = {}  # Those, and the nodes that have no daemon, and why.
        self._site = site
        self._warn = warn
        self._public = public
        self._links: list[_Link] = []
        self._selector = selectors.DefaultSelector()
        self._frames = FrameReader()
        self._answers: dict[tuple[str, str], Message] = {}
        self._commands: list[Command] = []

    def connect(self) -> None:
        shell = self._site.remote_shell
        for transport in (remote_shells(shell, self.nodes, self.directory) if shell else
                          [slurm_step(self.nodes, self.directory)]):
            link = _Link(transport)
            self._links.append(link)
            for pipe in (link.output, link.error_output):
                self._selector.register(pipe, selectors.EVENT_READ, (link, pipe))
        hellos = self._await_answers("hello", self.nodes, "start its agent")
        first = self.nodes[0]
        for node, hello in hellos.items():
            if hello["uid"] != hellos[first]["uid"]:
                raise Failure(f"your uid is {hellos[first]['uid']} on {first} and {hello['uid']} "
                              f"on {node}; xrcm needs the same on every node")

    def start_daemons(self) -> None:
        site = self._site
        self._send(self.nodes, "prepare", listen=site.addresses, ports=site.ports)
        hosts = site.addresses or ({} if site.remote_shell else slurm_addresses(self.nodes))
        prepared = self._await_answers("prepared", self.nodes, "make its certificate")
        self._send(self.nodes, "start", configs=site.configs,
                   authorities="".join(each["authority"] for each in prepared.values()),
                   addresses={node: join_address(hosts.get(node, node), each["port"])
                              for node, each in prepared.items()})
        self._await_answers("ready", self.nodes, "start its daemon")

    def restart_daemon(self, node: str, number: int) -> None:
        """Ends the daemon with that signal, and returns once the next one is ready."""
        self._answers.pop((node, "ready"), None)
        self._send([node], "restart", signal=number)
        self._await_answers("ready", [node], "restart its daemon")

    def spawn(self, node: str, words: list[str], env: dict[str, str], cwd: str = "/",
              on_output: Optional[Callable[[int, bytes], None]] = None) -> Command:
        """`env` holds added variables. `on_output` gets 1 or 2, and what was written there."""
        command = Command(node, len(self._commands), on_output)
        self._commands.append(command)
        self._send([node], "run", id=command.number, words=words, env=env, cwd=cwd,
                   merge=on_output is None)
        return command

    def send_signal(self, command: Command, number: int) -> None:
        if command.status is None:
            self._send([command.node], "signal", id=command.number, signal=number)

    def has_ended(self, command: Command) -> bool:
        """If its node was lost, it has ended without a status."""
        return command.status is not None or command.node in self.lost

    def finish(self, commands: list[Command], seconds: float) -> bool:
        """Waits for them all. After that time it kills them, and returns False."""
        def all_ended() -> bool:
            return all(map(self.has_ended, commands))
        if self.wait_until(all_ended, seconds):
            return True
        for command in commands:
            self.send_signal(command, signal.SIGKILL)
        self.wait_until(all_ended, 5)
        return False

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self.read_messages(left)
        return True

    def read_messages(self, seconds: float) -> None:
        """Handles what has arrived, after waiting up to that long for anything."""
        # Standard error comes first, so that it can explain an end that is read in the same turn.
        ready = [key.data for key, _ in self._selector.select(seconds)]
        for link, pipe in sorted(ready, key=lambda each: each[1] is each[0].output):
            if pipe is link.input:
                self._write_requests(link)
            else:
                self._read_pipe(link, pipe)

    def close(self) -> None:
        """Ends the agents' input, and waits until they have cleaned up."""
        for link in self._links:
            if link.input in self._selector.get_map():
                self._selector.unregister(link.input)
            link.input.close()
        for command in self._commands:
            command.on_output = None
        deadline = time.monotonic() + _CLEANUP_SECONDS
        for link in self._links:
            # Where no agent has answered, none was asked to make anything.
            answered = any((node, "hello") in self._answers for node in link.nodes)
            while answered and link.process.poll() is None:
                if time.monotonic() > deadline:
                    self._warn(f"{','.join(link.nodes)}: no answer in {_CLEANUP_SECONDS} s, so "
                               f"{self.directory} may be left there")
                    break
                self.read_messages(0.02)
            if link.process.poll() is None:
                os.killpg(link.process.pid, signal.SIGTERM)
                try:
                    link.process.wait(2)
                except subprocess.TimeoutExpired:
                    os.killpg(link.process.pid, signal.SIGKILL)

    def _send(self, nodes: list[str], kind: str, **fields: object) -> None:
        for link in self._links:
            if meant := [node for node in link.nodes if node in nodes and node not in self.lost]:
                if link.input not in self._selector.get_map():
                    self._selector.register(link.input, selectors.EVENT_WRITE, (link, link.input))
                link.unsent += encode_request({"kind": kind, "to": meant, **fields})

    def _write_requests(self, link: _Link) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                del link.unsent[:os.write(link.input.fileno(), link.unsent)]
        except BrokenPipeError:  # The end of its output will say why.
            link.unsent.clear()
        if not link.unsent:
            self._selector.unregister(link.input)

    def _explain(self, link: _Link, what: str) -> str:
        errors = link.errors.decode(errors="replace").replace("\r\n", "\n").strip()
        if errors and self._public:
            say(f"{link.name} said:\n{errors}")
            return f"{what}. What {link.name} said is on the terminal only"
        return f"{what}. {link.name} said:\n{errors}" if errors else what

    def _await_answers(self, kind: str, nodes: list[str], task: str) -> dict[str, Message]:
        def missing() -> list[str]:
            return [node for node in nodes if (node, kind) not in self._answers]

        def failed() -> list[str]:
            return [node for node in nodes if node in self.failures]

        self.wait_until(lambda: bool(failed()) or not missing(), self._site.timeout)
        if failed():
            raise Failure(f"{failed()[0]}: {self.failures[failed()[0]]}")
        if late := missing():
            link = next(link for link in self._links if late[0] in link.nodes)
            others = f" (nor did {len(late) - 1} more)" if late[1:] else ""
            raise Failure(self._explain(
                link, f"{late[0]} did not {task} in {self._site.timeout} s{others}; see --timeout"))
        return {node: self._answers[node, kind] for node in nodes}

    def _read_pipe(self, link: _Link, pipe: IO[bytes]) -> None:
        data = os.read(pipe.fileno(), 1 << 16)
        if not data:
            self._selector.unregister(pipe)
        if pipe is link.error_output:
            link.errors = (link.errors + data)[-_KEPT_ERROR_BYTES:]
        elif data:
            for line in link.lines.add(data):
                if (read := self._frames.add(line)) and read[0] in link.nodes:
                    self._handle_message(link, *read)
        else:
            try:
                what = f"{link.name} ended with status {exit_status(link.process.wait(1))}"
            except subprocess.TimeoutExpired:
                what = f"{link.name} closed its output"
            self._lose_nodes(link, link.nodes, what)

    def _lose_nodes(self, link: _Link, nodes: list[str], what: str) -> None:
        if not (nodes := [node for node in nodes if node not in self.lost]) or link.input.closed:
            return
        # The reason comes on standard error, which may be a moment behind.
        with selectors.PollSelector() as errors:
            errors.register(link.error_output, selectors.EVENT_READ)
            if not link.errors and errors.select(0.2):
                link.errors = os.read(link.error_output.fileno(), _KEPT_ERROR_BYTES)
        why = self._explain(link, what)
        for node in nodes:
            self.lost[node] = why
            self.failures.setdefault(node, why)

    def _handle_message(self, link: _Link, node: str, message: Message) -> None:
        kind = message["kind"]
        if kind == "output":
            command, data = self._commands[message["id"]], message["data"].encode("latin-1")
            if command.on_output:
                command.on_output(message["stream"], data)
            else:
                command.output += data
        elif kind == "exited":
            self._commands[message["id"]].status = message["status"]
        elif kind == "died":
            self._warn(f"{node}: {message['text']}")
        elif kind == "failed":
            self.failures.setdefault(node, message["text"])
        elif kind == "ended":
            advice = ("; each node needs xrcm and Python at the same paths as here"
                      if (node, "hello") not in self._answers else "")
            self._lose_nodes(link, [node],
                             f"the agent ended with status {message['status']}{advice}")
        else:
            self._answers[node, kind] = message

"""The trial's process on each node. It does what the launcher asks, until its input ends.

| Request  | Answer                                        |
|----------|-----------------------------------------------|
|          | hello, at the start                           |
| prepare  | prepared, with the port and the authority     |
| start    | ready, and again after each restart           |
| restart  | ready                                         |
| run      | output, any number of times, and then exited  |
| signal   | none                                          |

Any of them may be answered by "failed". "died" says that the daemon is being started again.

A *keeper* process is the agent's parent. However the agent ends, the keeper kills what it has left.
"""

import contextlib
import json
import os
import resource
import selectors
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import IO, Optional

from .config import write_config
from .daemon import Daemon
from .descendants import kill_descendants
from .messages import Lines, Message, encode_frames
from .system import (ENDING_SIGNALS, Failure, Interrupted, adopt_orphans, end_with_parent,
                     exit_status, hear_of_children, ignore_ending_signals, raise_on_ending_signals)
from .workspace import Workspace

_MOST_DEATHS_IN_A_MINUTE = 5


class Agent:
    def __init__(self, node: str, directory: Path) -> None:
        self._node = node
        self._directory = directory
        self._owns_directory = False
        self._workspace: Optional[Workspace] = None
        self._daemon: Optional[Daemon] = None
        self._announced = False
        self._has_served = False
        self._restart_wanted = False
        self._deaths: list[float] = []
        self._commands: dict[int, subprocess.Popen[bytes]] = {}
        self._requests = Lines()
        self._selector = selectors.DefaultSelector()

    def serve(self) -> None:
        wakeups, wakeup_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector.register(wakeups, selectors.EVENT_READ, lambda: os.read(wakeups, 4096))
        self._selector.register(0, selectors.EVENT_READ, self._read_requests)
        self._send("hello", uid=os.getuid())
        while True:
            for key, _ in self._selector.select():
                key.data()
            self._watch_daemon()
            self._reap_commands()

    def close(self) -> None:
        """A signal may have cut any step short, so this does not rely on the records of them."""
        adopt_orphans()  # Only now, since nothing would reap them while it serves.
        for command in self._commands.values():
            _signal_group(command, signal.SIGKILL)
        # Slurm's SIGKILL may be close behind, and a daemon with many QPs is slow to go. So the
        # directory goes first, and again in case a child was just then making a file.
        with contextlib.suppress(ProcessLookupError):
            if self._daemon:
                self._daemon.send_signal(signal.SIGKILL)
        self._remove_directory()
        with contextlib.suppress(ProcessLookupError):
            if self._daemon:
                self._daemon.stop()
        kill_descendants()
        self._remove_directory()

    def _remove_directory(self) -> None:
        if self._owns_directory:
            shutil.rmtree(self._directory, ignore_errors=True)

    def _send(self, kind: str, **fields: object) -> None:
        for frame in encode_frames(self._node, {"kind": kind, **fields}):
            os.write(1, frame)

    def _read_requests(self) -> None:
        if not (data := os.read(0, 1 << 16)):
            raise EOFError
        handlers = {"prepare": self._prepare, "start": self._start, "restart": self._restart,
                    "run": self._run, "signal": self._signal}
        for request in map(json.loads, self._requests.add(data)):
            if self._node not in request["to"]:
                continue
            try:
                handlers[request["kind"]](request)
            except (Failure, OSError) as error:
                self._send("failed", text=str(error))

    def _prepare(self, request: Message) -> None:
        self._owns_directory = not os.path.lexists(self._directory)
        self._workspace = Workspace(self._directory)
        self._listen = request["listen"].get(self._node)
        self._port = self._workspace.reserve_port(self._listen, request["ports"])
        self._send("prepared", port=self._port,
                   authority=self._workspace.make_certificate(self._node))

    def _start(self, request: Message) -> None:
        assert self._workspace
        configs = request["configs"]
        self._daemon = Daemon(write_config(
            self._directory, self._node, user_text=configs.get(self._node, configs.get("", "")),
            listen=self._listen, port=self._port, addresses=request["addresses"],
            authorities=request["authorities"], certificate=self._workspace.certificate,
            key=self._workspace.key))
        self._selector.register(self._daemon.notifications, selectors.EVENT_READ,
                                self._daemon.read_notifications)
        self._daemon.start()

    def _restart(self, request: Message) -> None:
        if not self._daemon or self._daemon.pid is None:
            raise Failure("no daemon is running")
        self._restart_wanted = True
        self._daemon.send_signal(request["signal"])

    def _watch_daemon(self) -> None:
        if not (daemon := self._daemon):
            return
        if daemon.ready and not self._announced:
            self._announced = self._has_served = True
            self._send("ready")
        if (returncode := daemon.poll()) is None:
            return
        how = (f"xrcmd exited with status {returncode}" if returncode >= 0 else
               f"xrcmd was killed by signal {-returncode}")
        if not self._restart_wanted:
            now = time.monotonic()
            self._deaths = [then for then in self._deaths if now - then < 60] + [now]
            if not self._has_served or len(self._deaths) > _MOST_DEATHS_IN_A_MINUTE:
                words = daemon.last_words()
                return self._send("failed", text=how + (words and f". Its log ends:\n{words}"))
            self._send("died", text=f"{how}, and is being started again")
        self._restart_wanted = self._announced = False
        daemon.start()

    def _run(self, request: Message) -> None:
        number, agent = request["id"], os.getpid()

        def prepare_child() -> None:
            end_with_parent(agent)
            for each in (signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(each, signal.SIG_DFL)

        try:
            command = subprocess.Popen(
                request["words"], env={**os.environ, **request["env"]}, cwd=request["cwd"],
                stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if request["merge"] else subprocess.PIPE,
                start_new_session=True, preexec_fn=prepare_child)
        except OSError as error:
            text = f"cannot run {request['words'][0]!r} on {self._node}: {error}\n"
            self._send_output(number, 2, text.encode(errors="replace"))
            return self._send("exited", id=number,
                              status=127 if isinstance(error, FileNotFoundError) else 126)
        self._commands[number] = command
        for stream, pipe in ((1, command.stdout), (2, command.stderr)):
            if pipe:
                self._watch_pipe(number, stream, pipe)

    def _watch_pipe(self, number: int, stream: int, pipe: IO[bytes]) -> None:
        os.set_blocking(pipe.fileno(), False)
        self._selector.register(pipe, selectors.EVENT_READ,
                                lambda: self._forward_output(number, stream, pipe))

    def _forward_output(self, number: int, stream: int, pipe: IO[bytes]) -> None:
        """One read takes all that a pipe can hold."""
        with contextlib.suppress(BlockingIOError):
            if data := os.read(pipe.fileno(), 1 << 20):
                self._send_output(number, stream, data)
            else:
                self._close_pipe(pipe)

    def _close_pipe(self, pipe: IO[bytes]) -> None:
        if not pipe.closed:
            self._selector.unregister(pipe)
            pipe.close()

    def _send_output(self, number: int, stream: int, data: bytes) -> None:
        self._send("output", id=number, stream=stream, data=data.decode("latin-1"))

    def _signal(self, request: Message) -> None:
        if command := self._commands.get(request["id"]):
            _signal_group(command, request["signal"])

    def _reap_commands(self) -> None:
        for number, command in list(self._commands.items()):
            # WNOWAIT keeps the number of its process group from being reused before the kill.
            if not os.waitid(os.P_PID, command.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                continue
            _signal_group(command, signal.SIGKILL)
            del self._commands[number]
            for stream, pipe in ((1, command.stdout), (2, command.stderr)):
                if pipe and not pipe.closed:
                    self._forward_output(number, stream, pipe)
                    self._close_pipe(pipe)
            self._send("exited", id=number, status=exit_status(command.wait()))


def _signal_group(command: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(command.pid, number)


def main(node: str, directory: str) -> int:
    # Slurm sends these to every step of a job, to warn it of its time limit for instance. The
    # daemon inherits the setting.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        hard = resource.getrlimit(limit)[1]
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(limit, (hard, hard))
    hear_of_children()
    adopt_orphans()
    keeper = os.getpid()
    if (agent := os.fork()) != 0:
        return _keep_agent(agent)
    end_with_parent(keeper, signal.SIGTERM)
    return _run_agent(Agent(node, Path(directory)))


def _keep_agent(agent: int) -> int:
    def forward(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(agent, number)

    for number in ENDING_SIGNALS:
        signal.signal(number, forward)
    while (ended := os.wait())[0] != agent:
        pass
    ignore_ending_signals()
    kill_descendants()
    return exit_status(os.waitstatus_to_exitcode(ended[1]))


def _run_agent(agent: Agent) -> int:
    try:
        raise_on_ending_signals()
        with contextlib.suppress(EOFError, BrokenPipeError):
            agent.serve()
        ignore_ending_signals()
        return 0
    except Interrupted as interrupted:
        return interrupted.status
    finally:
        agent.close()

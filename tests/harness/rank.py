"""A process that uses libxrcm as a test tells it to (libexec/test_rank, from tests/cluster/rank).

    sender, target = Rank(cluster, "n0", 0), Rank(cluster, "n1", 1)
    sender.send(sender.reach(target), "hello")
    assert target.texts(1) == ["hello"]

Every command of the program is also a method that takes keywords, gives the command's value, and
raises Refused if the library does. Objects are named by index; the default is the newest.

    open(name, oflag, socket, rail, timeout_ms, borrow_context), close(), port(), events(wait_ms)
    create_rcv_qp(), modify_rcv_qp(qpn, attr, mask), query_rcv_qp(qpn), reg_rcv_qp(qpn),
        unreg_rcv_qp(qpn)
    create_cq(depth), create_raw_qp(rc), modify_raw_qp(attr, mask)
    create_queue(depth, max_sge, cq, receives, size),
        publish(queue, rank, index, data), arm_queue(queue, limit), destroy_queue(queue, abandon),
        receive(queue, count)
    expose(), peek(offset), poke(offset, text)
    create_endpoint(depth, max_sge, max_inline, cq_entries, cq), destroy_endpoint(endpoint),
        endpoint_readable(endpoint, wait_ms), resolve(addresses, flags, timeout_ms),
        connect(destination, flags, timeout_ms), disconnect(node), release(destination),
        describe(destination, until), query_qp(destination, mask), query_in_flight(destination),
        cut_connection(destination)
    post(destination, requests, raw), poll(count, raw), flush()
        A request has opcode, text or length, flags, imm, addr, offset, rkey, compare_add, swap,
        and on the raw QP srqn.
    start_sending(addresses, count, pause_us), stop_sending(),
        start_receiving(queue), stop_receiving(): numbered messages, on threads
    open_other_context(), other_context_event(wait_ms), fork(linger), pass_nulls()

receive, poll, post, flush and describe wait for up to `wait_ms`, by default a minute.
"""

import collections
import json
import os

from .wait import DEADLINE, wait_until

NOWAIT, MUST_EXIST, CONNECT, LAZY, LIST_NEIGHBOURS = 1, 2, 4, 8, 16


class Refused(Exception):
    """`errno` and `message` are the library's. `value` is what the call still gave."""

    def __init__(self, errno, message, value):
        super().__init__(f"{os.strerror(errno)} ({errno}): {message}")
        self.errno, self.message, self.value = errno, message, value


class Rank:
    """Opens `domain`, unless that is None. Given a `rank`, it also publishes a queue with receives.

    `program` is the words that start test_rank. `options` are those of Cluster.spawn.
    """

    def __init__(self, cluster, node, rank=None, domain="job", timeout_ms=60_000,
                 program=("test_rank",), **options):
        self.node = node
        self.process = cluster.spawn(node, *program, **options)
        self.pid = self.process.pid
        self._events = []
        if domain is not None:
            self.open(name=domain, timeout_ms=timeout_ms)
        if rank is not None:
            self.srqn = self.create_queue()["srqn"]
            self.address = self.publish(rank=rank)

    def begin(self, command, **arguments):
        """Starts a command without waiting for it; finish() then gives its value."""
        self.process.send(json.dumps({"command": command, **arguments}))

    def finish(self, timeout=DEADLINE):
        reply = json.loads(self.process.readline(timeout))
        if reply["errno"]:
            raise Refused(reply["errno"], reply["error"], reply["value"])
        return reply["value"]

    def call(self, command, **arguments):
        self.begin(command, **arguments)
        return self.finish()

    def __getattr__(self, command):
        if command.startswith("_"):
            raise AttributeError(command)
        return lambda **arguments: self.call(command, **arguments)

    def refusal(self, command, **arguments):
        """The Refused of a command that must fail."""
        try:
            value = self.call(command, **arguments)
        except Refused as refused:
            return refused
        raise AssertionError(f"{command} {arguments} succeeded with {value}")

    def reach(self, target, **options):
        """Resolves and connects to a Rank or an address, and gives the destination."""
        address = target.address if isinstance(target, Rank) else target
        return self.resolve(addresses=[address], **options)[0]

    def request(self, destination, **request):
        """Posts one signalled request, and gives its completion."""
        ids = self.post(destination=destination, requests=[request])
        [completion] = self.poll(count=1)
        assert [completion["id"]] == ids
        return completion

    def send(self, destination, text):
        completion = self.request(destination, text=text)
        assert completion["verdict"] == "delivered", completion

    def texts(self, count=None, **options):
        """The next `count` messages, or those that are there."""
        if count is not None:
            options["count"] = count
        return [message["text"] for message in self.receive(**options)]

    def events(self, **options):
        """Takes all the events that are there."""
        kept, self._events = self._events, []
        return kept + self.call("events", **options)

    def event(self, type, polling=False, **fields):
        """Waits for the next event of a type, such as "domain lost". The others are kept.

        Those about a connection come only while its endpoint is polled, so ask for `polling`.
        """
        wanted = {"type": type, **fields}

        def find():
            assert not polling or self.poll() == []
            self._events = self.events()
            return next((event for event in self._events if wanted.items() <= event.items()), None)
        event = wait_until(find, lambda: f"the event {wanted} among {self._events}")
        self._events.remove(event)
        return event

    def traffic(self):
        """Counts of the numbered messages: the sender's by verdict, "again", "refused", "senders
        done" and "to NODE:RANK"; the receiver's "received", "gaps", "repeated", "misdelivered"."""
        value = self.call("traffic")
        return collections.Counter(
            {**value["counts"], **{f"to {name}": n for name, n in value["delivered_to"].items()}})

    def wait_for_traffic(self, what, more=100):
        """Until the count `what` has grown by `more`."""
        goal = self.traffic()[what] + more
        wait_until(lambda: self.traffic()[what] >= goal, lambda: f"{goal} {what}: {self.traffic()}")

    def kill(self):
        self.process.kill()

    def exit(self):
        """Returns from main, with whatever is open."""
        self.process.wait(check=True)

"""Runs inside the guest for memory.py: speaks for n1, and asks n0's daemon for receive QPs.

Each line of input is a number of connections to add, and is answered once they exist. The
arguments are the uid and the name of the domain.
"""

import queue
import sys
from pathlib import Path
from typing import Any

import grpc
from xrcm.v1 import peer_pb2, peer_pb2_grpc, types_pb2

BATCH = 128
MTU_4096 = 5


class Link:
    def __init__(self) -> None:
        ca, key, certificate = (Path("/etc/xrcm/tls", name).read_bytes()
                                for name in ("ca.crt", "n1.key", "n1.crt"))
        self._channel = grpc.secure_channel(
            "127.0.0.1:7000", grpc.ssl_channel_credentials(ca, key, certificate),
            [("grpc.ssl_target_name_override", "n0")])
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies = peer_pb2_grpc.PeerStub(self._channel).Link(iter(self._requests.get, None))

    def ask(self, requests: list[dict[str, Any]], kind: str, count: int) -> list[Any]:
        self._requests.put(peer_pb2.PeerRequests(messages=requests))
        answers: list[Any] = []
        while len(answers) < count:
            answers += [getattr(reply, kind) for reply in next(self._replies).messages
                        if reply.HasField(kind)]
        return answers


def main(uid: int, domain: str) -> None:
    link = Link()
    link.ask([{"hello": {"node": "n1", "incarnation": 1}}], "welcome", 1)
    link.ask([{"snapshot": {"complete": True}}, {"sync": 1}], "synced", 1)
    address = {"link": types_pb2.LINK_KIND_INFINIBAND, "lid": 2, "pkey": 0xffff, "mtu": MTU_4096,
               "gid": b"\xfe\x80" + bytes(13) + b"\x02", "max_rd_atomic": 16,
               "max_dest_rd_atomic": 16}
    made = 0
    for line in sys.stdin:
        goal = made + int(line)
        while made < goal:
            batch = [{"connect": {"key": {"client": number + 1, "endpoint": 1, "generation": 1},
                                  "domain": {"uid": uid, "name": domain, "rail": "default"},
                                  "send_qpn": 0x100 + number, "address": address}}
                     for number in range(made, min(made + BATCH, goal))]
            for answer in link.ask(batch, "connected", len(batch)):
                if not answer.receive_qpn:
                    sys.exit(f"the daemon refused: {answer}")
            made += len(batch)
        print(made, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

"""Stands between one rank and its daemon, as if the daemon's events were slow to arrive."""

import concurrent.futures
import contextlib
import pathlib
import socket

import grpc
from harness import DEADLINE


class Forward(grpc.GenericRpcHandler):
    """On the wire every call is a stream each way, so this needs to know no message."""

    def __init__(self, channel):
        self.channel = channel

    def service(self, handler_call_details):
        method = handler_call_details.method

        def forward(requests, context):
            replies = self.channel.stream_stream(method)(requests)
            context.add_callback(replies.cancel)
            for number, reply in enumerate(replies):
                if number == 0 or not method.endswith("/Attach"):
                    yield reply

        return grpc.stream_stream_rpc_method_handler(forward)


def hand_over(listener, path):
    with listener.accept()[0] as rank, socket.socket(socket.AF_UNIX, listener.type) as daemon:
        daemon.connect(str(path))
        daemon.send(rank.recv(8))
        answer, [file], _, _ = socket.recv_fds(daemon, 4, 1)
        socket.send_fds(rank, [answer], [file])
        socket.close(file)


@contextlib.contextmanager
def without_events(cluster, node):
    """Gives a socket for one open. The daemon takes this process for the client."""
    real, own = pathlib.Path(cluster.socket(node)), cluster.scratch / "xrcmd.sock"
    with (concurrent.futures.ThreadPoolExecutor(16) as pool,
          grpc.insecure_channel(f"unix:{real}") as channel,
          socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener):
        listener.bind(str(own.with_name("handover.sock")))
        listener.listen()
        listener.settimeout(DEADLINE)
        pool.submit(hand_over, listener, real.with_name("handover.sock"))
        server = grpc.server(pool, [Forward(channel)])
        server.add_insecure_port(f"unix:{own}")
        server.start()
        try:
            yield str(own)
        finally:
            server.stop(0).wait()

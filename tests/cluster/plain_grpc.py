"""A client in Python that has only the .proto files: plain_grpc.py DOMAIN NODE RANK.

It prints the number of a new receive QP and the SRQ number of that rank, and ends with its input.
"""

import os
import sys

import grpc
from xrcm.v1 import client_pb2 as pb
from xrcm.v1 import client_pb2_grpc, types_pb2

domain, node, rank = sys.argv[1:]
with grpc.insecure_channel("unix:" + os.environ["XRCM_SOCKET"]) as channel:
    daemon = client_pb2_grpc.ClientStub(channel)
    stream = daemon.Attach(pb.AttachRequest(domain=domain, create=True))
    me = next(stream).attached.client_id
    qpn = daemon.CreateReceiveQp(pb.CreateReceiveQpRequest(client_id=me)).qpn
    destination = pb.Destination(node=node, key=types_pb2.QueueKey(rank=int(rank)))
    [found] = daemon.Resolve(pb.ResolveRequest(client_id=me, destinations=[destination])).results
    print(qpn, found.queue.srqn, flush=True)
    sys.stdin.read()
    daemon.Detach(pb.DetachRequest(client_id=me))

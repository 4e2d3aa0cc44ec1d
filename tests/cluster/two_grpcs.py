"""Uses libxrcm, whose path is the argument, in a process that has gRPC and Protobuf of its own."""

import ctypes
import os
import sys

sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)

import grpc  # noqa: E402
from xrcm.v1 import client_pb2, client_pb2_grpc  # noqa: E402

library = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
domain, qpn = ctypes.c_void_p(), ctypes.c_uint32()
assert library.xrcm_open_domain(b"job", os.O_CREAT, None, ctypes.byref(domain)) == 0
assert library.xrcm_create_rcv_qp(domain, ctypes.byref(qpn)) == 0

with grpc.insecure_channel("unix:" + os.environ["XRCM_SOCKET"]) as channel:
    daemon = client_pb2_grpc.ClientStub(channel)
    stream = daemon.Attach(client_pb2.AttachRequest(domain="job"))
    client_id = next(stream).attached.client_id
    daemon.RegisterReceiveQp(client_pb2.RegisterReceiveQpRequest(client_id=client_id,
                                                                 qpn=qpn.value))
assert library.xrcm_close_domain(domain) == 0
print("both work")

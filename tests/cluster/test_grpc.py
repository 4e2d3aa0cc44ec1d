"""The local service, used without libxrcm."""

import errno
import pathlib
import sys

import by_hand as v
import grpc
import pytest
from by_hand import connect_by_hand, send_by_hand
from harness import DEADLINE, Rank


def test_a_python_script_needs_only_the_installed_proto_files(cluster, stubs):
    script = cluster.spawn("n0", sys.executable, pathlib.Path(__file__).with_name("plain_grpc.py"),
                           "job", "n1", 7, env={"PYTHONPATH": stubs.path})
    target = Rank(cluster, "n1", 7)
    qpn, srqn = map(int, script.readline().split())
    assert srqn == target.srqn
    assert Rank(cluster, "n0").query_rcv_qp(qpn=qpn)["qp_state"] == v.RESET
    script.wait(check=True)
    assert cluster.objects("n0")["recv_qps"] == 0


def test_health_and_reflection_answer(node):
    # As bytes, since Debian packages no Python stubs for either.
    serving, list_services = b"\x08\x01", b"\x3a\x00"
    with grpc.insecure_channel("unix:" + node.socket("n0")) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", DEADLINE) == serving
        reflect = channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
        [listing] = reflect(iter([list_services]), DEADLINE)
    assert b"xrcm.v1.Client" in listing and b"xrcm.v1.Admin" in listing


def test_a_client_without_a_stream_lives_on_and_its_events_are_bounded(start_cluster, stubs):
    cluster = start_cluster(1, config="[limits]\nevents_per_client = 4\n")
    pb, rank = stubs.client_pb2, Rank(cluster, "n0")
    with grpc.insecure_channel("unix:" + cluster.socket("n0")) as channel:
        daemon = stubs.client_pb2_grpc.ClientStub(channel)
        stream = daemon.Attach(pb.AttachRequest(domain="job"), timeout=DEADLINE)
        me = next(stream).attached.client_id
        stream.cancel()

        for _ in range(10):
            qpn = daemon.CreateReceiveQp(pb.CreateReceiveQpRequest(client_id=me)).qpn
            rank.reg_rcv_qp(qpn=qpn)
            connect_by_hand(rank, rank, qpn)
            assert send_by_hand(rank, v.NO_SUCH_NUMBER) == v.WC_REM_INV_REQ_ERR
            rank.event("receive qp", qpn=qpn, verbs_event=v.EVENT_QP_ACCESS_ERR)

        stream = daemon.Attach(pb.AttachRequest(client_id=me), timeout=DEADLINE)
        first = next(stream)
        assert first.attached.events_missed
        assert 0 < len(first.events or next(stream).events) <= 4

        daemon.Detach(pb.DetachRequest(client_id=me))
        with pytest.raises(grpc.RpcError) as refused:
            daemon.CreateReceiveQp(pb.CreateReceiveQpRequest(client_id=me))
        assert dict(refused.value.trailing_metadata())["xrcm-errno"] == str(errno.ESTALE)

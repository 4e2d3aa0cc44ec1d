"""ResolveEach and ConnectEach, over plain gRPC. The library's tests cover its use of them."""

import errno

import grpc
import pytest
from harness import DEADLINE
from harness.caller import Caller, Refused, connection, destination


@pytest.mark.asan
def test_a_stream_answers_each_request_in_turn_until_one_is_refused(start_cluster, stubs):
    cluster = start_cluster(1)
    pb, caller = stubs.client_pb2, Caller(cluster.socket("n0"))
    daemon = stubs.client_pb2_grpc.ClientStub(caller.channel)
    client = caller.attach("job")
    me = int(client.id)
    for rank in range(3):
        client.publish(rank, srqn=100 + rank)

    def resolve(client_id, *ranks):
        return pb.ResolveRequest(client_id=client_id, must_exist=True,
                                 destinations=[destination("n0", rank) for rank in ranks])

    requests = [resolve(me, 2, 1), resolve(me, 7), resolve(me, 0), resolve(me + 1, 0)]
    replies = daemon.ResolveEach(iter(requests), timeout=DEADLINE)
    assert [found.queue.srqn for found in next(replies).results] == [102, 101]
    assert [found.error.code for found in next(replies).results] == [errno.ENOENT]
    assert [found.queue.srqn for found in next(replies).results] == [100]
    with pytest.raises(grpc.RpcError) as refusal:
        next(replies)
    assert Refused.of(refusal.value).errno == errno.ESTALE

    requests = [pb.ConnectRequest(client_id=me, connections=[connection("n0", endpoint)])
                for endpoint in (1, 2, 1)]
    first, second, repeat = daemon.ConnectEach(iter(requests), timeout=DEADLINE)
    assert first == repeat != second
    assert cluster.objects("n0")["recv_qps"] == 2
    caller.close()

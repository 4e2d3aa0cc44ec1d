"""Who hears of a queue's end."""

import contextlib

from harness import Rank
from harness.caller import Caller, destination, message_class, methods, to_dict


def follow_events(caller, **fields):
    """Attaches, and gives the client's id and an iterator over its events."""
    method = methods()["Attach"]
    request = message_class(method.input_type)(domain="job", create=True, **fields)
    stream = caller.channel.unary_stream("/xrcm.v1.Client/Attach")(request.SerializeToString(),
                                                                   timeout=120)
    replies = (to_dict(message_class(method.output_type).FromString(data)) for data in stream)
    client = next(replies)["attached"]["client_id"]
    return client, (event for reply in replies for event in reply["events"])


def test_a_client_that_batches_hears_only_of_what_it_has_resolved(cluster, stubs):
    unknown, known, _anchor = (Rank(cluster, "n1", rank) for rank in range(3))
    with contextlib.closing(Caller(cluster.socket("n0"))) as caller:
        new, new_events = follow_events(caller, batch_gone_queues=True)
        old, old_events = follow_events(caller)
        for client in (new, old):
            [resolved] = caller.call("Resolve", client_id=client,
                                     destinations=[destination("n1", 1)])["results"]
        # A new stream brings a new copy of the queues, which must keep their readers.
        cluster.fault("break-streams", "n1")
        caller.call("Resolve", client_id=new, destinations=[destination("n1", 7)], must_exist=True)

        unknown.kill()
        assert next(old_events)["queue_gone"]["key"]["rank"] == 0
        known.kill()
        assert next(old_events)["queue_gone"]["key"]["rank"] == 1
        assert next(new_events)["queues_gone"]["nodes"] == [
            {"node": "n1", "incarnations": [resolved["queue"]["incarnation"]]}]
        for client in (new, old):
            caller.call("Detach", client_id=client)

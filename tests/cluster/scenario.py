"""Steps that several scenarios share."""

from harness import Rank


def assert_flawless(*receivers):
    for receiver in receivers:
        counts = receiver.traffic()
        assert counts["gaps"] == counts["repeated"] == counts["misdelivered"] == 0, counts


def start_traffic(cluster, source="n0", target="n1", **options):
    """A sender (rank 0) and a receiver (rank 1), with numbered messages flowing."""
    sender, receiver = Rank(cluster, source, 0), Rank(cluster, target, 1)
    receiver.start_receiving()
    sender.start_sending(addresses=[receiver.address], **options)
    sender.wait_for_traffic("delivered")
    return sender, receiver


def finish_traffic(sender, receiver):
    """Checks that exactly what was reported as delivered has arrived, once and in order."""
    sender.stop_sending()
    receiver.stop_receiving()
    assert_flawless(receiver)
    node, rank, _ = receiver.address
    assert receiver.traffic()["received"] == sender.traffic()[f"to {node}:{rank}"] > 0


def verdicts(completions):
    return [completion["verdict"] for completion in completions]

"""Once a send has ended, nothing reads its buffer on its behalf."""

import pytest
from harness import SHORT_TIMEOUT_MS, wait_until
from test_provider import Peer, receive, tally, transfer

PART = 100_000


@pytest.mark.asan
@pytest.mark.in_flight
def test_a_failed_sends_buffer_is_never_read_although_another_send_shares_its_key(start_cluster):
    cluster = start_cluster(3)
    sender = Peer(cluster, "n0", FI_XRCM_TIMEOUT_MS=SHORT_TIMEOUT_MS)
    cut_off, other = Peer(cluster, "n1"), Peer(cluster, "n2")
    # The cache now has one registration of the whole buffer.
    sender.post("share", [other], 2 * PART, 0)
    receive(sender, [other], 2 * PART, 1)
    transfer(sender, [cut_off])

    sender.post("share", [cut_off, other], PART, 0)
    wait_until(lambda: cut_off.ask("extra") == "yes", "the envelope")
    cluster.fault("port-down", "n1")
    assert sender.wait(cut_off) == tally(failed=1)
    cluster.fault("port-up", "n1")

    cut_off.post("recv", [sender], PART)
    assert cut_off.wait(sender) == tally(failed=1)
    receive(sender, [other], PART, 1)
    # The same pages can be registered and read again.
    sender.post("share", [other], 2 * PART, 0)
    receive(sender, [other], 2 * PART, 1)

"""The contract of tests/cluster/test_contract.py, on the real uverbs core and libmlx5.

These are the same test bodies, with the packaged daemons and with ranks of an ordinary user.
"""

import pytest
import test_contract as contract
from harness import Rank
from test_contract import (  # noqa: F401
    test_a_bad_mask_is_named,
    test_a_receive_qp_lives_exactly_as_long_as_it_has_a_registration,
    test_modify_needs_exactly_the_masks_of_the_state_table,
    test_only_a_receive_qp_of_this_domain_can_be_named,
    test_query_gives_every_attribute_that_another_client_set,
    test_the_last_unregister_destroys_the_qp)

from steps import assert_on_libmlx5, assert_ordinary

pytestmark = pytest.mark.xdist_group("vm")


@pytest.fixture
def cluster(nodes):
    return nodes


@pytest.fixture
def node(nodes):
    return nodes


def test_the_ranks_and_the_daemons_run_on_libmlx5(nodes):
    for node in nodes.nodes:
        rank = Rank(nodes, node)
        assert_ordinary(nodes.guest, rank.pid)
        for pid in (rank.pid, nodes.serving_pid(node)):
            assert_on_libmlx5(nodes.guest, pid)


@pytest.mark.parametrize("test", [contract.test_a_qp_connected_by_hand_carries_data_in_rtr,
                                  contract.test_every_opcode_and_flag_can_be_posted])
def test_on_infiniband(nodes, test):
    test(start_cluster=lambda count, link: nodes, link="ib")


@pytest.mark.full
@pytest.mark.parametrize("test", [
    contract.test_an_event_of_a_receive_qp_reaches_every_registered_client,
    contract.test_close_is_refused_while_busy_and_drops_registrations,
    contract.test_open_follows_the_flags_of_open,
    contract.test_query_of_a_send_qp_gives_its_real_capacities,
    contract.test_queue_sizes_past_the_devices_limits_are_refused,
    contract.test_queues_share_a_cq_and_take_only_their_own_completions_with_them])
def test_the_rest_of_the_contract(nodes, test):
    test(nodes)

"""The verbs contract, row by row, with each client in a process of its own."""

import errno
import os

import by_hand as v
import pytest
from by_hand import connect_by_hand, send_by_hand
from harness import SHORT_TIMEOUT_MS, Rank, stopped

pytestmark = pytest.mark.asan


def test_open_follows_the_flags_of_open(node):
    first, second = Rank(node, "n0", domain=None), Rank(node, "n0", domain=None)
    assert first.refusal("open", name="job", oflag=0).errno == errno.ENOENT
    assert first.refusal("open", name="job", oflag=os.O_EXCL).errno == errno.EINVAL
    for name in ("", "x" * 256):
        assert first.refusal("open", name=name).errno == errno.EINVAL
    assert first.refusal("open", name="job", rail="absent").errno == errno.ENODEV
    assert node.objects("n0")["domains"] == 0

    assert first.open(name="job", oflag=os.O_CREAT | os.O_EXCL) == {"name": "job", "node": "n0"}
    assert second.refusal("open", name="job", oflag=os.O_CREAT | os.O_EXCL).errno == errno.EEXIST
    second.open(name="job", oflag=0)
    assert node.objects("n0")["domains"] == 1

    first.close()
    assert node.objects("n0")["domains"] == 1
    second.close()
    assert node.objects("n0")["domains"] == 0
    assert first.refusal("open", name="job", oflag=0).errno == errno.ENOENT


def test_open_names_a_device_without_xrc(start_cluster):
    cluster = start_cluster(1, no_xrc="n0")
    refused = Rank(cluster, "n0", domain=None).refusal("open", name="job")
    assert refused.errno == errno.ENOSYS
    assert "softhca" in refused.message and "XRC" in refused.message


def test_the_default_name_is_the_launchers(node):
    slurm = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 2, "SLURM_RESTART_COUNT": 1}
    pmix = {**slurm, "PMIX_NAMESPACE": "prterun@1"}
    for env, name in ((slurm, "7.2.1"), (pmix, "prterun@1"), ({**pmix, "XRCM_DOMAIN": "x"}, "x")):
        assert Rank(node, "n0", domain=None, env=env).open()["name"] == name
    refused = Rank(node, "n0", domain=None).refusal("open")
    assert refused.errno == errno.ENOENT and "XRCM_DOMAIN" in refused.message


def test_close_is_refused_while_busy_and_drops_registrations(node):
    rank = Rank(node, "n0", 0)
    Rank(node, "n0")  # Keeps the domain.
    rank.create_rcv_qp()
    assert rank.refusal("close").errno == errno.EBUSY
    rank.create_endpoint()
    rank.destroy_queue()
    assert rank.refusal("close").errno == errno.EBUSY
    rank.destroy_endpoint()
    assert node.objects("n0")["recv_qps"] == 1
    rank.close()
    assert node.objects("n0")["recv_qps"] == 0


def test_queue_sizes_past_the_devices_limits_are_refused(node):
    rank = Rank(node, "n0")
    for sizes in ({"depth": 1 << 30}, {"depth": 2**32 - 1}, {"max_sge": 1000}):
        refused = rank.refusal("create_queue", **sizes)
        assert refused.errno == errno.EINVAL and str(*sizes.values()) in refused.message
        assert rank.refusal("create_endpoint", **sizes).errno == errno.EINVAL
    assert node.objects("n0")["srqs"] == 0


def test_queues_share_a_cq_and_take_only_their_own_completions_with_them(cluster):
    sender, owner = Rank(cluster, "n0"), Rank(cluster, "n1")
    cq = owner.create_cq()
    doomed, kept = owner.create_queue(cq=cq), owner.create_queue(cq=cq)
    qpn = owner.create_rcv_qp()
    connect_by_hand(sender, owner, qpn)

    for queue in (doomed, kept):
        assert send_by_hand(sender, queue["srqn"]) == 0
    assert [(got["queue"], got["src_qp"], got["qp_num"]) for got in owner.receive(count=2)] == [
        (queue["queue"], queue["srqn"], qpn) for queue in (doomed, kept)]

    for number, queue in enumerate((doomed, kept, doomed, kept)):
        assert send_by_hand(sender, queue["srqn"], str(number)) == 0
    owner.create_endpoint(cq=cq)
    owner.destroy_queue(queue=doomed["queue"])
    assert owner.texts() == ["1", "3"]


def test_a_queue_whose_destroy_fails_stays_usable(cluster):
    sender, owner = Rank(cluster, "n0"), Rank(cluster, "n1", 1, timeout_ms=SHORT_TIMEOUT_MS)
    destination = sender.reach(owner)
    cluster.fault("stop-daemon", "n1", close_sockets=True)
    assert owner.refusal("destroy_queue").errno == errno.ETIMEDOUT
    sender.send(destination, "still here")
    assert owner.texts(1) == ["still here"]
    cluster.fault("start-daemon", "n1")
    owner.destroy_queue()
    assert cluster.objects("n1")["srqs"] == 0


def test_a_key_is_published_once_and_the_daemon_can_assign_it(node):
    first, second = Rank(node, "n0", 5), Rank(node, "n0")
    second.create_queue()
    assert second.refusal("publish", rank=5).errno == errno.EEXIST
    assert second.refusal("publish", rank=5, index=1, data="x" * 257).errno == errno.EINVAL
    address = second.publish(rank=5, index=1, data="x" * 256)
    assert second.refusal("publish", rank=6).errno == errno.EINVAL
    assert first.describe(destination=first.reach(address))["data"] == "x" * 256

    assigned = set()
    for rank in (first, second):
        rank.create_queue()
        assigned.add(rank.publish()[1])
    assert len(assigned) == 2 and min(assigned) >= 2**31


@pytest.mark.parametrize("link", ["ib", "roce"])
def test_a_qp_connected_by_hand_carries_data_in_rtr(start_cluster, link):
    cluster = start_cluster(2, link=link)
    sender, owner = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    qpn = owner.create_rcv_qp()
    assert 0 < qpn < 1 << 24
    assert owner.query_rcv_qp(qpn=qpn)["qp_state"] == v.RESET
    connect_by_hand(sender, owner, qpn)
    assert send_by_hand(sender, owner.srqn) == 0
    assert owner.texts(1) == ["hello"]
    assert owner.query_rcv_qp(qpn=qpn)["qp_state"] == v.RTR


def test_modify_needs_exactly_the_masks_of_the_state_table(node):
    rank = Rank(node, "n0")
    port, qpn = rank.port(), rank.create_rcv_qp()
    init, rtr = v.to_init(port), v.to_rtr(port, port, 77)
    assert rank.refusal("modify_rcv_qp", qpn=qpn, **rtr).errno == errno.EINVAL
    for step, state in ((init, v.RESET), (rtr, v.INIT)):
        lacking = [step["mask"] & ~(1 << bit) for bit in range(21) if step["mask"] >> bit & 1]
        for mask in [*lacking, step["mask"] | v.SQ_PSN, 1 << 30]:
            refused = rank.refusal("modify_rcv_qp", qpn=qpn, attr=step["attr"], mask=mask)
            assert refused.errno == errno.EINVAL, hex(mask)
        assert rank.query_rcv_qp(qpn=qpn)["qp_state"] == state
        rank.modify_rcv_qp(qpn=qpn, **step)


def test_a_bad_mask_is_named(node):
    rank = Rank(node, "n0")
    qpn, init = rank.create_rcv_qp(), v.to_init(rank.port())
    refused = rank.refusal("modify_rcv_qp", qpn=qpn, attr=init["attr"], mask=v.STATE | v.PORT)
    assert refused.errno == errno.EINVAL
    assert "mask" in refused.message and "INIT" in refused.message


def test_query_gives_every_attribute_that_another_client_set(node):
    owner, other = Rank(node, "n0"), Rank(node, "n0")
    port, qpn = owner.port(), owner.create_rcv_qp()
    init, rtr = v.to_init(port), v.to_rtr(port, port, 77)
    rtr["mask"] |= v.ALT_PATH
    rtr["attr"]["ah_attr"].update(sl=3, is_global=1, dgid=port["gid"], hop_limit=9, flow_label=5,
                                  traffic_class=32, static_rate=2)
    rtr["attr"].update(alt_ah_attr={"dlid": 42, "sl": 4, "port_num": port["port_num"]},
                       alt_port_num=port["port_num"], alt_timeout=11, alt_pkey_index=0)
    owner.modify_rcv_qp(qpn=qpn, **init)
    owner.modify_rcv_qp(qpn=qpn, **rtr)

    got = other.query_rcv_qp(qpn=qpn)
    for name, value in {**init["attr"], **rtr["attr"]}.items():
        assert value.items() <= got[name].items() if name.endswith("attr") else value == got[name]
    cap = {"max_send_wr": 1, "max_send_sge": 1, "max_recv_wr": 0, "max_recv_sge": 0,
           "max_inline_data": 0}
    assert got["cap"] == cap
    assert got["init"] == {"cap": cap, "qp_type": v.XRC_RECV, "qp_context": 0, "send_cq": 0,
                           "recv_cq": 0, "srq": 0}


def test_query_of_a_send_qp_gives_its_real_capacities(node):
    rank = Rank(node, "n0", 0)
    rank.create_endpoint(depth=31, max_sge=2)
    destination = rank.reach(rank, flags=0)
    assert rank.refusal("query_qp").errno == errno.ENOTCONN
    rank.connect(destination=destination)

    got = rank.query_qp(mask=v.STATE)
    assert got["qp_state"] == got["cached_state"] == v.RTS
    assert got["cap"] == got["init"]["cap"]
    assert got["cap"]["max_send_wr"] >= 31 and got["cap"]["max_send_sge"] >= 2
    assert got["cap"]["max_recv_wr"] == got["cap"]["max_recv_sge"] == 0
    assert (got["init"]["qp_type"], got["init"]["send_cq"]) == (v.XRC_SEND, got["endpoint_cq"])
    assert rank.query_qp(mask=v.PATH_MTU)["cached_state"] == v.UNKNOWN


def test_only_a_receive_qp_of_this_domain_can_be_named(node):
    rank, stranger = Rank(node, "n0"), Rank(node, "n0", domain="another job")
    init = v.to_init(rank.port())
    for qpn in (v.NO_SUCH_NUMBER, 1 << 24, rank.create_raw_qp(), rank.create_raw_qp(rc=True),
                stranger.create_rcv_qp()):
        for verb in ("reg_rcv_qp", "unreg_rcv_qp", "query_rcv_qp", "modify_rcv_qp"):
            assert rank.refusal(verb, qpn=qpn, **init).errno == errno.EINVAL, (verb, qpn)
    assert stranger.query_rcv_qp(qpn=qpn)["qp_state"] == v.RESET


def test_the_last_unregister_destroys_the_qp(node):
    creator, other = Rank(node, "n0"), Rank(node, "n0")
    qpn = creator.create_rcv_qp()
    assert other.refusal("unreg_rcv_qp", qpn=qpn).errno == errno.EINVAL
    other.reg_rcv_qp(qpn=qpn)
    other.reg_rcv_qp(qpn=qpn)

    creator.unreg_rcv_qp(qpn=qpn)
    assert creator.refusal("unreg_rcv_qp", qpn=qpn).errno == errno.EINVAL
    assert node.objects("n0")["recv_qps"] == 1
    other.unreg_rcv_qp(qpn=qpn)
    assert node.objects("n0")["recv_qps"] == 0
    assert other.refusal("reg_rcv_qp", qpn=qpn).errno == errno.EINVAL


@pytest.mark.parametrize("end", ["kill", "exit", "close"])
def test_a_receive_qp_lives_exactly_as_long_as_it_has_a_registration(cluster, end):
    sender, bystander = Rank(cluster, "n0"), Rank(cluster, "n1", 2)
    creator, holder = Rank(cluster, "n1"), Rank(cluster, "n1")
    qpn = creator.create_rcv_qp()
    creator.create_rcv_qp()  # Its end shows that the daemon has seen the creator's.
    holder.reg_rcv_qp(qpn=qpn)
    connect_by_hand(sender, creator, qpn)

    getattr(creator, end)()
    cluster.wait_for_objects("n1", recv_qps=1)
    assert send_by_hand(sender, bystander.srqn) == 0
    assert bystander.texts(1) == ["hello"]

    getattr(holder, end)()
    cluster.wait_for_objects("n1", recv_qps=0, domains=1)


def test_an_event_of_a_receive_qp_reaches_every_registered_client(cluster):
    sender = Rank(cluster, "n0")
    creator, holder, asleep, unregistered = (Rank(cluster, "n1") for _ in range(4))
    qpn = creator.create_rcv_qp()
    holder.reg_rcv_qp(qpn=qpn)
    asleep.reg_rcv_qp(qpn=qpn)
    connect_by_hand(sender, creator, qpn)

    with stopped(asleep.pid):
        assert send_by_hand(sender, v.NO_SUCH_NUMBER) == v.WC_REM_INV_REQ_ERR
        events = [rank.event("receive qp", verbs_event=v.EVENT_QP_ACCESS_ERR)
                  for rank in (creator, holder)]
    events.append(asleep.event("receive qp", verbs_event=v.EVENT_QP_ACCESS_ERR))
    assert [event["qpn"] for event in events] == [qpn] * 3
    assert unregistered.query_rcv_qp(qpn=qpn)["qp_state"] == v.ERR
    assert unregistered.events() == []


@pytest.mark.parametrize("link", ["ib", "roce"])
def test_every_opcode_and_flag_can_be_posted(start_cluster, link):
    cluster = start_cluster(2, link=link)
    sender, target = Rank(cluster, "n0"), Rank(cluster, "n1", 1)
    window, destination = target.expose(), sender.reach(target)

    def request(**fields):
        completion = sender.request(destination, **window, **fields)
        assert (completion["verdict"], completion["destination"]) == ("delivered", destination)
        return completion

    for flag in (0, v.FENCE, v.SOLICITED, v.INLINE):
        request(text=f"flag {flag}", flags=v.SIGNALED | flag)
        assert target.texts(1) == [f"flag {flag}"]
    request(opcode="send_imm", text="sent", imm=7)
    request(opcode="write_imm", text="announced", offset=64, imm=8)
    assert [(got["text"], got["imm"]) for got in target.receive(count=2)] == [("sent", 7), ("", 8)]
    request(opcode="write", text="written", offset=128)
    assert (target.peek(offset=64), target.peek(offset=128)) == ("announced", "written")
    assert request(opcode="read", offset=128, length=5)["text"] == "writt"
    assert request(opcode="fetch_add", compare_add=5)["value"] == 0
    assert request(opcode="compare_swap", compare_add=5, swap=9)["value"] == 5
    assert request(opcode="compare_swap", compare_add=5, swap=1)["value"] == 9

    sender.post(requests=[{"text": "unsignalled", "flags": 0}] * 3)
    assert sender.flush() and sender.poll() == []
    assert target.texts() == ["unsignalled"] * 3


def test_a_null_argument_gives_einval(node):
    rank = Rank(node, "n0", 0)
    rank.reach(rank)
    codes = rank.pass_nulls()
    assert len(codes) > 30 and codes == dict.fromkeys(codes, errno.EINVAL)

"""The constants of <infiniband/verbs.h>, and QPs connected without the library's help."""

RESET, INIT, RTR, RTS, _, _, ERR, UNKNOWN = range(8)
(STATE, _, _, ACCESS_FLAGS, PKEY_INDEX, PORT, _, AV, PATH_MTU, TIMEOUT, RETRY_CNT, RNR_RETRY,
 RQ_PSN, MAX_QP_RD_ATOMIC, ALT_PATH, MIN_RNR_TIMER, SQ_PSN, MAX_DEST_RD_ATOMIC, _, _,
 DEST_QPN) = (1 << bit for bit in range(21))
INIT_MASK = STATE | PKEY_INDEX | PORT | ACCESS_FLAGS
RTR_MASK = STATE | AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER
RTS_MASK = STATE | TIMEOUT | SQ_PSN | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC

FENCE, SIGNALED, SOLICITED, INLINE = 1, 2, 4, 8
XRC_SEND, XRC_RECV = 9, 10
MTU_1024 = 3
WC_LOC_LEN_ERR, WC_FLUSH_ERR, WC_REM_INV_REQ_ERR, WC_REM_ACCESS_ERR, WC_RETRY_EXC_ERR = (
    1, 5, 9, 10, 12)
EVENT_QP_ACCESS_ERR, EVENT_PORT_ERR, EVENT_SRQ_LIMIT_REACHED = 3, 10, 15

PSN = 0x123456
NO_SUCH_NUMBER = 0xfffff0


def to_init(port):
    return {"mask": INIT_MASK, "attr": {"qp_state": INIT, "port_num": port["port_num"],
                                        "pkey_index": port["pkey_index"], "qp_access_flags": 14}}


def path(port, remote):
    route = {"port_num": port["port_num"], "dlid": remote["lid"]}
    if port["roce"]:
        route.update(is_global=1, dgid=remote["gid"], sgid_index=port["gid_index"], hop_limit=64)
    return route


def to_rtr(port, remote, remote_qpn):
    return {"mask": RTR_MASK, "attr": {
        "qp_state": RTR, "ah_attr": path(port, remote), "path_mtu": MTU_1024, "rq_psn": PSN,
        "dest_qp_num": remote_qpn, "max_dest_rd_atomic": 2, "min_rnr_timer": 12}}


def connect_by_hand(sender, owner, qpn):
    """Connects a new raw QP of `sender` to the receive QP `qpn`, which `owner` moves to RTR."""
    near, far, send_qpn = sender.port(), owner.port(), sender.create_raw_qp()
    owner.modify_rcv_qp(qpn=qpn, **to_init(far))
    owner.modify_rcv_qp(qpn=qpn, **to_rtr(far, near, send_qpn))
    sender.modify_raw_qp(**to_init(near))
    sender.modify_raw_qp(**to_rtr(near, far, qpn))
    sender.modify_raw_qp(mask=RTS_MASK, attr={"qp_state": RTS, "timeout": 14, "sq_psn": PSN,
                                              "retry_cnt": 7, "rnr_retry": 7, "max_rd_atomic": 2})


def send_by_hand(sender, srqn, text="hello"):
    """Gives the status of the completion."""
    sender.post(raw=True, requests=[{"srqn": srqn, "text": text}])
    return sender.poll(raw=True, count=1)[0]["status"]

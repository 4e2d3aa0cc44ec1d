// Making, refusing and ending connections.

#include <gtest/gtest.h>
#include <rdma/rdma_verbs.h>

#include <thread>

#include "tests/conformance/child.h"
#include "tests/conformance/cm_rig.h"

namespace conformance {
namespace {

// InfiniBand's reasons for a rejection.
constexpr int kNoListener = 8, kStale = 10, kByProgram = 28;

std::string Padded(std::string data, size_t size) { return data.append(size - data.size(), '\0'); }

class Exchange : public testing::Test {
 protected:
  rdma_cm_id* Caller(rdma_port_space space = RDMA_PS_TCP) {
    listener_ = server_.Listen(OwnIp(), space);
    return client_.Reach(OwnIp(), PortOf(listener_), space);
  }

  static int Connect(rdma_cm_id* id, rdma_conn_param offer = Offer()) {
    return Errno(rdma_connect(id, &offer));
  }
  static int Accept(rdma_cm_id* id, rdma_conn_param offer = Offer()) {
    return Errno(rdma_accept(id, &offer));
  }
  CmEvent Request() { return server_.Expect(RDMA_CM_EVENT_CONNECT_REQUEST); }

  Side server_;
  Side client_;
  rdma_cm_id* listener_;
};

TEST_F(Exchange, ARequestShowsTheCallersOfferFromTheOtherSide) {
  rdma_cm_id* caller = WithQp(Caller());
  EXPECT_EQ(StateOf(caller->qp), IBV_QPS_INIT);
  ASSERT_EQ(Connect(caller, {"hello", 5, 2, 3, 1, 15, 6}), 0);
  const CmEvent request = Request();
  EXPECT_EQ(request.listen_id, listener_);
  EXPECT_EQ(request.id->context, listener_->context);
  EXPECT_EQ(request.id->verbs, listener_->verbs);
  EXPECT_EQ(request.id->route.num_paths, 1);
  EXPECT_EQ(PortOf(request.id), PortOf(listener_));
  EXPECT_EQ(rdma_get_dst_port(request.id), rdma_get_src_port(caller));
  EXPECT_EQ(request.data, Padded("hello", 56));
  const rdma_conn_param& offer = request.param.conn;
  EXPECT_EQ(offer.qp_num, caller->qp->qp_num);
  EXPECT_EQ(offer.responder_resources, 3);
  EXPECT_EQ(offer.initiator_depth, 2);
  EXPECT_EQ(offer.flow_control, 1);
  EXPECT_EQ(offer.retry_count, 7);
  EXPECT_EQ(offer.rnr_retry_count, 6);
}

TEST_F(Exchange, TheCalleeIsEstablishedOnlyOnceTheCallerHasReadTheReply) {
  rdma_cm_id* caller = WithQp(Caller());
  ASSERT_EQ(Connect(caller), 0);
  rdma_cm_id* callee = WithQp(Request().id);
  ASSERT_EQ(Accept(callee, Offer("welcome")), 0);
  EXPECT_EQ(StateOf(callee->qp), IBV_QPS_RTS);
  EXPECT_TRUE(server_.Quiet());
  EXPECT_EQ(StateOf(caller->qp), IBV_QPS_INIT);
  EXPECT_EQ(client_.Expect(RDMA_CM_EVENT_ESTABLISHED).data, Padded("welcome", 196));
  EXPECT_EQ(StateOf(caller->qp), IBV_QPS_RTS);
  EXPECT_EQ(server_.Expect(RDMA_CM_EVENT_ESTABLISHED).data, "");
}

TEST_F(Exchange, EachQpGetsWhatTheOtherEndOffered) {
  const Connection both(client_, server_, OwnIp(), {nullptr, 0, 2, 4, 0, 5, 6},
                        {nullptr, 0, 4, 0, 0, 0, 3});
  const ibv_qp_attr caller = Query(both.caller->qp), callee = Query(both.callee->qp);
  EXPECT_EQ(caller.dest_qp_num, both.callee->qp->qp_num);
  EXPECT_EQ(callee.dest_qp_num, both.caller->qp->qp_num);
  EXPECT_EQ(caller.sq_psn, callee.rq_psn);
  EXPECT_EQ(callee.sq_psn, caller.rq_psn);
  EXPECT_EQ(std::pair(+caller.retry_cnt, +callee.retry_cnt), std::pair(5, 5));
  EXPECT_EQ(std::pair(+caller.rnr_retry, +callee.rnr_retry), std::pair(3, 6));
  EXPECT_EQ(std::pair(+caller.max_rd_atomic, +callee.max_dest_rd_atomic), std::pair(4, 4));
  EXPECT_EQ(caller.min_rnr_timer, 0);
  // The callee has said that it will not read.
  EXPECT_EQ(caller.qp_access_flags, IBV_ACCESS_REMOTE_WRITE);
  EXPECT_EQ(callee.qp_access_flags, kAllAccess & ~IBV_ACCESS_LOCAL_WRITE);
}

TEST_F(Exchange, DataCrossesInBothDirections) {
  const Connection both(client_, server_, OwnIp());
  for (const auto& [from, to] : {std::pair(both.caller, both.callee), {both.callee, both.caller}}) {
    uint64_t words[2] = {from->qp->qp_num, 0};
    ibv_mr* mr = Require(rdma_reg_msgs(from, words, sizeof(words)), "register");
    ASSERT_EQ(rdma_post_recv(to, nullptr, &words[1], 8, mr), 0);
    ASSERT_EQ(rdma_post_send(from, nullptr, &words[0], 8, mr, 0), 0);
    EXPECT_EQ(Next(from->send_cq).status, IBV_WC_SUCCESS);
    EXPECT_EQ(Next(to->recv_cq).status, IBV_WC_SUCCESS);
    EXPECT_EQ(words[1], words[0]);
    rdma_dereg_mr(mr);
  }
}

TEST_F(Exchange, PrivateDataAndDepthsHaveLimits) {
  EXPECT_EQ(Connect(WithQp(Caller()), Offer(std::string(57, 'x'))), EINVAL);
  EXPECT_EQ(Connect(WithQp(Caller()), {.initiator_depth = 254}), EINVAL);
  EXPECT_EQ(Errno(rdma_connect(Caller(), nullptr)), EINVAL);
  ASSERT_EQ(Connect(WithQp(Caller()), Offer(std::string(56, 'x'))), 0);
  rdma_cm_id* callee = WithQp(Request().id);
  EXPECT_EQ(Errno(rdma_reject(callee, std::string(149, 'x').data(), 149)), EINVAL);
  EXPECT_EQ(Accept(callee, Offer(std::string(197, 'x'))), EINVAL);
  EXPECT_EQ(StateOf(callee->qp), IBV_QPS_ERR);
  EXPECT_EQ(client_.Expect(RDMA_CM_EVENT_REJECTED).status, kByProgram);
}

TEST_F(Exchange, ARejectionCarriesDataAndFailsTheCallersQp) {
  rdma_cm_id* caller = WithQp(Caller());
  ASSERT_EQ(Connect(caller), 0);
  ASSERT_EQ(rdma_reject(Request().id, "busy", 4), 0);
  const CmEvent rejection = client_.Expect(RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(rejection.status, kByProgram);
  EXPECT_EQ(rejection.data, Padded("busy", 148));
  EXPECT_EQ(StateOf(caller->qp), IBV_QPS_ERR);
}

TEST_F(Exchange, APortWithoutAListenerRejects) {
  rdma_cm_id* caller = WithQp(Caller());
  server_.Destroy(listener_);
  ASSERT_EQ(Connect(caller), 0);
  EXPECT_EQ(client_.Expect(RDMA_CM_EVENT_REJECTED).status, kNoListener);
}

TEST_F(Exchange, AWildcardListenerGivesEachRequestItsDevice) {
  rdma_cm_id* caller = WithQp(client_.Reach(OwnIp(), PortOf(server_.Listen("0.0.0.0"))));
  ASSERT_EQ(Connect(caller), 0);
  EXPECT_EQ(Request().id->verbs, caller->verbs);
}

TEST_F(Exchange, DestroyingARequestOrItsListenerBeforeItIsReadRejectsIt) {
  ASSERT_EQ(Connect(WithQp(Caller())), 0);
  server_.Destroy(Request().id);
  EXPECT_EQ(client_.Expect(RDMA_CM_EVENT_REJECTED).status, kByProgram);

  ASSERT_EQ(Connect(WithQp(Caller())), 0);
  ASSERT_TRUE(Readable(server_.channel->fd, kDeadline));
  server_.Destroy(listener_);
  EXPECT_EQ(client_.Expect(RDMA_CM_EVENT_REJECTED).status, kByProgram);
  EXPECT_TRUE(server_.Quiet());
}

TEST_F(Exchange, ARequestPastTheBacklogGetsNoAnswer) {
  const uint16_t port = PortOf(server_.Listen(OwnIp(), RDMA_PS_TCP, /*backlog=*/1));
  rdma_cm_id* callers[] = {client_.Reach(OwnIp(), port), client_.Reach(OwnIp(), port)};
  for (rdma_cm_id* caller : callers) ASSERT_EQ(Connect(WithQp(caller)), 0);
  EXPECT_FALSE(Readable(client_.channel->fd, std::chrono::milliseconds(500)));
  Request();
  EXPECT_TRUE(server_.Quiet());
}

TEST_F(Exchange, ACallerThatGivesUpAfterTheReplyRejectsIt) {
  rdma_cm_id* caller = Caller();
  ASSERT_EQ(Connect(caller, Offer({}, 0x1234)), 0);
  ASSERT_EQ(Accept(Request().id, Offer({}, 0x5678)), 0);
  client_.Expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
  client_.Destroy(caller);
  EXPECT_EQ(server_.Expect(RDMA_CM_EVENT_REJECTED).status, kByProgram);
}

TEST_F(Exchange, AProgramWithItsOwnQpsAsksForAttributesAndEstablishes) {
  const auto ask = [](rdma_cm_id* id, ibv_qp_state state, int expected_mask) {
    ibv_qp_attr attr = {.qp_state = state};
    int mask = 0;
    EXPECT_EQ(Errno(rdma_init_qp_attr(id, &attr, &mask)), expected_mask != 0 ? 0 : EINVAL);
    EXPECT_EQ(mask, expected_mask);
    return attr;
  };
  rdma_cm_id* caller = Caller();
  EXPECT_EQ(ask(caller, IBV_QPS_INIT, kToInit).qp_access_flags, 0U);
  ASSERT_EQ(Connect(caller, Offer({}, 0x1234)), 0);
  ask(caller, IBV_QPS_RTR, 0);
  rdma_cm_id* callee = Request().id;
  const ibv_qp_attr receiver = ask(callee, IBV_QPS_RTR, kToRtr);
  EXPECT_EQ(receiver.dest_qp_num, 0x1234U);
  ASSERT_EQ(Accept(callee, Offer({}, 0x5678)), 0);
  EXPECT_EQ(client_.Expect(RDMA_CM_EVENT_CONNECT_RESPONSE).param.conn.qp_num, 0x5678U);
  EXPECT_EQ(ask(caller, IBV_QPS_RTS, kToRts).sq_psn, receiver.rq_psn & 0xffffff);
  EXPECT_TRUE(server_.Quiet());
  ASSERT_EQ(rdma_establish(caller), 0);
  server_.Expect(RDMA_CM_EVENT_ESTABLISHED);
}

TEST_F(Exchange, NotifyEstablishesWithoutTheCallersConfirmation) {
  ASSERT_EQ(Connect(WithQp(Caller())), 0);
  rdma_cm_id* callee = WithQp(Request().id);
  ASSERT_EQ(Accept(callee), 0);
  ASSERT_EQ(rdma_notify(callee, IBV_EVENT_COMM_EST), 0);
  server_.Expect(RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_EQ(Errno(rdma_notify(callee, IBV_EVENT_COMM_EST)), EISCONN);
}

TEST_F(Exchange, OfferingAConnectedQpAgainIsStaleAndEndsItsConnection) {
  const Connection first(client_, server_, OwnIp());
  Side second;
  rdma_cm_id* id = second.Reach(OwnIp(), PortOf(first.callee));
  ASSERT_EQ(Connect(id, Offer({}, first.caller->qp->qp_num)), 0);
  EXPECT_EQ(second.Expect(RDMA_CM_EVENT_REJECTED).status, kStale);
  client_.Expect(RDMA_CM_EVENT_DISCONNECTED);
}

TEST_F(Exchange, ADisconnectIsAnsweredOnlyWhenTheOtherEndDisconnectsToo) {
  const Connection both(client_, server_, OwnIp());
  ASSERT_EQ(rdma_disconnect(both.caller), 0);
  EXPECT_EQ(StateOf(both.caller->qp), IBV_QPS_ERR);
  server_.Expect(RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_EQ(StateOf(both.callee->qp), IBV_QPS_RTS);
  EXPECT_TRUE(client_.Quiet());
  ASSERT_EQ(rdma_disconnect(both.callee), 0);
  EXPECT_EQ(client_.Expect(RDMA_CM_EVENT_DISCONNECTED).status, 0);
  client_.Expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
  server_.Expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

TEST_F(Exchange, DestroyingAnIdDisconnectsIt) {
  const Connection both(client_, server_, OwnIp());
  server_.Destroy(both.callee);
  client_.Expect(RDMA_CM_EVENT_DISCONNECTED);
}

// Without a QP, the child needs nothing of the context that it has inherited.
TEST_F(Exchange, APeersDeathDisconnects) {
  const uint16_t port = PortOf(server_.Listen(OwnIp()));
  Child child([port](const Line&) {
    Side side;
    rdma_cm_id* id = side.Reach(OwnIp(), port);
    Require(Connect(id, Offer({}, 0x1234)) == 0, "rdma_connect");
    side.Expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
    Require(rdma_establish(id) == 0, "rdma_establish");
    Idle();
  });
  ASSERT_EQ(Accept(Request().id, Offer({}, 0x5678)), 0);
  server_.Expect(RDMA_CM_EVENT_ESTABLISHED);
  child.Kill();
  server_.Expect(RDMA_CM_EVENT_DISCONNECTED);
}

TEST_F(Exchange, InTheUdpPortSpaceOnlyTheCallerLearnsOfTheAnswer) {
  EXPECT_EQ(Connect(Caller(RDMA_PS_UDP), Offer(std::string(181, 'x'))), EINVAL);
  ASSERT_EQ(Connect(Caller(RDMA_PS_UDP), Offer("who")), 0);
  const CmEvent request = Request();
  EXPECT_EQ(request.data, Padded("who", 180));
  ASSERT_EQ(Accept(request.id, Offer("me", 0x5678)), 0);
  const CmEvent answer = client_.Expect(RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_EQ(answer.data, Padded("me", 136));
  EXPECT_EQ(answer.param.ud.qp_num, 0x5678U);
  EXPECT_EQ(answer.param.ud.qkey, RDMA_UDP_QKEY);
  EXPECT_TRUE(server_.Quiet());
}

TEST_F(Exchange, InTheUdpPortSpaceARefusalIsUnreachable) {
  ASSERT_EQ(Connect(Caller(RDMA_PS_UDP)), 0);
  ASSERT_EQ(rdma_reject(Request().id, "no", 2), 0);
  const CmEvent refusal = client_.Expect(RDMA_CM_EVENT_UNREACHABLE);
  EXPECT_EQ(refusal.status, 2);
  EXPECT_EQ(refusal.data, Padded("no", 136));

  rdma_cm_id* caller = Caller(RDMA_PS_UDP);
  server_.Destroy(listener_);
  ASSERT_EQ(Connect(caller), 0);
  EXPECT_EQ(client_.Expect(RDMA_CM_EVENT_UNREACHABLE).status, 1);
}

// From rdma_create_ep, in RDMA_PS_IB. Port 0 makes a listener.
rdma_cm_id* Endpoint(ibv_qp_type type, uint16_t port) {
  const rdma_addrinfo hints = {
      .ai_flags = port == 0 ? RAI_PASSIVE : 0, .ai_qp_type = type, .ai_port_space = RDMA_PS_IB};
  ibv_qp_init_attr init = {.cap = {4, 4, 1, 1, 0}};
  rdma_addrinfo* info;
  rdma_cm_id* id;
  Require(rdma_getaddrinfo(OwnIp(), std::to_string(port).c_str(), &hints, &info) == 0 &&
              rdma_create_ep(&id, info, nullptr, &init) == 0 &&
              (port != 0 || rdma_listen(id, 0) == 0),
          "make an endpoint");
  rdma_freeaddrinfo(info);
  return id;
}

void ConnectEndpoints(ibv_qp_type from, ibv_qp_type to) {
  rdma_cm_id* listener = Endpoint(to, 0);
  rdma_cm_id* caller = Endpoint(from, PortOf(listener));
  rdma_cm_id* callee = nullptr;
  std::jthread server([&] {
    ASSERT_EQ(rdma_get_request(listener, &callee), 0);
    EXPECT_EQ(rdma_accept(callee, nullptr), 0);
  });
  EXPECT_EQ(rdma_connect(caller, nullptr), 0);
  server.join();
  ASSERT_NE(callee, nullptr);
  EXPECT_EQ(callee->qp->qp_type, to);
  EXPECT_EQ(Query(caller->qp).dest_qp_num, callee->qp->qp_num);
  EXPECT_EQ(StateOf(caller->qp), IBV_QPS_RTS);
  for (rdma_cm_id* id : {caller, callee, listener}) rdma_destroy_ep(id);
}

TEST(Endpoints, ConnectWithoutChannels) { ConnectEndpoints(IBV_QPT_RC, IBV_QPT_RC); }

TEST(Endpoints, ConnectAnXrcSenderToAReceiver) {
  ConnectEndpoints(IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV);
}

TEST(Endpoints, AListenerRejectsAnotherTypeOfQp) {
  rdma_cm_id* listener = Endpoint(IBV_QPT_XRC_RECV, 0);
  rdma_cm_id* caller = Endpoint(IBV_QPT_RC, PortOf(listener));
  EXPECT_EQ(Errno(rdma_connect(caller, nullptr)), ECONNREFUSED);
  EXPECT_EQ(caller->event->status, kByProgram);
  for (rdma_cm_id* id : {caller, listener}) rdma_destroy_ep(id);
}

}  // namespace
}  // namespace conformance

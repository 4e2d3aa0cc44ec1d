// librdmacm's connections between nodes: faults and costs.

#include "tests/conformance/cm_rig.h"
#include "tests/conformance/fabric/fixture.h"

namespace conformance {
namespace {

class Connections : public Fabric {
 protected:
  static constexpr char kServerIp[] = "10.0.0.2";

  // The client is on n0, and the server on n1.
  void Start() {
    Enter(0);
    client_.emplace();
    Enter(1);
    server_.emplace();
  }

  std::optional<Side> client_, server_;
};

TEST_F(Connections, NodesHaveTheirOwnPorts) {
  Start();
  const uint16_t port = PortOf(server_->Listen("0.0.0.0"));
  EXPECT_EQ(rdma_bind_addr(client_->NewId(), Socket("0.0.0.0", port).get()), 0);
  EXPECT_EQ(Errno(rdma_bind_addr(client_->NewId(), Socket(kServerIp, 0).get())), EADDRNOTAVAIL);
}

TEST_F(Connections, BothQpsGetTheSmallerMtu) {
  spec_.nodes[0].mtu = 1024;
  Start();
  const Connection both(*client_, *server_, kServerIp);
  EXPECT_EQ(Query(both.caller->qp).path_mtu, IBV_MTU_1024);
  EXPECT_EQ(Query(both.callee->qp).path_mtu, IBV_MTU_1024);
}

TEST_F(Connections, EachOfAnEndsFourTransitionsCostsAModify) {
  spec_.costs.modify = std::chrono::milliseconds(20);
  Start();
  const auto start = std::chrono::steady_clock::now();
  const Connection both(*client_, *server_, kServerIp);
  EXPECT_GE(std::chrono::steady_clock::now() - start, 2 * 4 * spec_.costs.modify);
}

TEST_F(Connections, ARequestThatIsLostIsSentAgain) {
  Start();
  rdma_cm_id* caller = WithQp(client_->Reach(kServerIp, PortOf(server_->Listen(kServerIp))));
  control().SetCut("n1", 0, true);
  ASSERT_EQ(rdma_connect(caller, nullptr), 0);
  control().SetCut("n1", 0, false);
  EXPECT_TRUE(server_->Quiet());
  server_->Expect(RDMA_CM_EVENT_CONNECT_REQUEST);
}

TEST_F(Connections, SlowlyARequestThatIsAlwaysLostEndsAsUnreachable) {
  Start();
  rdma_cm_id* caller = WithQp(client_->Reach(kServerIp, PortOf(server_->Listen(kServerIp))));
  control().SetCut("n1", 0, true);
  ASSERT_EQ(rdma_connect(caller, nullptr), 0);
  EXPECT_FALSE(Readable(client_->channel->fd, std::chrono::seconds(90)));
  EXPECT_EQ(client_->Expect(RDMA_CM_EVENT_UNREACHABLE).status, -ETIMEDOUT);
}

TEST_F(Connections, NobodyHearsOfAnEndBehindACut) {
  Start();
  const Connection both(*client_, *server_, kServerIp);
  control().SetCut("n1", 0, true);
  client_->Destroy(both.caller);
  EXPECT_TRUE(server_->Quiet());
}

TEST_F(Connections, RemovingADeviceTellsItsIdsAndDisconnectsTheirPeers) {
  Start();
  const Connection both(*client_, *server_, kServerIp);
  control().SetPresent("n0", 0, false);
  EXPECT_EQ(client_->Expect(RDMA_CM_EVENT_DEVICE_REMOVAL).id, both.caller);
  EXPECT_EQ(server_->Expect(RDMA_CM_EVENT_DISCONNECTED).id, both.callee);
}

TEST_F(Connections, AQpThatCannotBeMadeReadyIsAConnectError) {
  Start();
  rdma_cm_id* caller = WithQp(client_->Reach(kServerIp, PortOf(server_->Listen(kServerIp))));
  ASSERT_EQ(rdma_connect(caller, nullptr), 0);
  ASSERT_EQ(rdma_accept(WithQp(server_->Expect(RDMA_CM_EVENT_CONNECT_REQUEST).id), nullptr), 0);
  control().RefuseModify("n0", 0, true);
  EXPECT_NE(client_->Expect(RDMA_CM_EVENT_CONNECT_ERROR).status, 0);
}

TEST_F(Connections, AChannelKeepsMoreEventsThanItsSocketHolds) {
  constexpr uint32_t kCallers = 1000;
  Start();
  const uint16_t port = PortOf(server_->Listen(kServerIp));
  for (uint32_t qpn = 1; qpn <= kCallers; ++qpn) {
    rdma_conn_param offer = Offer({}, qpn);
    ASSERT_EQ(rdma_connect(client_->Reach(kServerIp, port), &offer), 0);
  }
  for (uint32_t qpn = 1; qpn <= kCallers; ++qpn) {
    ASSERT_EQ(server_->Expect(RDMA_CM_EVENT_CONNECT_REQUEST).param.conn.qp_num, qpn);
  }
}

}  // namespace
}  // namespace conformance

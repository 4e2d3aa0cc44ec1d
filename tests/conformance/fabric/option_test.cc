// What a fabric's description changes: devices, rails, MTUs, RoCE's GIDs, limits and costs.

#include <arpa/inet.h>
#include <sys/wait.h>

#include <future>

#include "tests/conformance/fabric/fixture.h"

namespace conformance {
namespace {

using std::chrono::milliseconds;
using std::chrono::steady_clock;

using Options = Fabric;

TEST_F(Options, ANodeWithoutADeviceListsNone) {
  spec_.nodes[0].has_device = false;
  Enter(0);
  int count = -1;
  ibv_free_device_list(Require(ibv_get_device_list(&count), "ibv_get_device_list"));
  EXPECT_EQ(count, 0);
}

TEST_F(Options, ADeviceWithoutXrcAnswersAsRxeDoes) {
  spec_.nodes[0].xrc = false;
  End& end = On(0);
  EXPECT_FALSE(end.HasXrc());
  EXPECT_EQ(ErrorOf(end.OpenDomain()), EOPNOTSUPP);
  ibv_qp_init_attr_ex request = end.QpRequest(kXrc);
  EXPECT_EQ(ErrorOf(ibv_create_qp_ex(end.context, &request)), EOPNOTSUPP);
  EXPECT_EQ(Link(end, On(1), IBV_QPT_RC).Connect().Run(kWrite), IBV_WC_SUCCESS);
}

TEST_F(Options, QpsRunOutBelowTheStatedLimitUntilOneIsFreed) {
  spec_.nodes[0].qp_limit = 2;
  const End& end = On(0);
  EXPECT_GT(end.Limits().max_qp, 2);
  ibv_qp_init_attr_ex request = end.QpRequest(kXrc);
  end.NewReceiveQp(end.OpenDomain());
  ibv_qp* second = end.NewQp(request);
  EXPECT_EQ(ErrorOf(ibv_create_qp_ex(end.context, &request)), ENOMEM);
  ASSERT_EQ(ibv_destroy_qp(second), 0);
  EXPECT_EQ(ErrorOf(ibv_create_qp_ex(end.context, &request)), 0);
}

TEST_F(Options, RailsReachOnlyThemselvesAndShareNoDomain) {
  spec_.rails = 2;
  EXPECT_EQ(Link(On(0, 1), On(1, 1), kXrc).Connect().Run(kWrite), IBV_WC_SUCCESS);
  EXPECT_EQ(Link(On(0, 0), On(1, 1), kXrc).Connect(Impatient).Run(kWrite), IBV_WC_RETRY_EXC_ERR);

  const int file = open("/", O_RDONLY);
  ASSERT_EQ(ErrorOf(On(0, 0).OpenDomain(file)), 0);
  EXPECT_EQ(ErrorOf(On(0, 1).OpenDomain(file, 0)), EAGAIN);
  EXPECT_EQ(ErrorOf(On(1, 0).OpenDomain(file, 0)), EAGAIN);
  close(file);
}

TEST_F(Options, APathMtuAboveAPortsLosesOnlyLongMessages) {
  spec_.nodes[1].mtu = 512;
  Link link(On(0), On(1), kXrc);
  EXPECT_EQ(link.to.Port().active_mtu, IBV_MTU_512);
  link.Connect(Impatient);
  EXPECT_EQ(link.Run({.opcode = IBV_WR_RDMA_WRITE, .length = 512}), IBV_WC_SUCCESS);
  EXPECT_EQ(link.Run({.opcode = IBV_WR_RDMA_WRITE, .length = 513}), IBV_WC_RETRY_EXC_ERR);
}

TEST_F(Options, EndsThatDisagreeOnThePathMtuFailOnlyOnLongMessages) {
  Link link(On(0), On(1), kXrc);
  link.Connect({}, [](ibv_qp_attr& attr) { attr.path_mtu = IBV_MTU_256; });
  EXPECT_EQ(link.Run({.opcode = IBV_WR_RDMA_WRITE, .length = 256}), IBV_WC_SUCCESS);
  EXPECT_EQ(link.Run({.opcode = IBV_WR_RDMA_WRITE, .length = 257}), IBV_WC_REM_INV_REQ_ERR);
}

TEST_F(Options, PartitionsMustMatch) {
  const auto second = [](ibv_qp_attr& attr) { attr.pkey_index = 1; };
  EXPECT_EQ(Link(On(0), On(1), kXrc).Connect(second, second).Run(kWrite), IBV_WC_SUCCESS);
  EXPECT_EQ(Link(On(0), On(1), kXrc).Connect(Impatient, second).Run(kWrite), IBV_WC_RETRY_EXC_ERR);
}

TEST_F(Options, ANodeHolds64000ReceiveQps) {
  End &a = On(0), &b = On(1);
  Link link(a, b, kXrc);
  for (int count = 1; count < 64'000; ++count) link.receiver = b.NewReceiveQp(link.domain);
  EXPECT_EQ(control().Counts("n1").recv_qps, 64'000U);
  EXPECT_EQ(link.Connect().Run(kWrite), IBV_WC_SUCCESS);
  b.Close();
  EXPECT_EQ(control().Counts("n1").recv_qps, 0U);
}

class Roce : public Fabric {
 protected:
  Roce() { spec_.link = softhca::Link::kRoce; }

  int ErrorAtRtr(const Adjust& adjust) {
    const Link link(On(0), On(1), kXrc);
    ibv_qp_attr attr = Attributes(link.to.Address(), link.receiver->qp_num);
    Raise(link.sender, IBV_QPS_INIT, attr);
    adjust(attr);
    return Move(link.sender, IBV_QPS_RTR, attr, kToRtr);
  }
};

TEST_F(Roce, EachAddressIsInTheTableAsV1AndV2) {
  ibv_gid_entry table[8];
  const ssize_t count = ibv_query_gid_table(On(1).context, table, std::size(table), 0);
  std::string listing;
  for (ssize_t i = 0; i < count; ++i) {
    char text[INET6_ADDRSTRLEN];
    listing += inet_ntop(AF_INET6, &table[i].gid, text, sizeof(text));
    listing += table[i].gid_type == IBV_GID_TYPE_ROCE_V2 ? " v2, " : " v1, ";
  }
  EXPECT_EQ(listing,
            "fe80::200:ff:fe00:2 v1, fe80::200:ff:fe00:2 v2, "
            "::ffff:10.0.0.2 v1, ::ffff:10.0.0.2 v2, ");
}

TEST_F(Roce, AWrongGidFailsTheMoveToRtr) {
  EXPECT_EQ(ErrorAtRtr([](ibv_qp_attr& attr) { attr.ah_attr.grh.dgid.raw[15] = 99; }), ETIMEDOUT);
  EXPECT_EQ(ErrorAtRtr([](ibv_qp_attr& attr) { attr.ah_attr.grh.sgid_index = 1; }), EINVAL);
  EXPECT_EQ(ErrorAtRtr([](ibv_qp_attr& attr) { attr.ah_attr.grh.sgid_index = 5; }), ENODATA);
}

TEST_F(Roce, V1AgainstV2ConnectsAndCarriesNothing) {
  Link link(On(0), On(1), kXrc);
  link.Connect(Impatient, [](ibv_qp_attr& attr) { attr.ah_attr.grh.sgid_index = 2; });
  EXPECT_EQ(link.Run(kWrite), IBV_WC_RETRY_EXC_ERR);
}

// These check only that a command takes at least its time, which no load can make false.
using Costs = Fabric;

TEST_F(Costs, ADeviceRunsOneCommandAtATime) {
  spec_.costs = {.create = milliseconds(4), .modify = milliseconds(2), .destroy = milliseconds(5)};
  const auto cycle = [](const End* end) {
    for (int i = 0; i < 5; ++i) {
      ibv_qp* qp = end->NewQp(end->QpRequest(kXrc));
      Raise(qp, IBV_QPS_INIT, Attributes({}, 0));
      ibv_destroy_qp(qp);
    }
  };
  const End *first = &On(0), *second = &On(0);
  const auto start = steady_clock::now();
  std::future<void> other = std::async(std::launch::async, cycle, first);
  cycle(second);
  other.get();
  EXPECT_GE(steady_clock::now() - start, 2 * 5 * milliseconds(4 + 2 + 5));
}

TEST_F(Costs, ClosingADevicePaysForItsQps) {
  End& end = On(0);
  for (int i = 0; i < 5; ++i) end.NewQp(end.QpRequest(kXrc));
  control().SetDestroyTime("n0", 0, milliseconds(20));
  const auto start = steady_clock::now();
  end.Close();
  EXPECT_GE(steady_clock::now() - start, 5 * milliseconds(20));
}

TEST_F(Costs, ASlowDestroyHoldsUpNoOtherRail) {
  spec_.rails = 2;
  control().SetDestroyTime("n0", 0, std::chrono::hours(1));
  Child slow([this](const Line& parent) {
    const End& end = On(0, 0);
    ibv_qp* qp = end.NewQp(end.QpRequest(kXrc));
    parent.Write(true);
    ibv_destroy_qp(qp);
  });
  slow.Read<bool>();
  WaitUntil([this] { return control().Counts("n0").send_qps == 0; }, "destroy");
  const Link link = Link(On(0, 1), On(1, 1), kXrc).Connect();
  EXPECT_EQ(link.Run(kWrite), IBV_WC_SUCCESS);
  EXPECT_EQ(ibv_destroy_qp(link.sender), 0);
  EXPECT_EQ(waitpid(slow.pid(), nullptr, WNOHANG), 0);
}

}  // namespace
}  // namespace conformance

// What verbs_core decides without a device. tests/verbs_core has the rest.
#include <gtest/gtest.h>

#include <cerrno>
#include <set>
#include <string>

#include "base/error.h"
#include "verbs_core/address.h"
#include "verbs_core/path.h"
#include "verbs_core/port_choice.h"
#include "verbs_core/transitions.h"

namespace xrcm::verbs {
namespace {

Gid Address(const std::string& text) {
  return ParseSubnet(text + (text.find(':') == std::string::npos ? "/32" : "/128"))->base;
}

Port IbPort(uint16_t lid) {
  return {.device = "mlx5_0",
          .number = 2,
          .state = IBV_PORT_ACTIVE,
          .pkey_index = 1,
          .address = {.lid = lid,
                      .gid = Address("fe80::" + std::to_string(lid)),
                      .mtu = IBV_MTU_4096,
                      .max_rd_atomic = 16,
                      .max_dest_rd_atomic = 16}};
}

Port RocePort(const std::string& ip) {
  Port port = IbPort(0);
  port.gid_index = 3;
  port.address.link = LinkKind::kRoce;
  port.address.ip = port.address.gid = Address(ip);
  return port;
}

TEST(ErrorTest, NeverReadsAsSuccess) { EXPECT_EQ(SystemError(0, "open").code, EIO); }

TEST(SubnetTest, MatchesByBitsAndNotByBytes) {
  const Subnet subnet = *ParseSubnet("10.0.16.9/20");
  EXPECT_TRUE(subnet.Contains(Address("10.0.31.255")));
  EXPECT_FALSE(subnet.Contains(Address("10.0.32.0")));
  EXPECT_FALSE(subnet.Contains(Address("10.0.15.255")));
  EXPECT_FALSE(ParseSubnet("0.0.0.0/0")->Contains(Address("fd00::1")));
  EXPECT_TRUE(ParseSubnet("fd00::/8")->Contains(Address("fdff::1")));
}

TEST(SubnetTest, RefusesAnythingElse) {
  for (const char* text : {"", "/", "10.0.0.0", "10.0.0.0/", "10.0.0.0/33", "10.0.0/8", "::/129",
                           "10.0.0.0/-1", "10.0.0.0/8 ", "10.0.0.0/264", "eth0/8"}) {
    EXPECT_EQ(ParseSubnet(text).code(), EINVAL) << text;
  }
}

TEST(PortChoiceTest, RoceTakesTheV2GidOfTheAddress) {
  const std::vector<GidEntry> table = {{0, IBV_GID_TYPE_ROCE_V1, Address("fe80::1")},
                                       {1, IBV_GID_TYPE_ROCE_V2, Address("fe80::1")},
                                       {3, IBV_GID_TYPE_ROCE_V2, Address("fd00::1")},
                                       {4, IBV_GID_TYPE_ROCE_V1, Address("10.0.0.1")},
                                       {5, IBV_GID_TYPE_ROCE_V2, Address("10.0.0.1")},
                                       {9, IBV_GID_TYPE_ROCE_V2, Address("10.1.0.1")}};
  EXPECT_EQ(ChooseRoceGid(table, {})->index, 5);
  EXPECT_EQ(ChooseRoceGid(table, *ParseSubnet("10.1.0.0/16"))->index, 9);
  EXPECT_EQ(ChooseRoceGid(table, *ParseSubnet("fc00::/6"))->index, 3);
  EXPECT_EQ(ChooseRoceGid(table, *ParseSubnet("fe80::/64"))->index, 1);
  EXPECT_FALSE(ChooseRoceGid(table, *ParseSubnet("10.2.0.0/16")));
}

TEST(PortChoiceTest, PkeyPrefersFullMembership) {
  const std::vector<uint16_t> table = {0x7fff, 0x0002, 0x8002, 0x0000};
  EXPECT_EQ(ChoosePkeyIndex(table, 0x0002), 2);
  EXPECT_EQ(ChoosePkeyIndex(table, 0xffff), 0);
  EXPECT_FALSE(ChoosePkeyIndex(table, 0x8003));
  EXPECT_FALSE(ChoosePkeyIndex(table, 0x8000));
}

TEST(PortChoiceTest, IpoibAddressIsOfThePortAndPartition) {
  const Gid here = Address("fe80::1");
  const std::vector<IpoibAddress> all = {{Address("fe80::2"), 0xffff, Address("10.0.0.2")},
                                         {here, 0x8002, Address("10.2.0.1")},
                                         {here, 0x8003, Address("fe80::99")},
                                         {here, 0xffff, Address("fd00::1")},
                                         {here, 0xffff, Address("10.0.0.1")}};
  EXPECT_EQ(ChooseIpoibAddress(all, here, 0xffff, {}), Address("10.0.0.1"));
  EXPECT_EQ(ChooseIpoibAddress(all, here, 0x0002, {}), Address("10.2.0.1"));
  EXPECT_EQ(ChooseIpoibAddress(all, here, 0xffff, *ParseSubnet("fd00::/8")), Address("fd00::1"));
  EXPECT_FALSE(ChooseIpoibAddress(all, here, 0x8003, {}));
}

TEST(PathTest, InfiniBandGoesByLid) {
  const Path path = *DirectPath({.sl = 3}, IbPort(1), IbPort(7).address);
  EXPECT_EQ(path.ah_attr.dlid, 7);
  EXPECT_EQ(path.ah_attr.sl, 3);
  EXPECT_EQ(path.ah_attr.port_num, 2);
  EXPECT_EQ(path.pkey_index, 1);
  EXPECT_FALSE(path.ah_attr.is_global);
}

TEST(PathTest, InfiniBandAddsAGrhWhenEitherEndNeedsOne) {
  Port function = IbPort(7);
  function.address.needs_grh = true;
  EXPECT_TRUE(DirectPath({}, IbPort(1), function.address)->ah_attr.is_global);
  EXPECT_TRUE(DirectPath({}, function, IbPort(1).address)->ah_attr.is_global);
}

TEST(PathTest, RoceGoesByGid) {
  const Path path =
      *DirectPath({.traffic_class = 104}, RocePort("10.0.1.3"), RocePort("10.0.2.7").address);
  EXPECT_TRUE(path.ah_attr.is_global);
  EXPECT_EQ(path.ah_attr.grh.sgid_index, 3);
  EXPECT_EQ(path.ah_attr.grh.traffic_class, 104);
  EXPECT_GT(path.ah_attr.grh.hop_limit, 1);
  EXPECT_EQ(ToString(std::to_array(path.ah_attr.grh.dgid.raw)), "10.0.2.7");
}

TEST(PathTest, BothEndsAgreeOnTheSmallerMtuAndReadDepth) {
  Port small = IbPort(7);
  small.address.mtu = IBV_MTU_1024;
  small.address.max_dest_rd_atomic = 4;
  const Path out = *DirectPath({}, IbPort(1), small.address);
  const Path back = *DirectPath({}, small, IbPort(1).address);
  EXPECT_EQ(out.mtu, IBV_MTU_1024);
  EXPECT_EQ(back.mtu, IBV_MTU_1024);
  EXPECT_EQ(out.max_rd_atomic, 4);
  EXPECT_EQ(back.max_dest_rd_atomic, 4);
  EXPECT_EQ(back.max_rd_atomic, 16);
}

TEST(PathTest, RefusesPortsThatCannotTalkAndNamesBothGids) {
  EXPECT_EQ(DirectPath({}, RocePort("10.0.1.3"), RocePort("fd00::7").address).error(),
            (Error{ENETUNREACH,
                   "no path on mlx5_0/2 (GID 3, 10.0.1.3 -> fd00::7): one GID is IPv4 and the "
                   "other IPv6. Set the rail's gid_subnet"}));
  EXPECT_EQ(DirectPath({}, IbPort(1), RocePort("10.0.2.7").address).code(), ENETUNREACH);

  Port other = IbPort(7);
  other.address.pkey = 0x8002;
  EXPECT_EQ(DirectPath({}, IbPort(1), other.address).code(), ENETUNREACH);
  other.address.pkey = 0x7fff;
  EXPECT_TRUE(DirectPath({}, IbPort(1), other.address).ok());
  EXPECT_EQ(DirectPath({}, other, other.address).code(), ENETUNREACH);
}

TEST(PathTest, RefusesAnAddressThatNoPortHas) {
  EXPECT_EQ(DirectPath({}, IbPort(1), IbPort(0).address).code(), EINVAL);
  PortAddress no_mtu = IbPort(7).address;
  no_mtu.mtu = ibv_mtu{};
  EXPECT_EQ(DirectPath({}, IbPort(1), no_mtu).code(), EINVAL);
}

TEST(TransitionsTest, EachNamedStepFitsTheStateTable) {
  EXPECT_EQ(ExplainRefusal(IBV_QPT_XRC_SEND, IBV_QPS_RESET, SendQpToInit(1, 0)), "");
  EXPECT_EQ(ExplainRefusal(IBV_QPT_XRC_SEND, IBV_QPS_INIT, SendQpToRtr({}, {})), "");
  EXPECT_EQ(ExplainRefusal(IBV_QPT_XRC_SEND, IBV_QPS_RTR, SendQpToRts({}, {}, {})), "");
  EXPECT_EQ(ExplainRefusal(IBV_QPT_XRC_RECV, IBV_QPS_RESET, ReceiveQpToInit({})), "");
  EXPECT_EQ(ExplainRefusal(IBV_QPT_XRC_RECV, IBV_QPS_INIT, ReceiveQpToRtr({}, {}, {})), "");
}

TEST(TransitionsTest, ARefusalNamesTheBits) {
  EXPECT_EQ(ExplainRefusal(IBV_QPT_XRC_RECV, IBV_QPS_INIT, SendQpToRtr({}, {}).SqPsn(Psn{1})),
            "the mask lacks IBV_QP_MIN_RNR_TIMER, IBV_QP_MAX_DEST_RD_ATOMIC and must not have "
            "IBV_QP_SQ_PSN");
  EXPECT_EQ(ExplainRefusal(IBV_QPT_XRC_RECV, IBV_QPS_INIT, QpChange({}, INT32_MIN)),
            "the mask must not have bit 31");
  EXPECT_EQ(ExplainRefusal(IBV_QPT_XRC_RECV, IBV_QPS_RESET, ToError()),
            "a QP cannot go from RESET to ERR");
}

TEST(TransitionsTest, AtomicsAreAllowedOnlyWhereTheDeviceHasThem) {
  EXPECT_TRUE(ReceiveQpToInit({.atomics = true}).attr().qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC);
  EXPECT_FALSE(ReceiveQpToInit({}).attr().qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC);
}

TEST(TransitionsTest, PsnsVaryWithin24Bits) {
  std::set<Psn> seen;
  for (int i = 0; i < 100; ++i) seen.insert(RandomPsn());
  EXPECT_GT(seen.size(), 90u);
  EXPECT_LE(Value(*seen.rbegin()), kMaxNumber);
}

}  // namespace
}  // namespace xrcm::verbs

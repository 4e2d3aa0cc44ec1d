// What Control does to a fabric, and what it counts.

#include <gmock/gmock.h>

#include <bit>
#include <numeric>

#include "tests/conformance/fabric/fixture.h"

namespace conformance {
namespace {

using softhca::kAllRails;
using testing::ElementsAre;

class Faults : public OnEachLink {
 protected:
  End& a_ = On(0);
  End& b_ = On(1);
  Link link_{a_, b_, kXrc};
};

INSTANTIATE_TEST_SUITE_P(, Faults, kLinks, LinkName);

TEST_P(Faults, APortThatIsDownRaisesEventsAndDropsPackets) {
  link_.Connect(Impatient);
  control().SetPort("n1", kAllRails, false);
  EXPECT_EQ(b_.Port().state, IBV_PORT_DOWN);
  EXPECT_EQ(link_.Run(kWrite), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(StateOf(link_.receiver), IBV_QPS_RTR);

  control().SetPort("n1", kAllRails, true);
  EXPECT_THAT(PendingEvents(b_.context), ElementsAre(IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE));
  EXPECT_THAT(PendingEvents(a_.context), ElementsAre());
  EXPECT_EQ(Link(a_, b_, kXrc).Connect().Run(kWrite), IBV_WC_SUCCESS);
}

TEST_P(Faults, RetriesBridgeAShortCutWithoutTheProgramsHelp) {
  link_.Connect([](ibv_qp_attr& attr) { attr.timeout = 0; });
  control().SetCut("n1", kAllRails, true);
  a_.Word() = 7;
  link_.Post(kWrite);
  EXPECT_EQ(b_.Word(), 0U);
  EXPECT_EQ(b_.Port().state, IBV_PORT_ACTIVE);
  EXPECT_EQ(Link(b_, b_, kXrc).Connect().Run(kWrite), IBV_WC_SUCCESS);

  control().SetCut("n1", kAllRails, false);
  WaitUntil([&] { return b_.Word() == 7; }, "write");
  EXPECT_EQ(Next(a_.cq).status, IBV_WC_SUCCESS);
}

TEST_P(Faults, AChangedAddressStrandsTheOldPath) {
  ASSERT_EQ(link_.Connect(Impatient).Run(kWrite), IBV_WC_SUCCESS);
  control().ChangeAddress("n1", 0);
  EXPECT_EQ(NextEvent(b_.context).event_type, roce() ? IBV_EVENT_GID_CHANGE : IBV_EVENT_LID_CHANGE);
  EXPECT_EQ(link_.Run(kWrite), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(Link(a_, b_, kXrc).Connect().Run(kWrite), IBV_WC_SUCCESS);
}

TEST_P(Faults, CorruptionFlipsOneBitOfOnePayloadAndNotTheSendersCopy) {
  link_.Connect();
  const auto bits = [](const End& end) {
    return std::accumulate(&end.buffer[0], &end.buffer[20'000], 0,
                           [](int sum, uint8_t byte) { return sum + std::popcount(byte); });
  };
  for (const ibv_wr_opcode opcode : {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM}) {
    for (const uint32_t length : {8, 20'000}) {
      control().CorruptNext("n1");
      for (const int flipped : {1, 0}) {
        b_.PostReceive(link_.srq, 0, 0, length);
        ASSERT_EQ(link_.Run({.opcode = opcode, .length = length}), IBV_WC_SUCCESS);
        ASSERT_EQ(Next(b_.cq).status, IBV_WC_SUCCESS);
        EXPECT_EQ(bits(b_), flipped);
      }
    }
  }
  EXPECT_EQ(bits(a_), 0);
}

TEST_P(Faults, ASendWhoseAckIsLostArrivesOnceAndFails) {
  for (int i = 0; i < 2; ++i) b_.PostReceive(link_.srq);
  control().LoseNextAck("n1");
  EXPECT_EQ(link_.Connect(Impatient).Run(), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(Next(b_.cq).status, IBV_WC_SUCCESS);
  EXPECT_TRUE(Empty(b_.cq));
  EXPECT_EQ(Link(a_, b_, kXrc).Connect().Run(kWrite), IBV_WC_SUCCESS);
}

TEST_P(Faults, AnAtomicWhoseAckIsLostActsOnce) {
  control().LoseNextAck("n1");
  EXPECT_EQ(link_.Connect(Impatient).Run({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 3}),
            IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(b_.Word(), 3U);
}

TEST_P(Faults, ARebootDestroysWhatAnyoneHoldsAndReusesItsNumbers) {
  ASSERT_EQ(link_.Connect(Impatient).Run(kWrite), IBV_WC_SUCCESS);
  control().Reboot("n1");
  EXPECT_EQ(control().Counts("n1").recv_qps, 0U);
  EXPECT_EQ(NextEvent(b_.context).event_type, IBV_EVENT_DEVICE_FATAL);
  EXPECT_EQ(ErrorOf(ibv_alloc_pd(b_.context)), EIO);

  Link fresh(a_, On(1), kXrc);
  EXPECT_EQ(fresh.receiver->qp_num, link_.receiver->qp_num);
  EXPECT_EQ(fresh.remote.srqn, link_.remote.srqn);
  EXPECT_EQ(link_.Run(kWrite), IBV_WC_RETRY_EXC_ERR);
}

TEST_P(Faults, ARemovedDeviceIsSilentUntilItIsAddedAgain) {
  ASSERT_EQ(link_.Connect(Impatient).Run(kWrite), IBV_WC_SUCCESS);
  control().SetPresent("n1", kAllRails, false);
  EXPECT_EQ(link_.Run(kWrite), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(control().Counts("n1").contexts, 0U);
  EXPECT_THROW(On(1), std::runtime_error);

  control().SetPresent("n1", kAllRails, true);
  EXPECT_EQ(Link(a_, On(1), kXrc).Connect().Run(kWrite), IBV_WC_SUCCESS);
}

TEST_P(Faults, ARefusedModifyChangesNothing) {
  link_.Connect();
  control().RefuseModify("n1", kAllRails, true);
  EXPECT_EQ(Move(link_.receiver, IBV_QPS_ERR), EBUSY);
  EXPECT_EQ(link_.Run(kWrite), IBV_WC_SUCCESS);
  control().RefuseModify("n1", kAllRails, false);
  EXPECT_EQ(Move(link_.receiver, IBV_QPS_ERR), 0);
}

TEST_F(Fabric, CountsFollowObjectsAndPayload) {
  End &a = On(0), &b = On(1);
  Link link(a, b, kXrc), rc(a, b, IBV_QPT_RC);
  ASSERT_EQ(link.Connect().Run({.opcode = IBV_WR_RDMA_WRITE, .length = 100}), IBV_WC_SUCCESS);
  const auto counts = [this](const char* node) {
    const softhca::NodeCounts n = control().Counts(node);
    return std::vector{n.domains,  n.srqs, n.send_qps, n.recv_qps, n.rc_qps,
                       n.contexts, n.pds,  n.mrs,      n.cqs,      n.delivered_bytes};
  };
  EXPECT_THAT(counts("n0"), ElementsAre(0, 0, 1, 0, 1, 1, 1, 1, 1, 0));
  EXPECT_THAT(counts("n1"), ElementsAre(1, 2, 0, 1, 1, 1, 1, 1, 1, 100));
  EXPECT_THAT(control().Processes("n1"), ElementsAre(getpid()));
  b.Close();
  EXPECT_THAT(counts("n1"), ElementsAre(0, 0, 0, 0, 0, 0, 0, 0, 0, 100));
}

TEST_F(Fabric, BadNamesAndValuesAreNamed) {
  const auto refused = [](const char* text) {
    return testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(text));
  };
  EXPECT_THAT([this] { control().Counts("n2"); }, refused("no node 'n2'"));
  EXPECT_THAT([this] { control().SetPort("n0", 1, false); }, refused("no rail 1"));
  spec_.nodes[1].mtu = 1500;
  EXPECT_THAT([this] { softhca::RunBroker(spec_, socket(), [] {}); }, refused("n1's MTU is 1500"));
}

TEST_F(Fabric, VerbsFailAndDoNotHangOnceTheBrokerIsGone) {
  const End& end = On(0);
  broker_->Kill();
  EXPECT_EQ(ErrorOf(end.OpenDomain()), EIO);
  testing::internal::CaptureStderr();
  EXPECT_EQ(ibv_get_device_list(nullptr), nullptr);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::HasSubstr("cannot reach the broker"));
}

}  // namespace
}  // namespace conformance

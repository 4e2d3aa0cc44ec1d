// The handles of verbs_core on whatever device the process sees, an adapter too. DeviceTest needs
// only RC, and XrcTest needs XRC.
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/mman.h>

#include <chrono>
#include <string>

#include "base/fd.h"
#include "verbs_core/port.h"
#include "verbs_core/qp.h"

// A failure throws BadResult, and GoogleTest reports its message.
#define MUST(status) (status).value()

namespace xrcm::verbs {
namespace {

constexpr std::chrono::milliseconds kPatience = std::chrono::minutes(1);

bool Readable(int fd) {
  pollfd wanted{.fd = fd, .events = POLLIN};
  return poll(&wanted, 1, kPatience.count()) == 1;
}

ibv_wc NextCompletion(const Cq& cq) {
  ibv_wc completion{.status = IBV_WC_GENERAL_ERR};
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (ibv_poll_cq(cq.get(), 1, &completion) == 0 &&
         std::chrono::steady_clock::now() < deadline) {
  }
  return completion;
}

template <typename T>
testing::AssertionResult Fails(const Result<T>& result, int code, const std::string& words) {
  if (result.ok()) return testing::AssertionFailure() << "it succeeded";
  if (result.code() == code && result.error().message.find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << result.code() << " " << result.error().message;
}

class DeviceTest : public testing::Test {
 protected:
  const Port port_ = *ChoosePort({}, Transport::kRc);
  const Path loop_ = *DirectPath({}, port_, port_.address);
  Context context_ = *Context::Open(port_.device);
  Pd pd_ = *Pd::Create(context_);
  Cq cq_ = *Cq::Create(context_, 16);
};

TEST_F(DeviceTest, AnUnknownDeviceNamesThoseThatExist) {
  EXPECT_TRUE(Fails(Context::Open("absent0"), ENODEV, port_.device));
}

TEST_F(DeviceTest, TheChosenPortIsListed) { EXPECT_EQ(ListPorts()->front(), port_); }

TEST_F(DeviceTest, ReadingEventsDoesNotBlock) { EXPECT_FALSE(context_.NextEvent()->has_value()); }

TEST_F(DeviceTest, BorrowedObjectsOutliveTheirHandles) {
  MUST(Context::Borrow(context_.get())->Destroy());
  MUST(Pd::Borrow(pd_.get()).Destroy());
  MUST(Cq::Borrow(cq_.get()).Destroy());
  EXPECT_TRUE(RcQp::Create(context_, pd_, cq_, 1).ok());
}

TEST_F(DeviceTest, AFailedDestroyLeavesTheObjectUsable) {
  RcQp qp = *RcQp::Create(context_, pd_, cq_, 1);
  EXPECT_TRUE(Fails(cq_.Destroy(), EBUSY, "destroy CQ on " + port_.device));
  EXPECT_TRUE(Fails(pd_.Destroy(), EBUSY, "destroy protection domain"));
  EXPECT_TRUE(RcQp::Create(context_, pd_, cq_, 1).ok());
  MUST(qp.Destroy());
  MUST(cq_.Destroy());
  EXPECT_FALSE(cq_);
}

TEST_F(DeviceTest, SizesPastTheLimitsNameTheLimit) {
  const int limit = context_.limits().max_cqe;
  EXPECT_TRUE(Fails(Cq::Create(context_, limit + 1), EINVAL, "1 to " + std::to_string(limit)));
  EXPECT_TRUE(Fails(Cq::Create(context_, 0), EINVAL, "CQ depth 0"));
}

TEST_F(DeviceTest, ABadMaskIsExplained) {
  RcQp qp = *RcQp::Create(context_, pd_, cq_, 1);
  EXPECT_TRUE(Fails(qp.Modify(QpChange(IBV_QPS_INIT).PortNumber(port_.number).Access(0)), EINVAL,
                    "RESET->INIT: the mask lacks IBV_QP_PKEY_INDEX"));
  EXPECT_TRUE(
      Fails(qp.Modify(SendQpToRts(loop_, Psn{1}, {})), EINVAL, "cannot go from RESET to RTS"));
  EXPECT_EQ(*qp.State(), IBV_QPS_RESET);
}

TEST_F(DeviceTest, AnArmedCqWakesItsChannel) {
  const CompletionChannel channel = *CompletionChannel::Create(context_);
  const Cq cq = *Cq::Create(context_, 4, &channel);
  RcQp qp = *RcQp::Create(context_, pd_, cq, 1);
  MUST(qp.Modify(ReceiveQpToInit(port_)));
  MUST(qp.Modify(ReceiveQpToRtr(loop_, {qp.qpn(), Psn{5}}, {})));
  MUST(qp.Modify(SendQpToRts(loop_, Psn{5}, {})));
  MUST(cq.Arm());
  EXPECT_EQ(*channel.NextEvent(), nullptr);

  ibv_send_wr empty{.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED}, *refused;
  ASSERT_EQ(ibv_post_send(qp.get(), &empty, &refused), 0);
  ASSERT_TRUE(Readable(channel.fd()));
  EXPECT_EQ(*channel.NextEvent(), cq.get());
  EXPECT_EQ(NextCompletion(cq).status, IBV_WC_SUCCESS);
}

class XrcTest : public DeviceTest {
 protected:
  template <typename Receiver>
  SendQp Connect(Receiver& receiver) {
    SendQp sender = *SendQp::Create(context_, pd_, cq_, {.depth = 4, .user_context = this});
    const Psn psn = RandomPsn();
    MUST(receiver.Modify(ReceiveQpToInit(port_)));
    MUST(receiver.Modify(ReceiveQpToRtr(loop_, {sender.qpn(), psn}, {})));
    MUST(sender.Modify(SendQpToInit(port_.number, port_.pkey_index)));
    MUST(sender.Modify(SendQpToRtr(loop_, {receiver.qpn(), psn})));
    MUST(sender.Modify(SendQpToRts(loop_, psn, {})));
    return sender;
  }

  // Sends an empty message, and returns the sender's status.
  ibv_wc_status Send(const SendQp& sender, Srqn srqn) {
    ibv_recv_wr receive{}, *bad_receive;
    EXPECT_EQ(ibv_post_srq_recv(srq_.get(), &receive, &bad_receive), 0);
    ibv_send_wr send{.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad_send;
    send.qp_type.xrc.remote_srqn = Value(srqn);
    EXPECT_EQ(ibv_post_send(sender.get(), &send, &bad_send), 0);
    return NextCompletion(cq_).status;
  }

  const Fd file_{memfd_create("domain", MFD_CLOEXEC)};
  XrcDomain domain_ = *XrcDomain::Open(context_, file_.get());
  Cq receive_cq_ = *Cq::Create(context_, 16);
  XrcSrq srq_ = *XrcSrq::Create(context_, domain_, pd_, receive_cq_, {.depth = 8});
};

TEST_F(XrcTest, DomainsGiveTheErrnosOfOpen) {
  const Fd other(memfd_create("other", MFD_CLOEXEC));
  EXPECT_EQ(XrcDomain::Open(context_, other.get(), 0).code(), ENOENT);
  EXPECT_EQ(XrcDomain::Open(context_, file_.get(), O_CREAT | O_EXCL).code(), EEXIST);
  EXPECT_EQ(XrcDomain::Open(context_, file_.get(), O_RDWR).code(), EINVAL);
  EXPECT_EQ(XrcDomain::Open(context_, file_.get(), 0).code(), 0);
  EXPECT_EQ(domain_.Destroy().code(), EBUSY);
}

TEST_F(XrcTest, QueueSizesPastTheLimitsAreRefused) {
  const auto create = [&](SrqOptions options) {
    return XrcSrq::Create(context_, domain_, pd_, cq_, options);
  };
  EXPECT_TRUE(Fails(create({.depth = UINT32_MAX}), EINVAL, "queue depth"));
  EXPECT_TRUE(Fails(create({.depth = 1, .max_sge = 100000}), EINVAL, "max_sge"));
  EXPECT_TRUE(Fails(SendQp::Create(context_, pd_, cq_, {.depth = UINT32_MAX}), EINVAL, "depth"));
}

TEST_F(XrcTest, AReceiveQpInRtrDeliversToTheNamedSrq) {
  ReceiveQp receiver = *ReceiveQp::Create(domain_);
  const SendQp sender = Connect(receiver);
  EXPECT_EQ(*receiver.State(), IBV_QPS_RTR);
  ASSERT_EQ(Send(sender, srq_.srqn()), IBV_WC_SUCCESS);
  EXPECT_EQ(Qpn{NextCompletion(receive_cq_).qp_num}, receiver.qpn());
}

TEST_F(XrcTest, AReceiveQpIsQueriedAsReceiveOnly) {
  ReceiveQp receiver = *ReceiveQp::Create(domain_, this);
  const SendQp sender = Connect(receiver);
  const auto [attr, init] = *receiver.Query(0);
  EXPECT_EQ(Qpn{attr.dest_qp_num}, sender.qpn());
  EXPECT_EQ(attr.path_mtu, loop_.mtu);
  EXPECT_EQ(init.qp_type, IBV_QPT_XRC_RECV);
  EXPECT_FALSE(init.send_cq || init.recv_cq || init.srq || init.qp_context);
  for (const ibv_qp_cap& cap : {init.cap, attr.cap}) {
    EXPECT_EQ(cap.max_send_wr, 1u);
    EXPECT_EQ(cap.max_send_sge, 1u);
    EXPECT_EQ(cap.max_recv_wr + cap.max_recv_sge + cap.max_inline_data, 0u);
  }
}

TEST_F(XrcTest, ASendQpIsQueriedWithItsOwnCapacitiesAndRefreshesItsState) {
  ReceiveQp receiver = *ReceiveQp::Create(domain_);
  SendQp sender = Connect(receiver);
  ASSERT_NE(Send(sender, Srqn{kMaxNumber}), IBV_WC_SUCCESS);

  const auto [attr, init] = *sender.Query(IBV_QP_CAP);
  EXPECT_EQ(init.cap.max_send_wr, sender.capacities().max_send_wr);
  EXPECT_EQ(init.send_cq, cq_.get());
  EXPECT_EQ(init.qp_context, this);
  EXPECT_EQ(attr.qp_state, IBV_QPS_ERR);
  EXPECT_EQ(sender.get()->state, IBV_QPS_RTS);
  MUST(sender.Query(IBV_QP_STATE));
  EXPECT_EQ(sender.get()->state, IBV_QPS_ERR);
}

TEST_F(XrcTest, AnEventNamesItsReceiveQpAndIsLeftAloneByABorrower) {
  ReceiveQp receiver = *ReceiveQp::Create(domain_);
  const SendQp sender = Connect(receiver);
  ASSERT_NE(Send(sender, Srqn{kMaxNumber}), IBV_WC_SUCCESS);
  ASSERT_TRUE(Readable(context_.async_fd()));

  EXPECT_FALSE(Context::Borrow(context_.get())->NextEvent()->has_value());
  EXPECT_EQ(context_.NextEvent()->value().type, IBV_EVENT_COMM_EST);
  const AsyncEvent event = context_.NextEvent()->value();
  EXPECT_EQ(event.type, IBV_EVENT_QP_ACCESS_ERR);
  EXPECT_EQ(event.qpn, receiver.qpn());
  EXPECT_TRUE(event.receive_qp);
  MUST(receiver.Destroy());  // It would wait for an event that was not acknowledged.
}

TEST_F(XrcTest, OnlyAReceiveQpOfTheDomainCanBeOpened) {
  EXPECT_TRUE(*context_.CanAdopt());
  const XrcDomain other = *XrcDomain::CreatePrivate(context_);
  ReceiveQp foreign = *ReceiveQp::Create(other);
  EXPECT_EQ(OpenedReceiveQp::Open(domain_, foreign.qpn()).code(), EINVAL);
  EXPECT_EQ(OpenedReceiveQp::Open(domain_, Connect(foreign).qpn()).code(), EINVAL);
}

TEST_F(XrcTest, AnAbandonedQpLivesOnAParkedDescriptorAndThenWithItsAdopter) {
  Context creator = *Context::Open(port_.device);
  XrcDomain created_in = *XrcDomain::Open(creator, file_.get());
  ReceiveQp receiver = *ReceiveQp::Create(created_in);
  const Qpn qpn = receiver.qpn();
  const SendQp sender = Connect(receiver);
  Fd parked(dup(creator.cmd_fd()));
  receiver.Abandon();
  created_in.Abandon();
  MUST(creator.Destroy());
  EXPECT_EQ(Send(sender, srq_.srqn()), IBV_WC_SUCCESS);

  Context adopter = *Context::Open(port_.device);
  XrcDomain adopted_in = *XrcDomain::Open(adopter, file_.get(), 0);
  {
    OpenedReceiveQp opened = *OpenedReceiveQp::Open(adopted_in, qpn);
    parked.Reset();
    EXPECT_TRUE(Fails(opened.Modify(ToReset()), EOPNOTSUPP, "cannot go to RESET"));
    EXPECT_EQ(*opened.State(), IBV_QPS_RTR);
  }
  EXPECT_EQ(Send(sender, srq_.srqn()), IBV_WC_SUCCESS);

  adopted_in.Abandon();
  MUST(adopter.Destroy());
  EXPECT_EQ(OpenedReceiveQp::Open(domain_, qpn).code(), EINVAL);
}

}  // namespace
}  // namespace xrcm::verbs

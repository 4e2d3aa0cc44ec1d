// Requests that succeed: each opcode, the flags, and what completions say.

#include <algorithm>

#include "tests/conformance/verbs/fixtures.h"

namespace conformance {
namespace {

constexpr uint64_t kScrambler = 0x9e37'79b9'7f4a'7c15;

class Transfers : public ByQpType {
 protected:
  Transfers() {
    for (uint32_t at = 0; at < End::kBufferBytes / 2; at += 8) a_.Word(at) = ~at * kScrambler;
  }

  // Whether just the first `length` bytes have crossed. It then clears them again.
  bool Crossed(uint32_t length) {
    const bool same = std::equal(&a_.buffer[0], &a_.buffer[length], b_.buffer.begin());
    std::fill_n(b_.buffer.begin(), length, 0);
    return same && b_.buffer[length] == 0;
  }

  // Around each size at which a device may take another way.
  static constexpr uint32_t kLengths[] = {0, 1, 96, 97, 1024, 1025, 16384, 16385, 300'001};
  Link link_{a_, b_, GetParam()};
};

INSTANTIATE_TEST_SUITE_P(, Transfers, testing::Values(IBV_QPT_RC, IBV_QPT_XRC_SEND), QpTypeName);

TEST_P(Transfers, Send) {
  link_.Connect();
  for (const uint32_t length : kLengths) {
    b_.PostReceive(link_.srq, /*id=*/7, 0, End::kBufferBytes);
    link_.Post({.id = 9, .length = length});
    const ibv_wc sent = Next(a_.cq), received = Next(b_.cq);
    EXPECT_EQ(std::tuple(sent.status, sent.opcode, sent.wr_id, sent.qp_num),
              std::tuple(IBV_WC_SUCCESS, IBV_WC_SEND, 9U, link_.sender->qp_num));
    EXPECT_EQ(std::tuple(received.status, received.opcode, received.wr_id, received.qp_num),
              std::tuple(IBV_WC_SUCCESS, IBV_WC_RECV, 7U, link_.receiver->qp_num));
    EXPECT_EQ(received.byte_len, length);
    EXPECT_EQ(received.wc_flags & IBV_WC_WITH_IMM, 0U);
    EXPECT_TRUE(Crossed(length)) << length;
  }
}

TEST_P(Transfers, WriteAndRead) {
  link_.Connect();
  for (const uint32_t length : kLengths) {
    constexpr uint32_t kBack = End::kBufferBytes / 2;
    link_.Post({.opcode = IBV_WR_RDMA_WRITE, .length = length});
    link_.Post({.opcode = IBV_WR_RDMA_READ, .length = length, .from = kBack});
    const ibv_wc written = Next(a_.cq), read = Next(a_.cq);
    EXPECT_EQ(
        std::tuple(written.status, written.opcode, read.status, read.opcode, read.byte_len),
        std::tuple(IBV_WC_SUCCESS, IBV_WC_RDMA_WRITE, IBV_WC_SUCCESS, IBV_WC_RDMA_READ, length));
    EXPECT_TRUE(std::equal(&a_.buffer[0], &a_.buffer[length], &a_.buffer[kBack])) << length;
    EXPECT_TRUE(Crossed(length)) << length;
  }
  EXPECT_TRUE(Empty(b_.cq));
}

TEST_P(Transfers, ImmediateDataTakesAReceive) {
  link_.Connect();
  for (const auto& [opcode, completes_as] :
       {std::pair(IBV_WR_SEND_WITH_IMM, IBV_WC_RECV),
        std::pair(IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RECV_RDMA_WITH_IMM)}) {
    b_.PostReceive(link_.srq);
    ASSERT_EQ(link_.Run({.opcode = opcode, .length = 40, .immediate = 0x1020304}), IBV_WC_SUCCESS);
    const ibv_wc wc = Next(b_.cq);
    EXPECT_EQ(std::tuple(wc.opcode, wc.byte_len, wc.imm_data),
              std::tuple(completes_as, 40U, 0x1020304U));
    EXPECT_NE(wc.wc_flags & IBV_WC_WITH_IMM, 0U);
    EXPECT_TRUE(Crossed(40));
  }
}

TEST_P(Transfers, Atomics) {
  link_.Connect();
  const auto run = [&](ibv_wr_opcode opcode, uint64_t compare_add, uint64_t swap) {
    EXPECT_EQ(link_.Run({.opcode = opcode, .compare_add = compare_add, .swap = swap}),
              IBV_WC_SUCCESS);
    return std::vector{a_.Word(), b_.Word()};
  };
  using OldAndNew = std::vector<uint64_t>;
  b_.Word() = 0xff;
  EXPECT_EQ(run(IBV_WR_ATOMIC_FETCH_AND_ADD, 2, 0), (OldAndNew{0xff, 0x101}));
  EXPECT_EQ(run(IBV_WR_ATOMIC_CMP_AND_SWP, 0x100, 5), (OldAndNew{0x101, 0x101}));
  EXPECT_EQ(run(IBV_WR_ATOMIC_CMP_AND_SWP, 0x101, 5), (OldAndNew{0x101, 5}));
}

TEST_P(Transfers, GatherAndScatter) {
  link_.Connect();
  for (const uint32_t part : {10, 30'000}) {
    ibv_sge into[] = {b_.Sge(3 * part, part + 1), b_.Sge(0, 2 * part)};
    ibv_recv_wr wr = {.sg_list = into, .num_sge = 2}, *bad;
    ASSERT_EQ(ibv_post_srq_recv(link_.srq, &wr, &bad), 0);
    ASSERT_EQ(link_.Run({.sges = {a_.Sge(2 * part, part), a_.Sge(0, 2 * part)}}), IBV_WC_SUCCESS);
    ASSERT_EQ(Next(b_.cq).byte_len, 3 * part);
    EXPECT_TRUE(std::equal(&a_.buffer[2 * part], &a_.buffer[3 * part], &b_.buffer[3 * part]));
    EXPECT_EQ(b_.buffer[4 * part], a_.buffer[0]);
    EXPECT_TRUE(std::equal(&a_.buffer[1], &a_.buffer[2 * part], &b_.buffer[0]));
  }
}

TEST_P(Transfers, InlineDataNeedsNoKeyAndIsCopiedByThePost) {
  link_.Connect();
  uint64_t value = 42;
  link_.Post({.flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED,
              .sges = {{reinterpret_cast<uintptr_t>(&value), sizeof(value), 0}}});
  value = 0;
  b_.PostReceive(link_.srq);
  EXPECT_EQ(Next(a_.cq).status, IBV_WC_SUCCESS);
  EXPECT_EQ(Next(b_.cq).byte_len, sizeof(value));
  EXPECT_EQ(b_.Word(), 42U);
}

TEST_P(Transfers, OnlyASignalledRequestCompletes) {
  link_.Connect().Post({.opcode = IBV_WR_RDMA_WRITE, .id = 1, .flags = 0});
  link_.Post({.opcode = IBV_WR_RDMA_WRITE, .id = 2, .flags = IBV_SEND_SIGNALED | IBV_SEND_FENCE});
  EXPECT_EQ(Next(a_.cq).wr_id, 2U);
  EXPECT_TRUE(Empty(a_.cq));
}

TEST_P(Transfers, OrderHoldsAcrossTheWrapOfThePsn) {
  const auto near_the_end = [](ibv_qp_attr& attr) { attr.sq_psn = attr.rq_psn = 0xfffff8; };
  link_.Connect(near_the_end, near_the_end);
  for (uint32_t i = 0; i < 16; ++i) b_.PostReceive(link_.srq, i, 8 * i, 8);
  for (uint32_t i = 0; i < 16; ++i) link_.Post({.id = i, .from = 8 * i});
  for (uint32_t i = 0; i < 16; ++i) {
    EXPECT_EQ(Next(a_.cq).wr_id, i);
    EXPECT_EQ(Next(b_.cq).wr_id, i);
  }
  EXPECT_TRUE(Crossed(8 * 16));
}

TEST_P(Transfers, AnArmedCqRaisesOneEventAndOnlyForWhatItAskedFor) {
  ibv_comp_channel* channel = ibv_create_comp_channel(b_.context);
  ibv_cq* cq = b_.NewCq(8, channel);
  Link link(a_, b_, GetParam(), cq);
  link.Connect();
  const auto deliver = [&](unsigned flags) {
    b_.PostReceive(link.srq);
    EXPECT_EQ(link.Run({.flags = IBV_SEND_SIGNALED | flags}), IBV_WC_SUCCESS);
    Next(cq);
  };
  for (const bool solicited_only : {false, true}) {
    ASSERT_EQ(ibv_req_notify_cq(cq, solicited_only), 0);
    deliver(0);
    if (solicited_only) {
      EXPECT_FALSE(Readable(channel->fd));
      deliver(IBV_SEND_SOLICITED);
    }
    ASSERT_TRUE(Readable(channel->fd, kDeadline));
    ibv_cq* source;
    void* cq_context;
    ASSERT_EQ(ibv_get_cq_event(channel, &source, &cq_context), 0);
    EXPECT_EQ(source, cq);
    ibv_ack_cq_events(cq, 1);
    deliver(IBV_SEND_SOLICITED);
    EXPECT_FALSE(Readable(channel->fd));
  }
}

TEST_P(Transfers, AnSrqRaisesOneEventWhenItFallsBelowItsLimit) {
  link_.Connect();
  for (int i = 0; i < 4; ++i) b_.PostReceive(link_.srq);
  ibv_srq_attr attr = {.srq_limit = 3};
  ASSERT_EQ(ibv_modify_srq(link_.srq, &attr, IBV_SRQ_LIMIT), 0);
  ASSERT_EQ(link_.Run(), IBV_WC_SUCCESS);
  EXPECT_TRUE(PendingEvents(b_.context).empty());

  ASSERT_EQ(link_.Run(), IBV_WC_SUCCESS);
  const ibv_async_event event = NextEvent(b_.context);
  EXPECT_EQ(event.event_type, IBV_EVENT_SRQ_LIMIT_REACHED);
  EXPECT_EQ(event.element.srq, link_.srq);
  ASSERT_EQ(link_.Run(), IBV_WC_SUCCESS);
  EXPECT_TRUE(PendingEvents(b_.context).empty());
  ASSERT_EQ(ibv_query_srq(link_.srq, &attr), 0);
  EXPECT_EQ(attr.srq_limit, 0U);
}

using XrcTransfers = TwoEnds;

TEST_F(XrcTransfers, OnePairReachesEverySrqOfTheDomain) {
  const DomainFile file;
  End other;
  ibv_qp* receiver = b_.NewReceiveQp(b_.OpenDomain(file.fd));
  ibv_qp* sender = a_.NewQp(a_.QpRequest(IBV_QPT_XRC_SEND));
  Raise(receiver, IBV_QPS_RTR, Attributes(a_.Address(), sender->qp_num));
  Raise(sender, IBV_QPS_RTS, Attributes(b_.Address(), receiver->qp_num));
  for (End* end : {&b_, &other}) {
    ibv_srq* srq = end->NewSrq(end->OpenDomain(file.fd));
    end->PostReceive(srq);
    a_.Word() = NumberOf(srq);
    ASSERT_EQ(a_.Post(sender, end->AsRemote(srq)), 0);
    ASSERT_EQ(Next(a_.cq).status, IBV_WC_SUCCESS);
    const ibv_wc wc = Next(end->cq);
    EXPECT_EQ(wc.qp_num, receiver->qp_num);
    EXPECT_EQ(wc.src_qp, NumberOf(srq));
    EXPECT_EQ(end->Word(), NumberOf(srq));
  }
}

}  // namespace
}  // namespace conformance

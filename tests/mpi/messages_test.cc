// fi_msg(3) and fi_tagged(3).

#include <atomic>
#include <map>
#include <random>
#include <thread>

#include "tests/mpi/pair.h"

namespace ofi_test {
namespace {

using Messages = Pair;

// Uneven pieces, one of them empty.
std::vector<iovec> Split(std::string& bytes, size_t divisor) {
  const size_t first = bytes.size() / divisor, second = (bytes.size() - first) / 2;
  char* const data = bytes.data();
  return {{data, first},
          {nullptr, 0},
          {data + first, second},
          {data + first + second, bytes.size() - first - second}};
}

TEST_F(Messages, OfEverySizeArriveWhetherExpectedOrNot) {
  std::vector<size_t> sizes = {1023, 1024, 1025, kLargestEager, kLargestEager + 1, (40 << 20) + 1};
  for (size_t size = 0; size < 300; ++size) sizes.push_back(size);
  for (const size_t size : sizes) {
    const std::string out = Pattern(size, size);
    for (const bool expected : {true, false}) {
      std::string in(size + 1, '#');
      if (expected) Receive(in, size);
      Send(out, size);
      if (!expected) Settle(), Receive(in, size);
      const Outcome outcome = Success(receiver, &in);
      EXPECT_EQ(outcome.flags, FI_RECV | FI_TAGGED);
      EXPECT_EQ(outcome.len, size);
      EXPECT_EQ(outcome.tag, size);
      EXPECT_TRUE(in == out + "#") << size;
      EXPECT_EQ(Success(sender, &out).flags, FI_SEND | FI_TAGGED);
    }
  }
}

TEST_F(Messages, GoByEveryFormOfSend) {
  constexpr uint64_t kData = 0xfedc'ba98'7654'3210, kTag = 0x8000'0000'0000'0001;
  fid_ep* const ep = sender->ep;
  const fi_addr_t to = to_receiver;
  std::string out;
  const auto check = [&](uint64_t flags, bool completes, const std::function<ssize_t()>& send) {
    const bool tagged = (flags & FI_TAGGED) != 0;
    std::string in(1024, '\0');
    ASSERT_EQ(tagged ? fi_trecv(receiver->ep, in.data(), 1024, nullptr, from_sender, kTag, 0, &in)
                     : fi_recv(receiver->ep, in.data(), 1024, nullptr, from_sender, &in),
              0);
    ASSERT_EQ(send(), 0);
    const std::string sent = out;
    if (!completes) out.assign(out.size(), '!');  // An injected buffer is free at once.
    const Outcome outcome = Success(receiver, &in);
    EXPECT_EQ(outcome.flags, flags | FI_RECV);
    EXPECT_EQ(outcome.tag, tagged ? kTag : 0);
    EXPECT_EQ(outcome.data, (flags & FI_REMOTE_CQ_DATA) != 0 ? kData : 0);
    EXPECT_EQ(in, sent);
    if (completes) Success(sender, &out);
    out.replace(0, out.size(), Pattern(out.size(), out[0]));
  };
  out = Pattern(1024);
  const char* const data = out.data();
  const std::vector<iovec> iov = Split(out, 3);
  const fi_msg plain = {iov.data(), nullptr, 4, to, &out, kData};
  const fi_msg_tagged tagged = {iov.data(), nullptr, 4, to, kTag, 0, &out, kData};
  constexpr uint64_t kMsgData = FI_MSG | FI_REMOTE_CQ_DATA;
  constexpr uint64_t kTaggedData = FI_TAGGED | FI_REMOTE_CQ_DATA;

  check(FI_MSG, false, [&] { return fi_inject(ep, data, 1024, to); });
  check(kMsgData, false, [&] { return fi_injectdata(ep, data, 1024, kData, to); });
  check(FI_MSG, true, [&] { return fi_send(ep, data, 1024, nullptr, to, &out); });
  check(kMsgData, true, [&] { return fi_senddata(ep, data, 1024, nullptr, kData, to, &out); });
  check(FI_MSG, true, [&] { return fi_sendv(ep, iov.data(), nullptr, 4, to, &out); });
  check(FI_MSG, true, [&] { return fi_sendmsg(ep, &plain, FI_MORE); });
  check(kMsgData, true, [&] { return fi_sendmsg(ep, &plain, FI_REMOTE_CQ_DATA); });
  check(FI_TAGGED, false, [&] { return fi_tinject(ep, data, 1024, to, kTag); });
  check(kTaggedData, false, [&] { return fi_tinjectdata(ep, data, 1024, kData, to, kTag); });
  check(FI_TAGGED, true, [&] { return fi_tsend(ep, data, 1024, nullptr, to, kTag, &out); });
  check(kTaggedData, true,
        [&] { return fi_tsenddata(ep, data, 1024, nullptr, kData, to, kTag, &out); });
  check(FI_TAGGED, true, [&] { return fi_tsendv(ep, iov.data(), nullptr, 4, to, kTag, &out); });
  check(FI_TAGGED, true, [&] { return fi_tsendmsg(ep, &tagged, 0); });
  check(kTaggedData, true, [&] { return fi_tsendmsg(ep, &tagged, FI_REMOTE_CQ_DATA); });
}

TEST_F(Messages, WithTheInjectFlagFreeTheirBufferAndStillComplete) {
  std::string out = Pattern(1000), in(1000, '\0');
  Send(out, 1, FI_INJECT);
  out.assign(1000, '!');
  Receive(in, 1);
  Success(receiver, &in);
  Success(sender, &out);
  EXPECT_EQ(in, Pattern(1000));
}

TEST_F(Messages, AreScatteredDifferentlyFromHowTheyWereGathered) {
  for (const size_t size : {kSmall, size_t{5000}, kLarge}) {
    std::string out = Pattern(size), tagged(size, '\0'), plain(size, '\0');
    const std::vector<iovec> from = Split(out, 3), into = Split(tagged, 7);
    ASSERT_EQ(fi_tsendv(sender->ep, from.data(), nullptr, 4, to_receiver, 1, &out), 0);
    ASSERT_EQ(fi_trecvv(receiver->ep, into.data(), nullptr, 4, from_sender, 1, 0, &tagged), 0);
    Success(receiver, &tagged);
    ASSERT_EQ(fi_sendv(sender->ep, from.data(), nullptr, 4, to_receiver, &out), 0);
    ASSERT_EQ(fi_recvv(receiver->ep, Split(plain, 2).data(), nullptr, 4, from_sender, &plain), 0);
    Success(receiver, &plain);
    Success(sender, &out);
    Success(sender, &out);
    EXPECT_TRUE(tagged == out && plain == out) << size;
  }
}

TEST_F(Messages, CanGoToTheirOwnSender) {
  std::string out = Pattern(kLarge), in(kLarge, '\0');
  const fi_addr_t self = receiver->Insert(receiver->Name());
  Receive(in, 1, 0, self);
  ASSERT_EQ(fi_tsend(receiver->ep, out.data(), kLarge, nullptr, self, 1, &out), 0);
  EXPECT_EQ(Success(receiver, &in).source, self);
  Success(receiver, &out);
  EXPECT_TRUE(in == out);
}

TEST_F(Messages, MatchByTagUnderTheMaskAndNeverAcrossKinds) {
  std::string exact(8, '\0'), masked(8, '\0'), any(8, '\0'), plain(8, '\0');
  Receive(exact, 0x1234);
  Receive(masked, 0x12ff, 0xff);
  Receive(any, 0, kAnyTag);
  ASSERT_EQ(fi_inject(sender->ep, "plain", 5, to_receiver), 0);
  for (const uint64_t tag : {0x1334, 0x1235, 0x1234}) {
    ASSERT_EQ(fi_tinject(sender->ep, nullptr, 0, to_receiver, tag), 0);
  }
  EXPECT_EQ(Success(receiver, &any).tag, 0x1334U);
  EXPECT_EQ(Success(receiver, &masked).tag, 0x1235U);
  EXPECT_EQ(Success(receiver, &exact).tag, 0x1234U);
  ASSERT_EQ(fi_recv(receiver->ep, plain.data(), 8, nullptr, FI_ADDR_UNSPEC, &plain), 0);
  EXPECT_EQ(Success(receiver, &plain).len, 5U);
}

TEST_F(Messages, TakeTheEarliestReceiveThatAllowsTheirSource) {
  const Party& other = Add();
  const fi_addr_t from_other = receiver->Insert(other.Name());
  std::string for_other(8, '\0'), first(8, '\0'), second(8, '\0'), third(8, '\0');
  Receive(for_other, 1, 0, from_other);
  Receive(first, 1);
  Receive(second, 1, 0, from_sender);
  Receive(third, 1);
  for (const std::string* in : {&first, &second, &third}) {
    ASSERT_EQ(fi_tinject(sender->ep, nullptr, 0, to_receiver, 1), 0);
    EXPECT_EQ(Success(receiver, in).source, from_sender);
  }
  ASSERT_EQ(fi_tinject(other.ep, nullptr, 0, other.Insert(receiver->Name()), 1), 0);
  EXPECT_EQ(Success(receiver, &for_other).source, from_other);
}

TEST_F(Messages, FromAStrangerMatchOnceItsAddressIsInserted) {
  const Party& stranger = Add();
  const fi_addr_t to = stranger.Insert(receiver->Name());
  std::string out = Pattern(kLarge), in(kLarge, '\0');
  ASSERT_EQ(fi_tinject(sender->ep, nullptr, 0, to_receiver, 2), 0);
  Settle();
  ASSERT_EQ(fi_tsend(stranger.ep, out.data(), kLarge, nullptr, to, 1, &out), 0);
  ASSERT_EQ(fi_tinject(stranger.ep, "x", 1, to, 2), 0);
  Settle(stranger, to);
  Receive(in, 1);
  EXPECT_EQ(Success(receiver, &in).source, FI_ADDR_NOTAVAIL);
  EXPECT_TRUE(in == out);
  Success(&stranger, &out);
  Receive(in, 2, 0, receiver->Insert(stranger.Name()));
  EXPECT_EQ(Success(receiver, &in).len, 1U);
}

TEST_F(Messages, IgnoreTheSourceWithoutDirectedReceive) {
  Start({.caps = FI_TAGGED});
  std::string in(8, '\0');
  Receive(in, 1, 0, 12345);
  ASSERT_EQ(fi_tinject(sender->ep, nullptr, 0, to_receiver, 1), 0);
  EXPECT_EQ(Success(receiver, &in).source, FI_ADDR_NOTAVAIL);
}

TEST_F(Messages, AreTruncatedAtTheReceiverOnly) {
  for (const size_t size : {kSmall, kLarge}) {
    for (const size_t room : {size_t{0}, size - 5}) {
      std::string out = Pattern(size), in(size, '#');
      ASSERT_EQ(fi_trecv(receiver->ep, in.data(), room, nullptr, from_sender, 0, kAnyTag, &in), 0);
      Send(out, 9);
      const Outcome outcome = Failure(receiver, &in, FI_ETRUNC);
      EXPECT_EQ(outcome.len, room);
      EXPECT_EQ(outcome.olen, size - room);
      EXPECT_EQ(outcome.tag, 9U);
      EXPECT_TRUE(in == out.substr(0, room) + std::string(size - room, '#'));
      Success(sender, &out);
    }
  }
}

TEST_F(Messages, CanBePeekedAtClaimedAndDiscarded) {
  for (const size_t size : {kSmall, kLarge}) {
    fi_context context, other_context;
    std::string out[4], in(size, '\0');
    const iovec iov = {in.data(), size};
    const auto call = [&](uint64_t flags, fi_context* with) {
      const fi_msg_tagged message = {&iov, nullptr, 1, from_sender, 0, 0xf, with};
      return fi_trecvmsg(receiver->ep, &message, flags);
    };
    const auto tag_of = [&](uint64_t flags, fi_context* with) {
      EXPECT_EQ(call(flags, with), 0);
      return Success(receiver, with).tag;
    };
    ASSERT_EQ(call(FI_PEEK, &context), 0);
    Failure(receiver, &context, FI_ENOMSG);
    EXPECT_EQ(call(FI_CLAIM, &context), -FI_EINVAL);
    EXPECT_EQ(call(FI_DISCARD, &context), -FI_EBADFLAGS);
    for (int tag = 0; tag < 4; ++tag) Send(out[tag] = Pattern(size, tag), tag, FI_REMOTE_CQ_DATA);
    Settle();

    ASSERT_EQ(call(FI_PEEK, &context), 0);
    const Outcome peeked = Success(receiver, &context);
    EXPECT_EQ(peeked.flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
    EXPECT_EQ(peeked.len, size);
    EXPECT_EQ(peeked.buf, nullptr);
    EXPECT_EQ(peeked.source, from_sender);
    EXPECT_EQ(tag_of(FI_PEEK | FI_CLAIM, &context), 0U);
    EXPECT_EQ(tag_of(FI_PEEK | FI_CLAIM, &other_context), 1U);
    EXPECT_EQ(tag_of(FI_CLAIM | FI_DISCARD, &other_context), 1U);
    EXPECT_EQ(tag_of(FI_PEEK | FI_DISCARD, &other_context), 2U);
    EXPECT_TRUE(in == std::string(size, '\0'));
    EXPECT_EQ(tag_of(0, &other_context), 3U);
    EXPECT_TRUE(in == out[3]);
    EXPECT_EQ(tag_of(FI_CLAIM, &context), 0U);
    EXPECT_TRUE(in == out[0]);
    for (int i = 0; i < 4; ++i) EXPECT_EQ(sender->Next().err, 0);
  }
}

TEST_F(Messages, PassACancelledReceiveBy) {
  std::string directed(8, '\0'), wild(8, '\0'), plain(8, '\0'), kept(8, '\0');
  Receive(directed, 1, 0, from_sender);
  Receive(wild, 1);
  Receive(kept, 1);
  ASSERT_EQ(fi_recv(receiver->ep, plain.data(), 8, nullptr, FI_ADDR_UNSPEC, &plain), 0);
  for (std::string* in : {&wild, &plain, &directed}) {
    ASSERT_EQ(fi_cancel(&receiver->ep->fid, in), 0);
    EXPECT_EQ(Failure(receiver, in, FI_ECANCELED).flags,
              FI_RECV | (in == &plain ? FI_MSG : FI_TAGGED));
  }
  ASSERT_EQ(fi_tinject(sender->ep, nullptr, 0, to_receiver, 1), 0);
  Success(receiver, &kept);
  EXPECT_EQ(fi_cancel(&receiver->ep->fid, &kept), 0);
  EXPECT_FALSE(receiver->Poll());
}

TEST_F(Messages, AreEitherCancelledOrDelivered) {
  // The first sends wait for their connection, so the cancel is all but sure to come in time.
  const std::string first = "1", second = "2", third = "3";
  for (const std::string* out : {&first, &second, &third}) Send(*out, 1);
  ASSERT_EQ(fi_cancel(&sender->ep->fid, ContextOf(second)), 0);
  std::map<void*, int> errors;
  while (errors.size() < 3) {
    const Outcome outcome = sender->Next();
    errors[outcome.op_context] = outcome.err;
  }
  const std::string expected = errors[ContextOf(second)] == FI_ECANCELED ? "13" : "123";
  for (const char byte : expected) {
    std::string in(1, '\0');
    Receive(in, 1);
    Success(receiver, &in);
    EXPECT_EQ(in[0], byte);
  }
}

TEST_F(Messages, CompleteAtTheLevelAskedFor) {
  const std::string delivered = Pattern(kSmall), matched = Pattern(kSmall, 1);
  const std::string transmitted = Pattern(kSmall, 2);
  std::string in(kSmall, '\0');
  Receive(in, 1);
  Send(delivered, 1, FI_DELIVERY_COMPLETE);
  Success(sender, &delivered);
  EXPECT_EQ(in, delivered);
  Success(receiver, &in);

  Send(matched, 2, FI_MATCH_COMPLETE);
  Send(delivered, 3, FI_DELIVERY_COMPLETE);
  Success(sender, &delivered);
  Send(transmitted, 4, FI_TRANSMIT_COMPLETE);
  Success(sender, &transmitted);
  Receive(in, 2);
  Success(sender, &matched);
  EXPECT_EQ(in, matched);
}

class MultiReceive : public Pair {
 protected:
  void Post(std::string& buffer, size_t minimum) const {
    ASSERT_EQ(fi_setopt(&receiver->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum,
                        sizeof(minimum)),
              0);
    const iovec iov = {buffer.data(), buffer.size()};
    const fi_msg message = {&iov, nullptr, 1, FI_ADDR_UNSPEC, &buffer};
    ASSERT_EQ(fi_recvmsg(receiver->ep, &message, FI_MULTI_RECV), 0);
  }
  void SendPlain(const std::string& out) const {
    ASSERT_EQ(fi_send(sender->ep, out.data(), out.size(), nullptr, to_receiver, nullptr), 0);
  }
};

TEST_F(MultiReceive, PacksMessagesUntilTooLittleIsLeft) {
  const std::string out = Pattern(30);
  std::string first(100, '\0'), second(100, '\0');
  for (int i = 0; i < 2; ++i) SendPlain(out);
  Settle();
  Post(first, 11);
  Post(second, 10);
  for (int i = 0; i < 4; ++i) SendPlain(out);
  for (int i = 0; i < 6; ++i) {
    std::string& buffer = i < 3 ? first : second;
    const Outcome outcome = Success(receiver, &buffer);
    EXPECT_EQ(outcome.flags, FI_RECV | FI_MSG | (i == 2 ? FI_MULTI_RECV : 0)) << i;
    EXPECT_EQ(outcome.buf, &buffer[i % 3 * 30]);
    EXPECT_EQ(buffer.substr(i % 3 * 30, outcome.len), out);
  }
  ASSERT_EQ(fi_cancel(&receiver->ep->fid, &second), 0);
  EXPECT_NE(Failure(receiver, &second, FI_ECANCELED).flags & FI_MULTI_RECV, 0U);

  size_t minimum = 0, size = sizeof(minimum);
  EXPECT_EQ(fi_getopt(&receiver->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, &size),
            0);
  EXPECT_EQ(minimum, 10U);
}

TEST_F(MultiReceive, MovesOnRatherThanTruncateUnlessTheBufferIsEmpty) {
  const std::string fits = Pattern(60), too_long = Pattern(101);
  std::string first(100, '\0'), second(100, '\0'), third(100, '\0');
  for (std::string* buffer : {&first, &second, &third}) Post(*buffer, 1);
  for (const std::string* out : {&fits, &fits, &too_long}) SendPlain(*out);
  for (const std::string* buffer : {&first, &second}) {
    EXPECT_EQ(Success(receiver, buffer).buf, buffer->data());
    EXPECT_EQ(Success(receiver, buffer).flags, FI_MULTI_RECV);
  }
  const Outcome outcome = Failure(receiver, &third, FI_ETRUNC);
  EXPECT_EQ(outcome.olen, 1U);
  EXPECT_EQ(outcome.flags, FI_RECV | FI_MSG | FI_MULTI_RECV);
}

TEST_F(MultiReceive, IsReleasedOnlyAfterALargeMessageHasLandedAndAlwaysReported) {
  Start({.bind_flags = FI_SELECTIVE_COMPLETION});
  const std::string large = Pattern(kLarge), small = Pattern(kSmall);
  std::string buffer(kLarge + kSmall, '\0');
  SendPlain(large);
  SendPlain(small);
  Settle();
  Post(buffer, 1);
  EXPECT_NE(Success(receiver, &buffer).flags & FI_MULTI_RECV, 0U);
  EXPECT_TRUE(buffer == large + small);
  EXPECT_EQ(fi_cntr_read(receiver->received), 2U);
}

TEST_F(Messages, MatchInOrderThroughAFloodOfMixedSizes) {
  std::mt19937 random(6);
  std::vector<std::string> out(3000), in(out.size());
  for (size_t i = 0; i < out.size(); ++i) {
    out[i] = Pattern(random() % (i % 50 == 0 ? kLarge : 2000), i);
    in[i].resize(out[i].size());
    Send(out[i], i);
  }
  for (std::string& bytes : in) Receive(bytes, 0, kAnyTag, random() % 2 ? from_sender : ~0ULL);
  for (size_t i = 0; i < out.size(); ++i) {
    const Outcome outcome = receiver->Next();
    ASSERT_EQ(outcome.err, 0);
    ASSERT_EQ(outcome.op_context, &in.at(outcome.tag));
    ASSERT_EQ(sender->Next().err, 0);
  }
  EXPECT_TRUE(in == out);
}

TEST_F(Messages, FromManyThreadsAllArrive) {
  constexpr int kThreads = 4, kEach = 150;
  std::atomic<int> wrong = 0;
  const auto work = [&](uint64_t tag) {
    for (int i = 0; i < kEach; ++i) {
      std::string out = Pattern(i % 10 == 0 ? kLarge : kSmall, tag * kEach + i);
      std::string in(out.size(), '\0');
      std::atomic<int> pending = 2;  // Whichever thread reads a completion counts it here.
      wrong += fi_trecv(receiver->ep, in.data(), in.size(), nullptr, from_sender, tag, 0, &pending);
      wrong += fi_tsend(sender->ep, out.data(), out.size(), nullptr, to_receiver, tag, &pending);
      Await(
          [&] {
            for (const Party* party : {sender, receiver}) {
              if (const auto outcome = party->Poll()) {
                wrong += outcome->err != 0;
                --*static_cast<std::atomic<int>*>(outcome->op_context);
              }
            }
            return pending == 0;
          },
          "both completions");
      wrong += in != out;
    }
  };
  std::vector<std::jthread> threads;
  for (int tag = 0; tag < kThreads; ++tag) threads.emplace_back(work, tag);
  threads.clear();
  EXPECT_EQ(wrong, 0);
  EXPECT_EQ(fi_cntr_read(receiver->received), uint64_t{kThreads} * kEach);
}

TEST_F(Messages, InjectedJustBeforeTheirEndpointClosesStillArrive) {
  ASSERT_EQ(fi_tinject(sender->ep, "bye", 3, to_receiver, 1), 0);
  sender->CloseEndpoint();
  std::string in(3, '\0');
  Receive(in, 1);
  Success(receiver, &in);
  EXPECT_EQ(in, "bye");
}

TEST_F(Messages, ToAClosedEndpointFail) {
  const std::string unmatched = Pattern(kLarge), later = Pattern(kSmall);
  Send(unmatched, 1);
  Settle();
  receiver->CloseEndpoint();
  EXPECT_NE(Failure(sender, &unmatched, FI_EHOSTUNREACH).message.find("xrcm://"), later.npos);
  Send(later, 1);
  Failure(sender, &later, FI_EHOSTUNREACH);
  EXPECT_EQ(fi_inject(sender->ep, nullptr, 0, to_receiver), -FI_EHOSTUNREACH);
  EXPECT_EQ(fi_cntr_readerr(sender->sent), 2U);
}

}  // namespace
}  // namespace ofi_test

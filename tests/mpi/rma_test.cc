// fi_rma(3) and fi_mr(3).
#include <thread>

#include "tests/mpi/rma_pair.h"

namespace ofi_test {
namespace {

using Rma = RmaPair;
INSTANTIATE_TEST_SUITE_P(OneSided, Rma, testing::Values(kDirectModes, 0));

TEST_P(Rma, AsksOnlyForTheModesThatTheCallerAllows) {
  EXPECT_EQ(sender->info->domain_attr->mr_mode, GetParam());
  EXPECT_EQ(key == 1, GetParam() == 0);
}

TEST_P(Rma, WritesAndReadsEverySizeAndNothingBeyond) {
  uint64_t count = 0;
  for (const size_t size : {0UL, 1UL, 120UL, 121UL, 193UL, 16384UL, 16385UL, kWindowSize - 8}) {
    std::ranges::fill(window, '.');
    std::string written = Pattern(size, size), read(size, '\0');
    ASSERT_EQ(
        fi_write(sender->ep, written.data(), size, nullptr, to_receiver, base + 7, key, &written),
        0);
    EXPECT_EQ(Success(sender, &written).flags, FI_RMA | FI_WRITE);
    EXPECT_TRUE(window == "......." + written + std::string(kWindowSize - 7 - size, '.')) << size;
    ASSERT_EQ(fi_read(sender->ep, read.data(), size, nullptr, to_receiver, base + 7, key, &read),
              0);
    EXPECT_EQ(Success(sender, &read).flags, FI_RMA | FI_READ);
    EXPECT_TRUE(read == written) << size;
    EXPECT_EQ(fi_cntr_read(sender->sent), ++count);
    EXPECT_EQ(fi_cntr_read(sender->received), count);
  }
  EXPECT_FALSE(receiver->Poll());
}

TEST_P(Rma, GathersAndScatters) {
  std::string first = Pattern(5, 1), second = Pattern(kLarge, 2), third = Pattern(300, 3);
  const std::string whole = first + second + third;
  iovec parts[] = {{first.data(), 5}, {nullptr, 0}, {second.data(), kLarge}, {third.data(), 300}};
  ASSERT_EQ(fi_writev(sender->ep, parts, nullptr, 4, to_receiver, base, key, parts), 0);
  Success(sender, parts);
  EXPECT_TRUE(window.starts_with(whole));
  std::swap(parts[0], parts[3]);
  ASSERT_EQ(fi_readv(sender->ep, parts, nullptr, 4, to_receiver, base, key, parts), 0);
  Success(sender, parts);
  EXPECT_TRUE(third + second + first == whole);
}

TEST_P(Rma, AnInjectFreesItsBufferAtOnceAndIsOnlyCounted) {
  std::string bytes = Pattern(1025);
  EXPECT_EQ(fi_inject_write(sender->ep, bytes.data(), 1025, to_receiver, base, key), -FI_EMSGSIZE);
  for (size_t i = 0; i < 200; ++i) {
    std::ranges::fill(bytes, static_cast<char>(i));
    ASSERT_EQ(fi_inject_write(sender->ep, bytes.data(), 1024, to_receiver, base + i * 1024, key),
              0);
  }
  AwaitCount(sender->sent, 200);
  for (size_t i = 0; i < 200; ++i) {
    ASSERT_EQ(window.substr(i * 1024, 1024), std::string(1024, static_cast<char>(i)));
  }
  EXPECT_FALSE(sender->Poll());
}

TEST_P(Rma, ClosingWaitsForInjects) {
  for (size_t i = 0; i < 100; ++i) {
    ASSERT_EQ(fi_inject_write(sender->ep, "x", 1, to_receiver, base + i, key), 0);
  }
  sender->CloseEndpoint();
  receiver->Progress();
  EXPECT_EQ(window.substr(0, 101), std::string(100, 'x') + ".");
}

TEST_P(Rma, ClosingWaitsForAnInjectBehindAFence) {
  const std::string large = Pattern(kLarge);
  std::string fenced = "fenced", received(kLarge, '\0');
  Open(0, 0, FI_SELECTIVE_COMPLETION);
  Send(large, 1);
  Write(fenced, 0, FI_FENCE | FI_INJECT);
  AwaitEnvelope(1);
  std::jthread closer([this] { EXPECT_EQ(fi_close(&std::exchange(sender->ep, nullptr)->fid), 0); });
  // Time for a close that does not wait to end. The test passes however long this takes.
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  Receive(received, 1);
  Success(receiver, &received);
  closer.join();
  EXPECT_TRUE(window.starts_with("fenced"));
}

TEST_P(Rma, AFenceHoldsWhileAServiceIsLookedUp) {
  receiver = &Add({.service = "4711"});
  sender = &Add();
  to_receiver = sender->Insert("n0", "4711");
  const std::string large = Pattern(kLarge), second = "second", third = "third!";
  std::string received(kLarge, '\0'), next = "......", last = "......";
  Send(large, 1);
  Send(second, 2, FI_COMPLETION | FI_FENCE);
  AwaitEnvelope(1);
  Send(third, 2);
  Receive(next, 2);
  Receive(last, 2);
  ProgressAll();
  Receive(received, 1);
  for (const std::string* bytes : {&received, &next, &last}) Success(receiver, bytes);
  EXPECT_EQ(next + last, second + third);
}

TEST_P(Rma, RemoteCqDataComesAfterTheBytes) {
  for (const size_t size : {0UL, kSmall, kLarge}) {
    std::string bytes = Pattern(size, size);
    ASSERT_EQ(fi_writedata(sender->ep, bytes.data(), size, nullptr, ~size, to_receiver, base, key,
                           &bytes),
              0);
    const Outcome outcome = Success(receiver, nullptr);
    EXPECT_TRUE(window.starts_with(bytes));
    EXPECT_EQ(outcome.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    EXPECT_EQ(outcome.data, ~size);
    EXPECT_EQ(outcome.len, size);
    EXPECT_EQ(outcome.source, from_sender);
    Success(sender, &bytes);
  }
  ASSERT_EQ(fi_inject_writedata(sender->ep, "abc", 3, 9, to_receiver, base, key), 0);
  EXPECT_EQ(Success(receiver, nullptr).data, 9U);
  EXPECT_TRUE(window.starts_with("abc"));
}

TEST_P(Rma, ATargetWithRmaEventsCountsEachOperationOnce) {
  Open(FI_RMA_EVENT);
  fid_cntr* modified = nullptr;
  fi_cntr_attr attr = {};
  ASSERT_EQ(fi_cntr_open(receiver->domain, &attr, &modified, nullptr), 0);
  ASSERT_EQ(fi_mr_bind(region.get(), &modified->fid, FI_REMOTE_WRITE), 0);
  ASSERT_EQ(fi_mr_enable(region.get()), 0);
  uint64_t count = 0;
  for (const size_t size : {kSmall, kLarge}) {
    std::string bytes = Pattern(size, size);
    Write(bytes, 0, 0);
    AwaitCount(receiver->sent, ++count);
    EXPECT_TRUE(window.starts_with(bytes));
    Success(sender, &bytes);
    Read(bytes, 0, 0);
    Success(sender, &bytes);
    EXPECT_EQ(fi_cntr_read(receiver->received), count);
    EXPECT_EQ(fi_cntr_read(modified), count);
  }
  EXPECT_FALSE(receiver->Poll());
  EXPECT_EQ(fi_close(&modified->fid), -FI_EBUSY);
  region.reset();
  EXPECT_EQ(fi_close(&modified->fid), 0);
}

TEST_P(Rma, SelectiveCompletionLeavesOutOnlyTheEntry) {
  Open(0, 0, FI_SELECTIVE_COMPLETION);
  std::string quiet = "quiet", loud = "loud";
  Write(quiet, 0, 0);
  Write(loud, 5, FI_COMPLETION | FI_FENCE | FI_DELIVERY_COMPLETE);
  Success(sender, &loud);
  EXPECT_EQ(fi_cntr_read(sender->sent), 2U);
  EXPECT_TRUE(window.starts_with("quietloud"));
}

TEST_P(Rma, AFenceWaitsForEarlierSendsAndHoldsBackLaterOnes) {
  const std::string large = Pattern(kLarge), later = "later";
  std::string fenced = "fenced", cancelled = "cancelled", received(kLarge, '\0'), second = ".....";
  Send(large, 1);
  Write(fenced, 0, FI_FENCE | FI_INJECT);
  Write(cancelled, 100, 0);
  Send(later, 2);
  Receive(second, 2);
  fenced = "reused";
  ASSERT_EQ(fi_cancel(&sender->ep->fid, &cancelled), 0);
  Failure(sender, &cancelled, FI_ECANCELED);
  AwaitEnvelope(1);
  EXPECT_EQ(window.substr(0, 6) + second, "...........");

  Receive(received, 1);
  Success(sender, &large);
  Success(receiver, &received);
  Success(receiver, &second);
  AwaitCount(sender->sent, 1);
  EXPECT_EQ(window.substr(0, 6) + second + window[100], "fencedlater.");
  EXPECT_EQ(fi_cntr_readerr(sender->sent), 1U);
}

TEST_P(Rma, KeepsTheOrdersThatWereAskedFor) {
  Open(0, FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_SAW);
  std::string large = Pattern(kWindowSize), end = "end", read = "...", notice;
  Receive(notice, 1);
  Write(large, 0, 0);
  Write(end, kWindowSize - 3, 0);
  Read(read, kWindowSize - 3, 0);
  Send(notice, 1);
  Success(receiver, &notice);
  EXPECT_TRUE(window == large.substr(0, kWindowSize - 3) + "end");
  for (const std::string* operation : {&large, &end, &read, &notice}) Success(sender, operation);
  EXPECT_EQ(read, "end");
}

TEST_P(Rma, AWrongKeyRangeOrRightFailsOnlyThatOperation) {
  std::string other(64, '.'), bytes = "12345678", message = "message", received = ".......";
  const Mr read_only = Register(other, FI_REMOTE_READ, 2);
  const struct {
    uint64_t address, key;
    int code;
    const char* says;
  } cases[] = {{base, key + 77, FI_ENOKEY, "no region with that key"},
               {base + kWindowSize - 7, key, FI_EACCES, "outside the region"},
               {BaseOf(other), fi_mr_key(read_only.get()), FI_EACCES, "does not allow"}};
  for (const auto& wrong : cases) {
    Receive(received, 1);
    ASSERT_EQ(fi_write(sender->ep, bytes.data(), 8, nullptr, to_receiver, wrong.address, wrong.key,
                       &bytes),
              0);
    Send(message, 1);
    Success(receiver, &received);
    Outcome failed = sender->Next(), sent = sender->Next();
    if (failed.op_context != &bytes) std::swap(failed, sent);
    EXPECT_EQ(failed.err, wrong.code);
    EXPECT_NE(failed.message.find(wrong.says), std::string::npos) << failed.message;
    EXPECT_EQ(sent.err, 0);
  }
  EXPECT_EQ(fi_cntr_readerr(sender->sent), 3U);
  EXPECT_TRUE(window + other == std::string(kWindowSize + 64, '.'));
}

TEST_P(Rma, TheKeyOfAClosedRegionDoesNotReachTheNextOne) {
  region.reset();
  region = Register(window, kRemoteAccess, 2);
  std::string bytes = "stale";
  Write(bytes, 0, 0);
  Failure(sender, &bytes, FI_ENOKEY);
  EXPECT_EQ(window[0], '.');
}

TEST_P(Rma, EveryEndpointOfTheDomainServesARegion) {
  fid_ep* second = nullptr;
  ASSERT_EQ(fi_endpoint(receiver->domain, receiver->info.get(), &second, nullptr), 0);
  ASSERT_EQ(receiver->BindAndEnable(second), 0);
  to_receiver = sender->Insert(NameOf(second));
  for (const uint64_t seed : {1, 2}) {
    std::string bytes = Pattern(kLarge, seed);
    Write(bytes, 0, 0);
    Success(sender, &bytes);
    EXPECT_TRUE(window.starts_with(bytes));
  }
  EXPECT_EQ(fi_close(&second->fid), 0);
}

TEST_P(Rma, RawKeysMapToTheKey) {
  uint8_t raw[8];
  uint64_t address = 1, mapped = 0;
  size_t size = 1;
  EXPECT_EQ(fi_mr_raw_attr(region.get(), &address, raw, &size, 0), -FI_ETOOSMALL);
  ASSERT_EQ(fi_mr_raw_attr(region.get(), &address, raw, &size, 0), 0);
  ASSERT_EQ(fi_mr_map_raw(sender->domain, address, raw, size, &mapped, 0), 0);
  EXPECT_EQ(std::pair(address, mapped), std::pair(base, key));
  EXPECT_EQ(fi_mr_unmap_key(sender->domain, mapped), 0);
}

TEST_P(Rma, RefusesBadArguments) {
  fid_mr* made = nullptr;
  fid_domain* const domain = receiver->domain;
  if (GetParam() == 0) {
    EXPECT_EQ(fi_mr_reg(domain, &made, 8, kRemoteAccess, 0, 1, 0, &made, nullptr), -FI_ENOKEY);
  }
  EXPECT_EQ(fi_mr_reg(domain, &made, SIZE_MAX, kRemoteAccess, 0, 2, 0, &made, nullptr), -FI_EINVAL);
  EXPECT_EQ(fi_mr_reg(domain, &made, 8, kRemoteAccess, 1, 2, 0, &made, nullptr), -FI_EINVAL);
  EXPECT_EQ(fi_mr_reg(domain, &made, 8, kRemoteAccess, 0, 2, FI_RMA_PMEM, &made, nullptr),
            -FI_EBADFLAGS);
  EXPECT_EQ(fi_close(&domain->fid), -FI_EBUSY);
  const iovec local = {window.data(), 9};
  const fi_rma_iov remote[2] = {{base, 8, key}, {base, 8, key}};
  fi_msg_rma message = {&local, nullptr, 1, to_receiver, remote, 1};
  EXPECT_EQ(fi_writemsg(sender->ep, &message, 0), -FI_EINVAL);
  message.rma_iov_count = 2;
  EXPECT_EQ(fi_readmsg(sender->ep, &message, 0), -FI_EINVAL);
  EXPECT_EQ(fi_writemsg(sender->ep, &message, FI_COMMIT_COMPLETE), -FI_EBADFLAGS);
  EXPECT_EQ(fi_inject_write(sender->ep, "x", 1, to_receiver + 1, base, key), -FI_EINVAL);
}

}  // namespace
}  // namespace ofi_test

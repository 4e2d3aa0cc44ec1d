// How caches share one PinBudget, over a device that only counts.

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cerrno>
#include <thread>

#include "provider/memory/mr_cache.h"
#include "provider/memory/packet_buffers.h"

namespace xrcm::ofi {
namespace {

using enum MrCache::Hold;
using enum PinBudget::Use;

constexpr size_t kMiB = 1 << 20;

struct CountingDevice final : MemoryDevice {
  struct Counted final : RegionKeys {
    Counted(CountingDevice& of, size_t pinned) : device(of), size(pinned) { device.pinned += size; }
    ~Counted() { Revoke(); }
    void Revoke() override { device.pinned -= std::exchange(size, 0); }

    CountingDevice& device;
    size_t size;
  };

  Region RegisterMemory(PageRange range, Access) override {
    errno = ENOMEM;
    if (pinned + range.size() > 8 * kMiB) return nullptr;
    return std::make_shared<Counted>(*this, range.size());
  }
  Region ExposeMemory(PageRange bytes, Access access, uint64_t) override {
    return RegisterMemory(bytes, access);
  }

  std::atomic<size_t> pinned = 0;
};

// Of its 8 MiB, the application has 1 and the endpoints 1.
class Budget : public testing::Test {
 protected:
  static constexpr size_t kMapped = 16 * kMiB;

  void SetUp() override {
    ASSERT_NE(MemoryWatch::Get(), nullptr) << "these tests need the userfaultfd system call";
    budget.SetLimit(8 * kMiB);
    endpoints = budget.TryClaim(kEndpoint, kMiB);
  }
  void TearDown() override { munmap(memory, kMapped); }

  Region Register(MrCache& cache, size_t mib, MrCache::Hold hold = kForTransfer) const {
    return cache.TryRegister(PageRange::Around(memory + mib * kMiB, kMiB), Access::kRemoteRead,
                             hold);
  }
  void Fill(MrCache& cache) {
    for (size_t mib = 0; mib < 6; ++mib) ASSERT_TRUE(Register(cache, mib));
    ASSERT_EQ(device.pinned, 6 * kMiB);
  }

  char* const memory = static_cast<char*>(
      mmap(nullptr, kMapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  CountingDevice device;
  PinBudget budget;
  PinBudget::Claim endpoints;
  MrCache one{device, {256, SIZE_MAX}, budget};
  MrCache other{device, {256, SIZE_MAX}, budget};
};

TEST_F(Budget, AFullCacheGivesWayToEveryOtherUse) {
  for (const PinBudget::Use use : {kEndpoint, kSendQueues, kMoreBounceBuffers, kMessages}) {
    Fill(one);
    EXPECT_TRUE(budget.TryClaim(use, 2 * kMiB));
    EXPECT_EQ(device.pinned, 4 * kMiB);
  }
}

TEST_F(Budget, OneEndpointEvictsAnothersRegionsUnlessTheyAreInUse) {
  Fill(one);
  std::vector<Region> in_use = {Register(one, 0)};
  for (size_t mib = 6; mib < 11; ++mib) EXPECT_TRUE(in_use.emplace_back(Register(other, mib)));
  EXPECT_FALSE(Register(other, 11));
  EXPECT_EQ(device.pinned, 6 * kMiB);
  one.Revoke(in_use.front());
  EXPECT_TRUE(Register(other, 11));
}

TEST_F(Budget, UnmatchedSendsGetAShareInWhichOneBufferCountsOnce) {
  Fill(one);
  Region first = Register(one, 0, kUntilMatched), again = Register(one, 0, kUntilMatched);
  EXPECT_TRUE(first && again);
  EXPECT_FALSE(Register(one, 1, kUntilMatched));
  EXPECT_FALSE(Register(other, 7, kUntilMatched));
  EXPECT_TRUE(Register(other, 7));
  first = again = nullptr;
  EXPECT_TRUE(Register(other, 7, kUntilMatched));
}

TEST_F(Budget, TheCachesGiveWayWhenTheApplicationHasPinnedMoreThanItsPart) {
  for (size_t mib = 0; mib < 3; ++mib) Register(one, mib);
  const Region applications = device.RegisterMemory({0, 5 * kMiB}, Access::kLocalRead);
  EXPECT_TRUE(Register(other, 3));
  EXPECT_EQ(device.pinned, 6 * kMiB);
}

TEST_F(Budget, HoldsForEndpointsOnDifferentThreads) {
  const auto churn = [this](MrCache* cache) {
    for (size_t i = 0; i < 2000; ++i) {
      ASSERT_TRUE(Register(*cache, i * 7 % 16));
      ASSERT_LE(device.pinned, 6 * kMiB);
    }
  };
  const std::jthread first(churn, &one), second(churn, &other);
}

TEST(BouncePool, ShrinksOnlyOnceItHasBeenIdleForAWhile) {
  CountingDevice device;
  BouncePool pool(device, PageRange::PageSize(), 16);
  std::vector<PacketBuffer> taken = {pool.Take()};
  const size_t least = device.pinned;
  while (!pool.has_grown()) taken.push_back(pool.Take());

  std::chrono::steady_clock::time_point now;
  for (int i = 0; i < 3; ++i) pool.ShrinkIfIdle(now += std::chrono::seconds(1));
  for (const PacketBuffer& buffer : taken) pool.Give(buffer);
  pool.ShrinkIfIdle(now += std::chrono::milliseconds(1));
  EXPECT_GT(device.pinned, least);
  pool.ShrinkIfIdle(now += std::chrono::seconds(1));
  EXPECT_EQ(device.pinned, least);
}

}  // namespace
}  // namespace xrcm::ofi

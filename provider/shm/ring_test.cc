#include "provider/shm/ring.h"

#include <gtest/gtest.h>

#include <cstring>
#include <memory>
#include <random>
#include <string>
#include <thread>

namespace xrcm::ofi::shm {
namespace {

class RingTest : public testing::Test {
 protected:
  bool Write(const std::string& packet) {
    if (!writer_.HasRoom(CellsFor(packet.size()))) return false;
    std::memcpy(writer_.next_bytes(), packet.data(), packet.size());
    writer_.Publish(CellsFor(packet.size()), packet.size());
    return true;
  }
  std::string Read() {
    std::string packet(reader_.bytes(), reader_.stamp().size);
    reader_.Consume(CellsFor(packet.size()));
    return packet;
  }

  const std::unique_ptr<Ring> ring_ = std::make_unique<Ring>();
  RingWriter writer_{*ring_};
  RingReader reader_{*ring_};
};

std::string RandomPacket(std::mt19937& random) {
  const size_t size = random() % 2 == 0 ? random() % 57 : random() % (kMaxRingPacketSize + 1);
  return std::string(size, static_cast<char>(random()));
}

TEST_F(RingTest, APacketIsInvisibleUntilItIsPublished) {
  ASSERT_TRUE(writer_.HasRoom(kMaxCellsPerPacket));
  std::memset(writer_.next_bytes(), 1, kMaxRingPacketSize);
  EXPECT_FALSE(reader_.has_packet());
  writer_.Publish(kMaxCellsPerPacket, kMaxRingPacketSize);
  EXPECT_TRUE(reader_.has_packet());
}

TEST_F(RingTest, AFullRingTakesMoreOnceAPacketIsConsumed) {
  int written = 0;
  while (Write(std::to_string(written))) ++written;
  EXPECT_EQ(written, 54);
  EXPECT_FALSE(writer_.IsConsumed(0));
  EXPECT_EQ(Read(), "0");
  EXPECT_TRUE(writer_.IsConsumed(0));
  EXPECT_FALSE(writer_.IsConsumed(1));
  EXPECT_TRUE(Write("more"));
}

TEST_F(RingTest, APacketStaysConsumedHoweverLongAgoItWasWritten) {
  ASSERT_TRUE(Write("unread"));
  for (const uint32_t age : {1U, 1U << 31, 3U << 30}) EXPECT_TRUE(writer_.IsConsumed(0 - age));
}

TEST_F(RingTest, PayloadThatLooksLikeALaterStampIsNotTakenForOne) {
  std::mt19937 random(1);
  for (int i = 0; i < 5000; ++i) {
    std::string packet = RandomPacket(random);
    const uint32_t later = writer_.position() + kLap * (1 + random() % 2);
    for (size_t cell = 1; cell * kCellSize <= packet.size(); ++cell) {
      const Stamp forged = {static_cast<uint32_t>(later + cell + 1), 1, Stamp::kNoBuffer};
      std::memcpy(&packet[cell * kCellSize - sizeof(Stamp)], &forged, sizeof(forged));
    }
    ASSERT_TRUE(Write(packet));
    ASSERT_EQ(Read(), packet);
    ASSERT_FALSE(reader_.has_packet()) << "after packet " << i;
  }
}

TEST_F(RingTest, PacketsPassBetweenThreadsWholeAndInOrder) {
  constexpr int kPackets = 20'000;
  const std::jthread writer([&] {
    std::mt19937 random(2);
    for (int i = 0; i < kPackets; ++i) {
      for (const std::string packet = RandomPacket(random); !Write(packet);) {
        std::this_thread::yield();
      }
    }
  });
  std::mt19937 random(2);
  int wrong = 0;
  for (int i = 0; i < kPackets; ++i) {
    while (!reader_.has_packet()) std::this_thread::yield();
    wrong += Read() != RandomPacket(random) ? 1 : 0;
  }
  EXPECT_EQ(wrong, 0);
}

}  // namespace
}  // namespace xrcm::ofi::shm

// What the library parses itself: gRPC's framing and its trailers. The random inputs are seeded.
#include <gtest/gtest.h>

#include <cerrno>
#include <random>

#include "client/lib/rpc/call_status.h"
#include "client/lib/rpc/framing.h"

namespace xrcm::client {
namespace {

using Messages = std::vector<std::string>;
using namespace std::string_literals;

constexpr unsigned kSeeds = 5000;

std::string RandomText(std::mt19937& random, size_t longest, std::string_view alphabet = {}) {
  std::string text(random() % (longest + 1), '\0');
  for (char& byte : text) {
    byte = alphabet.empty() ? static_cast<char>(random()) : alphabet[random() % alphabet.size()];
  }
  return text;
}

// Gives false if the reader did.
bool FeedInPieces(MessageReader& reader, std::string_view bytes, std::mt19937& random,
                  Messages& messages) {
  while (!bytes.empty()) {
    const std::string_view piece = bytes.substr(0, random() % 12);
    bytes.remove_prefix(piece.size());
    if (!reader.Feed(piece, messages)) return false;
  }
  return true;
}

CallStatus StatusWith(std::string_view name, std::string_view value) {
  CallStatus status;
  status.Read(name, value);
  return status;
}

TEST(FramingTest, AMessageFollowsAFlagAndItsBigEndianLength) {
  std::string bytes;
  AppendFramed(std::string(258, 'x'), bytes);
  EXPECT_EQ(bytes, "\0\0\0\1\2"s + std::string(258, 'x'));
}

TEST(FramingTest, MessagesComeOutWholeHoweverTheBytesAreCut) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    std::mt19937 random(seed);
    Messages sent(random() % 5), received;
    std::string bytes;
    for (std::string& message : sent) AppendFramed(message = RandomText(random, 20), bytes);
    MessageReader reader;
    ASSERT_TRUE(FeedInPieces(reader, bytes, random, received)) << "seed " << seed;
    ASSERT_EQ(received, sent) << "seed " << seed;
    ASSERT_TRUE(reader.between_messages()) << "seed " << seed;
  }
}

TEST(FramingTest, AnyBytesGiveOnlyTheMessagesThatTheyBeginWith) {
  int refused = 0, found = 0;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    std::mt19937 random(seed);
    const std::string bytes = RandomText(random, 40, "\0\0\0\0\0\0\0\0\0\0\1\3\xff"s);
    MessageReader reader;
    Messages messages;
    const bool accepted = FeedInPieces(reader, bytes, random, messages);
    std::string again;
    for (const std::string& message : messages) AppendFramed(message, again);
    ASSERT_TRUE(bytes.starts_with(again)) << "seed " << seed;
    ASSERT_EQ(reader.between_messages(), again == bytes) << "seed " << seed;
    ASSERT_EQ(reader.Feed({}, messages), accepted) << "seed " << seed;
    refused += accepted ? 0 : 1;
    found += static_cast<int>(messages.size());
  }
  EXPECT_GT(std::min(refused, found), 500);
}

TEST(FramingTest, ACompressedOrHugeMessageIsRefusedAtItsPrefix) {
  Messages messages;
  EXPECT_FALSE(MessageReader().Feed("\1\0\0\0\1"s, messages));
  EXPECT_TRUE(MessageReader().Feed("\0\4\0\0\0"s, messages));
  EXPECT_FALSE(MessageReader().Feed("\0\4\0\0\1"s, messages));
  EXPECT_EQ(messages, Messages());
}

TEST(TrailersTest, ANumberThatIsNotPlainIsNeverTakenForSuccessOrAnErrno) {
  EXPECT_EQ(StatusWith("grpc-status", "0").code, CallStatus::kOk);
  EXPECT_EQ(StatusWith("xrcm-errno", "116").daemon_errno, ESTALE);
  for (const char* bad : {"", "-0", "-5", "+1", " 1", "0x1", "1 ", "4096", "4294967296"}) {
    EXPECT_EQ(StatusWith("grpc-status", bad).code, CallStatus::kUnknown) << bad;
    EXPECT_EQ(StatusWith("xrcm-errno", bad).daemon_errno, 0) << bad;
  }
}

TEST(TrailersTest, ABadEscapeInAMessageStaysAsItIs) {
  EXPECT_EQ(StatusWith("grpc-message", "a%20%c3%A9%zz%-1%4").message, "a \xc3\xa9%zz%-1%4");
}

TEST(TrailersTest, AnyMessageSurvivesItsEncoding) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    std::mt19937 random(seed);
    const std::string message = RandomText(random, 30);
    std::string encoded;
    for (const char byte : message) {
      char escape[4];
      std::snprintf(escape, sizeof escape, "%%%02X", static_cast<uint8_t>(byte));
      encoded += byte == '%' || random() % 2 == 0 ? std::string(escape) : std::string(1, byte);
    }
    ASSERT_EQ(StatusWith("grpc-message", encoded).message, message) << "seed " << seed;
  }
}

TEST(TrailersTest, AnyValueGivesCodesInRangeAndNoLongerMessage) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    std::mt19937 random(seed);
    const std::string value = RandomText(random, 6, "%%0019aF- \0\xff"s);
    CallStatus status;
    for (const char* name : {"grpc-status", "grpc-message", "xrcm-errno"}) status.Read(name, value);
    ASSERT_TRUE(status.code >= 0 && status.code < 4096) << "seed " << seed;
    ASSERT_TRUE(status.daemon_errno == 0 || status.daemon_errno == status.code) << "seed " << seed;
    ASSERT_LE(status.message.size(), value.size()) << "seed " << seed;
  }
}

}  // namespace
}  // namespace xrcm::client

// The messages of `alltoall`, and how a receiver tells that one was damaged. Plain functions.
#ifndef BENCH_JOB_MESSAGE_H_
#define BENCH_JOB_MESSAGE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace xrcm::bench {

enum class Kind : uint32_t {
  kData,
  kLast,    // The sender's last numbered message to this rank. Its payload is a Farewell.
  kReport,  // To rank 0. Its payload is the sender's Counts.
  kDone,    // From rank 0: every rank has reported, so any may exit.
};

struct Header {
  uint64_t job = 0;  // A checksum of the domain's name.
  uint64_t sequence = 0;
  uint32_t source = 0;
  uint32_t destination = 0;
  Kind kind = Kind::kData;
  uint32_t payload_bytes = 0;
};

struct Message {
  Header header;
  std::span<const std::byte> payload;
  bool damaged = false;
};

// Any one flipped bit changes it.
uint64_t Checksum(std::span<const std::byte> bytes);

// Bytes that differ from seed to seed.
void FillPattern(uint64_t seed, std::span<std::byte> bytes);

// A message is a header, its payload and their checksum, twice over. So a receiver can count a
// damaged message and still act on it, and the job ends with its totals instead of a time-out.
constexpr size_t MessageBytes(size_t payload_bytes) {
  return 2 * (sizeof(Header) + payload_bytes + sizeof(uint64_t));
}

// Returns the part of `buffer` that it filled. It sets `payload_bytes` itself.
std::span<std::byte> Encode(Header header, std::span<const std::byte> payload,
                            std::span<std::byte> buffer);

// Nothing if both copies are damaged.
std::optional<Message> Decode(std::span<const std::byte> bytes);

}  // namespace xrcm::bench

#endif  // BENCH_JOB_MESSAGE_H_

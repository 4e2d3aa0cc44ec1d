#include "bench/job/message.h"

#include <algorithm>
#include <cstring>

namespace xrcm::bench {
namespace {

// The finaliser of SplitMix64. It is one to one, so a changed word always changes a checksum.
uint64_t Mix(uint64_t word) {
  word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
  word = (word ^ word >> 27) * 0x94d049bb133111eb;
  return word ^ word >> 31;
}

std::optional<Message> DecodeCopy(std::span<const std::byte> copy) {
  const std::span<const std::byte> body = copy.first(copy.size() - sizeof(uint64_t));
  uint64_t checksum;
  std::memcpy(&checksum, body.data() + body.size(), sizeof(checksum));
  Message message = {.payload = body.subspan(sizeof(Header))};
  std::memcpy(&message.header, body.data(), sizeof(Header));
  if (checksum != Checksum(body) || message.header.payload_bytes != message.payload.size()) {
    return std::nullopt;
  }
  return message;
}

}  // namespace

uint64_t Checksum(std::span<const std::byte> bytes) {
  uint64_t sum = bytes.size() + 1;
  uint64_t word;
  for (; bytes.size() >= sizeof(word); bytes = bytes.subspan(sizeof(word))) {
    std::memcpy(&word, bytes.data(), sizeof(word));
    sum = Mix(sum ^ word);
  }
  word = 0;
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(&word));
  return Mix(sum ^ word);
}

void FillPattern(uint64_t seed, std::span<std::byte> bytes) {
  seed = Mix(seed);
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    const uint64_t word = Mix(seed + at + 1);
    std::memcpy(&bytes[at], &word, std::min(sizeof(word), bytes.size() - at));
  }
}

std::span<std::byte> Encode(Header header, std::span<const std::byte> payload,
                            std::span<std::byte> buffer) {
  header.payload_bytes = static_cast<uint32_t>(payload.size());
  const size_t body = sizeof(header) + payload.size();
  const size_t copy = body + sizeof(uint64_t);
  std::memcpy(buffer.data(), &header, sizeof(header));
  std::ranges::copy(payload, buffer.data() + sizeof(header));
  const uint64_t checksum = Checksum(buffer.first(body));
  std::memcpy(&buffer[body], &checksum, sizeof(checksum));
  std::memcpy(&buffer[copy], buffer.data(), copy);
  return buffer.first(2 * copy);
}

std::optional<Message> Decode(std::span<const std::byte> bytes) {
  if (bytes.size() < MessageBytes(0) || bytes.size() % 2 != 0) return std::nullopt;
  const size_t half = bytes.size() / 2;
  std::optional<Message> message = DecodeCopy(bytes.first(half));
  if (!message) message = DecodeCopy(bytes.last(half));
  if (message) message->damaged = std::memcmp(bytes.data(), &bytes[half], half) != 0;
  return message;
}

}  // namespace xrcm::bench

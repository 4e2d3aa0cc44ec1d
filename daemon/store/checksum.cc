#include "daemon/store/checksum.h"

#include <zlib.h>

#include <cstdint>
#include <numeric>

namespace xrcm::daemon {
namespace {

// The tag of a fixed32 with Protobuf's highest field number.
constexpr std::string_view kTag = "\xfd\xff\xff\xff\x0f";
constexpr size_t kFieldBytes = kTag.size() + sizeof(uint32_t);

// In the host's byte order, since the file never leaves its node.
std::string ChecksumField(const RowKey& key, std::string_view body) {
  const uint64_t words[] = {static_cast<uint64_t>(key.domain), static_cast<uint64_t>(key.kind),
                            key.id};
  uint32_t sum = crc32_z(0, reinterpret_cast<const Bytef*>(words), sizeof(words));
  if (!body.empty()) sum = crc32_z(sum, reinterpret_cast<const Bytef*>(body.data()), body.size());
  return std::string(kTag).append(reinterpret_cast<const char*>(&sum), sizeof(sum));
}

// One byte may differ, so that damage to the tag does not pass for a row without a checksum.
bool StartsWithTag(std::string_view stored) {
  return stored.size() >= kTag.size() &&
         std::inner_product(kTag.begin(), kTag.end(), stored.begin(), 0, std::plus(),
                            std::not_equal_to()) <= 1;
}

}  // namespace

std::string AddChecksum(const RowKey& key, std::string_view body) {
  return ChecksumField(key, body).append(body);
}

std::optional<std::string_view> VerifyAndStripChecksum(const RowKey& key, std::string_view stored) {
  if (!StartsWithTag(stored)) return stored;
  if (stored.size() < kFieldBytes) return std::nullopt;
  const std::string_view body = stored.substr(kFieldBytes);
  if (!stored.starts_with(ChecksumField(key, body))) return std::nullopt;
  return body;
}

}  // namespace xrcm::daemon

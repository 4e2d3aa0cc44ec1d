#include "client/lib/rpc/framing.h"

#include <endian.h>

#include <cstdint>
#include <cstring>
#include <utility>

namespace xrcm::client {
namespace {

constexpr size_t kPrefixBytes = 1 + sizeof(uint32_t);

// Moves bytes to the end of `part` until it has `size`, and says whether it has.
bool FillUp(std::string& part, size_t size, std::string_view& bytes) {
  const std::string_view taken = bytes.substr(0, size - part.size());
  part.append(taken);
  bytes.remove_prefix(taken.size());
  return part.size() == size;
}

}  // namespace

void AppendFramed(std::string_view message, std::string& out) {
  const uint32_t length = htobe32(static_cast<uint32_t>(message.size()));
  out.reserve(out.size() + kPrefixBytes + message.size());
  out.push_back('\0');
  out.append(reinterpret_cast<const char*>(&length), sizeof length);
  out.append(message);
}

bool MessageReader::Feed(std::string_view bytes, std::vector<std::string>& messages) {
  while (FillUp(prefix_, kPrefixBytes, bytes)) {
    uint32_t length = 0;
    std::memcpy(&length, &prefix_[1], sizeof length);
    length = be32toh(length);
    if (prefix_[0] != 0 || length > kMaxMessageBytes) return false;
    if (!FillUp(message_, length, bytes)) break;
    messages.push_back(std::exchange(message_, {}));
    prefix_.clear();
  }
  return true;
}

}  // namespace xrcm::client

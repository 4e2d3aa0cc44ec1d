#include "client/lib/rpc/call_status.h"

#include <charconv>
#include <optional>

#include "proto/constants.h"

namespace xrcm::client {
namespace {

// Linux's errnos are below 4096, and gRPC's codes below 17.
constexpr unsigned kLargestCode = 4095;

std::optional<int> ParseCode(std::string_view text, int base) {
  unsigned number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base);
  if (error != std::errc() || end != text.end() || number > kLargestCode) return std::nullopt;
  return static_cast<int>(number);
}

// gRPC asks that a bad escape be kept as it is, and never fail the call.
std::string DecodePercents(std::string_view text) {
  std::string decoded;
  while (!text.empty()) {
    const std::optional<int> byte =
        text.size() >= 3 && text[0] == '%' ? ParseCode(text.substr(1, 2), 16) : std::nullopt;
    decoded.push_back(byte ? static_cast<char>(*byte) : text[0]);
    text.remove_prefix(byte ? 3 : 1);
  }
  return decoded;
}

}  // namespace

void CallStatus::Read(std::string_view name, std::string_view value) {
  if (name == "grpc-status") {
    code = ParseCode(value, 10).value_or(kUnknown);
  } else if (name == "grpc-message") {
    message = DecodePercents(value);
  } else if (name == protocol::kErrnoMetadata) {
    daemon_errno = ParseCode(value, 10).value_or(0);
  }
}

}  // namespace xrcm::client

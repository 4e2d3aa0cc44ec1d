// gRPC's framing of the messages within one HTTP/2 stream. Each has a prefix of five bytes: whether
// it is compressed, and its length as a big-endian 32-bit number. One thread at a time.
#ifndef CLIENT_LIB_RPC_FRAMING_H_
#define CLIENT_LIB_RPC_FRAMING_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace xrcm::client {

// Adds the prefix and the message to `out`.
void AppendFramed(std::string_view message, std::string& out);

// Puts messages together from the pieces in which they arrive.
class MessageReader {
 public:
  // The daemon's largest answer, a full batch of errors, is about 4 MiB.
  static constexpr size_t kMaxMessageBytes = 64 << 20;

  // Adds to `messages` those that `bytes` complete. False, for good, at a message that is too long,
  // or that is compressed, which the library never offers to accept.
  bool Feed(std::string_view bytes, std::vector<std::string>& messages);
  bool between_messages() const { return prefix_.empty(); }

 private:
  std::string prefix_;
  // It grows with what has arrived, so a false length costs no memory.
  std::string message_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_RPC_FRAMING_H_

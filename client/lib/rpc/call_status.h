// How a gRPC call ended, as its trailers say. A plain value.
#ifndef CLIENT_LIB_RPC_CALL_STATUS_H_
#define CLIENT_LIB_RPC_CALL_STATUS_H_

#include <string>
#include <string_view>

namespace xrcm::client {

struct CallStatus {
  // gRPC's status codes, as far as the library tells them apart.
  enum Code : int {
    kNone = -1,  // The stream ended without one.
    kOk = 0,
    kUnknown = 2,
    kDeadlineExceeded = 4,
    kUnimplemented = 12,
  };

  // Takes one header or trailer. It ignores those that it does not know.
  void Read(std::string_view name, std::string_view value);

  int code = kNone;
  // The daemon's own errno. It is 0 if gRPC ended the call, and not the daemon's rules.
  int daemon_errno = 0;
  // Any bytes.
  std::string message;
  // The stream's bytes were not whole gRPC messages.
  bool garbled = false;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_RPC_CALL_STATUS_H_

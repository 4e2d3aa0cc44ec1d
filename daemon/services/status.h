// How an Error ends a local call; types.proto describes it.
#ifndef DAEMON_SERVICES_STATUS_H_
#define DAEMON_SERVICES_STATUS_H_

#include <grpcpp/server_context.h>

#include <cerrno>

#include "proto/constants.h"
#include "xrcm/result.h"

namespace xrcm::daemon {

// Never UNAVAILABLE, which tells a caller to try again.
inline grpc::StatusCode StatusCodeOf(int code) {
  switch (code) {
    case ENOENT:
      return grpc::NOT_FOUND;
    case EEXIST:
      return grpc::ALREADY_EXISTS;
    case EINVAL:
    case E2BIG:
    case ENAMETOOLONG:
      return grpc::INVALID_ARGUMENT;
    case EPERM:
      return grpc::PERMISSION_DENIED;
    case EDQUOT:
    case ENOMEM:
    case ENOBUFS:
    case EAGAIN:
      return grpc::RESOURCE_EXHAUSTED;
    case ETIMEDOUT:
      return grpc::DEADLINE_EXCEEDED;
    case ECANCELED:
      return grpc::ABORTED;
    default:
      return grpc::FAILED_PRECONDITION;
  }
}

inline grpc::Status Refusal(grpc::CallbackServerContext& context, const Error& error) {
  // Percent-encoding can triple it, and clients take 8 KiB of metadata.
  constexpr size_t kMaxMessageBytes = 2400;
  context.AddTrailingMetadata(protocol::kErrnoMetadata, std::to_string(error.code));
  return {StatusCodeOf(error.code), error.message.substr(0, kMaxMessageBytes)};
}

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_STATUS_H_

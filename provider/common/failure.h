// Why an operation failed. A plain value.

#ifndef PROVIDER_COMMON_FAILURE_H_
#define PROVIDER_COMMON_FAILURE_H_

#include <rdma/fi_errno.h>

#include <cerrno>
#include <cstddef>
#include <string>

namespace xrcm::ofi {

struct Failure {
  int code = 0;  // A positive FI_* errno, or 0 if nothing failed.
  std::string message;
  size_t overflow = 0;  // With FI_ETRUNC: the bytes that did not fit.

  explicit operator bool() const { return code != 0; }
};

inline constexpr char kPeerEnded[] =
    "its endpoint was closed, or its process has ended; see that rank's own output";

inline Failure FromErrno(int code, const std::string& what) {
  return {code, what + ": " + fi_strerror(code) +
                    (code == ENOMEM || code == EPERM ? "; check `ulimit -l`" : "")};
}

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_FAILURE_H_

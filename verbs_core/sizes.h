// Words for the sizes that a device refuses, where its own answer is a bare errno. Any thread.
#ifndef VERBS_CORE_SIZES_H_
#define VERBS_CORE_SIZES_H_

#include <cerrno>
#include <cstdint>
#include <string>

#include "verbs_core/context.h"
#include "xrcm/result.h"

namespace xrcm::verbs {

inline Status CheckSize(const Context& context, const char* what, int64_t size, int64_t limit) {
  if (size >= 1 && size <= limit) return {};
  return Error{EINVAL, std::string(what) + " " + std::to_string(size) + " is outside what " +
                           context.name() + " allows: 1 to " + std::to_string(limit)};
}

// The rings of CQs, SRQs and send queues are pinned, and count as locked memory. Linux gives EPERM
// for a limit of 0.
inline const char* MemoryAdvice(int code) {
  if (code == EPERM) return "Check the locked-memory limit (`ulimit -l`)";
  return code == ENOMEM ? "The device has run out, or the locked-memory limit (`ulimit -l`) is low"
                        : "";
}

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_SIZES_H_

#include "provider/common/process.h"

#include <cstdlib>

namespace xrcm::ofi {

std::string_view ReadVariable(const char* name) {
  const char* const value = secure_getenv(name);
  return value != nullptr ? value : "";
}

// Two threads may both install the handler. A fork then counts twice, which does no harm.
int WatchForks() {
  static constinit std::atomic<bool> watching = false;
  if (watching) return 0;
  const int code = pthread_atfork(nullptr, nullptr, [] { ++ProcessStamp::forks_; });
  if (code == 0) watching = true;
  return code;
}

}  // namespace xrcm::ofi

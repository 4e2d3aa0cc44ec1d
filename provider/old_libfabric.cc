// fi_log_ready, which FI_WARN_SPARSE calls and libfabric 1.11 (Ubuntu 22.04) lacks. With this
// hidden copy the provider asks libfabric only for what that version has. Any thread.
#include <rdma/fabric.h>
#include <rdma/providers/fi_log.h>

#include <atomic>
#include <chrono>

// `showtime` belongs to one call site: when it may next print, in milliseconds.
int fi_log_ready(const fi_provider* prov, fi_log_level level, fi_log_subsys subsys,
                 uint64_t* showtime) {
  constexpr uint64_t kIntervalMs = 2000;
  if (fi_log_enabled(prov, level, subsys) == 0) return 0;
  const uint64_t now =
      std::chrono::steady_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
  const std::atomic_ref<uint64_t> next(*showtime);
  if (now < next) return 0;
  next = now + kIntervalMs;
  return 1;
}

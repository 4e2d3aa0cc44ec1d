// Counts, for each user, the memory of requests that are yet to be handled and of replies that are
// yet to be read. That memory is the daemon's, so the user's cgroup does not limit it. The local
// server owns it. Any thread.
#ifndef DAEMON_SERVICES_BUFFER_QUOTA_H_
#define DAEMON_SERVICES_BUFFER_QUOTA_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "xrcm/result.h"

namespace xrcm::daemon {

class BufferQuota {
 public:
  // The bytes count for as long as any copy of this lives.
  using Charge = std::shared_ptr<void>;

  void SetBytesPerUser(uint32_t limit) { limit_ = limit; }

  // Fails only once the limit has been reached, so even a low limit lets any single message
  // through.
  Status CheckRoom(uint32_t uid);
  Charge Add(uint32_t uid, size_t bytes);

 private:
  std::atomic<uint32_t> limit_ = 0;
  std::mutex mutex_;
  std::map<uint32_t, size_t> bytes_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_BUFFER_QUOTA_H_

#include "daemon/services/buffer_quota.h"

#include "daemon/core/describe.h"

namespace xrcm::daemon {

Status BufferQuota::CheckRoom(uint32_t uid) {
  const std::lock_guard lock(mutex_);
  const auto held = bytes_.find(uid);
  if (held == bytes_.end() || held->second < limit_) return {};
  return OverLimit(User(uid), "bytes of queued requests and unread replies",
                   "buffer_bytes_per_user", limit_, "this node");
}

BufferQuota::Charge BufferQuota::Add(uint32_t uid, size_t bytes) {
  const std::lock_guard lock(mutex_);
  bytes_[uid] += bytes;
  return {nullptr, [this, uid, bytes](void*) {
            const std::lock_guard releasing(mutex_);
            if ((bytes_[uid] -= bytes) == 0) bytes_.erase(uid);
          }};
}

}  // namespace xrcm::daemon

#include "provider/api/event_queue.h"

#include <cstdio>

#include "provider/api/wait.h"

namespace xrcm::ofi {

int EventQueue::Open(fid_fabric* fabric, fi_eq_attr* attr, fid_eq** out, void* context) {
  if (attr == nullptr) return -FI_EINVAL;
  if (!IsOffered(attr->wait_obj)) return -FI_ENOSYS;
  return Guarded([&] {
    *out = new EventQueue(static_cast<Fabric*>(fabric), *attr, context);
    return 0;
  });
}

EventQueue::EventQueue(Fabric* fabric, const fi_eq_attr& attr, void* context)
    : fabric_(fabric),
      writable_((attr.flags & FI_WRITE) != 0),
      waitable_(attr.wait_obj != FI_WAIT_NONE) {
  static fi_ops_eq operations = {
      .size = sizeof(fi_ops_eq),
      .read = Read,
      .readerr = [](fid_eq*, fi_eq_err_entry*, uint64_t) -> ssize_t { return -FI_EAGAIN; },
      .write = Write,
      .sread = WaitAndRead,
      .strerror =
          [](fid_eq*, int code, const void*, char* buffer, size_t size) {
            if (buffer != nullptr) std::snprintf(buffer, size, "%s", fi_strerror(code));
            return fi_strerror(code);
          },
  };
  fid = {FI_CLASS_EQ, context, &closing_ops<EventQueue>};
  ops = &operations;
}

ssize_t EventQueue::Read(fid_eq* eq, uint32_t* type, void* buffer, size_t size, uint64_t flags) {
  auto& self = *static_cast<EventQueue*>(eq);
  const std::lock_guard lock(self.mutex_);
  if (self.events_.empty()) return -FI_EAGAIN;
  const Event& event = self.events_.front();
  if (size < event.bytes.size()) return -FI_ETOOSMALL;
  *type = event.type;
  const size_t copied = event.bytes.copy(static_cast<char*>(buffer), size);
  if ((flags & FI_PEEK) == 0) self.events_.pop_front();
  return static_cast<ssize_t>(copied);
}

ssize_t EventQueue::WaitAndRead(fid_eq* eq, uint32_t* type, void* buffer, size_t size,
                                int timeout_ms, uint64_t flags) {
  if (!static_cast<EventQueue*>(eq)->waitable_) return -FI_EINVAL;
  ssize_t result = 0;
  WaitUntil(timeout_ms, [&] {
    result = Read(eq, type, buffer, size, flags);
    return result != -FI_EAGAIN;
  });
  return result;
}

ssize_t EventQueue::Write(fid_eq* eq, uint32_t type, const void* buffer, size_t size, uint64_t) {
  auto& self = *static_cast<EventQueue*>(eq);
  if (!self.writable_) return -FI_EINVAL;
  return Guarded([&] {
    const std::lock_guard lock(self.mutex_);
    self.events_.push_back({type, std::string(static_cast<const char*>(buffer), size)});
    return static_cast<ssize_t>(size);
  });
}

}  // namespace xrcm::ofi

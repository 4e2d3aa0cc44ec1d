#include "provider/api/event_queue.h"

namespace xrcm::ofi {

int EventQueue::Open(fid_fabric* fabric, fi_eq_attr* attr, fid_eq** out, void* context) {
  if (attr == nullptr) return -FI_EINVAL;
  return Guarded([&] {
    return OpenWaitable(new EventQueue(static_cast<Fabric*>(fabric), *attr, context),
                        attr->wait_obj, attr->wait_set, out);
  });
}

EventQueue::EventQueue(Fabric* fabric, const fi_eq_attr& attr, void* context)
    : fabric_(fabric), writable_((attr.flags & FI_WRITE) != 0) {
  static fi_ops_eq operations = {
      .size = sizeof(fi_ops_eq),
      .read = Read,
      .readerr = ReadError,
      .write = Write,
      .sread = WaitAndRead,
      .strerror = ErrorData::Describe,
  };
  fid = {FI_CLASS_EQ, context, &closing_ops<EventQueue>};
  ops = &operations;
}

void EventQueue::Push(uint32_t type, const void* bytes, size_t size) {
  const std::lock_guard lock(mutex_);
  events_.push_back({type, std::string(static_cast<const char*>(bytes), size)});
  wait_.WakeIfArmed();
}

void EventQueue::PushError(const fi_eq_entry& fields, const Failure& failure) {
  const std::lock_guard lock(mutex_);
  errors_.push_back({fields, failure});
  wait_.WakeIfArmed();
}

int EventQueue::ArmUnlessReady() {
  const std::lock_guard lock(mutex_);
  if (!events_.empty() || !errors_.empty()) return -FI_EAGAIN;
  wait_.Arm();
  return 0;
}

ssize_t EventQueue::ReadError(fid_eq* eq, fi_eq_err_entry* out, uint64_t flags) {
  auto& self = *static_cast<EventQueue*>(eq);
  const std::lock_guard lock(self.mutex_);
  if (self.errors_.empty()) return -FI_EAGAIN;
  const auto& [fields, failure] = self.errors_.front();
  out->fid = fields.fid;
  out->context = fields.context;
  out->data = fields.data;
  out->err = out->prov_errno = failure.code;
  self.error_data_.GiveSentence(failure.message, out->err_data, out->err_data_size);
  if ((flags & FI_PEEK) == 0) self.errors_.pop_front();
  return sizeof(*out);
}

ssize_t EventQueue::Read(fid_eq* eq, uint32_t* type, void* buffer, size_t size, uint64_t flags) {
  auto& self = *static_cast<EventQueue*>(eq);
  const std::lock_guard lock(self.mutex_);
  if (!self.errors_.empty()) return -FI_EAVAIL;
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
  auto& self = *static_cast<EventQueue*>(eq);
  if (!self.wait_.allows_blocking()) return -FI_EINVAL;
  ssize_t result = 0;
  self.wait_.Block(
      timeout_ms, WaitObject::OnSignal::kReturn,
      [&] { return (result = Read(eq, type, buffer, size, flags)) != -FI_EAGAIN; },
      [&] { return self.ArmUnlessReady() == 0; });
  return result;
}

ssize_t EventQueue::Write(fid_eq* eq, uint32_t type, const void* buffer, size_t size, uint64_t) {
  auto& self = *static_cast<EventQueue*>(eq);
  if (!self.writable_) return -FI_EINVAL;
  return Guarded([&] {
    self.Push(type, buffer, size);
    return static_cast<ssize_t>(size);
  });
}

}  // namespace xrcm::ofi

#include "provider/api/completion_queue.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

namespace xrcm::ofi {
namespace {

// Each format's struct is a prefix of the next one's, so a read copies the start of a tagged entry.
size_t EntrySize(fi_cq_format format) {
  switch (format) {
    case FI_CQ_FORMAT_MSG:
      return sizeof(fi_cq_msg_entry);
    case FI_CQ_FORMAT_DATA:
      return sizeof(fi_cq_data_entry);
    case FI_CQ_FORMAT_TAGGED:
      return sizeof(fi_cq_tagged_entry);
    default:
      return sizeof(fi_cq_entry);
  }
}

// From API version 1.20, the source address follows the fields that older headers declare.
constexpr size_t kErrorSourceOffset = offsetof(fi_cq_err_entry, err_data_size) + sizeof(size_t);

}  // namespace

int CompletionQueue::Open(fid_domain* domain, fi_cq_attr* attr, fid_cq** out, void* context) {
  if (attr == nullptr || attr->format > FI_CQ_FORMAT_TAGGED) return -FI_EINVAL;
  if ((attr->flags & ~FI_AFFINITY) != 0) return -FI_EBADFLAGS;
  // The smallest, so that it fits whatever the caller reads into.
  if (attr->format == FI_CQ_FORMAT_UNSPEC) attr->format = FI_CQ_FORMAT_CONTEXT;
  return Guarded([&] {
    return OpenWaitable(new CompletionQueue(static_cast<Domain*>(domain), *attr, context),
                        attr->wait_obj, attr->wait_set, out);
  });
}

CompletionQueue::CompletionQueue(Domain* domain, const fi_cq_attr& attr, void* context)
    : domain_(domain), entry_size_(EntrySize(attr.format)), wait_(domain) {
  static fi_ops_cq operations = {
      .size = sizeof(fi_ops_cq),
      .read = [](fid_cq* cq, void* buffer,
                 size_t count) { return Read(cq, buffer, count, nullptr); },
      .readfrom = Read,
      .readerr = ReadError,
      .sread =
          [](fid_cq* cq, void* buffer, size_t count, const void* condition, int timeout_ms) {
            return WaitAndRead(cq, buffer, count, nullptr, condition, timeout_ms);
          },
      .sreadfrom = WaitAndRead,
      .signal = Signal,
      .strerror = ErrorData::Describe,
  };
  fid = {FI_CLASS_CQ, context, &closing_ops<CompletionQueue>};
  ops = &operations;
}

void CompletionQueue::Push(const fi_cq_tagged_entry& fields, fi_addr_t source,
                           const Failure& failure) {
  PushError(fields, source, {failure});
}

void CompletionQueue::GrowAndPush(const fi_cq_tagged_entry& fields, fi_addr_t source) {
  entries_.push_back({fields, source, false});
  wait_.WakeIfArmed();
}

void CompletionQueue::PushUnknownSource(const fi_cq_tagged_entry& fields, const Address& sender) {
  PushError(fields, FI_ADDR_NOTAVAIL, {{FI_EADDRNOTAVAIL}, sender});
}

void CompletionQueue::PushError(const fi_cq_tagged_entry& fields, fi_addr_t source, Error error) {
  // The two lists must stay in step even if memory runs out.
  entries_.push_back({fields, source, true});
  try {
    errors_.push_back(std::move(error));
  } catch (...) {
    entries_.pop_back();
    throw;
  }
  wait_.WakeIfArmed();
}

bool CompletionQueue::TakeOnlyEntry(void* buffer, size_t count, const fi_addr_t* sources) {
  if (entries_.size() != 1 || entries_.front().failed || count == 0 || sources != nullptr ||
      entry_size_ != sizeof(fi_cq_tagged_entry)) {
    return false;
  }
  std::memcpy(buffer, &entries_.front().fields, sizeof(fi_cq_tagged_entry));
  entries_.pop_back();
  return true;
}

ssize_t CompletionQueue::Take(char* buffer, size_t count, fi_addr_t* sources) {
  if (entries_[taken_].failed) return -FI_EAVAIL;
  size_t copied = 0;
  for (; copied < count && taken_ < entries_.size() && !entries_[taken_].failed; ++copied) {
    const Entry& entry = entries_[taken_++];
    std::memcpy(buffer + copied * entry_size_, &entry.fields, entry_size_);
    if (sources != nullptr) sources[copied] = entry.source;
  }
  DropTaken();
  return static_cast<ssize_t>(copied);
}

void CompletionQueue::DropTaken() {
  if (taken_ * 2 < entries_.size()) return;
  entries_.erase(entries_.begin(), entries_.begin() + static_cast<ptrdiff_t>(taken_));
  taken_ = 0;
}

ssize_t CompletionQueue::Read(fid_cq* cq, void* buffer, size_t count, fi_addr_t* sources) {
  auto& self = *static_cast<CompletionQueue*>(cq);
  if (self.domain_->inherited()) return -ECHILD;
  std::unique_lock lock(*self.domain_);
  const bool any_failed = self.domain_->Progress();
  if (!self.entries_.empty()) {
    return self.TakeOnlyEntry(buffer, count, sources)
               ? 1
               : self.Take(static_cast<char*>(buffer), count, sources);
  }
  if (any_failed || self.error_without_entry_ != 0) [[unlikely]] {
    if (const int error = self.TakeError(count); error != -FI_EAGAIN) return error;
  }
  lock.unlock();
  self.domain_->YieldIfContended();
  return -FI_EAGAIN;
}

int CompletionQueue::TakeError(size_t count) {
  if (const int error = domain_->FinalErrorFor(*this); error != 0) return error;
  // A read of no entries only makes progress, and its caller may well ignore the result.
  if (error_without_entry_ == 0 || count == 0) return -FI_EAGAIN;
  return -std::exchange(error_without_entry_, 0);
}

bool CompletionQueue::IsReadable(bool any_failed) const {
  if (!entries_.empty() || error_without_entry_ != 0) return true;
  const int error = any_failed ? domain_->FinalErrorFor(*this) : 0;
  return error != 0 && error != -FI_EAGAIN;
}

int CompletionQueue::ArmUnlessReadable() {
  if (domain_->inherited()) return -ECHILD;
  const std::lock_guard lock(*domain_);
  if (IsReadable(domain_->PrepareForSleeper())) return -FI_EAGAIN;
  wait_.Arm();
  return 0;
}

int CompletionQueue::ArmUnlessReady() {
  return signal_unheard_.exchange(false) ? -FI_EAGAIN : ArmUnlessReadable();
}

// The man page lets a provider ignore the condition.
ssize_t CompletionQueue::WaitAndRead(fid_cq* cq, void* buffer, size_t count, fi_addr_t* sources,
                                     const void*, int timeout_ms) {
  auto& self = *static_cast<CompletionQueue*>(cq);
  if (!self.wait_.allows_blocking()) return -FI_EINVAL;
  const uint64_t signals = self.signals_;
  ssize_t result = 0;
  const auto read = [&] {
    result = Read(cq, buffer, count, sources);
    if (result != -FI_EAGAIN) return true;
    return self.signal_unheard_.exchange(false) || self.signals_ != signals;
  };
  self.wait_.Block(timeout_ms, WaitObject::OnSignal::kReturn, read,
                   [&] { return self.ArmUnlessReadable() == 0; });
  return result;
}

// Wakes every thread that waits. If none does, the next wait returns at once, so that a signal that
// comes just before a wait is not lost.
int CompletionQueue::Signal(fid_cq* cq) {
  auto& self = *static_cast<CompletionQueue*>(cq);
  if (self.wait_.kind() == FI_WAIT_NONE) return -FI_EINVAL;
  self.signal_unheard_ = true;
  ++self.signals_;
  self.wait_.Wake();
  return 0;
}

ssize_t CompletionQueue::ReadError(fid_cq* cq, fi_cq_err_entry* out, uint64_t) {
  auto& self = *static_cast<CompletionQueue*>(cq);
  if (self.domain_->inherited()) return -ECHILD;
  const std::lock_guard lock(*self.domain_);
  if (self.errors_.empty()) return -FI_EAGAIN;
  const auto unread = self.entries_.begin() + static_cast<ptrdiff_t>(self.taken_);
  const auto entry = std::find_if(unread, self.entries_.end(), std::mem_fn(&Entry::failed));
  const auto& [failure, unknown_source] = self.errors_.front();

  std::memcpy(out, &entry->fields, sizeof(entry->fields));
  out->olen = failure.overflow;
  out->err = out->prov_errno = failure.code;
  if (unknown_source) {
    out->prov_errno = ErrorData::kHoldsAddress;
    self.error_data_.GiveAddress(*unknown_source, out->err_data, out->err_data_size);
  } else {
    self.error_data_.GiveSentence(failure.message, out->err_data, out->err_data_size);
  }
  if (self.domain_->api_version() >= FI_VERSION(1, 20)) {
    std::memcpy(reinterpret_cast<char*>(out) + kErrorSourceOffset, &entry->source,
                sizeof(entry->source));
  }

  self.errors_.pop_front();
  std::move_backward(unread, entry, entry + 1);
  ++self.taken_;
  self.DropTaken();
  return 1;
}

}  // namespace xrcm::ofi

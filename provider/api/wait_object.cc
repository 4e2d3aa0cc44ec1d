#include "provider/api/wait_object.h"

#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include <algorithm>
#include <climits>

#include "base/fd.h"
#include "provider/api/domain.h"
#include "provider/api/wait_set.h"
#include "provider/common/log.h"

namespace xrcm::ofi {

int WaitObject::Open(fi_wait_obj kind, fid_wait* set, fid& owner) {
  kind_ = kind;
  owner_ = &owner;
  switch (kind) {
    case FI_WAIT_NONE:
    case FI_WAIT_UNSPEC:
    case FI_WAIT_YIELD:
      return 0;
    case FI_WAIT_FD:
      return CreateDescriptor();
    case FI_WAIT_SET:
      if (set == nullptr || !Is<WaitSet>(set->fid)) return -FI_EINVAL;
      static_cast<WaitSet*>(set)->Add(owner);
      set_.Set(static_cast<WaitSet*>(set));
      return 0;
    default:
      FI_WARN(&provider, FI_LOG_CORE, "that kind of wait object is not offered; use FI_WAIT_FD\n");
      return -FI_ENOSYS;
  }
}

WaitObject::~WaitObject() {
  const Fd descriptor(descriptor_);
  if (domain_ != nullptr && domain_->inherited()) return;
  if (set_) set_->Remove(*owner_);
  if (domain_ == nullptr) return;
  const std::lock_guard lock(*domain_);
  if (armed_) domain_->RemoveSleeper(*this);
}

int WaitObject::CreateDescriptor() {
  if (descriptor_ >= 0) return 0;
  Fd created(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!created) return -errno;
  if (int none = -1; descriptor_.compare_exchange_strong(none, created.get())) created.Release();
  return 0;
}

int WaitObject::Control(int command, void* argument) {
  if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
  if (argument == nullptr) return -FI_EINVAL;
  const bool has_descriptor = kind_ == FI_WAIT_FD || kind_ == FI_WAIT_UNSPEC;
  if (command == FI_GETWAITOBJ) {
    *static_cast<fi_wait_obj*>(argument) = has_descriptor ? FI_WAIT_FD : kind_;
    return 0;
  }
  if (!has_descriptor) return -FI_ENODATA;
  if (const int result = CreateDescriptor()) return result;
  *static_cast<int*>(argument) = descriptor_;
  return 0;
}

void WaitObject::Arm() {
  if (!std::exchange(armed_, true) && domain_ != nullptr) domain_->AddSleeper(*this);
}

void WaitObject::DisarmAndWake() {
  armed_ = false;
  if (domain_ != nullptr) domain_->RemoveSleeper(*this);
  Wake();
}

void WaitObject::Wake() {
  WaitObject& target = set_ ? set_->wait_object() : *this;
  ++target.wakes_;
  if (const int descriptor = target.descriptor_; descriptor >= 0) eventfd_write(descriptor, 1);
  syscall(SYS_futex, &target.wakes_, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void WaitObject::ClearDescriptor() {
  // A forked child shares the descriptor, and would take its parent's wake-up.
  if (domain_ != nullptr && domain_->inherited()) return;
  eventfd_t count = 0;
  if (const int descriptor = descriptor_; descriptor >= 0) eventfd_read(descriptor, &count);
}

// It always passes a timeout, since Linux would restart a wait without one after most signals.
bool WaitObject::Sleep(uint32_t wakes, Clock::duration longest) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(longest);
  const timespec timeout = {std::min<time_t>(seconds.count(), INT_MAX),
                            std::chrono::nanoseconds(longest - seconds).count()};
  return syscall(SYS_futex, &wakes_, FUTEX_WAIT_PRIVATE, wakes, &timeout) == 0 || errno != EINTR;
}

}  // namespace xrcm::ofi

#include "provider/api/counter.h"

#include "provider/api/wait.h"

namespace xrcm::ofi {

int Counter::Open(fid_domain* domain, fi_cntr_attr* attr, fid_cntr** out, void* context) {
  if (attr == nullptr) return -FI_EINVAL;
  if (attr->flags != 0) return -FI_EBADFLAGS;
  if (attr->events != FI_CNTR_EVENTS_COMP || !IsOffered(attr->wait_obj)) return -FI_ENOSYS;
  return Guarded([&] {
    *out = new Counter(static_cast<Domain*>(domain), *attr, context);
    return 0;
  });
}

int Counter::Progress() {
  if (domain_->inherited()) return -ECHILD;
  const std::lock_guard lock(*domain_);
  const int error = domain_->Progress() ? domain_->FinalErrorFor(*this) : 0;
  return error == -FI_EAGAIN ? 0 : error;
}

template <Counter::Value kValue>
uint64_t Counter::Read(fid_cntr* counter) {
  auto& self = *static_cast<Counter*>(counter);
  const uint64_t before = self.*kValue;
  self.Progress();
  const uint64_t value = self.*kValue;
  if (kValue == &Counter::errors_) self.errors_seen_ = value;
  if (value == before) self.domain_->YieldIfContended();
  return value;
}

template <Counter::Value kValue>
int Counter::Add(fid_cntr* counter, uint64_t amount) {
  static_cast<Counter*>(counter)->*kValue += amount;
  return 0;
}

template <Counter::Value kValue>
int Counter::Set(fid_cntr* counter, uint64_t amount) {
  auto& self = *static_cast<Counter*>(counter);
  self.*kValue = amount;
  if (kValue == &Counter::errors_) self.errors_seen_ = amount;
  return 0;
}

// An error from before the call ends the wait too, unless the application has already seen it. The
// operation that it waits for may be the one that failed.
int Counter::Wait(fid_cntr* counter, uint64_t threshold, int timeout_ms) {
  auto& self = *static_cast<Counter*>(counter);
  if (!self.waitable_) return -FI_EINVAL;
  const uint64_t known_errors = self.errors_seen_;
  int failure = 0;
  const bool ended = WaitUntil(timeout_ms, [&] {
    failure = self.Progress();
    return self.successes_ >= threshold || self.errors_ != known_errors || failure != 0;
  });
  if (!ended) return -FI_ETIMEDOUT;
  if (self.successes_ >= threshold) return 0;
  self.errors_seen_ = self.errors_.load();
  return failure != 0 ? failure : -FI_EAVAIL;
}

Counter::Counter(Domain* domain, const fi_cntr_attr& attr, void* context)
    : domain_(domain), waitable_(attr.wait_obj != FI_WAIT_NONE) {
  static fi_ops_cntr operations = {
      .size = sizeof(fi_ops_cntr),
      .read = Read<&Counter::successes_>,
      .readerr = Read<&Counter::errors_>,
      .add = Add<&Counter::successes_>,
      .set = Set<&Counter::successes_>,
      .wait = Wait,
      .adderr = Add<&Counter::errors_>,
      .seterr = Set<&Counter::errors_>,
  };
  fid = {FI_CLASS_CNTR, context, &closing_ops<Counter>};
  ops = &operations;
}

}  // namespace xrcm::ofi

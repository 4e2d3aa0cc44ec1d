#include "provider/api/counter.h"

#include <optional>

namespace xrcm::ofi {

int Counter::Open(fid_domain* domain, fi_cntr_attr* attr, fid_cntr** out, void* context) {
  if (attr == nullptr) return -FI_EINVAL;
  if (attr->flags != 0) return -FI_EBADFLAGS;
  if (attr->events != FI_CNTR_EVENTS_COMP) return -FI_ENOSYS;
  return Guarded([&] {
    return OpenWaitable(new Counter(static_cast<Domain*>(domain), context), attr->wait_obj,
                        attr->wait_set, out);
  });
}

// No flag is defined for a counter.
int Counter::Control(int command, void* argument) {
  if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG) return wait_.Control(command, argument);
  if (argument == nullptr) return -FI_EINVAL;
  auto& flags = *static_cast<uint64_t*>(argument);
  if (command == FI_GETOPSFLAG) flags = 0;
  return flags == 0 ? 0 : -FI_EBADFLAGS;
}

int Counter::FinalError(bool any_failed) const {
  const int error = any_failed ? domain_->FinalErrorFor(*this) : 0;
  return error == -FI_EAGAIN ? 0 : error;
}

template <Counter::Which kValue>
uint64_t Counter::Read(fid_cntr* counter) {
  auto& self = *static_cast<Counter*>(counter);
  Value& value = self.*kValue;
  if (self.domain_->inherited()) return value.now;
  std::unique_lock lock(*self.domain_);
  const uint64_t before = value.now;
  self.domain_->Progress();
  const uint64_t after = value.Read();
  lock.unlock();
  if (after == before) self.domain_->YieldIfContended();
  return after;
}

template <Counter::Which kValue, bool kAdd>
int Counter::Change(fid_cntr* counter, uint64_t amount) {
  auto& self = *static_cast<Counter*>(counter);
  if (self.domain_->inherited()) return -ECHILD;
  const std::lock_guard lock(*self.domain_);
  Value& value = self.*kValue;
  value.now = kAdd ? value.now + amount : amount;
  if (!kAdd && kValue == &Counter::errors_) value.seen = amount;
  self.wait_.WakeIfArmed();
  return 0;
}

// It leaves `errors_.seen` alone, so that an error which it has announced still ends the next Wait.
int Counter::ArmUnlessReady() {
  if (domain_->inherited()) return -ECHILD;
  const std::lock_guard lock(*domain_);
  const bool any_failed = domain_->PrepareForSleeper();
  const bool new_errors =
      std::exchange(errors_at_arming_, errors_.now) != errors_.now && errors_.seen != errors_.now;
  const bool new_successes = std::exchange(successes_.seen, successes_.now) != successes_.now;
  if (new_errors || new_successes) return -FI_EAGAIN;
  // A read of a counter has no way to give this error.
  if (const int error = FinalError(any_failed)) return error;
  wait_.Arm();
  return 0;
}

// An error from before the call ends the wait too, unless the application has already seen it. The
// operation that it waits for may be the one that failed.
int Counter::Wait(fid_cntr* counter, uint64_t threshold, int timeout_ms) {
  auto& self = *static_cast<Counter*>(counter);
  if (!self.wait_.allows_blocking()) return -FI_EINVAL;
  Domain& domain = *self.domain_;
  if (domain.inherited()) return -ECHILD;
  std::optional<uint64_t> known_errors;
  int result = -FI_ETIMEDOUT;
  // Under the lock, after some progress.
  const auto has_ended = [&](bool any_failed) {
    if (!known_errors) known_errors = self.errors_.seen;
    if (self.successes_.now >= threshold) {
      self.successes_.seen = threshold;
      result = 0;
    } else if (const int error = self.FinalError(any_failed);
               error != 0 || self.errors_.now != *known_errors) {
      self.errors_.Read();
      result = error != 0 ? error : -FI_EAVAIL;
    } else {
      return false;
    }
    return true;
  };
  bool ended = false;
  const auto poll = [&] {
    if (ended) return true;
    domain.YieldIfContended();
    const std::lock_guard lock(domain);
    return has_ended(domain.Progress());
  };
  const auto arm = [&] {
    const std::lock_guard lock(domain);
    ended = has_ended(domain.PrepareForSleeper());
    if (!ended) self.wait_.Arm();
    return !ended;
  };
  self.wait_.Block(timeout_ms, WaitObject::OnSignal::kGoOn, poll, arm);
  return result;
}

Counter::Counter(Domain* domain, void* context) : domain_(domain), wait_(domain) {
  static fi_ops_cntr operations = {
      .size = sizeof(fi_ops_cntr),
      .read = Read<&Counter::successes_>,
      .readerr = Read<&Counter::errors_>,
      .add = Change<&Counter::successes_, /*kAdd=*/true>,
      .set = Change<&Counter::successes_, /*kAdd=*/false>,
      .wait = Wait,
      .adderr = Change<&Counter::errors_, /*kAdd=*/true>,
      .seterr = Change<&Counter::errors_, /*kAdd=*/false>,
  };
  fid = {FI_CLASS_CNTR, context, &closing_ops<Counter>};
  ops = &operations;
}

}  // namespace xrcm::ofi

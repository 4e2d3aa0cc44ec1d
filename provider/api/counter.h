// A completion counter. Its entry points take the domain's lock, and reading it makes progress.

#ifndef PROVIDER_API_COUNTER_H_
#define PROVIDER_API_COUNTER_H_

#include <utility>

#include "provider/api/domain.h"
#include "provider/api/wait_object.h"

namespace xrcm::ofi {

class Counter : public fid_cntr, public Parent {
 public:
  using Fid = fid_cntr;

  static int Open(fid_domain* domain, fi_cntr_attr* attr, fid_cntr** out, void* context);

  const Domain* domain() const { return domain_.get(); }

  // These two need the domain's lock.
  void Count(bool succeeded) {
    ++(succeeded ? successes_ : errors_).now;
    ++completions_;
    wait_.WakeIfArmed();
  }
  // Whether it has counted a completion since the last call with this variable, which starts at 0.
  bool HasChangedSince(uint64_t& seen) const {
    return std::exchange(seen, completions_) != completions_;
  }

  WaitObject& wait_object() { return wait_; }
  int Control(int command, void* argument);
  // -FI_EAGAIN, once, if a value is not the one that the application last read.
  int ArmUnlessReady();

 private:
  // A value, and what the application last learned of it.
  struct Value {
    uint64_t Read() { return seen = now; }

    uint64_t now = 0;
    uint64_t seen = 0;
  };
  using Which = Value Counter::*;

  Counter(Domain* domain, void* context);

  template <Which kValue>
  static uint64_t Read(fid_cntr* counter);
  template <Which kValue, bool kAdd>
  static int Change(fid_cntr* counter, uint64_t amount);
  static int Wait(fid_cntr* counter, uint64_t threshold, int timeout_ms);

  // The error of an endpoint that has failed for good, or 0. It needs the domain's lock.
  int FinalError(bool any_failed) const;

  const Use<Domain> domain_;
  Value successes_, errors_;
  uint64_t completions_ = 0;
  uint64_t errors_at_arming_ = 0;
  WaitObject wait_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_COUNTER_H_

// A completion counter. Any thread; reading it makes progress.

#ifndef PROVIDER_API_COUNTER_H_
#define PROVIDER_API_COUNTER_H_

#include <atomic>

#include "provider/api/domain.h"

namespace xrcm::ofi {

class Counter : public fid_cntr, public Parent {
 public:
  using Fid = fid_cntr;

  static int Open(fid_domain* domain, fi_cntr_attr* attr, fid_cntr** out, void* context);

  const Domain* domain() const { return domain_.get(); }

  void Count(bool succeeded) { ++(succeeded ? successes_ : errors_); }

 private:
  using Value = std::atomic<uint64_t> Counter::*;

  Counter(Domain* domain, const fi_cntr_attr& attr, void* context);

  template <Value kValue>
  static uint64_t Read(fid_cntr* counter);
  template <Value kValue>
  static int Add(fid_cntr* counter, uint64_t amount);
  template <Value kValue>
  static int Set(fid_cntr* counter, uint64_t amount);
  static int Wait(fid_cntr* counter, uint64_t threshold, int timeout_ms);

  int Progress();

  const Use<Domain> domain_;
  const bool waitable_;
  std::atomic<uint64_t> successes_ = 0;
  std::atomic<uint64_t> errors_ = 0;
  std::atomic<uint64_t> errors_seen_ = 0;  // What the application last learned of errors_.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_COUNTER_H_

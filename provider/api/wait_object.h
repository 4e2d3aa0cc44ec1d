// What threads sleep on until a completion queue, a counter, an event queue or a wait set has news.
// That object owns it. The blocking calls sleep on a futex. An eventfd exists only with FI_WAIT_FD,
// or once the application has asked for one.
//
// No wake-up is lost, because a thread *arms* the object under its owner's lock, after it has found
// no news there. Whoever adds news holds the same lock, and wakes the sleepers if it is armed.

#ifndef PROVIDER_API_WAIT_OBJECT_H_
#define PROVIDER_API_WAIT_OBJECT_H_

#include <rdma/fi_eq.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <thread>

#include "provider/api/object.h"
#include "provider/common/list.h"

namespace xrcm::ofi {

class Domain;
class WaitSet;

class WaitObject {
 public:
  // What a blocking call does when a signal handler has run in its thread.
  enum class OnSignal { kReturn, kGoOn };

  // `domain` is the one whose endpoints bring the news, if any. Its lock is then the owner's.
  explicit WaitObject(Domain* domain = nullptr) : domain_(domain) {}
  WaitObject(const WaitObject&) = delete;
  WaitObject& operator=(const WaitObject&) = delete;
  // Make it the owner's last member, so that it leaves its wait set while the owner is whole.
  ~WaitObject();

  // Call it once the owner is complete. Returns 0 or a negative errno.
  int Open(fi_wait_obj kind, fid_wait* set, fid& owner);

  // These two need the owner's lock.
  void Arm();
  void WakeIfArmed() {
    if (armed_) [[unlikely]]
      DisarmAndWake();
  }

  // The rest takes no lock, and any thread may call it.

  fi_wait_obj kind() const { return kind_; }
  bool allows_blocking() const { return kind_ != FI_WAIT_NONE && kind_ != FI_WAIT_SET; }
  // fi_control.
  int Control(int command, void* argument);
  void Wake();
  // Makes the descriptor unreadable. Arm afterwards.
  void ClearDescriptor();

  // Calls `done` until it gives true. Before each sleep it calls `arm`, which gives false if it has
  // found news instead. False if it returns for another reason. A negative timeout never ends.
  template <typename Done, typename ArmOwner>
  bool Block(int timeout_ms, OnSignal on_signal, const Done& done, const ArmOwner& arm);

  Link<WaitObject> armed_link;  // For the domain.

 private:
  using Clock = std::chrono::steady_clock;

  [[gnu::noinline]] void DisarmAndWake();
  int CreateDescriptor();
  // Returns at once unless `wakes_` is still `wakes`. False if a signal handler ran.
  bool Sleep(uint32_t wakes, Clock::duration longest);

  bool armed_ = false;
  Domain* const domain_;
  fi_wait_obj kind_ = FI_WAIT_NONE;
  fid* owner_ = nullptr;
  Use<WaitSet> set_;                 // With FI_WAIT_SET, it gets the wake-ups.
  std::atomic<uint32_t> wakes_ = 0;  // The futex.
  std::atomic<int> descriptor_ = -1;
};

template <typename Done, typename ArmOwner>
bool WaitObject::Block(int timeout_ms, OnSignal on_signal, const Done& done, const ArmOwner& arm) {
  // A sleep costs an interrupt and two thread switches. An answer that is near is cheaper to poll.
  constexpr std::chrono::microseconds kPollFirst(50);
  const Clock::duration limit =
      timeout_ms >= 0 ? std::chrono::milliseconds(timeout_ms) : Clock::duration::max();
  const Clock::time_point start = Clock::now();
  for (;;) {
    const uint32_t wakes = wakes_;
    if (done()) return true;
    const Clock::duration waited = Clock::now() - start;
    if (waited >= limit) return false;
    if (kind_ == FI_WAIT_YIELD) {
      std::this_thread::yield();
    } else if (waited >= kPollFirst && arm() && !Sleep(wakes, limit - waited)) {
      if (on_signal == OnSignal::kReturn) return done();
    }
  }
}

// Takes a new object that has `wait_object()`, and gives it to the application if that opens.
template <typename T>
int OpenWaitable(T* created, fi_wait_obj kind, fid_wait* set, typename T::Fid** out) {
  std::unique_ptr<T> object(created);
  const int result = object->wait_object().Open(kind, set, object->fid);
  if (result == 0) *out = object.release();
  return result;
}

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_WAIT_OBJECT_H_

// What an endpoint gains when it is enabled: its rails, the protocol over them, and a place on the
// progress thread. The Endpoint owns it. It is created and destroyed without the domain's lock, and
// used under it.

#ifndef PROVIDER_API_ENGINE_H_
#define PROVIDER_API_ENGINE_H_

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>

#include "provider/api/domain.h"
#include "provider/api/progress_thread.h"
#include "provider/api/reporter.h"
#include "provider/api/surveyor.h"
#include "provider/api/wake_up_policy.h"
#include "provider/memory/memory_watch.h"
#include "provider/protocol/messenger.h"

namespace xrcm::ofi {

class Engine final : private ProgressThread::Task, private MemoryWatch::Listener {
 public:
  struct Setup {
    Domain& domain;
    Reporter& sent;
    Reporter& received;
    RmaReporter& initiated;
    RmaReporter& served;
    size_t backlog_limit;
    uint64_t caps;
    bool orders_rma;
    uint32_t service;  // 0 for none.
    fid& endpoint;
    EventQueue* events;  // It is told if the endpoint fails. It may be null.
  };

  // It may wait for the daemon.
  static Failure Open(const Setup& setup, std::unique_ptr<Engine>& out);
  // Waits, up to the timeout, for what was sent to arrive. The domain must no longer list it.
  ~Engine();

  const Address& address() const { return rails_.fabric.front()->address(); }

  // These return 0 or a negative errno. Messenger explains their arguments.
  int Send(const Address& destination, const Operation& operation);
  int Receive(const Address* source, const Operation& operation, size_t min_room);
  int Access(const Address& target, const RmaOperation& operation);
  int Cancel(const void* context);
  int Progress();
  // Makes any packet or verdict wake the progress thread, and then makes progress.
  int PrepareForSleeper();

  RmaServer& rma_server() { return messenger_.rma_server(); }

  bool ReportsTo(const Parent& queue_or_counter) const {
    return sent_.ReportsTo(queue_or_counter) || received_.ReportsTo(queue_or_counter) ||
           initiated_.ReportsTo(queue_or_counter) || served_.ReportsTo(queue_or_counter);
  }
  // 0 while the endpoint works. Once it has failed: -FI_EAGAIN until its operations have all been
  // reported, and then its error.
  int FinalError();

 private:
  Engine(const Setup& setup, Rails rails);

  ProgressThread::NextStep Step() override;
  void OnPagesChanged() override;
  // What is worth waking the progress thread for, just now.
  WakeOn WorkToWakeOn() const;
  // It gives the time until the next tick.
  ProgressThread::NextStep TickIfDue();
  // Every call of the messenger goes through this.
  template <typename Call>
  int CallMessenger(const Call& call);
  // Once FinalError has one, tells the threads that sleep, and the event queue.
  [[gnu::cold]] void AnnounceFailure();
  void FlushSends();

  Domain& domain_;
  const Reporter& sent_;
  const Reporter& received_;
  const RmaReporter& initiated_;
  const RmaReporter& served_;
  const Rails rails_;
  Messenger messenger_;
  WakeUpPolicy wake_ups_{rails_};
  Surveyor surveyor_{messenger_, *rails_.counters};
  fid& endpoint_;
  EventQueue* const events_;
  ProgressThread* thread_ = nullptr;  // Once it has this task.
  // The thread does not poll for this task, and must be woken if work is left over.
  bool must_wake_thread_ = true;
  std::atomic<bool> woken_for_pages_ = false;  // Since the last step.
  // The thread must also be woken if the messenger wants its ticks more often than this.
  std::chrono::milliseconds planned_tick_period_ = kNoTicks;
  TimePoint last_tick_;
  ProgressThread::NextStep poll_pause_ = ProgressThread::kSoon;
  bool closing_ = false;
  bool out_of_memory_ = false;
  bool failure_announced_ = false;
  std::optional<std::chrono::steady_clock::time_point> found_broken_at_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_ENGINE_H_

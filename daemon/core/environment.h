// All that the core's tables and handlers know of the world, and their only way to act on it: the
// settings, the time, timers, and the batch that collects rows and effects. Node owns it. Loop
// thread only.
#ifndef DAEMON_CORE_ENVIRONMENT_H_
#define DAEMON_CORE_ENVIRONMENT_H_

#include <functional>
#include <map>
#include <string>

#include "daemon/core/effects.h"
#include "daemon/core/maps.h"
#include "daemon/core/settings.h"
#include "daemon/core/timer_queue.h"

namespace xrcm::daemon {

// The two deadlines of a call that waits for other nodes.
struct Deadlines {
  // Whether the call is answered before its items time out. Unfinished items then get EINPROGRESS,
  // and the client asks again.
  bool answers_early() const { return answer < give_up; }

  Time answer;   // The call is answered by then.
  Time give_up;  // Items that are still unfinished then fail with ETIMEDOUT.
};

class Environment {
 public:
  // `random` must be unpredictable: users see many of its numbers, and must not be able to guess
  // each other's PSNs from them.
  Environment(Settings settings, std::function<uint64_t()> random, Time start)
      : settings_(std::move(settings)), random_(std::move(random)), now_(start) {}

  const Settings& settings() const { return settings_; }
  const Limits& limits() const { return settings_.limits; }
  const std::string& node_name() const { return settings_.node; }
  Time now() const { return now_; }
  uint64_t AgeMs(Time since) const;
  // A random number that is never 0.
  uint64_t NewId() { return std::max<uint64_t>(random_(), 1); }

  void Emit(Effect effect) { batch_.effects.push_back(std::move(effect)); }
  void Log(Severity level, const char* topic, std::string text);
  void PutRow(RowKey key, const google::protobuf::MessageLite& record);
  void EraseRow(RowKey key);

  // Every call is ended exactly once, by one of these two.
  template <typename Message>
  void Reply(CallId call, Message message) {
    EndCall({call, {std::make_unique<Message>(std::move(message))}});
  }
  void Fail(CallId call, Error error) { EndCall({call, std::move(error)}); }
  // Counts a call that is about to wait against limits.waits_per_user, until the call ends. If the
  // user is at that limit, it fails the call and returns false.
  [[nodiscard]] bool StartWaitOrFail(const Call& call, size_t items = 0);
  size_t waiting_calls() const { return waits_.size(); }
  // A `timeout_ms` of 0 means the default timeout. An `answer_within_ms` of 0 means that the call
  // is not answered early.
  Deadlines DeadlinesOf(const Call& call, uint32_t timeout_ms, uint32_t answer_within_ms = 0) const;

  // A domain, client or QP may end before a job finishes or a timer fires. So callbacks capture ids
  // and look their objects up again. They may capture a handler, which lives as long as the node.
  template <typename Work>
  void RunJob(const std::string& rail, DomainId domain, Work work, JobCallback<Work> done = {}) {
    if (!done) done = [](const JobResult<Work>&) {};
    Emit(effect::RunJob{rail, domain, Job<Work>{std::move(work), std::move(done)}});
  }
  TimerId RunAt(Time when, std::function<void()> action) {
    return timers_.Add(when, std::move(action));
  }
  TimerId RunAfter(Time delay, std::function<void()> action) {
    return RunAt(now_ + delay, std::move(action));
  }
  // Returns false if the timer has already fired.
  bool CancelTimer(TimerId timer) { return timers_.Cancel(timer); }

 private:
  friend class Node;  // It sets the time and the settings, fires the timers and takes the batch.

  struct Wait {
    uint32_t uid;
    size_t weight;
  };

  void EndCall(effect::Reply reply);

  Settings settings_;
  std::function<uint64_t()> random_;
  Time now_;
  TimerQueue timers_;
  Batch batch_;
  std::map<CallId, Wait> waits_;
  std::map<uint32_t, size_t> wait_weight_by_user_;
};

// Returns a callback that runs `done`, if that is set, on its `count`th call.
std::function<void()> AfterCalls(size_t count, std::function<void()> done);

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ENVIRONMENT_H_

#include "provider/api/engine.h"

#include <new>

#include "provider/api/provider.h"
#include "provider/api/wait.h"

namespace xrcm::ofi {
namespace {

// A send that is refused at once has no error entry to hold its explanation.
[[gnu::cold]] void ExplainRefusedSend(const Address& destination, int code) {
  if (code == FI_EAGAIN || code == FI_EMSGSIZE) return;
  const std::string what = "cannot send to " + destination.ToString();
  TellUser(code == FI_EHOSTUNREACH ? Failure{code, what + ": " + kPeerEnded}
                                   : FromErrno(code, what));
}

ChannelOptions ChannelOptionsFor(const Rails& rails) {
  ChannelOptions options = {.local_rail = rails.local.get(),
                            .clock = std::chrono::steady_clock::now,
                            .timeout = std::chrono::milliseconds(settings().timeout_ms),
                            .counters = rails.counters};
  for (const std::unique_ptr<Rail>& rail : rails.fabric) options.rails.push_back(rail.get());
  return options;
}

}  // namespace

Failure Engine::Open(const Setup& setup, std::unique_ptr<Engine>& out) {
  Rails rails;
  if (Failure failure = OpenRails(setup.service, rails)) return failure;
  std::vector<int> event_fds;
  rails.ForEach([&](Rail& rail) { std::ranges::copy(rail.event_fds(), back_inserter(event_fds)); });
  std::unique_ptr<Engine> engine(new Engine(setup, std::move(rails)));
  ProgressThread& thread = ProgressThread::Get();
  // First, since the thread may take a step before Add returns.
  engine->thread_ = &thread;
  if (Failure failure = thread.Add(*engine, std::move(event_fds))) {
    engine->thread_ = nullptr;
    return failure;
  }
  MemoryWatch::AddListener(*engine);
  out = std::move(engine);
  return {};
}

Engine::Engine(const Setup& setup, Rails rails)
    : domain_(setup.domain),
      sent_(setup.sent),
      received_(setup.received),
      initiated_(setup.initiated),
      served_(setup.served),
      rails_(std::move(rails)),
      messenger_({.channels = ChannelOptionsFor(rails_),
                  .mr_cache = {settings().cached_registrations, settings().cached_bytes},
                  .backlog_limit = setup.backlog_limit,
                  .unexpected_bytes = settings().unexpected_bytes,
                  .rma_initiator = {domain_.regions().has_provider_keys(), &setup.initiated},
                  .rma_server = {setup.caps & (FI_REMOTE_READ | FI_REMOTE_WRITE),
                                 &domain_.regions(), &setup.served},
                  .orders_rma = setup.orders_rma},
                 setup.sent, setup.received),
      endpoint_(setup.endpoint),
      events_(setup.events) {
  setup.received.senders = &messenger_;
}

Engine::~Engine() {
  if (thread_ != nullptr) {
    MemoryWatch::RemoveListener(*this);
    thread_->Remove(*this);
    FlushSends();
  }
  rails_.ForEach([](Rail& rail) { rail.StopTraffic(); });
}

// No other thread knows the engine any more, so this one takes the progress thread's steps.
void Engine::FlushSends() {
  closing_ = true;
  messenger_.BeginClose();
  const bool flushed = WaitUntil(static_cast<int>(settings().timeout_ms), [this] {
    // WaitUntil naps between its calls, while the verdicts may be queued behind many packets.
    constexpr int kStepsPerNap = 256;
    ProgressThread::NextStep next = ProgressThread::kAtOnce;
    for (int i = 0; i < kStepsPerNap && next == ProgressThread::kAtOnce && !messenger_.can_close();
         ++i) {
      next = Step();
    }
    return messenger_.can_close() || next == ProgressThread::kNever;
  });
  if (flushed) return;
  (void)Guarded([] {
    TellUser({FI_ETIMEDOUT,
              "an endpoint closed with sends that have not arrived; see whether their receivers "
              "are stopped, and try `xrcctl peer ping`"});
    return 0;
  });
}

// A call that ran out of memory half-way may have lost a message, so every later one fails too. The
// application can close the endpoint and open another.
template <typename Call>
int Engine::CallMessenger(const Call& call) {
  if (out_of_memory_) [[unlikely]]
    return -FI_ENOMEM;
  try {
    const int result = call();
    if (result != 0 && messenger_.broken()) [[unlikely]] {
      TellUser(messenger_.broken());
      AnnounceFailure();
    }
    if ((messenger_.needs_progress() && must_wake_thread_) ||
        messenger_.tick_period() < planned_tick_period_) [[unlikely]] {
      must_wake_thread_ = false;
      planned_tick_period_ = {};
      if (!closing_) thread_->Wake(*this);
    }
    return result;
  } catch (const std::bad_alloc&) {
    // This text is short enough to need no allocation.
    TellUser({FI_ENOMEM, "out of memory"});
    out_of_memory_ = true;
    AnnounceFailure();
    return -FI_ENOMEM;
  }
}

int Engine::Send(const Address& destination, const Operation& operation) {
  return CallMessenger([&] {
    const int result = messenger_.Send(destination, operation);
    if (result != 0 && !messenger_.broken()) [[unlikely]]
      ExplainRefusedSend(destination, -result);
    return result;
  });
}

int Engine::Access(const Address& target, const RmaOperation& operation) {
  return CallMessenger([&] {
    const int result = messenger_.Access(target, operation);
    if (result != 0 && !messenger_.broken()) [[unlikely]]
      ExplainRefusedSend(target, -result);
    return result;
  });
}

int Engine::Receive(const Address* source, const Operation& operation, size_t min_room) {
  return CallMessenger([&] { return messenger_.Receive(source, operation, min_room); });
}

int Engine::Cancel(const void* context) {
  return CallMessenger([&] {
    messenger_.Cancel(context);
    return 0;
  });
}

int Engine::Progress() {
  wake_ups_.NoteApplicationPoll();
  return CallMessenger([&] {
    messenger_.ProgressBriefly();
    surveyor_.NoteApplicationPoll();
    return -messenger_.broken().code;
  });
}

int Engine::PrepareForSleeper() {
  constexpr int kMostPolls = 8;
  return CallMessenger([&] {
    wake_ups_.ArmNow(WakeOn::kAnyWork);
    int polls = 0;
    while (polls < kMostPolls && messenger_.Progress()) ++polls;
    // No event announces what is left.
    if (!surveyor_.SurveyBeforeSleep() || polls == kMostPolls) thread_->Wake(*this);
    return -messenger_.broken().code;
  });
}

void Engine::AnnounceFailure() {
  // The node's other ranks would otherwise wait for an endpoint that no longer answers.
  if (rails_.local && !closing_) rails_.local->StopTraffic();
  if (failure_announced_ || closing_ || FinalError() == -FI_EAGAIN) return;
  failure_announced_ = true;
  domain_.WakeSleepers();
  EventQueue* const events = events_ != nullptr ? events_ : domain_.events();
  if (events == nullptr) return;
  (void)Guarded([&] {
    events->PushError({&endpoint_, endpoint_.context},
                      out_of_memory_ ? Failure{FI_ENOMEM} : messenger_.broken());
    return 0;
  });
}

// A step deregisters what the application has freed, even while it makes no call.
void Engine::OnPagesChanged() {
  if (!woken_for_pages_.exchange(true)) thread_->Wake(*this);
}

int Engine::FinalError() {
  if (out_of_memory_) return -FI_ENOMEM;
  if (!messenger_.broken()) return 0;
  const auto now = std::chrono::steady_clock::now();
  if (!found_broken_at_) found_broken_at_ = now;
  // A rail that has run out of memory gives no more verdicts, so this wait needs a limit.
  const bool overdue = now - *found_broken_at_ > std::chrono::milliseconds(settings().timeout_ms);
  return messenger_.needs_progress() && !overdue ? -FI_EAGAIN : -messenger_.broken().code;
}

// Only the progress thread's step reads the rail's events and the clock, which keeps the
// application's polls short.
ProgressThread::NextStep Engine::Step() {
  constexpr ProgressThread::NextStep kLongestPollPause(64);
  domain_.YieldIfContended();
  domain_.LockFromBackground();
  const std::lock_guard lock(domain_, std::adopt_lock);
  must_wake_thread_ = false;
  woken_for_pages_ = false;
  planned_tick_period_ = {};
  bool busy = false;
  ProgressThread::NextStep next_timer;
  const int result = CallMessenger([&] {
    messenger_.TakeEvents();
    next_timer = wake_ups_.ArmUnlessPaused(WorkToWakeOn());
    busy = messenger_.Progress();
    next_timer = std::min(next_timer, TickIfDue());
    rails_.counters->KeepShared();
    if (!busy) next_timer = std::min(next_timer, surveyor_.SurveyInBackground());
    return 0;
  });
  if (result != 0) return ProgressThread::kNever;
  if (messenger_.broken() && !closing_) {
    thread_->IgnoreEvents(*this);
    AnnounceFailure();
  }
  if (busy || !messenger_.needs_progress()) poll_pause_ = ProgressThread::kSoon;
  if (busy) return ProgressThread::kAtOnce;
  if (messenger_.needs_progress()) {
    // A backlog may be stuck for minutes, so each empty poll lengthens the pause.
    const auto longer = std::min(poll_pause_ * 2, kLongestPollPause);
    return std::min(std::exchange(poll_pause_, longer), next_timer);
  }
  must_wake_thread_ = true;
  planned_tick_period_ = messenger_.tick_period();
  return next_timer;
}

// A backlog moves on when a verdict makes room for it.
WakeOn Engine::WorkToWakeOn() const {
  const bool any =
      domain_.has_automatic_progress() || domain_.has_sleepers() || messenger_.needs_progress();
  return any ? WakeOn::kAnyWork : WakeOn::kUrgentWork;
}

ProgressThread::NextStep Engine::TickIfDue() {
  if (messenger_.tick_period() == kNoTicks) return ProgressThread::kOnEvent;
  const TimePoint now = std::chrono::steady_clock::now();
  if (now - last_tick_ >= messenger_.tick_period()) {
    last_tick_ = now;
    messenger_.Tick();
    if (messenger_.tick_period() == kNoTicks) return ProgressThread::kOnEvent;
  }
  return std::chrono::ceil<ProgressThread::NextStep>(last_tick_ + messenger_.tick_period() - now);
}

}  // namespace xrcm::ofi

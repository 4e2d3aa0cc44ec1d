#include "provider/api/engine.h"

#include <new>

#include "provider/api/provider.h"
#include "provider/api/wait.h"

namespace xrcm::ofi {

Failure Engine::Open(const Setup& setup, std::unique_ptr<Engine>& out) {
  std::unique_ptr<Rail> rail;
  if (Failure failure = OpenRail(rail)) return failure;
  std::unique_ptr<Engine> engine(new Engine(setup, std::move(rail)));
  ProgressThread& thread = ProgressThread::Get();
  if (Failure failure = thread.Add(*engine, engine->rail_->event_fd())) return failure;
  engine->thread_ = &thread;
  out = std::move(engine);
  return {};
}

Engine::Engine(const Setup& setup, std::unique_ptr<Rail> rail)
    : domain_(setup.domain),
      rail_(std::move(rail)),
      messenger_({.channels = {.rails = {rail_.get()},
                               .clock = std::chrono::steady_clock::now,
                               .timeout = std::chrono::milliseconds(settings().timeout_ms)},
                  .mr_cache = {settings().cached_registrations, settings().cached_bytes},
                  .backlog_limit = setup.backlog_limit},
                 setup.sent, setup.received) {}

Engine::~Engine() {
  if (thread_ != nullptr) {
    thread_->Remove(*this);
    FlushSends();
  }
  rail_->StopTraffic();
}

// No other thread knows the engine any more, so this one takes the progress thread's steps.
void Engine::FlushSends() {
  closing_ = true;
  messenger_.BeginClose();
  const bool flushed = WaitUntil(static_cast<int>(settings().timeout_ms), [this] {
    using enum ProgressThread::NextStep;
    // WaitUntil naps between its calls, while the verdicts may be queued behind many packets.
    constexpr int kStepsPerNap = 256;
    ProgressThread::NextStep next = kAtOnce;
    for (int i = 0; i < kStepsPerNap && next == kAtOnce && !messenger_.can_close(); ++i) {
      next = Step();
    }
    return messenger_.can_close() || next == kNever;
  });
  if (!flushed) FI_WARN(&provider, FI_LOG_EP_CTRL, "closing with sends that have not arrived\n");
}

// A call that ran out of memory half-way may have lost a message, so every later one fails too. The
// application can close the endpoint and open another.
template <typename Call>
int Engine::CallMessenger(const Call& call) {
  if (out_of_memory_) [[unlikely]]
    return -FI_ENOMEM;
  try {
    const int result = call();
    if (messenger_.needs_progress() && must_wake_thread_ && !closing_) [[unlikely]] {
      must_wake_thread_ = false;
      thread_->Wake(*this);
    }
    return result;
  } catch (const std::bad_alloc&) {
    FI_WARN(&provider, FI_LOG_EP_DATA, "the endpoint has failed: out of memory\n");
    out_of_memory_ = true;
    return -FI_ENOMEM;
  }
}

int Engine::Send(const Address& destination, const Operation& operation) {
  return CallMessenger([&] { return messenger_.Send(destination, operation); });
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
  return CallMessenger([&] {
    messenger_.Progress();
    return -messenger_.broken().code;
  });
}

// Only this takes the rail's events. The application's polls leave them here, and stay short.
ProgressThread::NextStep Engine::Step() {
  using enum ProgressThread::NextStep;
  domain_.YieldIfContended();
  const std::lock_guard lock(domain_);
  must_wake_thread_ = false;
  bool busy = false;
  const int result = CallMessenger([&] {
    messenger_.TakeEvents();
    busy = messenger_.Progress();
    return 0;
  });
  if (result != 0) return kNever;
  if (busy) return kAtOnce;
  if (messenger_.needs_progress()) return kSoon;
  must_wake_thread_ = true;
  return kOnEvent;
}

}  // namespace xrcm::ofi

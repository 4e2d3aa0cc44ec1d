#include "client/lib/rpc/channel.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/try.h"
#include "client/lib/rpc/sockets.h"

namespace xrcm::client {
namespace {

constexpr char kOutOfMemory[] = "could not be called, as this process is out of memory";

}  // namespace

Channel::Channel(std::string path, EventLoop& loop)
    : path_(std::move(path)), source_(loop, [this] { OnSocketOrAlarm(); }) {}

Status Channel::Start() {
  const Lock lock(mutex_);
  XRCM_ASSIGN_OR_RETURN(interrupt_fd_, interrupt_.fd());
  const Status connected = Connect();
  // A daemon with a full backlog is there.
  return connected.code() == EAGAIN ? Status() : connected;
}

Status Channel::Connect() {
  if (socket_) return {};
  XRCM_ASSIGN_OR_RETURN(Fd socket, Dial(path_, SOCK_STREAM));
  XRCM_RETURN_IF_ERROR(source_.Watch(socket.get(), EPOLLIN));
  watched_events_ = EPOLLIN;
  socket_.emplace(std::move(socket));
  return {};
}

void Channel::Send(Rpc rpc) {
  const Lock lock(mutex_);
  Call& call = calls_.emplace_back(std::move(rpc));
  StartTry(call);
  WriteAndWatch();
  SetAlarm(call.due());
}

void Channel::StartTry(Call& call) noexcept try {
  const std::string request = call.EncodeRequest();
  if (const Status connected = Connect(); !connected) {
    return call.OnUnreachable(connected.error().message);
  }
  const Rpc& rpc = call.rpc();
  const bool reused = rpc.shape == Rpc::Shape::kUnaryOnReusedStream;
  const auto idle = idle_streams_.extract(rpc.method);
  const StreamId stream =
      idle ? idle.mapped() : socket_->Open(rpc.method, reused ? kNever : rpc.deadline);
  if (stream == 0) return call.OnBrokenOff(socket_->failure());
  socket_->Send(stream, request, /*last=*/!reused);
  call.OnSent(stream);
} catch (const std::bad_alloc&) {
  call.OnBrokenOff(kOutOfMemory);
}

void Channel::AbandonTry(Call& call) noexcept {
  if (call.state() == Call::State::kRunning) socket_->Cancel(call.stream());
}

void Channel::WriteAndWatch() noexcept {
  if (!socket_) return;
  socket_->Write();
  const bool full = socket_->has_unwritten_bytes();
  // epoll reports a hang-up whatever is asked for. With EPOLLONESHOT it does so only once.
  const uint32_t events = reader_is_caller_ ? EPOLLONESHOT : full ? EPOLLIN | EPOLLOUT : EPOLLIN;
  if (std::exchange(watched_events_, events) != events) source_.ChangeEvents(events);
  // A caller that reads must now wait for room too.
  if (full) WakeWaiters();
}

bool Channel::Wait(Deadline deadline, const std::function<bool()>& done) {
  Lock lock(mutex_);
  while (!done()) {
    if (Clock::now() >= deadline) return false;
    if (socket_ && !reader_) {
      ReadAsCaller(deadline, done, lock);
    } else {
      // Built for glibc before 2.30, this converts to the system clock, and a far time overflows.
      changed_.wait_until(lock, std::min(deadline, Clock::now() + std::chrono::hours(24)));
    }
  }
  return true;
}

void Channel::Wake() {
  const Lock lock(mutex_);
  WakeWaiters();
}

void Channel::WakeWaiters() {
  if (reader_is_caller_ && reader_ != std::this_thread::get_id()) interrupt_.Set(true);
  changed_.notify_all();
}

void Channel::ReadAsCaller(Deadline deadline, const std::function<bool()>& done,
                           Lock& lock) noexcept {
  reader_ = std::this_thread::get_id();
  reader_is_caller_ = true;
  while (socket_ && !done() && Clock::now() < deadline) {
    WriteAndWatch();
    const short events = socket_->has_unwritten_bytes() ? POLLIN | POLLOUT : POLLIN;
    pollfd fds[] = {{socket_->fd(), events}, {interrupt_fd_, POLLIN}};
    interrupt_.Set(false);
    lock.unlock();
    poll(fds, std::size(fds), MillisecondsUntil(deadline));
    lock.lock();
    if (fds[0].revents != 0) Read(lock);
  }
  reader_.reset();
  reader_is_caller_ = false;
  WriteAndWatch();
}

void Channel::OnSocketOrAlarm() {
  Lock lock(mutex_);
  if (socket_ && !reader_) {
    reader_ = std::this_thread::get_id();
    Read(lock);
    reader_.reset();
  }
  if (Clock::now() >= alarm_) RunDueCalls(lock);
  WriteAndWatch();
}

void Channel::Read(Lock& lock) noexcept {
  std::vector<StreamEvent> events;
  const bool open = socket_->Read(events);
  for (StreamEvent& event : events) Dispatch(event, lock);
  if (open) return;

  for (Call& call : calls_) {
    if (call.state() != Call::State::kRunning) continue;
    call.OnBrokenOff(socket_->failure());
    SetAlarm(call.due());
  }
  idle_streams_.clear();
  source_.Unwatch();
  socket_.reset();
}

void Channel::Dispatch(StreamEvent& event, Lock& lock) noexcept {
  const auto call = std::ranges::find(calls_, event.stream, &Call::stream);
  if (call == calls_.end()) {
    // It was cancelled meanwhile, or it was idle and the daemon has ended it or spoken unasked.
    socket_->Cancel(event.stream);
    std::erase_if(idle_streams_, [&](const auto& entry) { return entry.second == event.stream; });
    return;
  }
  const Rpc& rpc = call->rpc();
  if (event.end) {
    call->OnStreamEnd(*std::move(event.end));
  } else if (rpc.shape == Rpc::Shape::kStreamOfReplies) {
    DeliverStreamed(call, event.message, lock);
  } else {
    call->OnReply(std::move(event.message));
    if (rpc.shape == Rpc::Shape::kUnaryOnReusedStream) KeepForNextCall(rpc.method, event.stream);
  }
  call->state() == Call::State::kEnded ? Report(call, lock) : SetAlarm(call->due());
}

void Channel::KeepForNextCall(const char* method, StreamId stream) noexcept {
  bool kept = false;
  try {
    kept = idle_streams_.try_emplace(method, stream).second;
  } catch (const std::bad_alloc&) {
    // The next call opens a stream of its own.
  }
  if (!kept) socket_->Cancel(stream);
}

// Such a call has no deadline, so no other thread ends it while the lock is released.
void Channel::DeliverStreamed(Calls::iterator call, std::string_view message, Lock& lock) noexcept {
  lock.unlock();
  std::optional<bool> decoded;
  try {
    decoded = call->rpc().on_message(message);
  } catch (const std::bad_alloc&) {
    // The call starts again below.
  }
  lock.lock();
  WakeWaiters();
  if (decoded == true) return call->OnStreamedReply();
  AbandonTry(*call);
  decoded ? call->OnStreamEnd({.garbled = true}) : call->OnBrokenOff(kOutOfMemory);
}

void Channel::Report(Calls::iterator call, Lock& lock) noexcept {
  Calls taken;
  taken.splice(taken.end(), calls_, call);
  lock.unlock();
  try {
    call->Report(path_);
    taken.clear();
  } catch (const std::bad_alloc&) {
    call->OnReportFailed();
  }
  lock.lock();
  if (!taken.empty()) SetAlarm(call->due());
  calls_.splice(calls_.end(), taken);
  // An idle process is not woken for the deadline of a call that is over.
  if (alarm_ != kNever &&
      std::ranges::all_of(calls_, [](const Call& other) { return other.due() == kNever; })) {
    source_.SetDeadline(alarm_ = kNever);
  }
  WakeWaiters();
}

void Channel::RunDueCalls(Lock& lock) noexcept {
  const Deadline now = Clock::now();
  for (Call& call : calls_) {
    if (call.due() > now || call.state() == Call::State::kEnded) continue;
    if (now < call.rpc().deadline) {
      StartTry(call);
    } else {
      AbandonTry(call);
      call.OnDeadline();
    }
  }
  // The list can change during each report.
  const Deadline later = Clock::now();
  const auto is_to_report = [later](const Call& call) {
    return call.state() == Call::State::kEnded && call.due() <= later;
  };
  for (Calls::iterator call; (call = std::ranges::find_if(calls_, is_to_report)) != calls_.end();) {
    Report(call, lock);
  }
  alarm_ = kNever;
  for (const Call& call : calls_) alarm_ = std::min(alarm_, call.due());
  source_.SetDeadline(alarm_);
}

void Channel::SetAlarm(Deadline deadline) {
  if (deadline < alarm_) source_.SetDeadline(alarm_ = deadline);
}

}  // namespace xrcm::client

#include "provider/rail/reopening_rail.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <new>

#include "base/escape.h"
#include "provider/common/log.h"
#include "provider/common/notice.h"
#include "provider/common/process.h"
#include "provider/rail/nearness.h"

namespace xrcm::ofi {
namespace {

constexpr std::chrono::milliseconds kFirstPauseBeforeReopening(250);
// Every rank of the node asks the daemon this often, for as long as a rail is away.
constexpr std::chrono::milliseconds kLongestPauseBeforeReopening(8000);

bool AddToEpoll(const Fd& epoll, int fd) {
  epoll_event event = {.events = EPOLLIN};
  return epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event) == 0;
}

void RemoveFromEpoll(const Fd& epoll, const std::vector<int>& fds) {
  for (const int fd : fds) epoll_ctl(epoll.get(), EPOLL_CTL_DEL, fd, nullptr);
}

// TellUser leaves out repeats of an error code. No failure has ENOLINK, so this line hides none.
void TellOfMissingRail(const std::string& name, const Failure& reason) {
  TellUser(
      {ENOLINK, "going on without rail " + Quote(name) + " until it is back: " + reason.message});
}

}  // namespace

ReopeningRail::~ReopeningRail() {
  if (thread_) pthread_join(*thread_, nullptr);
}

// Opening and closing.

Failure ReopeningRail::Start(std::unique_ptr<XrcRail> rail, const Failure& reason) {
  events_.Reset(epoll_create1(EPOLL_CLOEXEC));
  if (events_) timer_.Reset(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!timer_ || !AddToEpoll(events_, timer_.get())) {
    return FromErrno(errno, "cannot watch a rail's events");
  }
  if (rail) return Install(std::move(rail));
  outage_ = reason;
  TellOfMissingRail(options_.rail_name, reason);
  SetTimer(pause_ = kFirstPauseBeforeReopening);
  return {};
}

Failure ReopeningRail::Install(std::unique_ptr<XrcRail> rail) {
  const std::vector<int> fds = rail->event_fds();
  if (!std::ranges::all_of(fds, [this](int fd) { return AddToEpoll(events_, fd); })) {
    const int code = errno;
    RemoveFromEpoll(events_, fds);
    return FromErrno(code, "cannot watch a rail's events");
  }
  rail_ = std::move(rail);
  open_ = has_been_open_ = true;
  ++group_->open_rails;
  return {};
}

void ReopeningRail::NoticeLoss(Listener& listener) {
  if (!open_ || !rail_->loss()) return;
  open_ = drained_ = false;
  outage_ = rail_->loss();
  // They may stay readable for good.
  RemoveFromEpoll(events_, rail_->event_fds());
  if (--group_->open_rails == 0) return listener.OnBroken(outage_);
  TellOfMissingRail(options_.rail_name, outage_);
  SetTimer(pause_ = kFirstPauseBeforeReopening);
  // The peers that were watched through this rail need another.
  listener.OnEventsMissed();
}

void ReopeningRail::SetTimer(std::chrono::nanoseconds delay) const {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(delay);
  const itimerspec once = {.it_value = {seconds.count(), (delay - seconds).count()}};
  timerfd_settime(timer_.get(), 0, &once, nullptr);
}

void ReopeningRail::StartTry() {
  if (rail_) {
    if (!drained_) return SetTimer(pause_);
    for (Handle& handle : handles_) handle.inner = {};
    handed_over_ = std::move(rail_);
    uint8_t& generation = options_.place.id.generation;
    generation = generation % UINT8_MAX + 1;
  }
  try_ended_ = false;
  const auto run = [](void* self) -> void* {
    static_cast<ReopeningRail*>(self)->RunTry();
    return nullptr;
  };
  pthread_t thread;
  if (StartThread("xrcm-fi-rail", run, this, thread) != 0) return SetTimer(pause_);
  thread_ = thread;
}

void ReopeningRail::RunTry() {
  handed_over_.reset();
  try {
    auto rail = std::make_unique<XrcRail>(options_);
    if (!rail->client().OpenDomain() && !rail->StartReceiving(group_->address)) {
      handed_over_ = std::move(rail);
    }
  } catch (const std::bad_alloc&) {
    // The next try may have more luck.
  }
  try_ended_ = true;
  SetTimer(std::chrono::nanoseconds(1));
}

void ReopeningRail::FinishTry() {
  pthread_join(*std::exchange(thread_, std::nullopt), nullptr);
  if (handed_over_ && !has_been_open_) {
    role_.preference = RankLateRail(
        DistanceToDevice(handed_over_->client().device_path(), group_->cpus), rail_id().index);
  }
  if (handed_over_ && group_->open_rails != 0 && !Install(std::move(handed_over_))) {
    FI_INFO(&provider, FI_LOG_EP_CTRL, "rail %s is back\n", options_.rail_name.c_str());
    // Somebody may be asleep, having armed the other rails.
    return rail_->ArmWakeUp(WakeOn::kAnyWork);
  }
  SetTimer(pause_ = std::min(pause_ * 2, kLongestPauseBeforeReopening));
}

void ReopeningRail::TakeEvents(Listener& listener) {
  if (open_) {
    rail_->TakeEvents(listener);
    return NoticeLoss(listener);
  }
  uint64_t expirations = 0;
  if (read(timer_.get(), &expirations, sizeof(expirations)) <= 0) return;
  if (thread_) {
    if (try_ended_) FinishTry();
    if (open_) listener.OnRailReopened();
  } else if (group_->open_rails != 0) {
    StartTry();
  }
}

bool ReopeningRail::Poll(Listener& listener) {
  if (!rail_) return false;
  const bool busy = rail_->Poll(listener);
  if (rail_->loss()) [[unlikely]] {
    NoticeLoss(listener);
    drained_ = !busy && rail_->HasGivenAllVerdicts();
  }
  return busy;
}

void ReopeningRail::StopTraffic() {
  if (rail_) rail_->StopTraffic();
}

// The rest is the XrcRail's work, while there is one.

RailId ReopeningRail::rail_id() const {
  return open_ ? options_.place.id : RailId{options_.place.id.index, 0};
}

Region ReopeningRail::ExposeMemory(PageRange bytes, Access access, uint64_t remote_offset) {
  if (open_) return rail_->ExposeMemory(bytes, access, remote_offset);
  errno = ENODEV;
  return nullptr;
}

Route& ReopeningRail::MakeInner(Route& route) {
  if (route.handle == nullptr) {
    handles_.emplace_front();
    handles_.front().place = handles_.begin();
    route.handle = &handles_.front();
  }
  return static_cast<Handle*>(route.handle)->inner;
}

RailStatus ReopeningRail::Connect(const Address& peer, Route& route) {
  return open_ ? rail_->Connect(peer, MakeInner(route)) : RailStatus::kLinkDown;
}

RailStatus ReopeningRail::Watch(const Address& peer, Route& route) {
  return open_ ? rail_->Watch(peer, MakeInner(route)) : RailStatus::kFailed;
}

RailStatus ReopeningRail::LookUpService(Address& address, bool wait, Route& route) {
  return open_ ? rail_->LookUpService(address, wait, MakeInner(route)) : RailStatus::kFailed;
}

void ReopeningRail::Release(Route& route) {
  auto* const handle = static_cast<Handle*>(std::exchange(route, {}).handle);
  if (handle == nullptr) return;
  if (rail_) rail_->Release(handle->inner);
  handles_.erase(handle->place);
}

bool ReopeningRail::IsPeerGone(Route route) const {
  return !TakesPosts(route) || rail_->IsPeerGone(InnerOf(route));
}

PeerRail ReopeningRail::PeerRailOf(Route route) const { return rail_->PeerRailOf(InnerOf(route)); }

Blocking ReopeningRail::FindBlocking(Route route) {
  const Route inner = InnerOf(route);
  return inner.handle != nullptr ? rail_->FindBlocking(inner) : Blocking::kNothing;
}

bool ReopeningRail::Cut(Route route) {
  return InnerOf(route).handle != nullptr && rail_->Cut(InnerOf(route));
}

RailStatus ReopeningRail::PostSend(Route route, Bytes head, const IoVector& tail,
                                   RailRequest& request) {
  return TakesPosts(route) ? rail_->PostSend(InnerOf(route), head, tail, request)
                           : RailStatus::kLinkDown;
}

RailStatus ReopeningRail::PostRead(Route route, const Extent& extent, RailRequest& request) {
  return TakesPosts(route) ? rail_->PostRead(InnerOf(route), extent, request)
                           : RailStatus::kLinkDown;
}

RailStatus ReopeningRail::PostWrite(Route route, const Extent& extent, RailRequest& request) {
  return TakesPosts(route) ? rail_->PostWrite(InnerOf(route), extent, request)
                           : RailStatus::kLinkDown;
}

RailStatus ReopeningRail::PostProbe(Route route, RailRequest& request) {
  return TakesPosts(route) ? rail_->PostProbe(InnerOf(route), request) : RailStatus::kLinkDown;
}

// A rail that is back has no failure of its own to give for a route from before.
const Failure& ReopeningRail::last_failure() const {
  return open_ && rail_->last_failure() ? rail_->last_failure() : outage_;
}

void ReopeningRail::ArmWakeUp(WakeOn work) {
  if (open_) rail_->ArmWakeUp(work);
}

}  // namespace xrcm::ofi

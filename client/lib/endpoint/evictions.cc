#include "client/lib/endpoint/evictions.h"

#include <algorithm>

#include "proto/constants.h"

namespace xrcm::client {
namespace {

// A connection that was made for a post is kept until that post. So each one carries a request, and
// a job cannot livelock. This bounds the wait for an application that has given its post up.
constexpr Milliseconds kWaitForFirstPost{1000};
// An ask that comes this soon after a late answer shows that the answer was not enough.
constexpr Milliseconds kSoonAfterCatchingUp{5000};
constexpr size_t kMostLateGrants = 256;

}  // namespace

Connection* Evictions::FindAsked(const ConnectionId& id) {
  Connection* connection = connections_.Find(id.node);
  if (connection == nullptr || connection->generation() != id.generation) return nullptr;
  const Connection::State state = connection->state();
  return state == Connection::State::kOpen || state == Connection::State::kConnecting ? connection
                                                                                      : nullptr;
}

// While an endpoint is not polled, the daemon asks it to evict more and more connections, although
// it may need only one QP. So a poll that finds overdue asks grants just the first. If the daemon
// soon asks again, and those are overdue too, twice as many are granted as the last time.
bool Evictions::MayGrant(Clock::time_point asked, Clock::time_point now) {
  if (asked >= caught_up_) {
    if (now - asked <= protocol::kLongestAskToEvict) return true;
    const bool needs_more = late_grants_ != 0 && asked - caught_up_ < kSoonAfterCatchingUp;
    late_grants_ = needs_more ? std::min(2 * late_grants_, kMostLateGrants) : 1;
    late_grants_left_ = late_grants_;
    caught_up_ = now;
  }
  if (late_grants_left_ == 0) return false;
  --late_grants_left_;
  return true;
}

void Evictions::OnEvictionAsked(const IdleConnection& least, Clock::time_point asked) {
  Connection* connection = FindAsked(least.id);
  if (connection == nullptr) return;
  Daemon& daemon = context_.domain.daemon();
  if (connection->state() != Connection::State::kOpen) return daemon.KeepConnection({least.id});
  connections_.NoteUses();
  const Clock::time_point now = Clock::now();
  const auto idle = std::chrono::ceil<std::chrono::microseconds>(now - connection->last_use());
  if (connection->post_waits && idle < kWaitForFirstPost) return daemon.KeepConnection({least.id});
  if (idle < least.idle || !MayGrant(asked, now)) return daemon.KeepConnection({least.id, idle});
  connection->evicted = true;
  connection->evicted_at = now;
  repairer_.Drain(*connection, /*reconnect=*/false);
}

void Evictions::OnYieldAsked(const ConnectionId& id) {
  Connection* connection = FindAsked(id);
  if (connection == nullptr) return;
  if (connection->grant) return context_.domain.daemon().KeepConnection({id});
  connector_.YieldAttempt(*connection);
}

}  // namespace xrcm::client

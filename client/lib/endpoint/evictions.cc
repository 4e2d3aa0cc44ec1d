#include "client/lib/endpoint/evictions.h"

#include "proto/constants.h"

namespace xrcm::client {
namespace {

// A connection that was made for a post is kept until that post. So each one carries a request, and
// a job cannot livelock. This bounds the wait for an application that has given its post up.
constexpr Milliseconds kWaitForFirstPost{1000};

}  // namespace

Connection* Evictions::FindAsked(const ConnectionId& id) {
  Connection* connection = connections_.Find(id.node);
  if (connection == nullptr || connection->generation() != id.generation) return nullptr;
  const Connection::State state = connection->state();
  return state == Connection::State::kOpen || state == Connection::State::kConnecting ? connection
                                                                                      : nullptr;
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
  if (idle < least.idle || asked < caught_up_) return daemon.KeepConnection({least.id, idle});
  if (now - asked > protocol::kLongestAskToEvict) caught_up_ = now;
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

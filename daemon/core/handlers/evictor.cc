#include "daemon/core/handlers/evictor.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

using std::chrono::milliseconds;

// A connection takes about this long to make, and is left alone for as long after its last known
// use.
constexpr Time kShortestTenure = milliseconds(2);
// Where all connections are busy, each has been used since the next one was. So after this many
// were kept, the next is closed however recently it was used.
constexpr size_t kMostKeptInARow = 16;
// After this, a connection counts as silent.
constexpr Time kLongestAsk = protocol::kLongestAskToEvict;
// An ask is lost if a stream was down, so some of the silent connections are asked again this
// often.
constexpr Time kRepeatPeriod = milliseconds(500);
// At most an eighth of the connections are closing at a time, within these bounds.
constexpr size_t kFewestAsks = 2, kMostAsks = 64;
// Silence lifts those bounds, since one stopped rank has a connection to every node. This gets past
// 4,000 before the waiters give up. The price is that more may close than is needed.
constexpr size_t kMostAsksAfterSilence = 256;

}  // namespace

Evictor::Evictor(Environment& env, PeerLinks& links, Domain& domain)
    : env_(env), links_(links), domain_(domain) {
  for (const auto& [id, qp] : domain.qps.all()) {
    if (!qp.live() || !qp.sender || !qp.sender->evictable) continue;
    qp.adopted ? adopted_.push_back(id) : AddConnection(id, qp.created);
  }
  std::ranges::reverse(adopted_);
  for (const auto& [slot, connection] : domain.connections.all()) {
    if (connection.established() && connection.evictable) {
      AddConnection(OutgoingRef{slot, connection.generation}, connection.created);
    }
  }
}

void Evictor::AddConnection(const ConnectionRef& connection, Time last_use) {
  // A connection within this node is listed once, as outgoing.
  const QpId* incoming = std::get_if<QpId>(&connection);
  if (incoming && domain_.qps.at(*incoming).sender->node == env_.node_name()) return;
  by_last_use_.emplace(last_use, connection);
  has_had_connections_ = true;
}

void Evictor::IncludeAdopted(size_t count) {
  if (count == 0) return;
  count = std::max(std::min(count, kMostAsks), silent_in_a_row_);
  for (size_t included = 0; included < count && !adopted_.empty(); adopted_.pop_back()) {
    const ReceiveQp* qp = Find(domain_.qps.all(), adopted_.back());
    if (!qp || !qp->sender) continue;
    AddConnection(adopted_.back(), qp->created);
    ++included;
  }
}

void Evictor::OnConnectionKept(const ConnectionRef& connection, uint64_t idle_us) {
  const bool was_silent = silent_.erase(connection) != 0;
  if (asked_.erase(connection) == 0 && !was_silent) return;
  if (was_silent) silent_in_a_row_ = 0;
  ++kept_in_a_row_;
  const Time idle(std::min<uint64_t>(idle_us, env_.now().count()));
  by_last_use_.emplace(env_.now() - idle, connection);
}

void Evictor::Evict(size_t wanted) {
  SettleAsks();
  if (wanted == 0) return;
  wanted = std::min(wanted, std::clamp(by_last_use_.size() / 8, kFewestAsks, kMostAsks));
  wanted = std::max(wanted, silent_in_a_row_);
  std::vector<ConnectionRef> chosen;
  while (asked_.size() < wanted && SkipEndedConnections() &&
         by_last_use_.begin()->first + kShortestTenure <= env_.now()) {
    chosen.push_back(std::move(by_last_use_.extract(by_last_use_.begin()).mapped()));
    asked_.emplace(chosen.back(), env_.now());
  }
  ChooseSilent(chosen);
  const Time least_idle = kept_in_a_row_ < kMostKeptInARow && SkipEndedConnections()
                              ? std::max(env_.now() - by_last_use_.begin()->first, Time{})
                              : Time{};
  for (const ConnectionRef& connection : chosen) {
    std::visit([&](const auto& ref) { AskToClose(ref, least_idle); }, connection);
  }
}

bool Evictor::HoldsQp(const ConnectionRef& connection) const {
  if (const QpId* incoming = std::get_if<QpId>(&connection)) {
    return domain_.qps.all().contains(*incoming);
  }
  const auto& outgoing = std::get<OutgoingRef>(connection);
  return domain_.connections.FindAttempt(outgoing.slot, outgoing.generation) != nullptr;
}

bool Evictor::SkipEndedConnections() {
  while (!by_last_use_.empty() && !HoldsQp(by_last_use_.begin()->second)) {
    by_last_use_.erase(by_last_use_.begin());
  }
  return !by_last_use_.empty();
}

void Evictor::SettleAsks() {
  std::erase_if(asked_, [this](const auto& ask) {
    if (!HoldsQp(ask.first)) {
      kept_in_a_row_ = silent_in_a_row_ = 0;
      return true;
    }
    if (env_.now() - ask.second < kLongestAsk) return false;
    silent_.insert(ask.first);
    silent_in_a_row_ = std::min(silent_in_a_row_ + 1, kMostAsksAfterSilence);
    return true;
  });
}

void Evictor::ChooseSilent(std::vector<ConnectionRef>& chosen) {
  if (env_.now() < next_repeats_) return;
  next_repeats_ = env_.now() + kRepeatPeriod;
  const auto has_closed = [this](const ConnectionRef& connection) { return !HoldsQp(connection); };
  if (std::erase_if(silent_, has_closed) != 0) silent_in_a_row_ = 0;
  auto next = silent_.upper_bound(last_repeated_);
  for (size_t left = std::min(silent_.size(), kMostAsks); left != 0; --left, ++next) {
    if (next == silent_.end()) next = silent_.begin();
    chosen.push_back(last_repeated_ = *next);
  }
}

void Evictor::AskToClose(QpId incoming, Time least_idle) {
  // Without a sender, the QP is about to be freed anyway.
  const std::optional<RemoteSender>& sender = domain_.qps.at(incoming).sender;
  if (!sender || !links_.all().contains(sender->node)) return;
  v1::PeerReply message;
  *message.mutable_evict()->mutable_key() = KeyOf(*sender);
  message.mutable_evict()->set_idle_us(least_idle.count());
  links_.SendReply(sender->node, std::move(message));
}

void Evictor::AskToClose(const OutgoingRef& outgoing, Time least_idle) {
  v1::Event event;
  *event.mutable_evict_connection()->mutable_id() = IdOf(outgoing.slot, outgoing.generation);
  event.mutable_evict_connection()->set_idle_us(least_idle.count());
  domain_.clients.Notify(outgoing.slot.client, std::move(event));
}

std::vector<std::pair<Time, OutgoingRef>> Evictor::ListAttempts() const {
  std::vector<std::pair<Time, OutgoingRef>> attempts;
  for (const auto& [slot, connection] : domain_.connections.all()) {
    if (connection.accepted() || !connection.evictable) continue;
    attempts.emplace_back(connection.created, OutgoingRef{slot, connection.generation});
  }
  // A lone attempt within this node would only make room for itself.
  if (attempts.size() == 1 && attempts[0].second.slot.node == env_.node_name()) return {};
  return attempts;
}

void Evictor::YieldAttempts(size_t count, Time least_age) {
  std::vector<std::pair<Time, OutgoingRef>> attempts = ListAttempts();
  std::erase_if(attempts, [&](const auto& each) {
    return env_.now() - each.first < least_age || silent_.contains(each.second);
  });
  count = std::min({count, attempts.size(), kMostAsks});
  std::ranges::partial_sort(attempts, attempts.begin() + static_cast<ptrdiff_t>(count),
                            std::greater());
  attempts.resize(count);
  for (const auto& [began, attempt] : attempts) {
    asked_.emplace(attempt, env_.now());
    v1::Event event;
    *event.mutable_yield_attempt() = IdOf(attempt.slot, attempt.generation);
    domain_.clients.Notify(attempt.slot.client, std::move(event));
  }
}

}  // namespace xrcm::daemon

// Frees QPs by having one domain's connections closed, least recently used first. A
// connection holds one QP here whether it is incoming or outgoing. QpShortages owns it, and does
// not call it once the domain has ended. Loop thread only.
//
// Only the endpoint can close a connection without losing a message, and only it knows when it last
// posted. So this keeps the connections in the order of their last *known* use, and asks the first
// to close if it has been idle for longer than the next. If it has not, the endpoint says how long
// it has been idle, and the connection takes its true place in the order.
//
// An endpoint may be stopped, or compute without polling. Its connection is then *silent*: it
// leaves the order until it answers, and others are asked in its place.
#ifndef DAEMON_CORE_HANDLERS_EVICTOR_H_
#define DAEMON_CORE_HANDLERS_EVICTOR_H_

#include <map>
#include <set>
#include <variant>
#include <vector>

#include "daemon/core/peer_links.h"
#include "daemon/core/tables/domain.h"

namespace xrcm::daemon {

// One attempt of a local endpoint's connection.
struct OutgoingRef {
  ConnectionSlot slot;
  uint64_t generation = 0;
  friend auto operator<=>(const OutgoingRef&, const OutgoingRef&) = default;
};
// An incoming connection is named by its receive QP.
using ConnectionRef = std::variant<QpId, OutgoingRef>;

class Evictor {
 public:
  // It starts with the evictable connections that exist.
  Evictor(Environment& env, PeerLinks& links, Domain& domain);

  void AddConnection(const ConnectionRef& connection, Time last_use);
  void OnConnectionKept(const ConnectionRef& connection, uint64_t idle_us);
  // For when QPs begin to wait after a time in which none did.
  void AskFewAgain() { silent_in_a_row_ = 0; }
  // Asks as many as it takes to have `wanted` connections closing, within a limit.
  void Evict(size_t wanted);
  // An adopted receive QP is freed only by a rotation, which is slow and costly. So their
  // connections are left out until this is called, for up to `count` of them.
  void IncludeAdopted(size_t count);
  // Has the endpoints give up the send QPs of up to `count` attempts that wait for another node,
  // youngest first, leaving out those younger than `least_age`.
  void YieldAttempts(size_t count, Time least_age);

  // Whether an answer is awaited, other than a silent connection's.
  bool asking() const { return !asked_.empty(); }
  // Whether waiting can help at all.
  bool MayFreeQps() const {
    return has_had_connections_ || !adopted_.empty() || !ListAttempts().empty();
  }

 private:
  // With the time at which each began.
  std::vector<std::pair<Time, OutgoingRef>> ListAttempts() const;
  bool HoldsQp(const ConnectionRef& connection) const;
  // Returns false if no connection is left.
  bool SkipEndedConnections();
  void SettleAsks();
  // Adds the silent connections whose turn it is to be asked again.
  void ChooseSilent(std::vector<ConnectionRef>& chosen);
  void AskToClose(QpId incoming, Time least_idle);
  void AskToClose(const OutgoingRef& outgoing, Time least_idle);

  Environment& env_;
  PeerLinks& links_;
  Domain& domain_;
  // Connections that have ended stay until they come first.
  std::multimap<Time, ConnectionRef> by_last_use_;
  std::map<ConnectionRef, Time> asked_;  // And when.
  std::vector<QpId> adopted_;            // Oldest last.
  std::set<ConnectionRef> silent_;
  ConnectionRef last_repeated_;
  Time next_repeats_{};
  size_t kept_in_a_row_ = 0;
  // Those that have turned silent since one last closed or answered late. At least this many are
  // asked at once, so each round without an answer doubles the next.
  size_t silent_in_a_row_ = 0;
  bool has_had_connections_ = false;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_EVICTOR_H_

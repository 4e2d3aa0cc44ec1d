#include "daemon/core/describe.h"

#include <cerrno>

#include "absl/strings/str_format.h"
#include "base/escape.h"
#include "proto/constants.h"

namespace xrcm::daemon {

std::string QuoteStart(const std::string& name) {
  return Quote(name.substr(0, protocol::kMaxNameBytes));
}

std::string User(uint32_t uid) { return StrCat("uid ", uid); }

std::string Describe(const DomainKey& key) {
  return StrCat("domain ", QuoteStart(key.name), " (uid ", key.uid, ", rail ", QuoteStart(key.rail),
                ")");
}

std::string Describe(QueueKey key) {
  // A rank that the daemon assigned is no MPI rank, and should not look like one.
  const std::string rank = key.rank >= protocol::kFirstAssignedRank
                               ? absl::StrFormat("assigned rank %#x", key.rank)
                               : StrCat("rank ", key.rank);
  return key.index == 0 ? rank : StrCat(rank, " index ", key.index);
}

std::string Describe(Time span) {
  return absl::StrFormat("%.1f s", std::chrono::duration<double>(span).count());
}

std::string Describe(const v1::Port& port) { return StrCat(port.device(), "/", port.port_num()); }

Error OverLimit(const std::string& who, const char* what, const char* key, uint64_t limit,
                const std::string& node) {
  return {EDQUOT, StrCat(who, " has reached the limit of ", limit, " ", what, " on ", node,
                         " (limits.", key, ")")};
}

Error UnknownNode(const std::string& node, const std::string& here) {
  return {EHOSTUNREACH, StrCat("unknown node ", QuoteStart(node),
                               ": it is not in peers.nodes of the configuration on ", here,
                               "; add it there, and reload xrcmd")};
}

Error UnknownRail(const std::string& rail, const std::string& here) {
  return {ENODEV, StrCat("the configuration on ", here, " has no rail ", QuoteStart(rail),
                         "; `xrcctl device show` lists the rails")};
}

Error PortDown(const v1::Port& port, const std::string& node) {
  return {ENETDOWN, StrCat("port ", Describe(port), " on ", node,
                           " is down; check its cable, switch and subnet manager")};
}

Error BatchTooLarge(int items) {
  return {E2BIG, StrCat("a request holds at most ", protocol::kMaxBatch, " items, not ", items)};
}

Error ClientEnded() { return {ESTALE, "the client ended while this request was under way"}; }

}  // namespace xrcm::daemon

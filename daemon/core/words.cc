#include "daemon/core/words.h"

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
  return key.index == 0 ? StrCat("rank ", key.rank)
                        : StrCat("rank ", key.rank, " index ", key.index);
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
                               ": it is not in peers.nodes of the configuration on ", here)};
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

v1::Error ToWire(const Error& error) {
  v1::Error wire;
  wire.set_code(error.code);
  wire.set_message(error.message);
  return wire;
}

v1::Error ToWireWithin(const Error& error, size_t& bytes_so_far) {
  bytes_so_far += error.message.size();
  return ToWire(bytes_so_far <= (1 << 20) ? error : Error{error.code, "as for earlier items"});
}

v1::DomainKey ToWire(const DomainKey& key) {
  v1::DomainKey wire;
  wire.set_uid(key.uid);
  wire.set_name(key.name);
  wire.set_rail(key.rail);
  return wire;
}

v1::QueueKey ToWire(QueueKey key) {
  v1::QueueKey wire;
  wire.set_rank(key.rank);
  wire.set_index(key.index);
  return wire;
}

Error FromWire(const v1::Error& error) {
  return {error.code() > 0 ? error.code() : EPROTO, Printable(error.message().substr(0, 2048))};
}

DomainKey FromWire(const v1::DomainKey& key) { return {key.uid(), key.name(), key.rail()}; }

QueueKey FromWire(const v1::QueueKey& key) { return {key.rank(), key.index()}; }

}  // namespace xrcm::daemon

#include "daemon/config/peers.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include <cerrno>
#include <set>

#include "base/hostlist.h"
#include "base/node_names.h"
#include "base/try.h"

namespace xrcm::daemon {
namespace {

// Gives the names in the order written, with repeats, and appends the lists' text to `written`.
std::vector<std::string> ReadHostlists(TableReader& table, std::string_view key,
                                       std::string& written) {
  std::vector<std::string> all;
  std::map<std::string, std::string> by_lower_case;
  size_t listed = 0;
  table.StringOrStrings(key, [&](const std::string& hostlist) -> Status {
    if (listed > kMaxHostlistNodes) return {};  // This mistake has been reported already.
    XRCM_ASSIGN_OR_RETURN(const auto names, ExpandHostlist(hostlist));
    listed += names.size();
    if (listed > kMaxHostlistNodes) {
      return Error{EINVAL, absl::StrCat("the lists name more than ", kMaxHostlistNodes, " nodes")};
    }
    for (const std::string& name : names) {
      const std::string& first =
          by_lower_case.try_emplace(absl::AsciiStrToLower(name), name).first->second;
      if (first != name) {
        return Error{EINVAL,
                     first + " and " + name + " differ only in case, which certificates ignore"};
      }
      all.push_back(name);
    }
    if (!names.empty()) absl::StrAppend(&written, written.empty() ? "" : ",", hostlist);
    return {};
  });
  return all;
}

// Each name must lead to one node, or a certificate could speak for two.
Status PairHostnames(const std::vector<std::string>& nodes, const std::vector<std::string>& hosts,
                     PeersConfig& peers) {
  if (hosts.size() != nodes.size()) {
    return Error{EINVAL, absl::StrCat("has ", hosts.size(), " names, but peers.nodes has ",
                                      nodes.size(), "; give one for each node, in the same order")};
  }
  const NodeNames names(nodes);
  std::set<std::string_view> seen;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!peers.hostnames.try_emplace(nodes[i], hosts[i]).second) {
      return Error{EINVAL, "needs each node once in peers.nodes, but " + nodes[i] + " repeats"};
    }
    if (!seen.insert(hosts[i]).second) return Error{EINVAL, hosts[i] + " is given for two nodes"};
    if (const std::string* other = names.Find(hosts[i]); other && *other != nodes[i]) {
      return Error{EINVAL, hosts[i] + " is given for " + nodes[i] + ", but stands for " + *other};
    }
  }
  return {};
}

void ReadNames(TableReader& table, PeersConfig& peers) {
  const std::vector<std::string> nodes = ReadHostlists(table, "nodes", peers.node_list);
  for (const std::string& name : nodes) peers.nodes.try_emplace(name);
  std::string unused;
  const std::vector<std::string> hosts = ReadHostlists(table, "hostnames", unused);
  if (hosts.empty()) return;
  if (const Status paired = PairHostnames(nodes, hosts, peers); !paired.ok()) {
    table.Complain("hostnames", paired.error().message);
  }
}

void ReadHosts(TableReader& table, uint16_t port, PeersConfig& peers) {
  for (auto& [name, address] : peers.nodes) address = {name, port};
  for (const auto& [name, host] : peers.hostnames) peers.nodes.at(name).host = host;
  table.String("host", [&](const std::string& pattern) -> Status {
    XRCM_RETURN_IF_ERROR(ParseHost(ForNode(pattern, "node")));
    if (peers.nodes.size() > 1 && pattern.find("{node}") == pattern.npos) {
      return Error{EINVAL, "lacks {node}, so every node would have the same address"};
    }
    for (auto& [name, address] : peers.nodes) {
      XRCM_ASSIGN_OR_RETURN(address.host, ParseHost(ForNode(pattern, name)));
    }
    return {};
  });
}

void ReadAddresses(TableReader& table, uint16_t port, PeersConfig& peers) {
  const NodeNames names(peers.ListNames());
  std::set<std::string> seen;
  for (const std::string& key : table.Keys()) {
    const std::string* name = names.Find(key);
    if (name == nullptr || !seen.insert(*name).second) {
      table.Complain(key, name ? "another key gives the address of " + *name + " too"
                               : "no such node in peers.nodes (a name with dots goes in quotes)");
      continue;
    }
    table.String(key, [&](const std::string& text) -> Status {
      XRCM_ASSIGN_OR_RETURN(peers.nodes.at(*name), ParseAddress(ForNode(text, *name), port));
      return {};
    });
  }
}

// The only node whose host, by `host_of`, is this one. Empty if there is none.
template <typename HostOf>
std::string FindNodeOnHost(const PeersConfig& peers, std::string_view host_name, HostOf host_of) {
  std::multimap<std::string, std::string> by_host;
  std::vector<std::string> hosts;
  for (const auto& [name, address] : peers.nodes) {
    hosts.push_back(absl::AsciiStrToLower(host_of(name, address)));
    by_host.emplace(hosts.back(), name);
  }
  const NodeNames names(std::move(hosts));
  const std::string* host = names.Find(host_name);
  if (host == nullptr) host = names.Find(host_name.substr(0, host_name.find('.')));
  return host != nullptr && by_host.count(*host) == 1 ? by_host.find(*host)->second : "";
}

std::string FindOwnName(const PeersConfig& peers, std::string_view host_name) {
  const std::string short_name(host_name.substr(0, host_name.find('.')));
  // This comes first, because release 0.1.0 knew no other rule, and a node must keep its name.
  if (peers.hostnames.empty() && peers.nodes.contains(short_name)) return short_name;
  std::string found = FindNodeOnHost(peers, host_name, [&](auto& name, auto&) {
    const auto host = peers.hostnames.find(name);
    return host != peers.hostnames.end() ? host->second : name;
  });
  if (found.empty()) {
    found = FindNodeOnHost(peers, host_name, [](auto&, auto& address) { return address.host; });
  }
  return found.empty() ? short_name : found;
}

}  // namespace

std::vector<std::string> PeersConfig::ListNames() const {
  std::vector<std::string> names;
  names.reserve(nodes.size());
  for (const auto& [name, address] : nodes) names.push_back(name);
  return names;
}

std::vector<std::string> PeersConfig::ListHostnames() const {
  std::vector<std::string> hosts;
  hosts.reserve(hostnames.size());
  for (const auto& [name, host] : hostnames) hosts.push_back(host);
  return hosts;
}

std::string ForNode(const std::string& pattern, const std::string& node) {
  return absl::StrReplaceAll(pattern, {{"{node}", node}});
}

void ReadPeers(TableReader& table, std::string_view host_name, Config& config) {
  PeersConfig& peers = config.peers;
  ReadNames(table, peers);
  const auto port =
      static_cast<uint16_t>(table.Integer("port", 1, UINT16_MAX).value_or(kDefaultPeerPort));
  table.Boolean("plaintext", peers.plaintext);
  ReadHosts(table, port, peers);
  table.Table("addresses", [&](TableReader& addresses) { ReadAddresses(addresses, port, peers); });

  std::string& own = config.node.name;
  own = own.empty() ? FindOwnName(peers, host_name) : NodeNames(peers.ListNames()).Respell(own);

  peers.listen.port = port;
  table.String("listen", [&](const std::string& text) -> Status {
    XRCM_ASSIGN_OR_RETURN(peers.listen, ParseAddress(ForNode(text, own), port));
    return {};
  });
}

}  // namespace xrcm::daemon

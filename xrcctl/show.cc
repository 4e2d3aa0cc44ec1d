// The verbs that only look.
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <arpa/inet.h>

#include <algorithm>
#include <cerrno>
#include <iostream>
#include <set>

#include "base/escape.h"
#include "base/try.h"
#include "xrcctl/daemon.h"
#include "xrcctl/output.h"
#include "xrcctl/selection.h"
#include "xrcctl/words.h"

namespace xrcm::ctl {
namespace {

using absl::StrCat;
using google::protobuf::RepeatedPtrField;

const char* YesNo(bool value) { return value ? "yes" : "no"; }

std::string Id(uint64_t id) { return absl::StrFormat("%016x", id); }

// For numbers of which 0 means "none yet".
std::string UnlessZero(uint32_t number) { return number != 0 ? StrCat(number) : ""; }

Row InDomain(const v1::DomainKey& domain, Row rest) {
  rest.insert(rest.begin(), {Word(domain.name()), StrCat(domain.uid()), domain.rail()});
  return rest;
}

Row ToRow(const v1::DeviceInfo& device) {
  const v1::Port& port = device.port();
  const v1::PortAddress& address = port.address();
  if (device.error().code() != 0) return {port.rail(), "", "", "", "unusable"};
  char gid[INET6_ADDRSTRLEN] = "";
  if (address.gid().size() == sizeof(in6_addr))
    inet_ntop(AF_INET6, address.gid().data(), gid, sizeof(gid));
  // enum ibv_mtu counts from 1 for 256 bytes.
  const std::string mtu = address.mtu() - 1 < 5 ? StrCat(128 << address.mtu()) : "";
  return {port.rail(),
          port.device(),
          StrCat(port.port_num()),
          address.link() == v1::LINK_KIND_ROCE ? "RoCE" : "InfiniBand",
          port.active() ? "active" : "down",
          UnlessZero(address.lid()),
          StrCat(port.gid_index()),
          gid,
          mtu,
          StrCat(device.receive_qps()),
          StrCat(device.max_qp()),
          YesNo(device.can_adopt())};
}

Row ToRow(const v1::DomainInfo& domain) {
  return InDomain(domain.domain(), {StrCat(domain.clients()), StrCat(domain.queues()),
                                    StrCat(domain.receive_qps()), StrCat(domain.connections()),
                                    StrCat(domain.quarantined()), FormatAge(domain.age_ms())});
}

Row ToRow(const v1::ClientInfo& client) {
  return InDomain(client.domain(), {StrCat(client.pid()), Id(client.id()), YesNo(client.attached()),
                                    StrCat(client.queues()), StrCat(client.registrations()),
                                    StrCat(client.connections()), FormatAge(client.age_ms())});
}

Row ToRow(const v1::QueueInfo& queue) {
  const v1::QueueKey& key = queue.queue().key();
  return InDomain(queue.domain(),
                  {queue.published() ? StrCat(key.rank()) : "",
                   queue.published() ? StrCat(key.index()) : "", StrCat(queue.queue().srqn()),
                   StrCat(queue.pid()), YesNo(queue.published()), FormatAge(queue.age_ms())});
}

Row ToRow(const v1::QpInfo& qp) {
  const auto holder = [](std::string* out, const v1::Registration& held) {
    *out += held.node().empty()
                ? StrCat("pid:", held.pid())
                : StrCat("node:", held.node(), "/", Id(held.client()), "/", held.endpoint());
  };
  return InDomain(qp.domain(), {StrCat(qp.qpn()), qp.state(), qp.peer(), UnlessZero(qp.peer_qpn()),
                                FormatAge(qp.age_ms()), YesNo(qp.adopted()),
                                absl::StrJoin(qp.registrations(), ",", holder)});
}

Row ToRow(const v1::ConnectionInfo& connection) {
  return InDomain(
      connection.domain(),
      {StrCat(connection.pid()), StrCat(connection.endpoint()), connection.node(),
       connection.state(), StrCat(connection.generation()), UnlessZero(connection.send_qpn()),
       UnlessZero(connection.receive_qpn()), FormatAge(connection.age_ms())});
}

Row ToRow(const v1::PeerInfo& peer) {
  return {peer.node(),
          peer.state(),
          FormatAge(peer.age_ms()),
          peer.address(),
          peer.version(),
          StrCat(peer.connections()),
          StrCat(peer.receive_qps()),
          peer.last_error()};
}

// The first few, and a count of the rest.
template <typename Items>
std::string Abridge(const Items& items) {
  constexpr size_t kShown = 4;
  const size_t shown = std::min(items.size(), kShown);
  const std::string text = absl::StrJoin(items.begin(), std::next(items.begin(), shown), ",");
  return shown < items.size() ? StrCat(text, ",+", items.size() - shown) : text;
}

// "4-7" for each run of a rising set.
std::vector<std::string> Runs(const std::set<uint32_t>& numbers) {
  std::vector<std::string> runs;
  for (auto at = numbers.begin(); at != numbers.end();) {
    const uint32_t first = *at;
    uint32_t last = first;
    while (++at != numbers.end() && *at == last + 1) ++last;
    runs.push_back(first == last ? StrCat(first) : StrCat(first, "-", last));
  }
  return runs;
}

// A node that is missing from a job makes a finding for each of its ranks. They share a row.
void PrintFindings(const RepeatedPtrField<v1::Finding>& findings) {
  const auto subject = [](const v1::Finding& finding) {
    return InDomain(finding.domain(), {finding.kind(), finding.node()});
  };
  std::vector<Row> rows = {Split("DOMAIN UID RAIL FINDING NODE RANKS AGE PIDS DETAIL")};
  for (auto at = findings.begin(); at != findings.end();) {
    const v1::Finding& first = *at;
    Row row = subject(first);
    std::set<uint32_t> ranks, pids;
    uint64_t age_ms = 0, count = 0;
    bool alike = true;
    for (; at != findings.end() && subject(*at) == row; ++at, ++count) {
      if (at->has_key()) ranks.insert(at->key().rank());
      pids.insert(at->pids().begin(), at->pids().end());
      age_ms = std::max(age_ms, at->age_ms());
      alike &= at->detail() == first.detail();
    }
    row.insert(row.end(),
               {Abridge(Runs(ranks)), FormatAge(age_ms), Abridge(pids),
                alike ? first.detail() : StrCat(first.detail(), "; and ", count - 1, " more")});
    rows.push_back(std::move(row));
  }
  PrintTable(rows);
}

template <typename Item>
void Keep(const Selection& selection, RepeatedPtrField<Item>& items) {
  const auto dropped = [&](const Item& item) { return !selection.Matches(item); };
  items.erase(std::remove_if(items.begin(), items.end(), dropped), items.end());
}

template <typename Item>
void PrintItems(std::string_view heading, const RepeatedPtrField<Item>& items) {
  std::vector<Row> rows = {Split(heading)};
  for (const Item& item : items) rows.push_back(ToRow(item));
  PrintTable(rows);
}

template <typename Reply, typename Item>
Result<Reply> Show(const Invocation& invocation,
                   Result<Reply> (Daemon::*list)(const v1::Filter&) const,
                   RepeatedPtrField<Item>* (Reply::*items)(), std::string_view heading,
                   std::string_view states = "") {
  XRCM_ASSIGN_OR_RETURN(const Selection selection, ParseSelection(invocation, states));
  XRCM_ASSIGN_OR_RETURN(const Daemon daemon, Daemon::Connect(invocation));
  XRCM_ASSIGN_OR_RETURN(Reply reply, (daemon.*list)(selection.filter));
  Keep(selection, *(reply.*items)());
  invocation.json ? PrintJson(reply) : PrintItems(heading, *(reply.*items)());
  return reply;
}

}  // namespace

Status DeviceShow(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(
      const auto reply,
      Show(invocation, &Daemon::ListDevices, &v1::ListDevicesReply::mutable_devices,
           "RAIL DEVICE PORT LINK STATE LID GID-INDEX GID MTU RECEIVE-QPS MAX-QPS ADOPTS"));
  for (const v1::DeviceInfo& device : reply.devices()) {
    if (device.error().code() != 0 && !invocation.json) {
      std::cout << '\n' << Printable(device.error().message()) << '\n';
    }
  }
  return {};
}

Status DomainShow(const Invocation& invocation) {
  XRCM_RETURN_IF_ERROR(
      Show(invocation, &Daemon::ListDomains, &v1::ListDomainsReply::mutable_domains,
           "DOMAIN UID RAIL CLIENTS QUEUES RECEIVE-QPS CONNECTIONS QUARANTINED AGE"));
  return {};
}

Status ClientShow(const Invocation& invocation) {
  XRCM_RETURN_IF_ERROR(
      Show(invocation, &Daemon::ListClients, &v1::ListClientsReply::mutable_clients,
           "DOMAIN UID RAIL PID CLIENT ATTACHED QUEUES REGISTRATIONS CONNECTIONS AGE"));
  return {};
}

Status QueueShow(const Invocation& invocation) {
  XRCM_RETURN_IF_ERROR(Show(invocation, &Daemon::ListQueues, &v1::ListQueuesReply::mutable_queues,
                            "DOMAIN UID RAIL RANK INDEX SRQN PID PUBLISHED AGE"));
  return {};
}

Status QpShow(const Invocation& invocation) {
  XRCM_RETURN_IF_ERROR(Show(invocation, &Daemon::ListQps, &v1::ListQpsReply::mutable_qps,
                            "DOMAIN UID RAIL QPN STATE PEER PEER-QPN AGE ADOPTED HELD-BY",
                            "RESET INIT RTR RTS SQD SQE ERR"));
  return {};
}

Status ConnectionShow(const Invocation& invocation) {
  XRCM_RETURN_IF_ERROR(
      Show(invocation, &Daemon::ListConnections, &v1::ListConnectionsReply::mutable_connections,
           "DOMAIN UID RAIL PID ENDPOINT NODE STATE GENERATION SEND-QPN RECEIVE-QPN AGE",
           "connecting waiting-for-domain established"));
  return {};
}

Status PeerShow(const Invocation& invocation) {
  XRCM_RETURN_IF_ERROR(Show(invocation, &Daemon::ListPeers, &v1::ListPeersReply::mutable_peers,
                            "NODE STATE AGE ADDRESS VERSION CONNECTIONS RECEIVE-QPS LAST-ERROR",
                            "idle dialling up down"));
  return {};
}

Status DomainWhy(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(const Selection selection, ParseSelection(invocation));
  XRCM_ASSIGN_OR_RETURN(const Daemon daemon, Daemon::Connect(invocation));
  XRCM_ASSIGN_OR_RETURN(auto reply, daemon.ExplainDomain(selection.filter));
  Keep(selection, *reply.mutable_findings());
  if (!selection.prefix.empty()) {
    XRCM_ASSIGN_OR_RETURN(auto matching, daemon.ListDomains(selection.filter));
    Keep(selection, *matching.mutable_domains());
    reply.set_domains(matching.domains_size());
  }

  const bool nothing = reply.domains() == 0 && reply.findings().empty();
  const bool named = selection.filter.has_domain() || !selection.prefix.empty();
  if (invocation.json) {
    PrintJson(reply);
  } else if (!reply.findings().empty()) {
    PrintFindings(reply.findings());
  } else if (!nothing) {
    std::cout << "Nothing waits and nothing is broken in " << Count(reply.domains(), "domain")
              << " on this node.\n";
  } else if (!named) {
    std::cout << "No domain on this node.\n";
  }
  if (nothing && named) {
    return Error{ENOENT,
                 "no such domain on this node: no process of the job has opened it here, or "
                 "all have ended. `xrcctl domain show` lists those that you can see"};
  }
  return {};
}

}  // namespace xrcm::ctl

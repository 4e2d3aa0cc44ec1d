// The verbs that list the daemon's objects.
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <arpa/inet.h>

#include <algorithm>
#include <iostream>
#include <set>

#include "base/escape.h"
#include "base/try.h"
#include "proto/constants.h"
#include "xrcctl/cells.h"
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

std::string ListErrorCounters(const v1::DeviceInfo& device) {
  std::set<std::string> counters;
  for (const auto& [name, count] : device.error_counters()) {
    if (count != 0) counters.insert(StrCat(name, "=", count));
  }
  return absl::StrJoin(counters, ",");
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
  return {
      port.rail(),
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
      YesNo(device.can_adopt()),
      device.rate_mbps() != 0 ? StrCat(static_cast<double>(device.rate_mbps()) / 1000, "Gb/s") : "",
      ListErrorCounters(device)};
}

Row ToRow(const v1::DomainInfo& domain) {
  const Labels labels = CollectLabels(domain.jobs());
  return InDomain(domain.domain(),
                  {StrCat(domain.clients()), StrCat(domain.queues()), StrCat(domain.receive_qps()),
                   StrCat(domain.connections()), StrCat(domain.quarantined()),
                   FormatAge(domain.age_ms()), labels.jobs, labels.mpi_ranks, labels.names});
}

Row ToRow(const v1::ClientInfo& client) {
  return InDomain(
      client.domain(),
      {StrCat(client.pid()), Id(client.id()), YesNo(client.attached()), StrCat(client.queues()),
       StrCat(client.registrations()), StrCat(client.connections()), FormatAge(client.age_ms()),
       UnlessZero(client.job()), MpiRankOf(client), Word(client.job_name())});
}

// A rank that the daemon assigned means nothing to a user, so the owner's MPI rank stands for it.
std::string RankOf(const v1::QueueInfo& queue) {
  const uint32_t rank = queue.queue().key().rank();
  return rank >= protocol::kFirstAssignedRank && queue.has_mpi_rank() ? MpiRankOf(queue)
                                                                      : FormatQueueRank(rank);
}

Row ToRow(const v1::QueueInfo& queue) {
  const v1::QueueKey& key = queue.queue().key();
  return InDomain(
      queue.domain(),
      {queue.published() ? RankOf(queue) : "", queue.published() ? StrCat(key.index()) : "",
       StrCat(queue.queue().srqn()), StrCat(queue.pid()), YesNo(queue.published()),
       FormatAge(queue.age_ms()), UnlessZero(queue.job()), MpiRankOf(queue)});
}

Row ToRow(const v1::QpInfo& qp) {
  const auto holder = [](std::string* out, const v1::Registration& held) {
    *out += held.node().empty()
                ? StrCat("pid:", held.pid())
                : StrCat("node:", held.node(), "/", Id(held.client()), "/", held.endpoint());
  };
  const Labels labels = CollectLabels(qp.registrations());
  return InDomain(qp.domain(),
                  {StrCat(qp.qpn()), qp.state(), qp.peer(), UnlessZero(qp.peer_qpn()),
                   FormatAge(qp.age_ms()), YesNo(qp.adopted()),
                   absl::StrJoin(qp.registrations(), ",", holder), labels.jobs, labels.mpi_ranks});
}

Row ToRow(const v1::ConnectionInfo& connection) {
  return InDomain(
      connection.domain(),
      {StrCat(connection.pid()), StrCat(connection.endpoint()), connection.node(),
       connection.state(), StrCat(connection.generation()), UnlessZero(connection.send_qpn()),
       UnlessZero(connection.receive_qpn()), FormatAge(connection.age_ms()),
       UnlessZero(connection.job()), MpiRankOf(connection)});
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

// The columns after a "|" in the heading appear only if some row has a value for them.
template <typename Item>
void PrintItems(std::string_view heading, const RepeatedPtrField<Item>& items) {
  Row names = Split(heading);
  const size_t first_optional = std::ranges::find(names, "|") - names.begin();
  std::erase(names, "|");
  std::vector<Row> rows = {names};
  for (const Item& item : items) rows.push_back(ToRow(item));
  DropEmptyColumns(rows, first_optional);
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
  selection.KeepMatches(*(reply.*items)());
  invocation.json ? PrintJson(reply) : PrintItems(heading, *(reply.*items)());
  return reply;
}

}  // namespace

Status DeviceShow(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(const auto reply, Show(invocation, &Daemon::ListDevices,
                                               &v1::ListDevicesReply::mutable_devices,
                                               "RAIL DEVICE PORT LINK STATE LID GID-INDEX GID MTU "
                                               "RECEIVE-QPS MAX-QPS ADOPTS | RATE ERRORS"));
  for (const v1::DeviceInfo& device : reply.devices()) {
    if (device.error().code() != 0 && !invocation.json) {
      std::cout << '\n' << Printable(device.error().message()) << '\n';
    }
  }
  return {};
}

Status DomainShow(const Invocation& invocation) {
  XRCM_RETURN_IF_ERROR(Show(invocation, &Daemon::ListDomains,
                            &v1::ListDomainsReply::mutable_domains,
                            "DOMAIN UID RAIL CLIENTS QUEUES RECEIVE-QPS CONNECTIONS QUARANTINED "
                            "AGE | JOB MPI-RANKS JOB-NAME"));
  return {};
}

Status ClientShow(const Invocation& invocation) {
  XRCM_RETURN_IF_ERROR(Show(invocation, &Daemon::ListClients,
                            &v1::ListClientsReply::mutable_clients,
                            "DOMAIN UID RAIL PID CLIENT ATTACHED QUEUES REGISTRATIONS CONNECTIONS "
                            "AGE | JOB MPI-RANK JOB-NAME"));
  return {};
}

Status QueueShow(const Invocation& invocation) {
  XRCM_RETURN_IF_ERROR(Show(invocation, &Daemon::ListQueues, &v1::ListQueuesReply::mutable_queues,
                            "DOMAIN UID RAIL RANK INDEX SRQN PID PUBLISHED AGE | JOB MPI-RANK"));
  return {};
}

Status QpShow(const Invocation& invocation) {
  XRCM_RETURN_IF_ERROR(
      Show(invocation, &Daemon::ListQps, &v1::ListQpsReply::mutable_qps,
           "DOMAIN UID RAIL QPN STATE PEER PEER-QPN AGE ADOPTED HELD-BY | JOB MPI-RANK",
           "RESET INIT RTR RTS SQD SQE ERR"));
  return {};
}

Status ConnectionShow(const Invocation& invocation) {
  XRCM_RETURN_IF_ERROR(Show(
      invocation, &Daemon::ListConnections, &v1::ListConnectionsReply::mutable_connections,
      "DOMAIN UID RAIL PID ENDPOINT NODE STATE GENERATION SEND-QPN RECEIVE-QPN AGE | JOB MPI-RANK",
      "connecting waiting-for-domain established"));
  return {};
}

Status PeerShow(const Invocation& invocation) {
  XRCM_RETURN_IF_ERROR(Show(invocation, &Daemon::ListPeers, &v1::ListPeersReply::mutable_peers,
                            "NODE STATE AGE ADDRESS VERSION CONNECTIONS RECEIVE-QPS LAST-ERROR",
                            "idle dialling up down"));
  return {};
}

}  // namespace xrcm::ctl

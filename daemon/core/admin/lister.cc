#include "daemon/core/admin/lister.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/core/admin/matching.h"
#include "daemon/core/admin/page.h"
#include "daemon/core/proto_convert.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

using Position = Page::Position;

template <typename Reply>
void ReplyWithPage(Environment& env, const Call& call, const Page& page, Reply reply) {
  reply.set_next_page_token(page.next_token());
  env.Reply(call.id, std::move(reply));
}

void AddJobs(const v1::Filter& filter, const Domain& domain, v1::DomainInfo& info) {
  struct Job {
    std::string name;
    std::set<uint32_t> mpi_ranks;
  };
  std::map<uint32_t, Job> jobs;
  for (const auto& [id, client] : domain.clients.all()) {
    if (client.label.empty() || !JobMatches(filter, client.label)) continue;
    Job& job = jobs[client.label.job];
    if (job.name.empty()) job.name = client.job_name;
    if (client.label.mpi_rank) job.mpi_ranks.insert(*client.label.mpi_rank);
  }
  for (const auto& [number, job] : jobs) {
    v1::JobInfo& entry = *info.add_jobs();
    entry.set_job(number);
    entry.set_job_name(job.name);
    entry.mutable_mpi_ranks()->Add(job.mpi_ranks.begin(), job.mpi_ranks.end());
  }
}

v1::QpInfo InfoOf(const Environment& env, const Domain& domain, const ReceiveQp& qp) {
  static constexpr const char* kStates[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
  v1::QpInfo info;
  *info.mutable_domain() = ToProto(domain.key());
  info.set_qpn(qp.qpn);
  info.set_state(kStates[qp.state]);
  info.set_peer_qpn(qp.peer_qpn);
  info.set_age_ms(env.AgeMs(qp.created));
  info.set_adopted(qp.adopted);
  if (qp.sender) {
    info.set_peer(qp.sender->node);
    v1::Registration& registration = *info.add_registrations();
    registration.set_client(Raw(qp.sender->endpoint.client));
    registration.set_node(qp.sender->node);
    registration.set_endpoint(qp.sender->endpoint.endpoint);
    registration.set_generation(qp.sender->generation);
    WriteLabel(qp.sender->label, registration);
  }
  for (ClientId id : qp.clients) {
    v1::Registration& registration = *info.add_registrations();
    registration.set_client(Raw(id));
    registration.set_pid(domain.clients.at(id).process.pid);
    WriteLabel(domain.clients.at(id).label, registration);
  }
  return info;
}

const char* StateOf(const Connection& connection) {
  if (connection.established()) return "established";
  return connection.phase == Connection::kWaitingForDomain ? "waiting-for-domain" : "connecting";
}

const char* StateOf(const PeerLink* link) {
  if (!link || link->phase == PeerLink::kIdle) return "idle";
  if (link->up()) return "up";
  return link->down() ? "down" : "dialling";
}

}  // namespace

void Lister::ListDevices(const Call& call, const v1::ListRequest& request) {
  if (!env_.StartWaitOrFail(call)) return;
  std::optional<std::string> rail;
  if (request.filter().has_rail()) {
    // No real rail has a name this long, and cutting it bounds the memory of a waiting call.
    rail = request.filter().rail().substr(0, protocol::kMaxNameBytes + 1);
  }
  // A node has few rails, so they always fit on one page.
  rails_.Refresh([this, call, rail, job = KeepOnlyJob(request.filter())] {
    v1::ListDevicesReply reply;
    for (v1::DeviceInfo device : rails_.devices()->devices()) {
      if (rail && *rail != device.port().rail()) continue;
      v1::Filter on_rail = job;
      on_rail.set_rail(device.port().rail());
      const std::vector<const Domain*> domains = domains_.VisibleTo(call.caller, on_rail);
      if (job.has_job() && domains.empty()) continue;
      for (const Domain* domain : domains) {
        device.set_receive_qps(device.receive_qps() + CountContents(*domain, job).receive_qps);
      }
      *reply.add_devices() = std::move(device);
    }
    env_.Reply(call.id, std::move(reply));
  });
}

void Lister::ListDomains(const Call& call, const v1::ListRequest& request) {
  Page page(request);
  v1::ListDomainsReply reply;
  for (const Domain* domain : domains_.VisibleTo(call.caller, request.filter())) {
    if (!page.TryAdd(Position(domain->key()))) continue;
    v1::DomainInfo& info = *reply.add_domains();
    *info.mutable_domain() = ToProto(domain->key());
    info.set_incarnation(Raw(domain->id()));
    info.set_age_ms(env_.AgeMs(domain->created()));
    const DomainCounts counts = CountContents(*domain, request.filter());
    info.set_clients(counts.clients);
    info.set_queues(counts.queues);
    info.set_receive_qps(counts.receive_qps);
    info.set_connections(counts.connections);
    info.set_quarantined(domain->quarantine.size());
    AddJobs(request.filter(), *domain, info);
  }
  ReplyWithPage(env_, call, page, std::move(reply));
}

void Lister::ListClients(const Call& call, const v1::ListRequest& request) {
  Page page(request);
  v1::ListClientsReply reply;
  for (const Domain* domain : domains_.VisibleTo(call.caller, request.filter())) {
    const Position start(domain->key());
    for (const auto& [id, client] : domain->clients.all()) {
      if (!ClientMatches(request.filter(), client) || !page.TryAdd(start.With(Raw(id)))) continue;
      v1::ClientInfo& info = *reply.add_clients();
      *info.mutable_domain() = ToProto(domain->key());
      info.set_id(Raw(id));
      info.set_pid(client.process.pid);
      info.set_age_ms(env_.AgeMs(client.created));
      info.set_attached(client.has_stream());
      info.set_queues(domain->queues.OwnedBy(id).size());
      info.set_registrations(domain->qps.RegisteredBy(id).size());
      info.set_connections(domain->connections.SlotsOf(id).size());
      WriteLabel(client.label, info);
      info.set_job_name(client.job_name);
    }
  }
  ReplyWithPage(env_, call, page, std::move(reply));
}

void Lister::ListQueues(const Call& call, const v1::ListRequest& request) {
  const v1::Filter& filter = request.filter();
  Page page(request);
  v1::ListQueuesReply reply;
  for (const Domain* domain : domains_.VisibleTo(call.caller, filter)) {
    const Position start(domain->key());
    for (const auto& [srqn, id] : domain->queues.by_srqn()) {
      const Queue& queue = domain->queues.at(id);
      const Client& client = domain->clients.at(queue.client);
      if (!QueueMatches(filter, *domain, queue) || !page.TryAdd(start.With(srqn))) continue;
      v1::QueueInfo& info = *reply.add_queues();
      *info.mutable_domain() = ToProto(domain->key());
      *info.mutable_queue() = queue.entry;
      info.set_published(queue.published());
      info.set_client(Raw(queue.client));
      info.set_pid(client.process.pid);
      info.set_age_ms(env_.AgeMs(queue.created));
      WriteLabel(client.label, info);
    }
  }
  ReplyWithPage(env_, call, page, std::move(reply));
}

void Lister::ListQps(const Call& call, const v1::ListRequest& request) {
  Page page(request);
  v1::ListQpsReply reply;
  for (const Domain* domain : domains_.VisibleTo(call.caller, request.filter())) {
    const Position start(domain->key());
    for (const auto& [id, qp] : domain->qps.all()) {
      if (page.full()) break;
      if (QpMatches(request.filter(), *domain, qp) && page.TryAdd(start.With(Raw(id)))) {
        *reply.add_qps() = InfoOf(env_, *domain, qp);
      }
    }
  }
  ReplyWithPage(env_, call, page, std::move(reply));
}

void Lister::ListConnections(const Call& call, const v1::ListRequest& request) {
  const v1::Filter& filter = request.filter();
  Page page(request);
  v1::ListConnectionsReply reply;
  for (const Domain* domain : domains_.VisibleTo(call.caller, filter)) {
    const Position start(domain->key());
    for (const auto& [slot, connection] : domain->connections.all()) {
      if (page.full()) break;
      const Client& client = domain->clients.at(slot.client);
      if (!ClientMatches(filter, client)) continue;
      if (filter.has_node() && filter.node() != slot.node) continue;
      if (filter.has_qpn() && filter.qpn() != connection.send_qpn) continue;
      if (!page.TryAdd(start.With(Raw(slot.client)).With(slot.node).With(slot.endpoint))) continue;
      v1::ConnectionInfo& info = *reply.add_connections();
      *info.mutable_domain() = ToProto(domain->key());
      info.set_client(Raw(slot.client));
      info.set_pid(client.process.pid);
      info.set_endpoint(slot.endpoint);
      info.set_node(slot.node);
      info.set_generation(connection.generation);
      info.set_state(StateOf(connection));
      info.set_send_qpn(connection.send_qpn);
      info.set_receive_qpn(connection.receive_qpn);
      info.set_age_ms(env_.AgeMs(connection.created));
      WriteLabel(client.label, info);
    }
  }
  ReplyWithPage(env_, call, page, std::move(reply));
}

void Lister::ListPeers(const Call& call, const v1::ListRequest& request) {
  const v1::Filter& filter = request.filter();
  const v1::Filter job = KeepOnlyJob(filter);
  std::map<std::string, DomainCounts> by_peer;
  for (const Domain* domain : domains_.VisibleTo(call.caller, job)) {
    for (const auto& [slot, connection] : domain->connections.all()) {
      if (job.has_job() && !ClientMatches(job, domain->clients.at(slot.client))) continue;
      ++by_peer[slot.node].connections;
    }
    for (const auto& [id, qp] : domain->qps.all()) {
      if (qp.sender && JobMatches(job, qp.sender->label)) ++by_peer[qp.sender->node].receive_qps;
    }
  }
  Page page(request);
  v1::ListPeersReply reply;
  for (const auto& [peer, address] : env_.settings().peers) {
    if (filter.has_node() && filter.node() != peer) continue;
    if (filter.has_job() && !by_peer.contains(peer)) continue;
    if (!page.TryAdd(Position().With(peer))) continue;
    v1::PeerInfo& info = *reply.add_peers();
    info.set_node(peer);
    info.set_address(address);
    const PeerLink* link = Find(links_.all(), peer);
    info.set_state(StateOf(link));
    if (!link) continue;
    info.set_incarnation(link->incarnation);
    info.set_version(link->version);
    info.set_age_ms(env_.AgeMs(link->since));
    info.set_last_error(link->last_error);
    info.set_connections(by_peer[peer].connections);
    info.set_receive_qps(by_peer[peer].receive_qps);
  }
  ReplyWithPage(env_, call, page, std::move(reply));
}

}  // namespace xrcm::daemon

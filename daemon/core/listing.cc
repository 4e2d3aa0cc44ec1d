#include "daemon/core/listing.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "daemon/core/rules.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

constexpr uint32_t kMaxPageSize = 1000;

using Position = Page::Position;

template <typename Reply>
void Finish(Node& node, const Call& call, const Page& page, Reply reply) {
  reply.set_next_page_token(page.next_token());
  node.Reply(call.id, std::move(reply));
}

bool PidMatches(const v1::Filter& filter, const Client& client) {
  return !filter.has_pid() || filter.pid() == client.process.pid;
}

bool Matches(const v1::Filter& filter, const Domain& domain, const Qp& qp) {
  const auto pid_matches = [&](ClientId id) { return PidMatches(filter, domain.clients.at(id)); };
  return qp.phase == Qp::kLive && (!filter.has_qpn() || filter.qpn() == qp.qpn) &&
         (!filter.has_node() || (qp.sender && qp.sender->node == filter.node())) &&
         (!filter.has_pid() || std::ranges::any_of(qp.clients, pid_matches));
}

v1::QpInfo InfoOf(const Node& node, const Domain& domain, const Qp& qp) {
  static constexpr const char* kStates[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
  v1::QpInfo info;
  *info.mutable_domain() = ToWire(domain.key);
  info.set_qpn(qp.qpn);
  info.set_state(kStates[qp.state]);
  info.set_peer_qpn(qp.peer_qpn);
  info.set_age_ms(AgeMs(node, qp.created));
  info.set_adopted(qp.adopted);
  if (qp.sender) {
    info.set_peer(qp.sender->node);
    v1::Registration& registration = *info.add_registrations();
    registration.set_client(Raw(qp.sender->endpoint.client));
    registration.set_node(qp.sender->node);
    registration.set_endpoint(qp.sender->endpoint.endpoint);
    registration.set_generation(qp.sender->generation);
  }
  for (ClientId id : qp.clients) {
    v1::Registration& registration = *info.add_registrations();
    registration.set_client(Raw(id));
    registration.set_pid(domain.clients.at(id).process.pid);
  }
  return info;
}

const char* NameOf(Connection::Phase phase) {
  if (phase == Connection::kEstablished) return "established";
  return phase == Connection::kWaitingForDomain ? "waiting-for-domain" : "connecting";
}

const char* NameOf(const Outbound& out) {
  if (out.phase == Outbound::kIdle) return "idle";
  if (out.phase == Outbound::kUp) return "up";
  return out.down() ? "down" : "dialling";
}

void CountForPeer(const Node& node, const std::vector<const Domain*>& visible, const Link& link,
                  v1::PeerInfo& info) {
  for (const Domain* domain : visible) {
    for (const auto& [id, client] : domain->clients) {
      info.set_connections(info.connections() +
                           std::distance(client.connections.lower_bound({info.node(), 0}),
                                         client.connections.upper_bound({info.node(), ~0U})));
    }
  }
  info.set_receive_qps(std::ranges::count_if(link.in.served, [&](const auto& served) {
    return std::ranges::count(visible, &node.domains.at(served.second.domain)) > 0;
  }));
}

}  // namespace

std::vector<const Domain*> VisibleDomains(const Node& node, const Caller& caller,
                                          const v1::Filter& filter) {
  std::vector<const Domain*> visible;
  for (const auto& [key, id] : node.domain_by_key) {
    const Domain& domain = node.domains.at(id);
    if (domain.open && (caller.privileged || caller.uid == key.uid) &&
        (!filter.has_uid() || filter.uid() == key.uid) &&
        (!filter.has_domain() || filter.domain() == key.name) &&
        (!filter.has_rail() || filter.rail() == key.rail)) {
      visible.push_back(&domain);
    }
  }
  return visible;
}

uint64_t AgeMs(const Node& node, Time since) {
  return std::chrono::duration_cast<std::chrono::milliseconds>(node.now - since).count();
}

Position::Position(const DomainKey& key)
    : Position(Position().With(key.uid).With(key.name).With(key.rail)) {}

Position Position::With(uint64_t number) const {
  Position next = *this;
  absl::StrAppend(&next.text_, absl::Hex(number, absl::kZeroPad16));
  return next;
}

Position Position::With(const std::string& text) const {
  Position next = *this;
  // The dot sorts before every hexadecimal digit, as the end of a string does.
  absl::StrAppend(&next.text_, absl::BytesToHexString(text), ".");
  return next;
}

Page::Page(const v1::ListRequest& request)
    : last_(request.page_token()),
      room_(request.page_size() ? std::min(request.page_size(), kMaxPageSize) : kMaxPageSize) {}

bool Page::Takes(const Position& position) {
  if (position.text_ <= last_) return false;
  more_ = room_ == 0;
  if (more_) return false;
  --room_;
  last_ = position.text_;
  return true;
}

void ListDevices(Node& node, const Call& call, const v1::ListRequest& request) {
  if (!node.HoldOrFail(call)) return;
  std::optional<std::string> rail;
  // No rail has a name this long, and a waiting call must not hold on to all of it.
  if (request.filter().has_rail())
    rail = request.filter().rail().substr(0, protocol::kMaxNameBytes + 1);
  // A node has few rails, so they are one page.
  InspectRails(node, [call, rail](Node& n) {
    v1::ListDevicesReply reply;
    for (v1::DeviceInfo device : n.devices->devices()) {
      if (rail && *rail != device.port().rail()) continue;
      v1::Filter on_rail;
      on_rail.set_rail(device.port().rail());
      for (const Domain* domain : VisibleDomains(n, call.caller, on_rail)) {
        device.set_receive_qps(device.receive_qps() + domain->live_qp_by_number.size());
      }
      *reply.add_devices() = std::move(device);
    }
    n.Reply(call.id, std::move(reply));
  });
}

void ListDomains(Node& node, const Call& call, const v1::ListRequest& request) {
  Page page(request);
  v1::ListDomainsReply reply;
  for (const Domain* domain : VisibleDomains(node, call.caller, request.filter())) {
    if (!page.Takes(Position(domain->key))) continue;
    v1::DomainInfo& info = *reply.add_domains();
    *info.mutable_domain() = ToWire(domain->key);
    info.set_incarnation(Raw(domain->id));
    info.set_age_ms(AgeMs(node, domain->created));
    info.set_clients(domain->clients.size());
    info.set_queues(domain->queues.size());
    info.set_receive_qps(domain->live_qp_by_number.size());
    info.set_connections(domain->connection_count);
    info.set_quarantined(domain->quarantine.size());
  }
  Finish(node, call, page, std::move(reply));
}

void ListClients(Node& node, const Call& call, const v1::ListRequest& request) {
  Page page(request);
  v1::ListClientsReply reply;
  for (const Domain* domain : VisibleDomains(node, call.caller, request.filter())) {
    const Position start(domain->key);
    for (const auto& [id, client] : domain->clients) {
      if (!PidMatches(request.filter(), client) || !page.Takes(start.With(Raw(id)))) continue;
      v1::ClientInfo& info = *reply.add_clients();
      *info.mutable_domain() = ToWire(domain->key);
      info.set_id(Raw(id));
      info.set_pid(client.process.pid);
      info.set_age_ms(AgeMs(node, client.created));
      info.set_attached(client.stream != CallId{});
      info.set_queues(client.queues.size());
      info.set_registrations(client.qps.size());
      info.set_connections(client.connections.size());
    }
  }
  Finish(node, call, page, std::move(reply));
}

void ListQueues(Node& node, const Call& call, const v1::ListRequest& request) {
  const v1::Filter& filter = request.filter();
  Page page(request);
  v1::ListQueuesReply reply;
  for (const Domain* domain : VisibleDomains(node, call.caller, filter)) {
    const Position start(domain->key);
    for (const auto& [srqn, id] : domain->queue_by_srqn) {
      const Queue& queue = domain->queues.at(id);
      const Client& client = domain->clients.at(queue.client);
      const bool published = queue.entry.has_key();
      if (filter.has_rank() && !(published && queue.entry.key().rank() == filter.rank())) continue;
      if (!PidMatches(filter, client) || !page.Takes(start.With(srqn))) continue;
      v1::QueueInfo& info = *reply.add_queues();
      *info.mutable_domain() = ToWire(domain->key);
      *info.mutable_queue() = queue.entry;
      info.set_published(published);
      info.set_client(Raw(queue.client));
      info.set_pid(client.process.pid);
      info.set_age_ms(AgeMs(node, queue.created));
    }
  }
  Finish(node, call, page, std::move(reply));
}

void ListQps(Node& node, const Call& call, const v1::ListRequest& request) {
  Page page(request);
  v1::ListQpsReply reply;
  for (const Domain* domain : VisibleDomains(node, call.caller, request.filter())) {
    const Position start(domain->key);
    for (const auto& [id, qp] : domain->qps) {
      if (page.full()) break;
      if (Matches(request.filter(), *domain, qp) && page.Takes(start.With(Raw(id)))) {
        *reply.add_qps() = InfoOf(node, *domain, qp);
      }
    }
  }
  Finish(node, call, page, std::move(reply));
}

void ListConnections(Node& node, const Call& call, const v1::ListRequest& request) {
  const v1::Filter& filter = request.filter();
  Page page(request);
  v1::ListConnectionsReply reply;
  for (const Domain* domain : VisibleDomains(node, call.caller, filter)) {
    for (const auto& [id, client] : domain->clients) {
      if (page.full() || !PidMatches(filter, client)) continue;
      const Position start = Position(domain->key).With(Raw(id));
      for (const auto& [slot, connection] : client.connections) {
        if (filter.has_node() && filter.node() != slot.node) continue;
        if (filter.has_qpn() && filter.qpn() != connection.send_qpn) continue;
        if (!page.Takes(start.With(slot.node).With(slot.endpoint))) continue;
        v1::ConnectionInfo& info = *reply.add_connections();
        *info.mutable_domain() = ToWire(domain->key);
        info.set_client(Raw(id));
        info.set_pid(client.process.pid);
        info.set_endpoint(slot.endpoint);
        info.set_node(slot.node);
        info.set_generation(connection.generation);
        info.set_state(NameOf(connection.phase));
        info.set_send_qpn(connection.send_qpn);
        info.set_receive_qpn(connection.receive_qpn);
        info.set_age_ms(AgeMs(node, connection.created));
      }
    }
  }
  Finish(node, call, page, std::move(reply));
}

void ListPeers(Node& node, const Call& call, const v1::ListRequest& request) {
  const std::vector<const Domain*> visible = VisibleDomains(node, call.caller, {});
  Page page(request);
  v1::ListPeersReply reply;
  for (const auto& [peer, address] : node.settings.peers) {
    if (request.filter().has_node() && request.filter().node() != peer) continue;
    if (!page.Takes(Position().With(peer))) continue;
    v1::PeerInfo& info = *reply.add_peers();
    info.set_node(peer);
    info.set_address(address);
    const Link* link = Find(node.links, peer);
    info.set_state(NameOf(link ? link->out : Outbound()));
    if (!link) continue;
    info.set_incarnation(link->out.incarnation);
    info.set_version(link->out.version);
    info.set_age_ms(AgeMs(node, link->out.since));
    info.set_last_error(link->out.last_error);
    CountForPeer(node, visible, *link, info);
  }
  Finish(node, call, page, std::move(reply));
}

}  // namespace xrcm::daemon

#include "daemon/core/restore.h"

#include "daemon/core/records.pb.h"
#include "daemon/core/rules.h"

namespace xrcm::daemon {
namespace {

// Each gives false for a record that contradicts those before it.

bool Add(Node& node, RowKey, const records::Node& record) {
  node.incarnation = record.incarnation();
  node.draining = record.draining();
  node.starts = record.starts();
  return true;
}

bool Add(Node& node, RowKey key, const records::Domain& record) {
  Domain& domain = node.domains[key.domain];
  domain.id = key.domain;
  domain.key = FromWire(record.key());
  domain.open = true;
  domain.port = record.port();
  domain.created = Time(record.created());
  domain.withdrawals = record.withdrawals();
  domain.assigned_ranks = record.assigned_ranks();
  return node.domain_by_key.emplace(domain.key, domain.id).second;
}

bool Add(Node& node, RowKey key, const records::Client& record) {
  Domain& domain = node.domains.at(key.domain);
  Client& client = domain.clients[ClientId{key.id}];
  client.process = {record.pid(), record.start_time()};
  client.created = Time(record.created());
  client.attach_request_id = record.attach_request_id();
  for (const records::Answer& answer : record.answers()) {
    client.answers.emplace_back(answer.request_id(), answer.value());
  }
  ++domain.totals.clients;
  return node.domain_by_client.emplace(ClientId{key.id}, key.domain).second;
}

bool Add(Node& node, RowKey key, const records::Queue& record) {
  Domain& domain = node.domains.at(key.domain);
  const QueueId id{key.id};
  Client* client = Find(domain.clients, ClientId{record.client()});
  if (!client || record.queue().incarnation() != key.id) return false;
  client->queues.insert(id);
  domain.queues[id] = {ClientId{record.client()}, record.queue(), Time(record.created())};
  ++domain.totals.queues;
  return domain.queue_by_srqn.emplace(record.queue().srqn(), id).second &&
         (!record.queue().has_key() ||
          domain.queue_by_key.emplace(FromWire(record.queue().key()), id).second);
}

bool Add(Node& node, RowKey key, const records::Quarantine& record) {
  Domain& domain = node.domains.at(key.domain);
  domain.quarantine[key.id] = record.srqn();
  return key.id <= domain.withdrawals;
}

bool Add(Node& node, RowKey key, const records::Qp& record) {
  Domain& domain = node.domains.at(key.domain);
  const QpId id{key.id};
  if (record.state() > IBV_QPS_ERR) return false;
  Qp& qp = domain.qps[id] = {.phase = Qp::kLive,
                             .qpn = record.qpn(),
                             .peer_qpn = record.peer_qpn(),
                             .state = static_cast<ibv_qp_state>(record.state()),
                             .adopted = true,
                             .withdrawals = record.withdrawals(),
                             .created = Time(record.created())};
  domain.last_qp = std::max(domain.last_qp, key.id);
  ++domain.adopted_qps;
  ++domain.totals.qps;
  for (uint64_t registered : record.clients()) {
    Client* client = Find(domain.clients, ClientId{registered});
    if (!client) return false;
    client->qps.insert(id);
    qp.clients.insert(ClientId{registered});
  }
  if (record.has_sender()) {
    const records::Sender& sender = record.sender();
    qp.sender = {.node = sender.node(),
                 .endpoint = {ClientId{sender.client()}, sender.endpoint()},
                 .generation = sender.generation(),
                 .psn = sender.psn(),
                 .lost_because = qp.state == IBV_QPS_ERR ? EIO : 0};
    auto& served = node.links[sender.node()].in.served;
    if (!served.emplace(qp.sender->endpoint, QpRef{domain.id, id}).second) return false;
  }
  return domain.live_qp_by_number.emplace(qp.qpn, id).second;
}

bool Add(Node& node, RowKey key, const records::Connection& record) {
  Domain& domain = node.domains.at(key.domain);
  Client* client = Find(domain.clients, ClientId{record.client()});
  if (!client) return false;
  ++domain.connection_count;
  ++domain.totals.connections;
  // The client may resolve nothing more, and still has to hear of queues that go.
  domain.directories[record.node()].readers.insert(ClientId{record.client()});
  node.links.try_emplace(record.node());
  return client->connections
      .emplace(ConnectionSlot{record.node(), record.endpoint()},
               Connection{.phase = Connection::kEstablished,
                          .row = key.id,
                          .generation = record.generation(),
                          .send_qpn = record.send_qpn(),
                          .created = Time(record.created()),
                          .receive_qpn = record.receive_qpn(),
                          .psn = record.psn(),
                          .remote_domain = record.epoch().domain_incarnation(),
                          .remote_withdrawals = record.epoch().withdrawals(),
                          .path = std::make_shared<const v1::Path>(record.path())})
      .second;
}

bool Add(Node& node, RowKey key, const records::Release& record) {
  Domain& domain = node.domains.at(key.domain);
  const QpId id{key.id};
  // The QP is gone if another has its number, or its id: a release that skips these rows reuses it.
  if (domain.live_qp_by_number.contains(record.qpn()) || domain.qps.contains(id)) {
    EraseRow(node, key.domain, key.kind, key.id);
    return true;
  }
  domain.qps[id] = {.phase = Qp::kDestroying,
                    .qpn = record.qpn(),
                    .adopted = true,
                    .withdrawals = record.withdrawals()};
  domain.last_qp = std::max(domain.last_qp, key.id);
  ++domain.adopted_qps;
  return true;
}

template <typename Record>
bool AddAs(Node& node, const Row& row) {
  Record record;
  const bool in_domain = row.key.kind > RowKind::kDomain;
  return (!in_domain || node.domains.contains(row.key.domain)) &&
         record.ParseFromString(row.body) && Add(node, row.key, record);
}

bool AddRow(Node& node, const Row& row) {
  switch (row.key.kind) {
    case RowKind::kNode:
      return AddAs<records::Node>(node, row);
    case RowKind::kDomain:
      return AddAs<records::Domain>(node, row);
    case RowKind::kClient:
      return AddAs<records::Client>(node, row);
    case RowKind::kQueue:
      return AddAs<records::Queue>(node, row);
    case RowKind::kQuarantine:
      return AddAs<records::Quarantine>(node, row);
    case RowKind::kQp:
      return AddAs<records::Qp>(node, row);
    case RowKind::kConnection:
      return AddAs<records::Connection>(node, row);
    case RowKind::kRelease:
      return AddAs<records::Release>(node, row);
  }
  return true;  // A kind that a later release added, and that this one can do without.
}

std::string Contents(const Domain& domain) {
  return StrCat(domain.clients.size(), " clients, ", domain.queues.size(), " queues, ",
                domain.live_qp_by_number.size(), " receive QPs and ", domain.connection_count,
                " connections");
}

void DropMissingQp(Node& node, Domain& domain, QpId id) {
  const Qp qp = std::move(domain.qps.extract(id).mapped());
  TellRegistered(node, domain, qp, IBV_EVENT_QP_FATAL);
  for (ClientId client : qp.clients) domain.clients.at(client).qps.erase(id);
  if (qp.sender) node.links.at(qp.sender->node).in.served.erase(qp.sender->endpoint);
  domain.live_qp_by_number.erase(qp.qpn);
  --domain.adopted_qps;
  EraseRow(node, domain.id, qp.phase == Qp::kLive ? RowKind::kQp : RowKind::kRelease, Raw(id));
}

void ResumeDomain(Node& node, Domain& domain, const Adoption& adoption) {
  const size_t recorded = domain.live_qp_by_number.size();
  for (QpId id : adoption.missing) DropMissingQp(node, domain, id);
  if (const size_t lost = recorded - domain.live_qp_by_number.size(); lost != 0) {
    node.Log(Severity::kWarning, nullptr,
             StrCat("lost ", lost, " receive QPs of ", Describe(domain.key),
                    ", which the device would not open again"));
  }
  node.Log(Severity::kInfo, nullptr,
           StrCat("adopted ", Describe(domain.key), " with ", Contents(domain)));
  ReleaseQuarantine(node, domain);
  for (const auto& [id, qp] : domain.qps) {
    if (qp.phase == Qp::kDestroying) DestroyReleased(node, {domain.id, id});
  }
  for (auto& [id, client] : domain.clients) {
    // The device's events went to the daemon that is gone.
    client.events_missed = !client.qps.empty();
    node.Emit(effect::WatchProcess{id, client.process});
  }
  PortChanged(node, domain.id, adoption.port);
  PollAdoptedQps(node, domain.id);
}

}  // namespace

Status Load(Node& node, const std::vector<Row>& rows) {
  for (const Row& row : rows) {
    if (!AddRow(node, row)) {
      return Error{EBADMSG, StrCat("row ", row.key.id, " of kind ", static_cast<int>(row.key.kind),
                                   " cannot be read, or contradicts the others")};
    }
  }
  for (const auto& [id, domain] : node.domains) {
    if (domain.clients.empty())
      return Error{EBADMSG, StrCat(Describe(domain.key), " has no client")};
  }
  return {};
}

void Resume(Node& node, const std::map<DomainId, Result<Adoption>>& adoptions) {
  for (const auto& [id, adoption] : adoptions) {
    Domain& domain = node.domains.at(id);
    if (adoption.ok()) {
      ResumeDomain(node, domain, *adoption);
      continue;
    }
    node.Log(Severity::kWarning, nullptr,
             StrCat("lost ", Describe(domain.key), " with ", Contents(domain), ": ",
                    adoption.error().message));
    EndDomain(node, domain, "it was lost in a restart", {});
  }
  if (node.incarnation == 0 || (!adoptions.empty() && node.domains.empty())) {
    node.incarnation = node.NewId();
  }
  ++node.starts;
  Save(node);
  for (auto& [peer, link] : node.links) WantLink(node, peer);
}

}  // namespace xrcm::daemon

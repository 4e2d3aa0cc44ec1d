#include "daemon/core/tables/connection_table.h"

#include "daemon/core/records.pb.h"

namespace xrcm::daemon {
namespace {

// The limit for each client. An EndedConnection only guards against a late request that is still in
// flight, so the oldest can be dropped.
constexpr size_t kEndedConnectionsKept = 4096;

}  // namespace

const Connection* ConnectionTable::FindAttempt(const ConnectionSlot& slot,
                                               uint64_t generation) const {
  const Connection* connection = Find(connections_, slot);
  return connection && connection->generation == generation ? connection : nullptr;
}

std::vector<ConnectionSlot> ConnectionTable::SlotsOf(ClientId client) const {
  std::vector<ConnectionSlot> slots;
  const auto end = connections_.upper_bound(client);
  for (auto at = connections_.lower_bound(client); at != end; ++at) slots.push_back(at->first);
  return slots;
}

std::vector<ConnectionSlot> ConnectionTable::SlotsTo(const std::string& node) const {
  std::vector<ConnectionSlot> slots;
  // Each round looks at one client, and skips its connections to other nodes.
  for (auto first = connections_.begin(); first != connections_.end();) {
    const ClientId client = first->first.client;
    const auto end = connections_.upper_bound(client);
    auto at = connections_.lower_bound(ConnectionSlot{client, node, 0});
    for (; at != end && at->first.node == node; ++at) slots.push_back(at->first);
    first = end;
  }
  return slots;
}

void ConnectionTable::Add(const ConnectionSlot& slot, const v1::ConnectionRequest& request,
                          TimerId timeout) {
  connections_[slot] = {.generation = request.id().generation(),
                        .send_qpn = request.send_qpn(),
                        .repair = request.repair(),
                        .evictable = request.evictable(),
                        .created = env_.now(),
                        .timeout = timeout};
}

void ConnectionTable::MarkAccepted(const ConnectionSlot& slot, const v1::PeerConnected& answer) {
  Connection& connection = connections_.at(slot);
  connection.receive_qpn = answer.receive_qpn();
  connection.psn = answer.psn();
  connection.remote_domain = answer.epoch().domain_incarnation();
  connection.remote_withdrawals = answer.epoch().withdrawals();
  SetPhase(slot, Connection::kResolvingPath);
}

void ConnectionTable::MarkEstablished(const ConnectionSlot& slot,
                                      std::shared_ptr<const v1::Path> path) {
  connections_.at(slot).path = std::move(path);
  SetPhase(slot, Connection::kEstablished);
}

// The only place where a connection changes its phase.
void ConnectionTable::SetPhase(const ConnectionSlot& slot, Connection::Phase phase) {
  Connection& connection = connections_.at(slot);
  connection.phase = phase;
  if (!connection.established()) return;
  env_.CancelTimer(connection.timeout);
  ++totals_.established;
  totals_.repairs += connection.repair;
  connection.row = env_.NewId();
  Save(slot);
}

void ConnectionTable::Remove(const ConnectionSlot& slot, const Error& reason) {
  const auto entry = connections_.extract(slot);
  const Connection& connection = entry.mapped();
  env_.CancelTimer(connection.timeout);
  if (connection.established()) env_.EraseRow({domain_, RowKind::kConnection, connection.row});
  RememberEnd(slot, connection.generation, reason);
}

void ConnectionTable::RememberEnd(const ConnectionSlot& slot, uint64_t generation,
                                  const Error& reason) {
  Ended& ended = ended_[slot.client];
  const auto [last, added] = ended.by_slot.try_emplace(slot);
  if (generation > last->second.generation) last->second = {generation, reason, env_.now()};
  if (!added) return;
  ended.oldest_first.push_back(slot);
  if (ended.oldest_first.size() > kEndedConnectionsKept) {
    ended.by_slot.erase(ended.oldest_first.front());
    ended.oldest_first.pop_front();
  }
}

void ConnectionTable::Save(const ConnectionSlot& slot) {
  const Connection& connection = at(slot);
  records::Connection record;
  record.set_client(Raw(slot.client));
  record.set_node(slot.node);
  record.set_endpoint(slot.endpoint);
  record.set_generation(connection.generation);
  record.set_send_qpn(connection.send_qpn);
  record.set_receive_qpn(connection.receive_qpn);
  record.set_psn(connection.psn);
  record.mutable_epoch()->set_domain_incarnation(connection.remote_domain);
  record.mutable_epoch()->set_withdrawals(connection.remote_withdrawals);
  *record.mutable_path() = *connection.path;
  record.set_created(connection.created.count());
  record.set_evictable(connection.evictable);
  env_.PutRow({domain_, RowKind::kConnection, connection.row}, record);
}

bool ConnectionTable::Restore(const Row& row, const ClientTable& clients) {
  records::Connection record;
  if (!record.ParseFromString(row.body)) return false;
  const ConnectionSlot slot{ClientId{record.client()}, record.node(), record.endpoint()};
  if (!clients.all().contains(slot.client) || connections_.contains(slot)) return false;
  connections_[slot] = {.phase = Connection::kEstablished,
                        .row = row.key.id,
                        .generation = record.generation(),
                        .send_qpn = record.send_qpn(),
                        .evictable = record.evictable(),
                        .created = Time(record.created()),
                        .receive_qpn = record.receive_qpn(),
                        .psn = record.psn(),
                        .remote_domain = record.epoch().domain_incarnation(),
                        .remote_withdrawals = record.epoch().withdrawals(),
                        .path = std::make_shared<const v1::Path>(record.path())};
  ++totals_.established;
  return true;
}

v1::ConnectionId IdOf(const ConnectionSlot& slot, uint64_t generation) {
  v1::ConnectionId id;
  id.set_endpoint(slot.endpoint);
  id.set_node(slot.node);
  id.set_generation(generation);
  return id;
}

v1::ConnectionKey KeyOf(const ConnectionSlot& slot, uint64_t generation) {
  v1::ConnectionKey key;
  key.set_client(Raw(slot.client));
  key.set_endpoint(slot.endpoint);
  key.set_generation(generation);
  return key;
}

}  // namespace xrcm::daemon

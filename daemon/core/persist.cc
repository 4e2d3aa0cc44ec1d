// Turns the core's tables into rows. restore.cc turns them back.
#include "daemon/core/records.pb.h"
#include "daemon/core/rules.h"

namespace xrcm::daemon {
namespace {

void Put(Node& node, RowKey key, const google::protobuf::MessageLite& record) {
  node.batch.rows.push_back({key, record.SerializeAsString()});
}

}  // namespace

void Save(Node& node) {
  records::Node record;
  record.set_incarnation(node.incarnation);
  record.set_draining(node.draining);
  record.set_starts(node.starts);
  Put(node, {DomainId{}, RowKind::kNode, 0}, record);
}

void Save(Node& node, const Domain& domain) {
  records::Domain record;
  *record.mutable_key() = ToWire(domain.key);
  *record.mutable_port() = domain.port;
  record.set_created(domain.created.count());
  record.set_withdrawals(domain.withdrawals);
  record.set_assigned_ranks(domain.assigned_ranks);
  Put(node, {domain.id, RowKind::kDomain, 0}, record);
}

void Save(Node& node, const Session& session) {
  const Client& client = session.client;
  records::Client record;
  record.set_pid(client.process.pid);
  record.set_start_time(client.process.start_time);
  record.set_created(client.created.count());
  record.set_attach_request_id(client.attach_request_id);
  for (const auto& [request_id, value] : client.answers) {
    records::Answer& answer = *record.add_answers();
    answer.set_request_id(request_id);
    answer.set_value(value);
  }
  Put(node, {session.domain.id, RowKind::kClient, Raw(session.id)}, record);
}

void Save(Node& node, const Domain& domain, const Queue& queue) {
  records::Queue record;
  record.set_client(Raw(queue.client));
  *record.mutable_queue() = queue.entry;
  record.set_created(queue.created.count());
  Put(node, {domain.id, RowKind::kQueue, queue.entry.incarnation()}, record);
}

void Save(Node& node, const Domain& domain, QpId id, const Qp& qp) {
  records::Qp record;
  record.set_qpn(qp.qpn);
  record.set_withdrawals(qp.withdrawals);
  record.set_created(qp.created.count());
  record.set_state(qp.state);
  record.set_peer_qpn(qp.peer_qpn);
  for (ClientId client : qp.clients) record.add_clients(Raw(client));
  if (qp.sender) {
    records::Sender& sender = *record.mutable_sender();
    sender.set_node(qp.sender->node);
    sender.set_client(Raw(qp.sender->endpoint.client));
    sender.set_endpoint(qp.sender->endpoint.endpoint);
    sender.set_generation(qp.sender->generation);
    sender.set_psn(qp.sender->psn);
  }
  Put(node, {domain.id, RowKind::kQp, Raw(id)}, record);
}

void Save(Node& node, const Session& session, const ConnectionSlot& slot,
          const Connection& connection) {
  records::Connection record;
  record.set_client(Raw(session.id));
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
  Put(node, {session.domain.id, RowKind::kConnection, connection.row}, record);
}

void SaveQuarantine(Node& node, const Domain& domain, uint64_t withdrawal, uint32_t srqn) {
  records::Quarantine record;
  record.set_srqn(srqn);
  Put(node, {domain.id, RowKind::kQuarantine, withdrawal}, record);
}

void SaveRelease(Node& node, const Domain& domain, QpId id, const Qp& qp) {
  records::Release record;
  record.set_qpn(qp.qpn);
  record.set_withdrawals(qp.withdrawals);
  Put(node, {domain.id, RowKind::kRelease, Raw(id)}, record);
}

void EraseRow(Node& node, DomainId domain, RowKind kind, uint64_t id) {
  node.batch.rows.push_back({{domain, kind, id}, std::nullopt});
}

}  // namespace xrcm::daemon

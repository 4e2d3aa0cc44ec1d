#include "daemon/core/tables/receive_qp_table.h"

#include <utility>

#include "daemon/core/records.pb.h"

namespace xrcm::daemon {

ReceiveQpTable::~ReceiveQpTable() {
  for (const auto& [id, qp] : qps_) UnindexSender(qp);
}

std::optional<QpId> ReceiveQpTable::FindLive(uint32_t qpn) const {
  const QpId* id = Find(live_by_number_, qpn);
  return id ? std::optional(*id) : std::nullopt;
}

QpId ReceiveQpTable::AddForClient(uint64_t withdrawals, ClientId client) {
  return Add({.withdrawals = withdrawals, .clients = {client}});
}

QpId ReceiveQpTable::AddForSender(uint64_t withdrawals, RemoteSender sender, uint32_t send_qpn) {
  return Add({.peer_qpn = send_qpn,
              .state = IBV_QPS_RTR,
              .withdrawals = withdrawals,
              .sender = std::move(sender)});
}

QpId ReceiveQpTable::Add(ReceiveQp qp) {
  const QpId id{last_id_ + 1};
  qp.created = env_.now();
  Insert(id, std::move(qp));
  return id;
}

bool ReceiveQpTable::Insert(QpId id, ReceiveQp qp) {
  if (qp.live() && !live_by_number_.emplace(qp.qpn, id).second) return false;
  if (qp.sender &&
      !senders_.by_node_[qp.sender->node].emplace(qp.sender->endpoint, QpRef{domain_, id}).second) {
    return false;
  }
  for (ClientId client : qp.clients) by_client_[client].insert(id);
  adopted_count_ += qp.adopted;
  last_id_ = std::max(last_id_, Raw(id));
  qps_[id] = std::move(qp);
  return true;
}

void ReceiveQpTable::Register(QpId id, ClientId client) {
  if (!qps_.at(id).clients.insert(client).second) return;
  by_client_[client].insert(id);
  UpdatePhaseAndRow(id);
}

void ReceiveQpTable::MarkCreated(QpId id, uint32_t qpn) {
  ReceiveQp& qp = qps_.at(id);
  qp.qpn = qpn;
  ++total_;
  UpdatePhaseAndRow(id, /*just_created=*/true);
}

void ReceiveQpTable::Unregister(QpId id, ClientId client) {
  qps_.at(id).clients.erase(client);
  EraseFromGroup(by_client_, client, id);
  UpdatePhaseAndRow(id);
}

void ReceiveQpTable::UnregisterSender(QpId id) {
  ReceiveQp& qp = qps_.at(id);
  UnindexSender(qp);
  qp.sender.reset();
  UpdatePhaseAndRow(id);
}

void ReceiveQpTable::SetAttributes(QpId id, ibv_qp_state state, uint32_t peer_qpn) {
  ReceiveQp& qp = qps_.at(id);
  qp.state = state;
  qp.peer_qpn = peer_qpn;
  UpdatePhaseAndRow(id);
}

bool ReceiveQpTable::MarkSenderAskedToRenew(QpId id) {
  return !std::exchange(qps_.at(id).sender->asked_to_renew, true);
}

bool ReceiveQpTable::MarkSenderLost(QpId id, int code) {
  RemoteSender& sender = *qps_.at(id).sender;
  if (sender.lost_because != 0) return false;
  sender.lost_because = code;
  return true;
}

// The only place where a QP changes its phase.
void ReceiveQpTable::UpdatePhaseAndRow(QpId id, bool just_created) {
  ReceiveQp& qp = qps_.at(id);
  if (just_created) {
    qp.phase = ReceiveQp::kLive;
    live_by_number_[qp.qpn] = id;
  }
  if (!qp.live()) return;
  if (qp.registered()) return Save(id);

  qp.phase = ReceiveQp::kReleased;
  live_by_number_.erase(qp.qpn);
  env_.EraseRow({domain_, RowKind::kQp, Raw(id)});
  // If this daemon dies before the device has stopped the QP, this row tells the next daemon to
  // stop it.
  records::Release record;
  record.set_qpn(qp.qpn);
  record.set_withdrawals(qp.withdrawals);
  env_.PutRow({domain_, RowKind::kRelease, Raw(id)}, record);
}

void ReceiveQpTable::Remove(QpId id) {
  const ReceiveQp qp = std::move(qps_.extract(id).mapped());
  for (ClientId client : qp.clients) EraseFromGroup(by_client_, client, id);
  UnindexSender(qp);
  adopted_count_ -= qp.adopted;
  if (qp.live()) live_by_number_.erase(qp.qpn);
  if (qp.phase != ReceiveQp::kCreating) {
    env_.EraseRow({domain_, qp.live() ? RowKind::kQp : RowKind::kRelease, Raw(id)});
  }
  TrimQuarantine();
}

void ReceiveQpTable::UnindexSender(const ReceiveQp& qp) {
  if (qp.sender) EraseFromGroup(senders_.by_node_, qp.sender->node, qp.sender->endpoint);
}

void ReceiveQpTable::TrimQuarantine() {
  quarantine_.ReleaseThrough(qps_.empty() ? UINT64_MAX : qps_.begin()->second.withdrawals);
}

void ReceiveQpTable::Save(QpId id) {
  const ReceiveQp& qp = at(id);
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
    sender.set_evictable(qp.sender->evictable);
    if (!qp.sender->label.empty()) *sender.mutable_labels() = ToProto(qp.sender->label);
  }
  env_.PutRow({domain_, RowKind::kQp, Raw(id)}, record);
}

bool ReceiveQpTable::RestoreLive(const Row& row, const ClientTable& clients,
                                 const std::string& domain_name) {
  records::Qp record;
  if (!record.ParseFromString(row.body) || record.state() > IBV_QPS_ERR) return false;
  ReceiveQp qp{.phase = ReceiveQp::kLive,
               .qpn = record.qpn(),
               .peer_qpn = record.peer_qpn(),
               .state = static_cast<ibv_qp_state>(record.state()),
               .adopted = true,
               .withdrawals = record.withdrawals(),
               .created = Time(record.created())};
  for (uint64_t client : record.clients()) {
    if (!clients.all().contains(ClientId{client})) return false;
    qp.clients.insert(ClientId{client});
  }
  if (record.has_sender()) {
    const records::Sender& sender = record.sender();
    qp.sender = {.node = sender.node(),
                 .endpoint = {ClientId{sender.client()}, sender.endpoint()},
                 .generation = sender.generation(),
                 .psn = sender.psn(),
                 .label = ReadLabel(sender.labels(), domain_name),
                 .evictable = sender.evictable(),
                 .lost_because = qp.state == IBV_QPS_ERR ? EIO : 0};
  }
  ++total_;
  return Insert(QpId{row.key.id}, std::move(qp));
}

bool ReceiveQpTable::RestoreReleased(const Row& row) {
  records::Release record;
  if (!record.ParseFromString(row.body)) return false;
  const QpId id{row.key.id};
  // If a live QP has its number, the released one is gone. The same holds for its id, which an
  // older xrcmd that ignores Release rows may have given out again.
  if (live_by_number_.contains(record.qpn()) || qps_.contains(id)) {
    env_.EraseRow(row.key);
    return true;
  }
  return Insert(id, {.phase = ReceiveQp::kReleased,
                     .qpn = record.qpn(),
                     .adopted = true,
                     .withdrawals = record.withdrawals()});
}

v1::ConnectionKey KeyOf(const RemoteSender& sender) {
  v1::ConnectionKey key;
  key.set_client(Raw(sender.endpoint.client));
  key.set_endpoint(sender.endpoint.endpoint);
  key.set_generation(sender.generation);
  return key;
}

}  // namespace xrcm::daemon

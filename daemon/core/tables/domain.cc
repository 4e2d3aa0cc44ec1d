#include "daemon/core/tables/domain.h"

#include <algorithm>

#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"
#include "daemon/core/records.pb.h"
#include "proto/constants.h"

namespace xrcm::daemon {

Domain::Domain(Environment& env, DomainId id, DomainKey key, ClientIndex& client_index,
               SenderIndex& sender_index)
    : clients(env, id, client_index),
      queues(env, id),
      quarantine(env, id),
      qps(env, id, sender_index, quarantine),
      connections(env, id),
      connect_calls(env),
      directories(env, clients),
      lookups(env),
      env_(env),
      id_(id),
      key_(std::move(key)),
      created_(env.now()) {}

void Domain::SetPort(const v1::Port& port) {
  open_ = true;
  port_ = port;
  Save();
}

Queue Domain::WithdrawQueue(QueueId id) {
  Queue queue = queues.Remove(id);
  // No sender can have learnt the number of a queue that was never published.
  if (!queue.published()) return queue;
  ++withdrawals_;
  Save();
  if (!qps.all().empty()) quarantine.Add(withdrawals_, queue.entry.srqn());
  return queue;
}

Result<QueueKey> Domain::AssignRank(uint32_t index) {
  // Each rail starts at a number of its own, so that a client can publish its queues on other rails
  // under the rank that it got on this one.
  constexpr uint32_t kRanksPerRail = 1 << 25;
  const std::vector<std::string>& rails = env_.settings().rails;
  const auto rail = static_cast<uint32_t>(std::ranges::find(rails, key_.rail) - rails.begin());
  // So does each incarnation. A sender that has not yet heard of the last one's end would otherwise
  // take a new queue for the dead one that had its rank. The provider chooses among up to 8 rails
  // by the rank's remainder. 840 is divisible by 1 to 8, so the start does not affect that choice.
  constexpr uint32_t kStep = 840, kStarts = kRanksPerRail / 2 / kStep;
  const auto first = static_cast<uint32_t>(rail * kRanksPerRail + Raw(id_) % kStarts * kStep);
  QueueKey key{.index = index};
  do {
    if (assigned_ranks_ == protocol::kFirstAssignedRank) {
      return Error{EOVERFLOW, StrCat(Describe(key_), " has used up its assigned ranks")};
    }
    key.rank = protocol::kFirstAssignedRank | (first + assigned_ranks_++);
  } while (queues.by_key().contains(key));
  Save();
  return key;
}

void Domain::Save() {
  records::Domain record;
  *record.mutable_key() = ToProto(key_);
  *record.mutable_port() = port_;
  record.set_created(created_.count());
  record.set_withdrawals(withdrawals_);
  record.set_assigned_ranks(assigned_ranks_);
  env_.PutRow({id_, RowKind::kDomain, 0}, record);
}

bool Domain::RestoreOwnRow(const Row& row) {
  records::Domain record;
  if (!record.ParseFromString(row.body)) return false;
  key_ = FromProto(record.key());
  open_ = true;
  port_ = record.port();
  created_ = Time(record.created());
  withdrawals_ = record.withdrawals();
  assigned_ranks_ = record.assigned_ranks();
  return true;
}

bool Domain::Restore(const Row& row) {
  switch (row.key.kind) {
    case RowKind::kDomain:
      return RestoreOwnRow(row);
    case RowKind::kClient:
      return clients.Restore(row, key_.name);
    case RowKind::kQueue:
      return queues.Restore(row, clients);
    case RowKind::kQuarantine:
      return quarantine.Restore(row, withdrawals_);
    case RowKind::kQp:
      return qps.RestoreLive(row, clients, key_.name);
    case RowKind::kConnection:
      return connections.Restore(row, clients);
    case RowKind::kRelease:
      return qps.RestoreReleased(row);
    case RowKind::kNode:
      break;
  }
  return false;
}

}  // namespace xrcm::daemon

// This node's queues, and the quarantine that keeps a stale sender from the next owner of an SRQ
// number. `Epoch` in types.proto has the sender's half of the rule.
#include <algorithm>

#include "daemon/core/rules.h"
#include "proto/constants.h"
#include "verbs_core/numbers.h"

namespace xrcm::daemon {
namespace {

constexpr int kQueuesPerMessage = 1024;

v1::PeerReply ChangesOf(const Domain* domain, uint64_t watch) {
  v1::PeerReply message;
  v1::QueueChanges& changes = *message.mutable_queues();
  changes.set_watch(watch);
  if (domain) {
    changes.mutable_epoch()->set_domain_incarnation(Raw(domain->id));
    changes.mutable_epoch()->set_withdrawals(domain->withdrawals);
  }
  return message;
}

void TellWatchers(Node& node, const Domain& domain,
                  const std::function<void(v1::QueueChanges&)>& fill) {
  const auto* watches = Find(node.watchers, domain.key);
  if (!watches) return;
  for (const auto& [peer, watch] : *watches) {
    v1::PeerReply message = ChangesOf(&domain, watch);
    fill(*message.mutable_queues());
    Send(node, peer, std::move(message));
  }
}

// Only replacing old receive QPs empties the quarantine. That is asked for when a new queue has to
// step over it, and not at each withdrawal, which would set off a storm as a job ends. Endpoints
// first get the chance to do it between messages.
void ShrinkQuarantine(Node& node, Domain& domain) {
  const size_t limit = node.settings.limits.quarantine_per_domain;
  const size_t renew_at = std::max<size_t>(limit / 8, 1), lose_at = std::max<size_t>(limit / 2, 1);
  if (domain.quarantine.size() < renew_at) return;
  for (auto& [id, qp] : domain.qps) {
    const uint64_t kept = domain.withdrawals - qp.withdrawals;
    if (kept < renew_at) break;
    if (!qp.sender || qp.phase != Qp::kLive) continue;
    if (kept < lose_at) {
      AskToRenew(node, *qp.sender);
    } else {
      DeclareLost(node, *qp.sender, ESTALE);
    }
  }
}

Status CheckRoomForQueue(const Node& node, const Domain& domain) {
  const Limits& limits = node.settings.limits;
  if (domain.queues.size() >= limits.queues_per_domain) {
    return OverLimit(Describe(domain.key), "queues", "queues_per_domain", limits.queues_per_domain,
                     node.settings.node);
  }
  if (domain.quarantine.size() >= limits.quarantine_per_domain) {
    Error error =
        OverLimit(Describe(domain.key), "SRQ numbers in quarantine", "quarantine_per_domain",
                  limits.quarantine_per_domain, node.settings.node);
    const Qp& oldest = domain.qps.begin()->second;
    absl::StrAppend(&error.message, "; they wait for the end of receive QP ", oldest.qpn,
                    oldest.sender ? StrCat(", which serves ", oldest.sender->node)
                    : oldest.phase == Qp::kDestroying ? ", which the device has yet to stop"
                                                      : ", which a local client holds");
    return error;
  }
  return {};
}

Result<QueueKey> KeyToPublish(const Node& node, Domain& domain,
                              const v1::PublishQueueRequest& request) {
  QueueKey key = FromWire(request.key());
  if (!request.assign_rank()) {
    if (!domain.queue_by_key.contains(key)) return key;
    return Error{EEXIST, StrCat(Describe(key), " is already published in ", Describe(domain.key),
                                " on ", node.settings.node)};
  }
  do {
    if (domain.assigned_ranks == protocol::kFirstAssignedRank) {
      return Error{EOVERFLOW, StrCat(Describe(domain.key), " has used up its assigned ranks")};
    }
    key.rank = protocol::kFirstAssignedRank + domain.assigned_ranks++;
  } while (domain.queue_by_key.contains(key));
  return key;
}

Result<QueueKey> Publish(Node& node, const Session& session,
                         const v1::PublishQueueRequest& request) {
  const QueueId id{request.incarnation()};
  if (!session.client.queues.contains(id)) return Error{EINVAL, "this client has no such queue"};
  if (request.data().size() > protocol::kMaxQueueDataBytes) {
    return Error{EINVAL, StrCat("a queue's data has at most ", protocol::kMaxQueueDataBytes,
                                " bytes, not ", request.data().size())};
  }
  Domain& domain = session.domain;
  Queue& queue = domain.queues.at(id);
  if (queue.entry.has_key()) {
    const QueueKey key = FromWire(queue.entry.key());
    const bool same_rank = request.assign_rank() ? key.rank >= protocol::kFirstAssignedRank
                                                 : key.rank == request.key().rank();
    if (same_rank && key.index == request.key().index() && queue.entry.data() == request.data()) {
      return key;
    }
    return Error{EINVAL, StrCat("this queue is already published, as ", Describe(key))};
  }
  Result<QueueKey> key = KeyToPublish(node, domain, request);
  if (!key.ok()) return key;
  *queue.entry.mutable_key() = ToWire(*key);
  queue.entry.set_data(request.data());
  domain.queue_by_key[*key] = id;
  ++domain.totals.queues;
  if (request.assign_rank()) Save(node, domain);
  Save(node, domain, queue);
  TellWatchers(node, domain,
               [&](v1::QueueChanges& changes) { *changes.add_published() = queue.entry; });
  return key;
}

}  // namespace

void Withdraw(Node& node, Domain& domain, QueueId id) {
  const Queue queue = std::move(domain.queues.extract(id).mapped());
  domain.clients.at(queue.client).queues.erase(id);
  domain.queue_by_srqn.erase(queue.entry.srqn());
  EraseRow(node, domain.id, RowKind::kQueue, Raw(id));
  // No sender can have learnt the number of a queue that was never published.
  if (!queue.entry.has_key()) return;

  domain.queue_by_key.erase(FromWire(queue.entry.key()));
  ++domain.withdrawals;
  Save(node, domain);
  if (!domain.qps.empty()) {
    domain.quarantine[domain.withdrawals] = queue.entry.srqn();
    SaveQuarantine(node, domain, domain.withdrawals, queue.entry.srqn());
  }
  TellWatchers(node, domain,
               [&](v1::QueueChanges& changes) { *changes.add_withdrawn() = queue.entry.key(); });
}

void ReleaseQuarantine(Node& node, Domain& domain) {
  const uint64_t seen_by_all =
      domain.qps.empty() ? domain.withdrawals : domain.qps.begin()->second.withdrawals;
  while (!domain.quarantine.empty() && domain.quarantine.begin()->first <= seen_by_all) {
    EraseRow(node, domain.id, RowKind::kQuarantine, domain.quarantine.begin()->first);
    domain.quarantine.erase(domain.quarantine.begin());
  }
}

void SendTable(Node& node, const std::string& peer, uint64_t watch, const DomainKey& key) {
  const Domain* domain = node.FindDomain(key);
  if (domain && !domain->open) domain = nullptr;
  v1::PeerReply message = ChangesOf(domain, watch);
  message.mutable_queues()->set_reset(true);
  if (domain) {
    for (const auto& [queue_key, id] : domain->queue_by_key) {
      if (message.queues().published_size() == kQueuesPerMessage) {
        message.mutable_queues()->set_more(true);
        Send(node, peer, std::exchange(message, ChangesOf(domain, watch)));
      }
      *message.mutable_queues()->add_published() = domain->queues.at(id).entry;
    }
  }
  Send(node, peer, std::move(message));
}

void SendTableToWatchers(Node& node, const DomainKey& key) {
  if (const auto* watches = Find(node.watchers, key)) {
    for (const auto& [peer, watch] : *watches) SendTable(node, peer, watch, key);
  }
}

void Handle(Node& node, const Call& call, const v1::ReserveQueueRequest& request) {
  auto session = Enter(node, call, request.client_id());
  if (!session) return;
  v1::ReserveQueueReply reply;
  if (auto incarnation = EarlierAnswer(session->client, request.request_id())) {
    reply.set_incarnation(*incarnation);
    return node.Reply(call.id, std::move(reply));
  }
  const uint32_t srqn = request.srqn();
  if (srqn > verbs::kMaxNumber) {
    return node.Fail(call.id, {EINVAL, StrCat("an SRQ number has 24 bits, unlike ", srqn)});
  }
  Domain& domain = session->domain;
  ShrinkQuarantine(node, domain);
  if (Status room = CheckRoomForQueue(node, domain); !room.ok()) {
    return node.Fail(call.id, room.error());
  }
  // A number that a live queue still has belongs to a process whose death is yet to be seen.
  if (domain.queue_by_srqn.contains(srqn) ||
      std::ranges::any_of(domain.quarantine, [&](const auto& at) { return at.second == srqn; })) {
    for (const auto& [withdrawal, number] : domain.quarantine) reply.add_quarantined(number);
    return node.Reply(call.id, std::move(reply));
  }
  const QueueId id{node.NewId()};
  Queue& queue = domain.queues[id] = {.client = session->id, .created = node.now};
  queue.entry.set_srqn(srqn);
  queue.entry.set_incarnation(Raw(id));
  domain.queue_by_srqn[srqn] = id;
  session->client.queues.insert(id);
  Save(node, domain, queue);
  RememberAnswer(node, *session, request.request_id(), Raw(id));
  reply.set_incarnation(Raw(id));
  node.Reply(call.id, std::move(reply));
}

void Handle(Node& node, const Call& call, const v1::PublishQueueRequest& request) {
  auto session = Enter(node, call, request.client_id());
  if (!session) return;
  Result<QueueKey> key = Publish(node, *session, request);
  if (!key.ok()) return node.Fail(call.id, key.error());
  v1::PublishQueueReply reply;
  *reply.mutable_key() = ToWire(*key);
  node.Reply(call.id, std::move(reply));
}

void Handle(Node& node, const Call& call, const v1::WithdrawQueueRequest& request) {
  auto session = Enter(node, call, request.client_id());
  if (!session) return;
  const QueueId id{request.incarnation()};
  if (session->client.queues.contains(id)) Withdraw(node, session->domain, id);
  node.Reply(call.id, v1::WithdrawQueueReply());
}

}  // namespace xrcm::daemon

#include "daemon/core/handlers/queue_calls.h"

#include <set>

#include "base/try.h"
#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"
#include "proto/constants.h"
#include "verbs_core/numbers.h"

namespace xrcm::daemon {
namespace {

// A full quarantine is rare, and clears in a few round trips. So a waiting call just looks again.
constexpr Time kQuarantineRecheck = std::chrono::milliseconds(20);

// Only while the quarantine is not empty.
const ReceiveQp& OldestQp(const Domain& domain) { return domain.qps.all().begin()->second; }

}  // namespace

void QueueCalls::Handle(const ClientCall& call, const v1::ReserveQueueRequest& request) {
  if (request.srqn() > verbs::kMaxNumber) {
    return env_.Fail(call.id,
                     {EINVAL, StrCat("an SRQ number has 24 bits, unlike ", request.srqn())});
  }
  ReplaceOldConnections(call.domain);
  if (TryToReserve(call, request) || !env_.StartWaitOrFail(call)) return;
  WaitForQuarantine(call, request,
                    std::min<Time>(call.deadline, env_.now() + env_.settings().timers.max_wait));
}

bool QueueCalls::TryToReserve(const ClientCall& call, const v1::ReserveQueueRequest& request) {
  Domain& domain = call.domain;
  v1::ReserveQueueReply reply;
  if (auto incarnation = domain.clients.FindAnswer(call.client, request.request_id())) {
    reply.set_incarnation(*incarnation);
    env_.Reply(call.id, std::move(reply));
    return true;
  }
  const Limits& limits = env_.limits();
  if (domain.queues.size() >= limits.queues_per_domain) {
    env_.Fail(call.id, OverLimit(Describe(domain.key()), "queues", "queues_per_domain",
                                 limits.queues_per_domain, env_.node_name()));
    return true;
  }
  if (domain.quarantine.size() >= limits.quarantine_per_domain) {
    // The daemon can end a sender's QP, but not one that a local client holds.
    if (OldestQp(domain).clients.empty()) return false;
    env_.Fail(call.id, QuarantineIsFull(domain));
    return true;
  }
  const uint32_t srqn = request.srqn();
  // The number may be in quarantine, or still belong to a queue whose process has died without the
  // daemon noticing yet. In both cases the reply has no incarnation, which tells the client to try
  // again with another SRQ.
  if (domain.queues.by_srqn().contains(srqn) || domain.quarantine.Contains(srqn)) {
    for (const auto& [withdrawal, number] : domain.quarantine.all()) reply.add_quarantined(number);
    env_.Reply(call.id, std::move(reply));
    return true;
  }
  const QueueId id = domain.queues.Reserve(call.client, srqn);
  domain.clients.RememberAnswer(call.client, request.request_id(), Raw(id));
  reply.set_incarnation(Raw(id));
  env_.Reply(call.id, std::move(reply));
  return true;
}

void QueueCalls::WaitForQuarantine(const ClientCall& call, const v1::ReserveQueueRequest& request,
                                   Time give_up) {
  if (env_.now() >= give_up) {
    return env_.Fail(call.id, {ETIMEDOUT, QuarantineIsFull(call.domain).message});
  }
  // It may have been created, or have outlived more queues, since the last look.
  const ReceiveQp& oldest = OldestQp(call.domain);
  if (oldest.live() && oldest.sender && oldest.sender->lost_because == 0)
    ReplaceOldConnections(call.domain);
  env_.RunAt(
      std::min(give_up, env_.now() + kQuarantineRecheck),
      [this, waiting = static_cast<const Call&>(call), client = call.client, request, give_up] {
        Domain* domain = domains_.FindByClient(client);
        if (!domain) return env_.Fail(waiting.id, ClientEnded());
        const ClientCall again{waiting, *domain, client};
        if (!TryToReserve(again, request)) WaitForQuarantine(again, request, give_up);
      });
}

// The quarantine shrinks only when old receive QPs end. So their senders are asked to reconnect,
// which they do between messages. If the quarantine keeps growing, their connections are declared
// lost. This happens when a queue is reserved and not when one is withdrawn, because the end of a
// job would otherwise set off a storm of reconnects.
void QueueCalls::ReplaceOldConnections(Domain& domain) {
  const size_t limit = env_.limits().quarantine_per_domain;
  const size_t renew_at = std::max<size_t>(limit / 8, 1), lose_at = std::max<size_t>(limit / 2, 1);
  if (domain.quarantine.size() < renew_at) return;
  for (const auto& [id, qp] : domain.qps.all()) {
    const uint64_t kept_in_quarantine = domain.withdrawals() - qp.withdrawals;
    if (kept_in_quarantine < renew_at) break;
    if (!qp.sender || !qp.live()) continue;
    if (kept_in_quarantine < lose_at) {
      acceptor_.RequestRenewal(domain, id);
    } else {
      acceptor_.ReportLost(domain, id, ESTALE);
    }
  }
}

Error QueueCalls::QuarantineIsFull(const Domain& domain) const {
  Error error =
      OverLimit(Describe(domain.key()), "SRQ numbers in quarantine", "quarantine_per_domain",
                env_.limits().quarantine_per_domain, env_.node_name());
  const ReceiveQp& oldest = OldestQp(domain);
  absl::StrAppend(&error.message, "; they wait for the end of receive QP ", oldest.qpn,
                  !oldest.clients.empty() ? ", which a local client holds"
                  : oldest.sender         ? StrCat(", which serves ", oldest.sender->node)
                                          : ", which the device has yet to stop");
  return error;
}

void QueueCalls::Handle(const ClientCall& call, const v1::PublishQueueRequest& request) {
  const Result<QueueKey> key = PublishQueue(call, request);
  if (!key.ok()) return env_.Fail(call.id, key.error());
  v1::PublishQueueReply reply;
  *reply.mutable_key() = ToProto(*key);
  env_.Reply(call.id, std::move(reply));
}

Result<QueueKey> QueueCalls::PublishQueue(const ClientCall& call,
                                          const v1::PublishQueueRequest& request) {
  Domain& domain = call.domain;
  const QueueId id{request.incarnation()};
  if (!domain.queues.OwnedBy(call.client).contains(id)) {
    return Error{EINVAL, "this client has no such queue"};
  }
  if (request.data().size() > protocol::kMaxQueueDataBytes) {
    return Error{EINVAL, StrCat("a queue's data has at most ", protocol::kMaxQueueDataBytes,
                                " bytes, not ", request.data().size())};
  }
  const Queue& queue = domain.queues.at(id);
  QueueKey key = FromProto(request.key());
  if (queue.published()) {
    // A repeat of the call that published it gets the same answer.
    const QueueKey held = FromProto(queue.entry.key());
    const bool same_rank =
        request.assign_rank() ? held.rank >= protocol::kFirstAssignedRank : held.rank == key.rank;
    if (same_rank && held.index == key.index && queue.entry.data() == request.data()) return held;
    return Error{EINVAL, StrCat("this queue is already published, as ", Describe(held))};
  }
  if (request.assign_rank()) {
    XRCM_ASSIGN_OR_RETURN(key, domain.AssignRank(key.index));
  } else if (domain.queues.by_key().contains(key)) {
    return Error{EEXIST, StrCat(Describe(key), " is already published in ", Describe(domain.key()),
                                " on ", env_.node_name())};
  }
  domain.queues.Publish(id, key, request.data());
  publisher_.AnnouncePublished(domain, queue.entry);
  return key;
}

void QueueCalls::Handle(const ClientCall& call, const v1::WithdrawQueueRequest& request) {
  const QueueId id{request.incarnation()};
  if (call.domain.queues.OwnedBy(call.client).contains(id)) WithdrawQueue(call.domain, id);
  env_.Reply(call.id, v1::WithdrawQueueReply());
}

void QueueCalls::WithdrawQueuesOf(Domain& domain, ClientId client) {
  const std::set<QueueId> owned = domain.queues.OwnedBy(client);
  for (QueueId id : owned) WithdrawQueue(domain, id);
}

void QueueCalls::WithdrawQueue(Domain& domain, QueueId id) {
  const Queue queue = domain.WithdrawQueue(id);
  if (queue.published()) publisher_.AnnounceWithdrawn(domain, queue.entry);
}

}  // namespace xrcm::daemon

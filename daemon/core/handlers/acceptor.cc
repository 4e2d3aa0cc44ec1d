#include "daemon/core/handlers/acceptor.h"

#include <utility>
#include <vector>

#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"
#include "verbs_core/numbers.h"

namespace xrcm::daemon {
namespace {

RemoteEndpoint EndpointOf(const v1::ConnectionKey& key) {
  return {ClientId{key.client()}, key.endpoint()};
}

std::string ExplainLoss(int code, const std::string& here) {
  switch (code) {
    case EIO:
      return StrCat("the receive QP on ", here, " failed");
    case ENETRESET:
      return StrCat("the port on ", here, " changed its address");
    case ESTALE:
      return StrCat(
          "the connection was not renewed, and kept too many SRQ numbers in quarantine on ", here);
    case ECONNABORTED:
      return StrCat("an operator evicted this node on ", here);
    default:
      return StrCat("the receive QP on ", here,
                    " is gone: the domain ended there, or the node lost its state");
  }
}

}  // namespace

// The QP may belong to another generation than the key's.
std::optional<QpRef> Acceptor::FindServingQp(const std::string& peer,
                                             const v1::ConnectionKey& key) const {
  const QpRef* ref = Find(domains_.sender_index().From(peer), EndpointOf(key));
  return ref ? std::optional(*ref) : std::nullopt;
}

void Acceptor::OnSnapshot(const std::string& peer, const v1::Snapshot& snapshot) {
  for (const v1::ConnectionKey& key : snapshot.pending()) ConfirmConnection(peer, key);
  for (const v1::ConnectionKey& key : snapshot.established()) {
    if (!ConfirmConnection(peer, key)) SendLost(peer, key, ECONNRESET);
  }
  if (!snapshot.complete()) return;

  const SnapshotProgress listed = std::exchange(snapshots_[peer], {.complete = true});
  std::vector<QpRef> unwanted;
  for (const auto& [endpoint, ref] : domains_.sender_index().From(peer)) {
    if (!listed.confirmed.contains(endpoint)) unwanted.push_back(ref);
  }
  if (unwanted.empty()) return;
  for (const QpRef ref : unwanted) UnregisterSender(ref);
  env_.Log(Severity::kInfo, "reconcile",
           StrCat("released ", unwanted.size(), " connections that ", peer, " no longer has"));
}

// Returns whether this node has the connection too. If so, it repeats what the peer may have missed
// about it on an earlier stream.
bool Acceptor::ConfirmConnection(const std::string& peer, const v1::ConnectionKey& key) {
  const std::optional<QpRef> ref = FindServingQp(peer, key);
  if (!ref) return false;
  const RemoteSender& sender = *domains_.FindQp(*ref)->sender;
  if (sender.generation != key.generation()) return false;
  snapshots_[peer].confirmed.insert(sender.endpoint);
  if (sender.lost_because != 0) {
    SendLost(peer, key, sender.lost_because);
  } else if (sender.asked_to_renew) {
    SendRenew(sender);
  }
  return true;
}

// A restarted daemon has forgotten its unfinished attempts, and may start a new one under the same
// key. It would then mistake a message about the old attempt for one about the new. So a peer is
// told nothing about a connection until its snapshot has confirmed that connection.
bool Acceptor::MayReportOn(const RemoteSender& sender) const {
  const SnapshotProgress& snapshot = FindOrEmpty(snapshots_, sender.node);
  return snapshot.complete || snapshot.confirmed.contains(sender.endpoint);
}

void Acceptor::OnConnect(const std::string& peer, const v1::PeerConnect& request) {
  const v1::ConnectionKey& key = request.key();
  if (const std::optional<QpRef> ref = FindServingQp(peer, key)) {
    const ReceiveQp& qp = *domains_.FindQp(*ref);
    if (qp.sender->generation > key.generation()) return;
    if (qp.sender->generation == key.generation()) {
      if (qp.live()) SendAccepted(domains_.at(ref->domain), qp);
      return;
    }
    UnregisterSender(*ref);
  }

  Domain* domain = domains_.FindByKey(FromProto(request.domain()));
  if (!domain || !domain->open()) {
    v1::PeerReply message;
    *message.mutable_connected()->mutable_key() = key;
    message.mutable_connected()->set_no_domain(true);
    return links_.SendReply(peer, std::move(message));
  }
  if (!domain->port().active()) {
    return SendRefused(*domain, peer, key, PortDown(domain->port(), env_.node_name()));
  }
  const bool take_spare = spares_.Take(*domain);
  if (const Status room = take_spare ? Status() : lifecycle_.CheckRoomForQp(*domain); !room.ok()) {
    return SendRefused(*domain, peer, key, room.error());
  }

  const auto psn = static_cast<uint32_t>(env_.NewId() & verbs::kMaxNumber);
  const JobLabel label = ReadLabel(request.labels(), domain->key().name);
  const QpId id = domain->qps.AddForSender(
      domain->withdrawals(),
      {peer, EndpointOf(key), key.generation(), psn, label, request.evictable()},
      request.send_qpn());
  // A daemon of release 0.1.0 does not say so, but none of its connections is evictable.
  const bool repair = request.repair() || (!request.evictable() && key.generation() > 1);
  job::CreateQp work{id,
                     job::PeerQp{peer, request.address(), request.send_qpn(), psn,
                                 env_.settings().timers.qp.min_rnr_timer, repair},
                     take_spare};
  if (shortages_.IsShort(*domain)) return CreateQpInTurn({domain->id(), id}, std::move(work), {});
  CreateQp({domain->id(), id}, std::move(work));
}

void Acceptor::CreateQp(QpRef ref, job::CreateQp work) {
  // The job's copy is gone by the time of a refusal, and this one is shared by the callback's
  // copies.
  auto kept = std::make_shared<const job::CreateQp>(work);
  domains_.at(ref.domain)
      .RunJob(std::move(work), [this, ref, kept](const Result<uint32_t>& created) {
        const ReceiveQp* qp = domains_.FindQp(ref);
        if (created.code() != ENOMEM || !qp || !qp->sender) return OnQpCreated(ref, created);
        CreateQpInTurn(ref, *kept, created.error());
      });
}

void Acceptor::CreateQpInTurn(QpRef ref, job::CreateQp work, std::optional<Error> refusal) {
  shortages_.WaitForReceiveQp(domains_.at(ref.domain), ref.qp, std::move(refusal),
                              [this, ref, work = std::move(work)](const Status& turn) {
                                turn.ok() ? CreateQp(ref, work) : OnQpCreated(ref, turn.error());
                              });
}

void Acceptor::OnQpCreated(QpRef ref, const Result<uint32_t>& created) {
  const ReceiveQp* qp = domains_.FindQp(ref);
  if (!qp) return;
  // A copy, because a failure removes the QP.
  const std::optional<RemoteSender> sender = qp->sender;
  const Result<uint32_t> qpn = lifecycle_.FinishCreating(ref, created);
  const Domain& domain = domains_.at(ref.domain);
  if (qpn.ok() && sender && sender->evictable) shortages_.OnConnectionMade(domain, ref.qp);
  if (!sender || !MayReportOn(*sender)) return;
  if (qpn.ok()) return SendAccepted(domain, *qp);
  SendRefused(domain, sender->node, KeyOf(*sender), qpn.error());
}

void Acceptor::OnDisconnect(const std::string& peer, const v1::ConnectionKey& key) {
  const std::optional<QpRef> ref = FindServingQp(peer, key);
  if (ref && domains_.FindQp(*ref)->sender->generation <= key.generation()) UnregisterSender(*ref);
}

void Acceptor::OnConnectionKept(const std::string& peer, const v1::PeerIdleConnection& kept) {
  if (const std::optional<QpRef> ref = FindServingQp(peer, kept.key())) {
    shortages_.OnConnectionKept(domains_.at(ref->domain), ref->qp, kept.idle_us());
  }
}

void Acceptor::RequestRenewal(Domain& domain, QpId id) {
  const RemoteSender& sender = *domain.qps.at(id).sender;
  if (domain.qps.MarkSenderAskedToRenew(id) && MayReportOn(sender)) SendRenew(sender);
}

void Acceptor::ReportLost(Domain& domain, QpId id, int code) {
  const RemoteSender& sender = *domain.qps.at(id).sender;
  if (domain.qps.MarkSenderLost(id, code) && MayReportOn(sender)) {
    SendLost(sender.node, KeyOf(sender), code);
  }
}

void Acceptor::ReportAllLost(Domain& domain, int code) {
  for (const auto& [id, qp] : domain.qps.all()) {
    if (qp.sender) ReportLost(domain, id, code);
  }
}

size_t Acceptor::EvictSenders(const std::string& peer) {
  const SenderIndex::QpByEndpoint served = domains_.sender_index().From(peer);
  for (const auto& [endpoint, ref] : served) {
    ReportLost(domains_.at(ref.domain), ref.qp, ECONNABORTED);
    UnregisterSender(ref);
  }
  return served.size();
}

void Acceptor::SendAccepted(const Domain& domain, const ReceiveQp& qp) {
  v1::PeerReply message;
  v1::PeerConnected& answer = *message.mutable_connected();
  *answer.mutable_key() = KeyOf(*qp.sender);
  answer.set_receive_qpn(qp.qpn);
  answer.set_psn(qp.sender->psn);
  *answer.mutable_address() = domain.port().address();
  answer.mutable_epoch()->set_domain_incarnation(Raw(domain.id()));
  answer.mutable_epoch()->set_withdrawals(qp.withdrawals);
  links_.SendReply(qp.sender->node, std::move(message));
}

void Acceptor::SendRefused(const Domain& domain, const std::string& peer,
                           const v1::ConnectionKey& key, const Error& error) {
  env_.Emit(effect::Count{effect::Count::kAcceptFailed, error.code});
  env_.Log(
      Severity::kWarning, "accept",
      StrCat(Describe(domain.key()), ": refused a connection from ", peer, ": ", error.message));
  v1::PeerReply message;
  *message.mutable_connected()->mutable_key() = key;
  *message.mutable_connected()->mutable_error() = ToProto(error);
  links_.SendReply(peer, std::move(message));
}

void Acceptor::SendLost(const std::string& peer, const v1::ConnectionKey& key, int code) {
  v1::PeerReply message;
  *message.mutable_lost()->mutable_key() = key;
  *message.mutable_lost()->mutable_reason() =
      ToProto(Error{code, ExplainLoss(code, env_.node_name())});
  links_.SendReply(peer, std::move(message));
}

void Acceptor::SendRenew(const RemoteSender& sender) {
  v1::PeerReply message;
  *message.mutable_renew() = KeyOf(sender);
  links_.SendReply(sender.node, std::move(message));
}

}  // namespace xrcm::daemon

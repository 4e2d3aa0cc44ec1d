// The receiving side of connections. A sender's registration ends when its daemon says so, when a
// snapshot lacks it, with the domain, or by an operator's command: never through silence.
#include "daemon/core/rules.h"
#include "verbs_core/numbers.h"

namespace xrcm::daemon {
namespace {

RemoteEndpoint EndpointOf(const v1::ConnectionKey& key) {
  return {ClientId{key.client()}, key.endpoint()};
}

v1::ConnectionKey KeyOf(const Sender& sender) {
  v1::ConnectionKey key;
  key.set_client(Raw(sender.endpoint.client));
  key.set_endpoint(sender.endpoint.endpoint);
  key.set_generation(sender.generation);
  return key;
}

std::string WhyLost(const Node& node, int code) {
  const std::string& here = node.settings.node;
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

// A restarted daemon may ask anew under the key of an attempt that it has forgotten. So until its
// snapshot has a connection, it hears nothing of it: it would take that for the new one's news.
bool OnThisStream(const Node& node, const Sender& sender) {
  const Inbound& in = node.links.at(sender.node).in;
  return in.reconciled || in.in_snapshot.contains(sender.endpoint);
}

void SendLost(Node& node, const std::string& peer, const v1::ConnectionKey& key, int code) {
  v1::PeerReply message;
  *message.mutable_lost()->mutable_key() = key;
  *message.mutable_lost()->mutable_reason() = ToWire(Error{code, WhyLost(node, code)});
  Send(node, peer, std::move(message));
}

void SendRenew(Node& node, const Sender& sender) {
  v1::PeerReply message;
  *message.mutable_renew() = KeyOf(sender);
  Send(node, sender.node, std::move(message));
}

void Accept(Node& node, const Domain& domain, const Qp& qp) {
  v1::PeerReply message;
  v1::PeerConnected& answer = *message.mutable_connected();
  *answer.mutable_key() = KeyOf(*qp.sender);
  answer.set_receive_qpn(qp.qpn);
  answer.set_psn(qp.sender->psn);
  *answer.mutable_address() = domain.port.address();
  answer.mutable_epoch()->set_domain_incarnation(Raw(domain.id));
  answer.mutable_epoch()->set_withdrawals(qp.withdrawals);
  Send(node, qp.sender->node, std::move(message));
}

void Refuse(Node& node, const Domain& domain, const std::string& peer, const v1::ConnectionKey& key,
            const Error& error) {
  node.Emit(effect::Count{effect::Count::kAcceptFailed, error.code});
  node.Log(Severity::kWarning, "accept",
           StrCat(Describe(domain.key), ": refused a connection from ", peer, ": ", error.message));
  v1::PeerReply message;
  *message.mutable_connected()->mutable_key() = key;
  *message.mutable_connected()->mutable_error() = ToWire(error);
  Send(node, peer, std::move(message));
}

void CreatedForSender(Node& node, QpRef ref, const JobResult& result) {
  const Qp* before = node.FindQp(ref);
  if (!before) return;
  const std::optional<Sender> sender = before->sender;
  const Result<Qp*> qp = FinishCreating(node, ref, result);
  if (!sender || !OnThisStream(node, *sender)) return;
  const Domain& domain = node.domains.at(ref.domain);
  if (qp.ok()) return Accept(node, domain, **qp);
  Refuse(node, domain, sender->node, KeyOf(*sender), qp.error());
}

// Notes that the snapshot has this connection, and says whether this node has it too.
bool Confirm(Node& node, Inbound& in, const v1::ConnectionKey& key) {
  const QpRef* ref = Find(in.served, EndpointOf(key));
  const Sender* sender = ref ? &*node.FindQp(*ref)->sender : nullptr;
  if (!sender || sender->generation != key.generation()) return false;
  in.in_snapshot.insert(sender->endpoint);
  if (sender->lost_because != 0) {
    SendLost(node, sender->node, key, sender->lost_because);
  } else if (sender->asked_to_renew) {
    SendRenew(node, *sender);
  }
  return true;
}

}  // namespace

void ServeConnect(Node& node, const std::string& peer, const v1::PeerConnect& request) {
  Inbound& in = node.links.at(peer).in;
  const RemoteEndpoint endpoint = EndpointOf(request.key());
  if (const QpRef* ref = Find(in.served, endpoint)) {
    const Qp& qp = *node.FindQp(*ref);
    if (qp.sender->generation > request.key().generation()) return;
    if (qp.sender->generation == request.key().generation()) {
      if (qp.phase == Qp::kLive) Accept(node, node.domains.at(ref->domain), qp);
      return;
    }
    DropSender(node, *ref);
  }

  Domain* domain = node.FindDomain(FromWire(request.domain()));
  if (!domain || !domain->open) {
    v1::PeerReply message;
    *message.mutable_connected()->mutable_key() = request.key();
    message.mutable_connected()->set_no_domain(true);
    return Send(node, peer, std::move(message));
  }
  const Result<QpId> id =
      domain->port.active() ? AddQp(node, *domain) : PortDown(domain->port, node.settings.node);
  if (!id.ok()) return Refuse(node, *domain, peer, request.key(), id.error());

  const QpRef ref{domain->id, *id};
  Qp& qp = domain->qps.at(*id);
  qp.state = IBV_QPS_RTR;
  qp.peer_qpn = request.send_qpn();
  qp.sender = {peer, endpoint, request.key().generation(),
               static_cast<uint32_t>(node.NewId() & verbs::kMaxNumber)};
  in.served[endpoint] = ref;
  node.Run(
      *domain,
      job::CreateQp{*id, job::RemoteSender{peer, request.address(), qp.peer_qpn, qp.sender->psn,
                                           node.settings.timers.qp.min_rnr_timer}},
      [ref](Node& n, const JobResult& result) { CreatedForSender(n, ref, result); });
}

void ServeDisconnect(Node& node, const std::string& peer, const v1::ConnectionKey& key) {
  const QpRef* ref = Find(node.links.at(peer).in.served, EndpointOf(key));
  if (ref && node.FindQp(*ref)->sender->generation <= key.generation()) DropSender(node, *ref);
}

void Reconcile(Node& node, const std::string& peer, const v1::Snapshot& snapshot) {
  Inbound& in = node.links.at(peer).in;
  for (const v1::ConnectionKey& key : snapshot.pending()) Confirm(node, in, key);
  for (const v1::ConnectionKey& key : snapshot.established()) {
    if (!Confirm(node, in, key)) SendLost(node, peer, key, ECONNRESET);
  }
  if (!snapshot.complete()) return;

  std::vector<QpRef> unwanted;
  for (const auto& [endpoint, ref] : in.served) {
    if (!in.in_snapshot.contains(endpoint)) unwanted.push_back(ref);
  }
  for (const QpRef ref : unwanted) DropSender(node, ref);
  in.in_snapshot.clear();
  in.reconciled = true;
  if (unwanted.empty()) return;
  node.Log(Severity::kInfo, "reconcile",
           StrCat("released ", unwanted.size(), " connections that ", peer, " no longer has"));
}

void DropSender(Node& node, QpRef ref) {
  Domain& domain = node.domains.at(ref.domain);
  Qp& qp = domain.qps.at(ref.qp);
  node.links.at(qp.sender->node).in.served.erase(qp.sender->endpoint);
  qp.sender.reset();
  RegistrationDropped(node, domain, ref.qp);
}

void AskToRenew(Node& node, Sender& sender) {
  if (!std::exchange(sender.asked_to_renew, true) && OnThisStream(node, sender)) {
    SendRenew(node, sender);
  }
}

void DeclareLost(Node& node, Sender& sender, int code) {
  if (sender.lost_because != 0) return;
  sender.lost_because = code;
  if (OnThisStream(node, sender)) SendLost(node, sender.node, KeyOf(sender), code);
}

}  // namespace xrcm::daemon

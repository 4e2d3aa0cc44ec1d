#include "daemon/core/node.h"

#include <utility>

#include "base/try.h"

namespace xrcm::daemon {

Node::Node(Settings settings, std::function<uint64_t()> random, Time start)
    : env_(std::move(settings), std::move(random), start) {}

Node::~Node() = default;

void Node::Reconfigure(Settings settings) {
  env_.settings_ = std::move(settings);
  links_.ApplySettings();
}

Batch Node::TakeBatch() {
  // The node's messages to itself come before the timers. Otherwise a call with a short deadline
  // could time out although this node already has its answer.
  links_.DeliverOwnMessages();
  env_.timers_.FireDue(env_.now());
  links_.DeliverOwnMessages();
  return std::exchange(env_.batch_, {});
}

template <typename Handler, typename Request>
void Node::RouteTo(Handler& handler, const Call& call, const Request& request) {
  const ClientId client{request.client_id()};
  const Result<Domain*> domain = domains_.Authenticate(call.caller, client);
  if (!domain.ok()) return env_.Fail(call.id, domain.error());
  handler.Handle(ClientCall{call, **domain, client}, request);
}

void Node::Handle(const Call& call, const v1::AttachRequest& request) {
  if (request.client_id() == 0) return attach_calls_.AttachNewClient(call, request);
  RouteTo(attach_calls_, call, request);
}
void Node::Handle(const Call& call, const v1::DetachRequest& request) {
  RouteTo(attach_calls_, call, request);
}
void Node::Handle(const Call& call, const v1::CreateReceiveQpRequest& request) {
  RouteTo(qp_calls_, call, request);
}
void Node::Handle(const Call& call, const v1::ModifyReceiveQpRequest& request) {
  RouteTo(qp_calls_, call, request);
}
void Node::Handle(const Call& call, const v1::QueryReceiveQpRequest& request) {
  RouteTo(qp_calls_, call, request);
}
void Node::Handle(const Call& call, const v1::RegisterReceiveQpRequest& request) {
  RouteTo(qp_calls_, call, request);
}
void Node::Handle(const Call& call, const v1::UnregisterReceiveQpRequest& request) {
  RouteTo(qp_calls_, call, request);
}
void Node::Handle(const Call& call, const v1::ReserveQueueRequest& request) {
  RouteTo(queue_calls_, call, request);
}
void Node::Handle(const Call& call, const v1::PublishQueueRequest& request) {
  RouteTo(queue_calls_, call, request);
}
void Node::Handle(const Call& call, const v1::WithdrawQueueRequest& request) {
  RouteTo(queue_calls_, call, request);
}
void Node::Handle(const Call& call, const v1::ResolveRequest& request) {
  RouteTo(resolver_, call, request);
}
void Node::Handle(const Call& call, const v1::CheckQueueRequest& request) {
  RouteTo(resolver_, call, request);
}
void Node::Handle(const Call& call, const v1::ConnectRequest& request) {
  RouteTo(connector_, call, request);
}
void Node::Handle(const Call& call, const v1::DisconnectRequest& request) {
  RouteTo(connector_, call, request);
}
void Node::Handle(const Call& call, const v1::AwaitQpRequest& request) {
  RouteTo(shortages_, call, request);
}

void Node::OnAttachStreamBroke(CallId call, bool missed_events) {
  attach_calls_.OnStreamBroke(call, missed_events);
}

void Node::OnProcessExited(ClientId client) {
  if (Domain* domain = domains_.FindByClient(client))
    teardown_.EndClient(*domain, client, "exited");
}

Result<DomainId> Node::DomainForHandover(const Caller& caller, ClientId client) {
  XRCM_ASSIGN_OR_RETURN(const Domain* domain, domains_.Authenticate(caller, client));
  return domain->id();
}

void Node::OnPeerMessage(StreamId stream, const v1::PeerRequest& message) {
  links_.OnMessage(stream, message);
}

void Node::OnPeerMessage(StreamId stream, const v1::PeerReply& message) {
  links_.OnMessage(stream, message);
}

void Node::OnPeerStreamEnded(StreamId stream, const std::string& why) {
  links_.OnStreamEnded(stream, why);
}

void Node::OnQpEvent(DomainId domain, uint32_t qpn, ibv_event_type type) {
  qp_events_.OnQpEvent(domain, qpn, type);
}

void Node::OnPortChanged(DomainId domain, const v1::Port& port) {
  port_events_.OnPortChanged(domain, port);
}

void Node::OnDeviceLost(DomainId domain, const std::string& symptom) {
  port_events_.OnDeviceLost(domain, symptom);
}

bool Node::empty() const {
  return domains_.empty() && env_.waiting_calls() == 0 && attach_calls_.idle() &&
         qp_calls_.idle() && publisher_.idle();
}

void Node::OnLinkUp(const std::string& peer) {
  connector_.SendSnapshot(peer);
  domains_.ForEach([&](Domain& domain) {
    subscriber_.Resubscribe(domain, peer);
    connector_.RetryUnaccepted(domain, peer);
  });
  activity_fetcher_.AdvanceFetches(peer);
}

void Node::OnLinkDown(const std::string& peer) {
  pinger_.AdvancePings(peer);
  activity_fetcher_.AdvanceFetches(peer);
}

void Node::OnSynced(const std::string& peer) {
  domains_.ForEach([&](Domain& domain) { resolver_.RecheckLookups(domain, peer); });
  pinger_.AdvancePings(peer);
}

void Node::OnInboundClosed(const std::string& peer) {
  acceptor_.ForgetSnapshot(peer);
  publisher_.RemoveWatchesOf(peer);
}

void Node::OnPeerRequest(const std::string& peer, const v1::PeerRequest& message) {
  if (message.has_snapshot() == acceptor_.HasSnapshot(peer)) {
    return links_.RejectInbound(peer, "a stream has one snapshot, and that comes first");
  }
  switch (message.kind_case()) {
    case v1::PeerRequest::kSnapshot:
      return acceptor_.OnSnapshot(peer, message.snapshot());
    case v1::PeerRequest::kConnect:
      return acceptor_.OnConnect(peer, message.connect());
    case v1::PeerRequest::kDisconnect:
      return acceptor_.OnDisconnect(peer, message.disconnect());
    case v1::PeerRequest::kKept:
      return acceptor_.OnConnectionKept(peer, message.kept());
    case v1::PeerRequest::kWatch:
      return publisher_.AddWatch(peer, message.watch());
    case v1::PeerRequest::kUnwatch:
      return publisher_.RemoveWatch(peer, message.unwatch());
    case v1::PeerRequest::kSync:
      return links_.AnswerSync(peer, message.sync());
    case v1::PeerRequest::kProbe:
      return ping_responder_.OnProbeRequest(peer, message.probe());
    case v1::PeerRequest::kActivity:
      return activity_lister_.OnPeerQuery(peer, message.activity());
    case v1::PeerRequest::kHello:
    case v1::PeerRequest::KIND_NOT_SET:  // A kind that a later release added.
      return;
  }
}

void Node::OnPeerReply(const std::string& peer, const v1::PeerReply& message) {
  switch (message.kind_case()) {
    case v1::PeerReply::kConnected:
      return connector_.OnPeerAnswer(peer, message.connected());
    case v1::PeerReply::kLost:
      return connector_.OnPeerLostConnection(peer, message.lost());
    case v1::PeerReply::kRenew:
      return connector_.OnPeerAsksToRenew(peer, message.renew());
    case v1::PeerReply::kEvict:
      return connector_.OnPeerAsksToEvict(peer, message.evict());
    case v1::PeerReply::kQueues:
      return OnQueueChanges(peer, message.queues());
    case v1::PeerReply::kProbe:
      return pinger_.OnProbeReply(peer, message.probe());
    case v1::PeerReply::kActivity:
      return activity_fetcher_.OnPeerAnswer(peer, message.activity());
    case v1::PeerReply::kWelcome:
    case v1::PeerReply::kSynced:
    case v1::PeerReply::KIND_NOT_SET:  // A kind that a later release added.
      return;
  }
}

void Node::OnQueueChanges(const std::string& peer, const v1::QueueChanges& changes) {
  Domain* domain = domains_.FindById(DomainId{changes.watch()});
  if (!domain || !domain->directories.Contains(peer)) return;
  const DirectoryTable::Update update = domain->directories.ApplyChanges(peer, changes);
  if (update == DirectoryTable::Update::kIncomplete) return;
  if (update == DirectoryTable::Update::kReplaced && domain->directories.at(peer).domain_exists()) {
    connector_.RetryWaitingForDomain(*domain, peer);
  }
  resolver_.RecheckLookups(*domain, peer);
}

}  // namespace xrcm::daemon

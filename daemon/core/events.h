// Everything that can happen to a Node. Set `node.now`, report any number of events, then take the
// batch. Loop thread only.
#ifndef DAEMON_CORE_EVENTS_H_
#define DAEMON_CORE_EVENTS_H_

#include "daemon/core/node.h"

namespace xrcm::daemon {

// The calls of the Client service.
void Handle(Node& node, const Call& call, const v1::AttachRequest& request);
void Handle(Node& node, const Call& call, const v1::DetachRequest& request);
void Handle(Node& node, const Call& call, const v1::CreateReceiveQpRequest& request);
void Handle(Node& node, const Call& call, const v1::ModifyReceiveQpRequest& request);
void Handle(Node& node, const Call& call, const v1::QueryReceiveQpRequest& request);
void Handle(Node& node, const Call& call, const v1::RegisterReceiveQpRequest& request);
void Handle(Node& node, const Call& call, const v1::UnregisterReceiveQpRequest& request);
void Handle(Node& node, const Call& call, const v1::ReserveQueueRequest& request);
void Handle(Node& node, const Call& call, const v1::PublishQueueRequest& request);
void Handle(Node& node, const Call& call, const v1::WithdrawQueueRequest& request);
void Handle(Node& node, const Call& call, const v1::ResolveRequest& request);
void Handle(Node& node, const Call& call, const v1::CheckQueueRequest& request);
void Handle(Node& node, const Call& call, const v1::ConnectRequest& request);
void Handle(Node& node, const Call& call, const v1::DisconnectRequest& request);

// The calls of the Admin service.
void Handle(Node& node, const Call& call, const v1::GetStatusRequest& request);
void Handle(Node& node, const Call& call, const v1::PingPeerRequest& request);
void Handle(Node& node, const Call& call, const v1::DestroyDomainRequest& request);
void Handle(Node& node, const Call& call, const v1::SetDrainingRequest& request);
void Handle(Node& node, const Call& call, const v1::EvictPeerRequest& request);
void ListDevices(Node& node, const Call& call, const v1::ListRequest& request);
void ListDomains(Node& node, const Call& call, const v1::ListRequest& request);
void ListClients(Node& node, const Call& call, const v1::ListRequest& request);
void ListQueues(Node& node, const Call& call, const v1::ListRequest& request);
void ListQps(Node& node, const Call& call, const v1::ListRequest& request);
void ListConnections(Node& node, const Call& call, const v1::ListRequest& request);
void ListPeers(Node& node, const Call& call, const v1::ListRequest& request);
void ExplainDomain(Node& node, const Call& call, const v1::ListRequest& request);
v1::NodeStatus StatusOf(const Node& node, const Caller& caller);
// Brings `node.devices` up to date. All who ask during one inspection share the next.
void InspectRails(Node& node, std::function<void(Node&)> then);

// The caller of an Attach went away, or read too slowly and so `missed_events`.
void AttachStreamBroke(Node& node, CallId call, bool missed_events);
void ProcessExited(Node& node, ClientId client);
// The domain whose file a caller may have on the strength of this client.
Result<DomainId> DomainForHandover(Node& node, const Caller& caller, ClientId client);

// Streams that this node dials have odd ids. Whoever accepts the others gives them even ones, and
// has checked that the peer is the node that its Hello names.
void Receive(Node& node, StreamId stream, const v1::PeerRequest& message);
void Receive(Node& node, StreamId stream, const v1::PeerReply& message);
void StreamEnded(Node& node, StreamId stream, const std::string& why);

void QpEvent(Node& node, DomainId domain, uint32_t qpn, ibv_event_type type);
void PortChanged(Node& node, DomainId domain, const v1::Port& port);
// The domain's device has failed for good or was removed. `sign` says how that showed.
void DeviceLost(Node& node, DomainId domain, const std::string& sign);

void Reconfigure(Node& node, Settings settings);

// Fires the timers that are due, and gives what all events since the last batch ask for.
Batch TakeBatch(Node& node);

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_EVENTS_H_

// The node's status, and what an operator can change.
#include "daemon/core/listing.h"
#include "daemon/core/rules.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

bool Permitted(Node& node, const Call& call, const char* action) {
  if (!call.caller.privileged) {
    node.Fail(call.id, {EPERM, StrCat("only root or the daemon's user may ", action)});
  }
  return call.caller.privileged;
}

void StartInspection(Node& node) {
  if (node.next_inspection.empty() || std::exchange(node.inspecting, true)) return;
  node.Run("", {}, job::InspectRails{},
           [waiting = std::exchange(node.next_inspection, {})](Node& n, const JobResult& result) {
             const auto& found = std::get<v1::ListDevicesReply>(*result);
             if (found.SerializeAsString() != n.devices->SerializeAsString()) {
               for (const v1::DeviceInfo& device : found.devices()) {
                 if (device.has_error())
                   n.Log(Severity::kWarning, "rail", device.error().message());
               }
             }
             n.devices = std::make_shared<v1::ListDevicesReply>(found);
             for (const auto& then : waiting) then(n);
             n.inspecting = false;
             StartInspection(n);
           });
}

}  // namespace

void InspectRails(Node& node, std::function<void(Node&)> then) {
  node.next_inspection.push_back(std::move(then));
  StartInspection(node);
}

v1::NodeStatus StatusOf(const Node& node, const Caller& caller) {
  v1::NodeStatus status;
  status.set_node(node.settings.node);
  status.set_version(protocol::kRelease);
  status.set_incarnation(node.incarnation);
  status.set_pid(node.settings.pid);
  status.set_uptime_ms(AgeMs(node, node.started));
  status.set_draining(node.draining);
  status.set_restartable(node.settings.restartable);
  status.set_tls(node.settings.tls);
  for (const Domain* domain : VisibleDomains(node, caller, {})) {
    status.set_domains(status.domains() + 1);
    status.set_clients(status.clients() + domain->clients.size());
    status.set_queues(status.queues() + domain->queues.size());
    status.set_receive_qps(status.receive_qps() + domain->live_qp_by_number.size());
    status.set_connections(status.connections() + domain->connection_count);
    status.set_waiting_requests(status.waiting_requests() + domain->lookups.size() +
                                domain->connect_calls.size());
  }
  status.set_peers_configured(node.settings.peers.size());
  for (const auto& [peer, link] : node.links) {
    if (peer != node.settings.node && link.out.phase == Outbound::kUp) {
      status.set_peers_up(status.peers_up() + 1);
    }
  }
  return status;
}

void Handle(Node& node, const Call& call, const v1::GetStatusRequest&) {
  node.Reply(call.id, StatusOf(node, call.caller));
}

void Handle(Node& node, const Call& call, const v1::DestroyDomainRequest& request) {
  if (!Permitted(node, call, "destroy a domain")) return;
  if (!request.filter().has_domain()) {
    return node.Fail(call.id, {EINVAL, "name the domain to destroy"});
  }
  const std::vector<const Domain*> doomed = VisibleDomains(node, call.caller, request.filter());
  v1::DestroyDomainReply reply;
  for (const Domain* domain : doomed) *reply.add_destroyed() = ToWire(domain->key);
  const auto one_done = [left = std::make_shared<size_t>(doomed.size() + 1), id = call.id,
                         reply](Node& n) {
    if (--*left == 0) n.Reply(id, reply);
  };
  for (const Domain* domain : doomed) {
    EndDomain(node, node.domains.at(domain->id), StrCat(User(call.caller.uid), " destroyed it"),
              one_done);
  }
  one_done(node);
}

void Handle(Node& node, const Call& call, const v1::SetDrainingRequest& request) {
  if (!Permitted(node, call, "drain or resume a node")) return;
  if (std::exchange(node.draining, request.draining()) != request.draining()) {
    Save(node);
    node.Log(Severity::kInfo, nullptr,
             StrCat(User(call.caller.uid), node.draining ? " drained" : " resumed", " this node"));
  }
  node.Reply(call.id, StatusOf(node, call.caller));
}

void Handle(Node& node, const Call& call, const v1::EvictPeerRequest& request) {
  if (!Permitted(node, call, "evict a peer")) return;
  const std::string& peer = request.node();
  if (peer == node.settings.node) return node.Fail(call.id, {EINVAL, "a node cannot evict itself"});
  // A node that has left the configuration can still have QPs here.
  Link* link = Find(node.links, peer);
  if (!link && !node.Knows(peer)) return node.Fail(call.id, UnknownNode(peer, node.settings.node));

  v1::EvictPeerReply reply;
  const Error reason{ECONNABORTED,
                     StrCat("an operator evicted ", peer, " on ", node.settings.node)};
  for (auto& [id, domain] : node.domains) {
    ForEachConnectionTo(domain, peer,
                        [&](const Session& session, const ConnectionSlot& slot, Connection&) {
                          LoseConnection(node, session, slot, reason);
                          reply.set_connections(reply.connections() + 1);
                        });
  }
  while (link && !link->in.served.empty()) {
    const QpRef ref = link->in.served.begin()->second;
    DeclareLost(node, *node.FindQp(ref)->sender, ECONNABORTED);
    DropSender(node, ref);
    reply.set_receive_qps(reply.receive_qps() + 1);
  }
  node.Log(Severity::kInfo, nullptr,
           StrCat(User(call.caller.uid), " evicted ", peer, ": ", reply.connections(),
                  " connections and ", reply.receive_qps(), " receive QPs"));
  node.Reply(call.id, std::move(reply));
}

}  // namespace xrcm::daemon

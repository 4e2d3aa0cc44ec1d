#include "daemon/core/admin/admin_commands.h"

#include <string>
#include <vector>

#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"
#include "proto/constants.h"

namespace xrcm::daemon {

v1::NodeStatus AdminCommands::StatusFor(const Caller& caller) const {
  const Settings& settings = env_.settings();
  v1::NodeStatus status;
  status.set_node(settings.node);
  status.set_version(protocol::kRelease);
  status.set_incarnation(record_.incarnation());
  status.set_pid(settings.pid);
  status.set_uptime_ms(env_.AgeMs(started_));
  status.set_draining(record_.draining());
  status.set_restartable(settings.restartable);
  status.set_tls(settings.tls);
  for (const Domain* domain : domains_.VisibleTo(caller)) {
    status.set_domains(status.domains() + 1);
    status.set_clients(status.clients() + domain->clients.size());
    status.set_queues(status.queues() + domain->queues.size());
    status.set_receive_qps(status.receive_qps() + domain->qps.live_count());
    status.set_connections(status.connections() + domain->connections.size());
    status.set_waiting_requests(status.waiting_requests() + domain->lookups.size() +
                                domain->connect_calls.size());
  }
  status.set_peers_configured(settings.peers.size());
  for (const auto& [peer, link] : links_.all()) {
    if (peer != settings.node && link.up()) status.set_peers_up(status.peers_up() + 1);
  }
  return status;
}

void AdminCommands::GetStatus(const Call& call, const v1::GetStatusRequest&) {
  env_.Reply(call.id, StatusFor(call.caller));
}

void AdminCommands::CheckNode(const Call& call, HealthCheck check) {
  if (!env_.StartWaitOrFail(call)) return;
  rails_.Refresh([this, id = call.id, check = std::move(check)] {
    check(rails_.devices(),
          [this, id](v1::CheckNodeReply reply) { env_.Reply(id, std::move(reply)); });
  });
}

bool AdminCommands::RequirePrivilegeOrFail(const Call& call, const char* action) {
  if (!call.caller.privileged) {
    env_.Fail(call.id, {EPERM, StrCat("only root or the daemon's user may ", action)});
  }
  return call.caller.privileged;
}

void AdminCommands::DestroyDomain(const Call& call, const v1::DestroyDomainRequest& request) {
  if (!RequirePrivilegeOrFail(call, "destroy a domain")) return;
  if (!request.filter().has_domain()) {
    return env_.Fail(call.id, {EINVAL, "name the domain to destroy"});
  }
  const std::vector<const Domain*> chosen = domains_.VisibleTo(call.caller, request.filter());
  v1::DestroyDomainReply reply;
  for (const Domain* domain : chosen) *reply.add_destroyed() = ToProto(domain->key());
  const std::function<void()> one_done =
      AfterCalls(chosen.size() + 1, [this, id = call.id, reply] { env_.Reply(id, reply); });
  for (const Domain* domain : chosen) {
    teardown_.EndDomain(domains_.at(domain->id()), StrCat(User(call.caller.uid), " destroyed it"),
                        one_done);
  }
  one_done();
}

void AdminCommands::SetDraining(const Call& call, const v1::SetDrainingRequest& request) {
  if (!RequirePrivilegeOrFail(call, "drain or resume a node")) return;
  if (record_.draining() != request.draining()) {
    record_.SetDraining(request.draining());
    env_.Log(
        Severity::kInfo, nullptr,
        StrCat(User(call.caller.uid), request.draining() ? " drained" : " resumed", " this node"));
  }
  env_.Reply(call.id, StatusFor(call.caller));
}

void AdminCommands::EvictPeer(const Call& call, const v1::EvictPeerRequest& request) {
  if (!RequirePrivilegeOrFail(call, "evict a peer")) return;
  const std::string& peer = request.node();
  const std::string& here = env_.node_name();
  if (peer == here) return env_.Fail(call.id, {EINVAL, "a node cannot evict itself"});
  // A node that has left the configuration can still have QPs here, and then it has a link.
  if (!links_.all().contains(peer) && !env_.settings().HasNode(peer)) {
    return env_.Fail(call.id, UnknownNode(peer, here));
  }

  v1::EvictPeerReply reply;
  const Error reason{ECONNABORTED, StrCat("an operator evicted ", peer, " on ", here)};
  domains_.ForEach([&](Domain& domain) {
    for (const ConnectionSlot& slot : domain.connections.SlotsTo(peer)) {
      connector_.LoseConnection(domain, slot, reason);
      reply.set_connections(reply.connections() + 1);
    }
  });
  reply.set_receive_qps(acceptor_.EvictSenders(peer));
  env_.Log(Severity::kInfo, nullptr,
           StrCat(User(call.caller.uid), " evicted ", peer, ": ", reply.connections(),
                  " connections and ", reply.receive_qps(), " receive QPs"));
  env_.Reply(call.id, std::move(reply));
}

}  // namespace xrcm::daemon

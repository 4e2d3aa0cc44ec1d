#include "daemon/core/admin/admin_commands.h"

#include <memory>
#include <string>
#include <vector>

#include "daemon/core/admin/matching.h"
#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"
#include "proto/constants.h"

namespace xrcm::daemon {

v1::NodeStatus AdminCommands::StatusFor(const Caller& caller, const v1::Filter& filter) const {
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
  for (const Domain* domain : domains_.VisibleTo(caller, filter)) {
    const DomainCounts counts = CountContents(*domain, filter);
    status.set_domains(status.domains() + 1);
    status.set_clients(status.clients() + counts.clients);
    status.set_queues(status.queues() + counts.queues);
    status.set_receive_qps(status.receive_qps() + counts.receive_qps);
    status.set_connections(status.connections() + counts.connections);
    status.set_waiting_requests(status.waiting_requests() + counts.waiting_requests);
  }
  status.set_peers_configured(settings.peers.size());
  for (const auto& [peer, link] : links_.all()) {
    if (peer != settings.node && link.up()) status.set_peers_up(status.peers_up() + 1);
  }
  return status;
}

void AdminCommands::GetStatus(const Call& call, const v1::GetStatusRequest& request) {
  env_.Reply(call.id, StatusFor(call.caller, request.filter()));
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
  const v1::Filter& filter = request.filter();
  if (filter.has_job() && filter.job() == 0)
    return env_.Fail(call.id, {EINVAL, "no job has the number 0"});
  if (!filter.has_domain() && !filter.has_job()) {
    return env_.Fail(call.id, {EINVAL, "name the domain to destroy, or its job"});
  }
  const std::vector<const Domain*> chosen = domains_.VisibleTo(call.caller, filter);
  const auto reply = std::make_shared<v1::DestroyDomainReply>();
  const std::function<void()> one_done =
      AfterCalls(chosen.size() + 1, [this, id = call.id, reply] { env_.Reply(id, *reply); });
  for (const Domain* domain : chosen) {
    const v1::DomainKey key = ToProto(domain->key());
    const bool whole = EndChosenClients(domains_.at(domain->id()), call.caller, filter, one_done);
    *(whole ? reply->add_destroyed() : reply->add_kept()) = key;
  }
  one_done();
}

bool AdminCommands::EndChosenClients(Domain& domain, const Caller& caller, const v1::Filter& filter,
                                     std::function<void()> done) {
  const std::vector<ClientId> clients = domain.clients.FindByJob(filter.job());
  if (!filter.has_job() || clients.size() == domain.clients.size()) {
    teardown_.EndDomain(domain, StrCat(User(caller.uid), " destroyed it"), std::move(done));
    return true;
  }
  const std::string reason = StrCat(User(caller.uid), " ended the clients of job ", filter.job());
  env_.Log(Severity::kInfo, nullptr, StrCat(reason, " in ", Describe(domain.key())));
  const std::function<void()> one_done = AfterCalls(clients.size(), std::move(done));
  for (ClientId client : clients) teardown_.ExpelClient(domain, client, reason, one_done);
  return false;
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

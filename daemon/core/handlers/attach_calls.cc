#include "daemon/core/handlers/attach_calls.h"

#include <algorithm>
#include <optional>
#include <string>

#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

// An adapter takes half a minute to destroy the QPs of a large job, and no rank should wait for
// that. So a Detach is answered after this long at the latest.
constexpr Time kLongestDetach = std::chrono::seconds(2);

}  // namespace

void AttachCalls::AttachNewClient(const Call& call, const v1::AttachRequest& request) {
  if (call.caller.process.pid == 0) {
    return env_.Fail(call.id, {EPERM,
                               "xrcmd cannot see the calling process, and so could not tell when "
                               "it ends; run xrcmd in the host's PID namespace"});
  }
  const NewClient client{call,
                         request.request_id(),
                         ReadLabel(request.labels(), request.domain()),
                         ShortenJobName(request.labels().job_name()),
                         request.batch_gone_queues(),
                         request.expected_connections()};
  const Result<Domain*> domain = FindOrCreateDomain(client, request);
  if (!domain.ok()) return env_.Fail(call.id, domain.error());
  if ((*domain)->open()) return AddClient(**domain, client);
  waiting_.at((*domain)->id()).push_back(client);
}

void AttachCalls::Handle(const ClientCall& call, const v1::AttachRequest& request) {
  StartStream(call.domain, call.client, call.id, request.batch_gone_queues());
}

void AttachCalls::Handle(const ClientCall& call, const v1::DetachRequest&) {
  const auto answer = [this, id = call.id] { env_.Reply(id, v1::DetachReply()); };
  const TimerId latest = env_.RunAfter(kLongestDetach, answer);
  teardown_.EndClient(call.domain, call.client, "closed it", [this, latest, answer] {
    if (env_.CancelTimer(latest)) answer();
  });
}

void AttachCalls::OnStreamBroke(CallId call, bool missed_events) {
  const Error broke{ECANCELED, "the stream broke"};
  if (const ClientId* client = domains_.client_index().FindByStream(call)) {
    ClientTable& clients = domains_.FindByClient(*client)->clients;
    if (missed_events) clients.NoteMissedEvents(*client);
    return clients.EndStream(*client, broke);
  }
  for (auto& [domain, clients] : waiting_) {
    if (std::erase_if(clients, [&](const NewClient& client) { return client.call.id == call; })) {
      return env_.Fail(call, broke);
    }
  }
}

Result<Domain*> AttachCalls::FindOrCreateDomain(const NewClient& client,
                                                const v1::AttachRequest& request) {
  const Settings& settings = env_.settings();
  if (request.domain().empty() || request.domain().size() > protocol::kMaxNameBytes) {
    return Error{request.domain().empty() ? EINVAL : ENAMETOOLONG,
                 StrCat("a domain's name has 1 to ", protocol::kMaxNameBytes, " bytes, not ",
                        request.domain().size())};
  }
  const DomainKey key{client.call.caller.uid, request.domain(),
                      request.rail().empty() ? settings.rails.front() : request.rail()};
  Domain* domain = domains_.FindByKey(key);
  if (domain && RepeatsEarlierRequest(*domain, client)) return domain;
  if (domain && request.exclusive()) {
    return Error{EEXIST, StrCat(Describe(key), " already exists on ", settings.node)};
  }
  if (!domain && !request.create()) {
    return Error{ENOENT, StrCat(Describe(key), " does not exist on ", settings.node)};
  }
  const size_t clients = domains_.SumForUser(key.uid, [this](const Domain& each) {
    return each.clients.size() + FindOrEmpty(waiting_, each.id()).size();
  });
  if (clients >= settings.limits.clients_per_user) {
    return OverLimit(User(key.uid), "clients", "clients_per_user", settings.limits.clients_per_user,
                     settings.node);
  }
  return domain ? domain : CreateDomain(key);
}

bool AttachCalls::RepeatsEarlierRequest(const Domain& domain, const NewClient& client) const {
  if (client.request_id == 0) return false;
  const Process& process = client.call.caller.process;
  return domain.clients.FindByAttachRequest(process, client.request_id) ||
         std::ranges::any_of(FindOrEmpty(waiting_, domain.id()), [&](const NewClient& other) {
           return other.request_id == client.request_id && other.call.caller.process == process;
         });
}

Result<Domain*> AttachCalls::CreateDomain(const DomainKey& key) {
  const std::string& here = env_.node_name();
  if (!env_.settings().HasRail(key.rail)) return UnknownRail(key.rail, here);
  if (record_.draining()) {
    return Error{
        EBUSY,
        StrCat(here, " is draining and takes no new domain; `xrcctl node resume` ends that")};
  }
  const uint32_t limit = env_.limits().domains_per_user;
  if (domains_.SumForUser(key.uid, [](const Domain&) { return size_t{1}; }) >= limit) {
    return OverLimit(User(key.uid), "domains", "domains_per_user", limit, here);
  }
  Domain& domain = domains_.Add(key);
  waiting_.try_emplace(domain.id());
  domain.RunJob(job::OpenDomain{key.uid}, [this, id = domain.id()](const Result<v1::Port>& port) {
    OnDomainOpened(id, port);
  });
  return &domain;
}

void AttachCalls::OnDomainOpened(DomainId id, const Result<v1::Port>& port) {
  Domain& domain = domains_.at(id);
  const std::vector<NewClient> clients = std::move(waiting_.extract(id).mapped());
  if (!port.ok()) {
    env_.Log(Severity::kWarning, "open",
             StrCat("cannot open ", Describe(domain.key()), ": ", port.error().message));
    for (const NewClient& client : clients) env_.Fail(client.call.id, port.error());
    return domains_.Remove(id);
  }
  if (clients.empty()) return teardown_.EndDomain(domain, "nobody waited for it to open");
  domain.SetPort(*port);
  env_.Log(Severity::kInfo, "opened",
           StrCat("opened ", Describe(domain.key()), " on ", Describe(*port)));
  for (const NewClient& client : clients) AddClient(domain, client);
  publisher_.AnnounceDomain(domain.key());
}

void AttachCalls::AddClient(Domain& domain, const NewClient& client) {
  const Process& process = client.call.caller.process;
  std::optional<ClientId> id = domain.clients.FindByAttachRequest(process, client.request_id);
  if (!id) {
    id = domain.clients.Add(process, client.request_id, client.label, client.job_name);
    spares_.Expect(domain, *id, client.expected_connections);
  }
  StartStream(domain, *id, client.call.id, client.batch_gone_queues);
}

void AttachCalls::StartStream(Domain& domain, ClientId client, CallId call,
                              bool batch_gone_queues) {
  v1::Attached attached;
  attached.set_client_id(Raw(client));
  attached.set_node(env_.node_name());
  attached.set_node_list(env_.settings().node_list);
  *attached.mutable_domain() = ToProto(domain.key());
  attached.set_domain_incarnation(Raw(domain.id()));
  attached.set_daemon_incarnation(record_.incarnation());
  *attached.mutable_port() = domain.port();
  const verbs::Timers& timers = env_.settings().timers.qp;
  attached.mutable_timers()->set_timeout(timers.ack_timeout);
  attached.mutable_timers()->set_retry_cnt(timers.retry_count);
  attached.mutable_timers()->set_rnr_retry(timers.rnr_retry);
  attached.mutable_timers()->set_min_rnr_timer(timers.min_rnr_timer);
  for (const ConnectionSlot& slot : domain.connections.SlotsOf(client)) {
    *attached.add_connections() = IdOf(slot, domain.connections.at(slot).generation);
  }
  domain.clients.StartStream(client, call, std::move(attached), batch_gone_queues);
}

}  // namespace xrcm::daemon

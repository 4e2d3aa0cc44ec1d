// The lives of clients, and of the domains that end with their last one.
#include <algorithm>

#include "daemon/core/rules.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

constexpr size_t kAnswersKept = 64;
// An adapter takes half a minute to destroy the QPs of a large job, and no rank should wait for
// that.
constexpr Time kLongestDetach = std::chrono::seconds(2);

Result<Session> FindSession(Node& node, const Caller& caller, ClientId id) {
  Domain* domain = node.DomainOf(id);
  // Another user's client looks like none at all.
  if (!domain || domain->key.uid != caller.uid ||
      domain->clients.at(id).process != caller.process) {
    return Error{ESTALE, StrCat("xrcmd on ", node.settings.node,
                                " has no such client of this process: it was closed, an operator "
                                "destroyed its domain, its device went away, or the daemon lost "
                                "its state")};
  }
  return Session{*domain, id, domain->clients.at(id)};
}

void EndStream(Node& node, Client& client, std::optional<Error> error) {
  const CallId stream = std::exchange(client.stream, {});
  if (!node.client_by_stream.erase(stream)) return;
  if (error) return node.Fail(stream, *error);
  node.Reply(stream, v1::AttachReply());
}

void StartStream(Node& node, const Session& session, CallId call) {
  Client& client = session.client;
  EndStream(node, client, Error{ECANCELED, "a newer stream of this client has replaced this one"});
  client.stream = call;
  node.client_by_stream[call] = session.id;

  v1::Attached attached;
  attached.set_client_id(Raw(session.id));
  attached.set_node(node.settings.node);
  *attached.mutable_domain() = ToWire(session.domain.key);
  attached.set_domain_incarnation(Raw(session.domain.id));
  attached.set_daemon_incarnation(node.incarnation);
  *attached.mutable_port() = session.domain.port;
  const verbs::Timers& timers = node.settings.timers.qp;
  attached.mutable_timers()->set_timeout(timers.ack_timeout);
  attached.mutable_timers()->set_retry_cnt(timers.retry_count);
  attached.mutable_timers()->set_rnr_retry(timers.rnr_retry);
  attached.mutable_timers()->set_min_rnr_timer(timers.min_rnr_timer);
  for (const auto& [slot, connection] : client.connections) {
    *attached.add_connections() = IdOf(slot, connection);
  }
  attached.set_events_missed(std::exchange(client.events_missed, false));
  node.Emit(effect::Attached{call, std::move(attached)});

  for (v1::ReceiveQpEvent& kept : std::exchange(client.kept_events, {})) {
    v1::Event event;
    *event.mutable_receive_qp() = std::move(kept);
    Notify(node, client, std::move(event));
  }
}

std::optional<Session> MadeByRequest(Domain& domain, const PendingAttach& attach) {
  if (attach.request_id == 0) return std::nullopt;
  for (auto& [id, client] : domain.clients) {
    if (client.attach_request_id == attach.request_id &&
        client.process == attach.call.caller.process) {
      return Session{domain, id, client};
    }
  }
  return std::nullopt;
}

void AddClient(Node& node, Domain& domain, const PendingAttach& attach) {
  if (auto repeat = MadeByRequest(domain, attach))
    return StartStream(node, *repeat, attach.call.id);
  const ClientId id{node.NewId()};
  Client& client = domain.clients[id];
  client.process = attach.call.caller.process;
  client.created = node.now;
  client.attach_request_id = attach.request_id;
  node.domain_by_client[id] = domain.id;
  ++domain.totals.clients;
  Save(node, Session{domain, id, client});
  node.Emit(effect::WatchProcess{id, client.process});
  StartStream(node, {domain, id, client}, attach.call.id);
}

void Forget(Node& node, Domain& domain) {
  node.domain_by_key.erase(domain.key);
  node.domains.erase(DomainId{domain.id});
}

void DomainOpened(Node& node, DomainId id, JobResult result) {
  Domain& domain = node.domains.at(id);
  const std::vector<PendingAttach> pending = std::exchange(domain.pending, {});
  if (!result.ok()) {
    node.Log(Severity::kWarning, "open",
             StrCat("cannot open ", Describe(domain.key), ": ", result.error().message));
    for (const PendingAttach& attach : pending) node.Fail(attach.call.id, result.error());
    return Forget(node, domain);
  }
  domain.open = true;
  domain.port = std::get<v1::Port>(*result);
  if (pending.empty()) return EndDomain(node, domain, "nobody waited for it to open", {});
  Save(node, domain);
  node.Log(Severity::kInfo, "opened",
           StrCat("opened ", Describe(domain.key), " on ", Describe(domain.port)));
  for (const PendingAttach& attach : pending) AddClient(node, domain, attach);
  SendTableToWatchers(node, domain.key);
}

Result<Domain*> CreateDomain(Node& node, const DomainKey& key) {
  const Settings& settings = node.settings;
  if (std::ranges::count(settings.rails, key.rail) == 0) {
    return UnknownRail(key.rail, settings.node);
  }
  if (node.draining) {
    return Error{EBUSY, StrCat(settings.node,
                               " is draining and takes no new domain; `xrcctl node "
                               "resume` ends that")};
  }
  const uint32_t limit = settings.limits.domains_per_user;
  if (SumForUser(node, key.uid, [](const Domain&) { return size_t{1}; }) >= limit) {
    return OverLimit(User(key.uid), "domains", "domains_per_user", limit, settings.node);
  }
  const DomainId id{node.NewId()};
  Domain& domain = node.domains[id];
  domain.id = id;
  domain.key = key;
  domain.created = node.now;
  node.domain_by_key[key] = id;
  node.Run(domain, job::OpenDomain{key.uid},
           [id](Node& n, JobResult result) { DomainOpened(n, id, std::move(result)); });
  return &domain;
}

Result<Domain*> DomainToJoin(Node& node, const PendingAttach& attach,
                             const v1::AttachRequest& request) {
  const Settings& settings = node.settings;
  if (request.domain().empty() || request.domain().size() > protocol::kMaxNameBytes) {
    return Error{request.domain().empty() ? EINVAL : ENAMETOOLONG,
                 StrCat("a domain's name has 1 to ", protocol::kMaxNameBytes, " bytes, not ",
                        request.domain().size())};
  }
  const DomainKey key{attach.call.caller.uid, request.domain(),
                      request.rail().empty() ? settings.rails.front() : request.rail()};
  Domain* domain = node.FindDomain(key);
  if (domain) {
    const auto same_request = [&](const PendingAttach& other) {
      return attach.request_id != 0 && other.request_id == attach.request_id &&
             other.call.caller.process == attach.call.caller.process;
    };
    if (MadeByRequest(*domain, attach) || std::ranges::any_of(domain->pending, same_request)) {
      return domain;
    }
    if (request.exclusive()) {
      return Error{EEXIST, StrCat(Describe(key), " already exists on ", settings.node)};
    }
  } else if (!request.create()) {
    return Error{ENOENT, StrCat(Describe(key), " does not exist on ", settings.node)};
  }
  const auto clients = [](const Domain& d) { return d.clients.size() + d.pending.size(); };
  if (SumForUser(node, key.uid, clients) >= settings.limits.clients_per_user) {
    return OverLimit(User(key.uid), "clients", "clients_per_user", settings.limits.clients_per_user,
                     settings.node);
  }
  return domain ? domain : CreateDomain(node, key);
}

// Ends all of a client but what is on the device.
void CutOff(Node& node, const Session& session, std::optional<Error> stream_error) {
  EndStream(node, session.client, std::move(stream_error));
  CancelLookups(node, session.domain, session.id);
  EndConnections(node, session);
  node.domain_by_client.erase(session.id);
  node.Emit(effect::UnwatchProcess{session.id});
}

void EndClient(Node& node, const Session& session, const char* how,
               const std::function<void(Node&)>& done) {
  Domain& domain = session.domain;
  CutOff(node, session, std::nullopt);
  if (domain.clients.size() == 1) {
    domain.clients.clear();
    return EndDomain(node, domain, StrCat("its last client ", how), done);
  }
  for (auto& [peer, directory] : domain.directories) directory.readers.erase(session.id);
  while (!session.client.queues.empty()) Withdraw(node, domain, *session.client.queues.begin());

  const std::set<QpId> qps = std::move(session.client.qps);
  EraseRow(node, domain.id, RowKind::kClient, Raw(session.id));
  domain.clients.erase(session.id);
  const auto one_done = [left = std::make_shared<size_t>(qps.size() + 1), done](Node& n) {
    if (--*left == 0 && done) done(n);
  };
  for (QpId qp : qps) {
    domain.qps.at(qp).clients.erase(session.id);
    RegistrationDropped(node, domain, qp, one_done);
  }
  one_done(node);
}

}  // namespace

std::optional<Session> Enter(Node& node, const Call& call, uint64_t client_id) {
  Result<Session> session = FindSession(node, call.caller, ClientId{client_id});
  if (session.ok()) return *session;
  node.Fail(call.id, session.error());
  return std::nullopt;
}

Result<DomainId> DomainForHandover(Node& node, const Caller& caller, ClientId client) {
  Result<Session> session = FindSession(node, caller, client);
  if (!session.ok()) return session.error();
  return session->domain.id;
}

void Notify(Node& node, const Client& client, v1::Event event) {
  if (client.stream != CallId{}) node.Emit(effect::Notify{client.stream, std::move(event)});
}

std::optional<uint64_t> EarlierAnswer(const Client& client, uint64_t request_id) {
  for (const auto& [id, value] : client.answers) {
    if (id == request_id) return value;
  }
  return std::nullopt;
}

void RememberAnswer(Node& node, const Session& session, uint64_t request_id, uint64_t value) {
  if (request_id == 0) return;
  auto& answers = session.client.answers;
  answers.emplace_back(request_id, value);
  if (answers.size() > kAnswersKept) answers.pop_front();
  Save(node, session);
}

Error ClientEnded() { return {ESTALE, "the client ended while this request was under way"}; }

size_t SumForUser(Node& node, uint32_t uid, size_t (*count)(const Domain&)) {
  size_t sum = 0;
  for (auto at = node.domain_by_key.lower_bound({.uid = uid});
       at != node.domain_by_key.end() && at->first.uid == uid; ++at) {
    sum += count(node.domains.at(at->second));
  }
  return sum;
}

void EndDomain(Node& node, Domain& domain, const std::string& reason,
               std::function<void(Node&)> done) {
  const Error ended{ESTALE,
                    StrCat(Describe(domain.key), " ended on ", node.settings.node, ": ", reason)};
  for (auto& [id, client] : domain.clients) CutOff(node, {domain, id, client}, ended);
  for (auto& [id, qp] : domain.qps) {
    if (!qp.sender) continue;
    DeclareLost(node, *qp.sender, ECONNRESET);
    node.links.at(qp.sender->node).in.served.erase(qp.sender->endpoint);
  }
  SendUnwatches(node, domain);
  const Domain::Totals& totals = domain.totals;
  node.Log(Severity::kInfo, nullptr,
           StrCat(ended.message, "; age ", Describe(node.now - domain.created), ", clients ",
                  totals.clients, ", queues ", totals.queues, ", receive QPs ", totals.qps,
                  ", connections ", totals.connections, ", repairs ", totals.repairs,
                  ", failed connects ", totals.failures));
  EraseRow(node, domain.id, RowKind::kDomain, 0);
  node.Run(domain, job::CloseDomain{.srqs_remain = !domain.clients.empty()},
           [done = std::move(done), waiting = std::move(domain.after_release)](Node& n,
                                                                               const JobResult&) {
             for (const auto& [qp, then] : waiting) then(n);
             if (done) done(n);
           });
  const DomainKey key = domain.key;
  Forget(node, domain);
  SendTableToWatchers(node, key);
}

void Handle(Node& node, const Call& call, const v1::AttachRequest& request) {
  if (request.client_id() != 0) {
    if (auto session = Enter(node, call, request.client_id())) StartStream(node, *session, call.id);
    return;
  }
  if (call.caller.process.pid == 0) {
    return node.Fail(call.id, {EPERM,
                               "xrcmd cannot see the calling process, and so could not tell when "
                               "it ends; run xrcmd in the host's PID namespace"});
  }
  const PendingAttach attach{call, request.request_id()};
  Result<Domain*> domain = DomainToJoin(node, attach, request);
  if (!domain.ok()) return node.Fail(call.id, domain.error());
  if ((*domain)->open) return AddClient(node, **domain, attach);
  (*domain)->pending.push_back(attach);
}

void Handle(Node& node, const Call& call, const v1::DetachRequest& request) {
  auto session = Enter(node, call, request.client_id());
  if (!session) return;
  const auto answer = [id = call.id](Node& n) { n.Reply(id, v1::DetachReply()); };
  const TimerId latest = node.At(node.now + kLongestDetach, answer);
  EndClient(node, *session, "closed it", [latest, answer](Node& n) {
    if (n.Cancel(latest)) answer(n);
  });
}

void AttachStreamBroke(Node& node, CallId call, bool missed_events) {
  const Error broke{ECANCELED, "the stream broke"};
  if (const ClientId* id = Find(node.client_by_stream, call)) {
    Client& client = node.DomainOf(*id)->clients.at(*id);
    client.events_missed |= missed_events;
    return EndStream(node, client, broke);
  }
  for (auto& [id, domain] : node.domains) {
    if (std::erase_if(domain.pending, [&](const auto& attach) { return attach.call.id == call; })) {
      return node.Fail(call, broke);
    }
  }
}

void ProcessExited(Node& node, ClientId client) {
  Domain* domain = node.DomainOf(client);
  if (domain) EndClient(node, {*domain, client, domain->clients.at(client)}, "exited", {});
}

}  // namespace xrcm::daemon

// Receive QPs, each of which lives exactly as long as it has a registration.
#include "absl/strings/str_format.h"
#include "daemon/core/rules.h"

namespace xrcm::daemon {
namespace {

// A query is a firmware command, so a round of polling looks at no more than these of the adopted
// QPs that only serve connections. Their senders find a failure for themselves.
constexpr size_t kServedQpsPolled = 256;

struct Target {
  Session session;
  QpId id;
  Qp& qp;
  QpRef ref() const { return {session.domain.id, id}; }
};

std::optional<Target> TargetIn(Node& node, const Call& call, const Session& session, uint32_t qpn) {
  if (const QpId* id = Find(session.domain.live_qp_by_number, qpn)) {
    return Target{session, *id, session.domain.qps.at(*id)};
  }
  node.Fail(call.id,
            {EINVAL, absl::StrFormat("%s has no receive QP %d on %s", Describe(session.domain.key),
                                     qpn, node.settings.node)});
  return std::nullopt;
}

template <typename Request>
std::optional<Target> EnterQp(Node& node, const Call& call, const Request& request) {
  auto session = Enter(node, call, request.client_id());
  return session ? TargetIn(node, call, *session, request.qpn()) : std::nullopt;
}

Error WithCounts(const Node& node, const Domain& domain, Error error) {
  size_t held = 0;
  for (const auto& [id, each] : node.domains) held += each.live_qp_by_number.size();
  absl::StrAppend(&error.message, ". xrcmd on ", node.settings.node, " holds ", held,
                  " receive QPs, ", domain.live_qp_by_number.size(), " of them in this domain");
  return error;
}

void AnswerCreate(Node& node, CallId call, uint32_t qpn) {
  v1::CreateReceiveQpReply reply;
  reply.set_qpn(qpn);
  node.Reply(call, std::move(reply));
}

void CreatedForClient(Node& node, QpRef ref, ClientId client, uint64_t request_id, CallId first,
                      const JobResult& result) {
  std::vector<CallId> calls{first};
  const auto [begin, end] = node.creating.equal_range({client, request_id});
  for (auto repeat = begin; repeat != end; ++repeat) {
    if (repeat->second != first) calls.push_back(repeat->second);
  }
  node.creating.erase(begin, end);

  Result<Qp*> qp = FinishCreating(node, ref, result);
  if (qp.ok()) {
    Domain& domain = node.domains.at(ref.domain);
    RememberAnswer(node, {domain, client, domain.clients.at(client)}, request_id, (*qp)->qpn);
  }
  for (CallId call : calls) {
    if (qp.ok()) {
      AnswerCreate(node, call, (*qp)->qpn);
    } else {
      node.Fail(call, qp.error());
    }
  }
}

void QpFailed(Node& node, Domain& domain, QpId id, Qp& qp) {
  qp.state = IBV_QPS_ERR;
  Save(node, domain, id, qp);
  if (!qp.sender) return;
  node.Log(Severity::kWarning, "qp failed",
           absl::StrFormat("receive QP %d for %s failed in %s", qp.qpn, qp.sender->node,
                           Describe(domain.key)));
  DeclareLost(node, *qp.sender, EIO);
}

std::vector<QpId> QpsToPoll(Domain& domain) {
  const auto wanted = [](const Qp& qp) {
    return qp.adopted && qp.phase == Qp::kLive && qp.state != IBV_QPS_ERR;
  };
  std::set<QpId> chosen;
  for (const auto& [id, client] : domain.clients) {
    for (QpId qp : client.qps) {
      if (wanted(domain.qps.at(qp))) chosen.insert(qp);
    }
  }
  // The adopted QPs are the oldest, so they come first.
  auto at = domain.qps.upper_bound(domain.poll_cursor);
  for (size_t seen = 0; seen < kServedQpsPolled && at != domain.qps.end() && at->second.adopted;
       ++seen, ++at) {
    if (wanted(at->second)) chosen.insert(at->first);
    domain.poll_cursor = at->first;
  }
  if (at == domain.qps.end() || !at->second.adopted) domain.poll_cursor = {};
  return {chosen.begin(), chosen.end()};
}

}  // namespace

Result<QpId> AddQp(Node& node, Domain& domain) {
  const Limits& limits = node.settings.limits;
  if (domain.qps.size() >= limits.qps_per_domain) {
    return OverLimit(Describe(domain.key), "receive QPs", "qps_per_domain", limits.qps_per_domain,
                     node.settings.node);
  }
  if (SumForUser(node, domain.key.uid, [](const Domain& d) { return d.qps.size(); }) >=
      limits.qps_per_user) {
    return OverLimit(User(domain.key.uid), "receive QPs", "qps_per_user", limits.qps_per_user,
                     node.settings.node);
  }
  const QpId id{++domain.last_qp};
  domain.qps[id] = {.withdrawals = domain.withdrawals, .created = node.now};
  return id;
}

Result<Qp*> FinishCreating(Node& node, QpRef ref, const JobResult& result) {
  Domain* domain = node.FindDomain(ref.domain);
  if (!domain) return ClientEnded();
  Qp& qp = domain->qps.at(ref.qp);
  if (!result.ok()) {
    for (ClientId client : qp.clients) domain->clients.at(client).qps.erase(ref.qp);
    if (qp.sender) node.links.at(qp.sender->node).in.served.erase(qp.sender->endpoint);
    RemoveQp(node, *domain, ref.qp);
    return result.code() == ENOMEM ? WithCounts(node, *domain, result.error()) : result.error();
  }
  qp.phase = Qp::kLive;
  qp.qpn = std::get<uint32_t>(*result);
  domain->live_qp_by_number[qp.qpn] = ref.qp;
  ++domain->totals.qps;
  if (qp.clients.empty() && !qp.sender) {
    RegistrationDropped(node, *domain, ref.qp);
    return ClientEnded();
  }
  Save(node, *domain, ref.qp, qp);
  return &qp;
}

void TellRegistered(Node& node, Domain& domain, const Qp& qp, ibv_event_type type) {
  v1::Event event;
  event.mutable_receive_qp()->set_qpn(qp.qpn);
  event.mutable_receive_qp()->set_event_type(type);
  for (ClientId id : qp.clients) {
    Client& client = domain.clients.at(id);
    if (client.stream != CallId{}) {
      Notify(node, client, event);
    } else if (client.kept_events.size() < node.settings.limits.events_per_client) {
      client.kept_events.push_back(event.receive_qp());
    } else {
      client.events_missed = true;
    }
  }
}

void QpEvent(Node& node, DomainId domain_id, uint32_t qpn, ibv_event_type type) {
  Domain* domain = node.FindDomain(domain_id);
  const QpId* id = domain ? Find(domain->live_qp_by_number, qpn) : nullptr;
  if (!id) return;
  Qp& qp = domain->qps.at(*id);
  TellRegistered(node, *domain, qp, type);
  if (type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
      type == IBV_EVENT_QP_ACCESS_ERR) {
    QpFailed(node, *domain, *id, qp);
  }
}

void PollAdoptedQps(Node& node, DomainId id) {
  Domain* domain = node.FindDomain(id);
  if (!domain || domain->adopted_qps == 0) return;
  node.Run(*domain, job::FindFailedQps{QpsToPoll(*domain)}, [id](Node& n, const JobResult& result) {
    n.At(n.now + n.settings.timers.poll, [id](Node& later) { PollAdoptedQps(later, id); });
    if (!result.ok()) return;
    for (QpId failed : std::get<std::vector<QpId>>(*result)) {
      const Qp* qp = n.FindQp({id, failed});
      if (qp && qp->phase == Qp::kLive && qp->state != IBV_QPS_ERR) {
        QpEvent(n, id, qp->qpn, IBV_EVENT_QP_FATAL);
      }
    }
  });
}

void Handle(Node& node, const Call& call, const v1::CreateReceiveQpRequest& request) {
  auto session = Enter(node, call, request.client_id());
  if (!session) return;
  const uint64_t request_id = request.request_id();
  if (auto qpn = EarlierAnswer(session->client, request_id)) {
    return AnswerCreate(node, call.id, *qpn);
  }
  if (!node.HoldOrFail(call)) return;
  const std::pair key{session->id, request_id};
  if (node.creating.contains(key)) {
    node.creating.emplace(key, call.id);
    return;
  }
  Result<QpId> id = AddQp(node, session->domain);
  if (!id.ok()) return node.Fail(call.id, id.error());
  if (request_id != 0) node.creating.emplace(key, call.id);
  session->domain.qps.at(*id).clients.insert(session->id);
  session->client.qps.insert(*id);
  node.Run(session->domain, job::CreateQp{*id},
           [ref = QpRef{session->domain.id, *id}, key, first = call.id](Node& n,
                                                                        const JobResult& result) {
             CreatedForClient(n, ref, key.first, key.second, first, result);
           });
}

void Handle(Node& node, const Call& call, const v1::ModifyReceiveQpRequest& request) {
  auto target = EnterQp(node, call, request);
  if (!target || !node.HoldOrFail(call)) return;
  node.Run(target->session.domain,
           job::ModifyQp{target->id, target->qp.qpn, request.attributes(), request.mask(),
                         request.repeated()},
           [ref = target->ref(), id = call.id, mask = request.mask(),
            state = request.attributes().qp_state(),
            peer_qpn = request.attributes().dest_qp_num()](Node& n, const JobResult& result) {
             if (!result.ok()) return n.Fail(id, result.error());
             if (Qp* qp = n.FindQp(ref); qp && qp->phase == Qp::kLive) {
               if (mask & IBV_QP_STATE) qp->state = static_cast<ibv_qp_state>(state);
               if (mask & IBV_QP_DEST_QPN) qp->peer_qpn = peer_qpn;
               Save(n, n.domains.at(ref.domain), ref.qp, *qp);
             }
             n.Reply(id, v1::ModifyReceiveQpReply());
           });
}

void Handle(Node& node, const Call& call, const v1::QueryReceiveQpRequest& request) {
  auto target = EnterQp(node, call, request);
  if (!target || !node.HoldOrFail(call)) return;
  node.Run(target->session.domain, job::QueryQp{target->id},
           [id = call.id](Node& n, const JobResult& result) {
             if (!result.ok()) return n.Fail(id, result.error());
             v1::QueryReceiveQpReply reply;
             *reply.mutable_attributes() = std::get<v1::QpAttributes>(*result);
             n.Reply(id, std::move(reply));
           });
}

void Handle(Node& node, const Call& call, const v1::RegisterReceiveQpRequest& request) {
  auto target = EnterQp(node, call, request);
  if (!target) return;
  if (target->qp.clients.insert(target->session.id).second) {
    target->session.client.qps.insert(target->id);
    Save(node, target->session.domain, target->id, target->qp);
  }
  node.Reply(call.id, v1::RegisterReceiveQpReply());
}

void Handle(Node& node, const Call& call, const v1::UnregisterReceiveQpRequest& request) {
  auto session = Enter(node, call, request.client_id());
  if (!session) return;
  if (auto earlier = EarlierAnswer(session->client, request.request_id())) {
    if (node.HoldOrFail(call)) AnswerUnregister(node, session->domain, QpId{*earlier}, call);
    return;
  }
  auto target = TargetIn(node, call, *session, request.qpn());
  if (!target) return;
  if (!target->qp.clients.erase(session->id)) {
    return node.Fail(call.id, {EINVAL, absl::StrFormat("this client is not registered with "
                                                       "receive QP %d",
                                                       request.qpn())});
  }
  session->client.qps.erase(target->id);
  RememberAnswer(node, *session, request.request_id(), Raw(target->id));
  RegistrationDropped(node, session->domain, target->id);
  AnswerUnregister(node, session->domain, target->id, call);
}

}  // namespace xrcm::daemon

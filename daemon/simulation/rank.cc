#include "daemon/simulation/rank.h"

namespace xrcm::daemon::simulation {
namespace {

v1::ConnectionId IdTo(const Host& target, const SendSide& connection) {
  v1::ConnectionId id;
  id.set_node(target.name());
  id.set_generation(connection.generation);
  return id;
}

bool Names(const v1::ConnectionId& id, const Host& target, const SendSide& connection) {
  return id.node() == target.name() && id.generation() == connection.generation;
}

}  // namespace

Rank::Rank(Agenda& agenda, GroundTruth& truth, Host& home, DomainKey domain_key, uint32_t pid)
    : host(home),
      key(std::move(domain_key)),
      agenda_(agenda),
      truth_(truth),
      caller_{key.uid, {pid, 1}},
      attach_request_id_(agenda.Random()) {
  Attach();
}

template <typename Reply, typename Request>
void Rank::CallDaemon(Request request, std::function<void(int, const Reply&)> done,
                      bool may_repeat) {
  request.set_client_id(client_id_);
  // A copy that the caller has given up on arrives at any time while this daemon runs.
  if (may_repeat && agenda_.Percent(15)) {
    agenda_.Post([this, request, life = host.life()] {
      if (life != 0 && life == host.life()) host.DeliverCall(caller_, request, {[](int, auto*) {}});
    });
  }
  host.Send(caller_, request, {[=, this](int error, const google::protobuf::MessageLite* reply) {
              if (dead_) return;
              if (error == EPIPE) return CallDaemon(request, done, may_repeat);
              if (ended) return;
              if (error == ESTALE) return OnClientUnknown();
              done(error, reply ? static_cast<const Reply&>(*reply) : Reply::default_instance());
            }});
}

void Rank::Attach() {
  v1::AttachRequest request;
  request.set_domain(key.name);
  request.set_create(true);
  request.mutable_labels()->set_job(1 + caller_.process.pid % 2);  // Two jobs share each domain.
  request.set_request_id(attach_request_id_);
  request.set_client_id(client_id_);
  request.set_batch_gone_queues(caller_.process.pid % 4 != 0);
  request.set_expected_connections(caller_.process.pid % 5 == 0 ? 2 : 0);
  host.Send(caller_, request,
            {[this](int error, auto*) {
               if (ended) return;
               if (error == ESTALE) return client_id_ == 0 ? Die() : OnClientUnknown();
               Require(error == EPIPE, "an attach failed for no reason");
               Attach();
             },
             [this](const v1::Attached& attached) { OnAttached(attached); },
             [this](const v1::Event& event) { OnEvent(event); }});
}

void Rank::OnAttached(const v1::Attached& attached) {
  if (ended) return;
  client_id_ = attached.client_id();
  ++streams;
  domain = DomainId{attached.domain_incarnation()};
  for (auto at = connections.begin(); at != connections.end();) {
    const auto& entry = *at++;
    if (std::ranges::none_of(attached.connections(),
                             [&](auto& id) { return Names(id, *entry.first, entry.second); })) {
      Disconnect(*entry.first);
    }
  }
}

void Rank::OnEvent(const v1::Event& event) {
  if (ended) return;
  if (event.has_queue_gone()) heard_gone.insert(event.queue_gone().incarnation());
  for (const auto& on_node : event.queues_gone().nodes()) {
    heard_gone.insert(on_node.incarnations().begin(), on_node.incarnations().end());
  }
  for (const auto& [target, connection] : connections) {
    if (Names(event.evict_connection().id(), *target, connection) ||
        Names(event.yield_attempt(), *target, connection)) {
      return OnAskedToClose(*target);
    }
    if (Names(event.renew_connection(), *target, connection)) return Connect(*target);
    if (Names(event.connection_lost().id(), *target, connection)) {
      connections.erase(static_cast<Host*>(target));
      return;
    }
  }
}

void Rank::OnAskedToClose(Host& target) {
  const size_t roll = agenda_.Below(10);
  if (roll < 6) return Disconnect(target, /*evicted=*/true);
  if (roll == 9) return;  // As a process does that is stopped.
  v1::DisconnectRequest request;
  *request.add_kept()->mutable_id() = IdTo(target, connections.at(&target));
  request.mutable_kept(0)->set_idle_us(agenda_.Percent(50) ? 0 : agenda_.Random());
  CallDaemon<v1::DisconnectReply>(request, [](int, const auto&) {});
}

void Rank::AwaitQp() {
  v1::AwaitQpRequest request;
  request.set_timeout_ms(kTimeoutMs);
  request.set_refused(agenda_.Percent(50));
  CallDaemon<v1::AwaitQpReply>(request, [](int, const auto&) {});
}

void Rank::OnClientUnknown() {
  Require(truth_.excused_domains.contains(domain), "7: the daemon forgot a live client");
  Die();
}

void Rank::Die() {
  ended = true;
  if (std::exchange(dead_, true)) return;
  while (!srqs_.empty()) DestroySrq(*srqs_.begin());
  host.ProcessDied(caller_.process.pid);
}

void Rank::Detach() {
  ended = true;
  CallDaemon<v1::DetachReply>(v1::DetachRequest(), {});
}

void Rank::DetachAs(const Caller& stranger) {
  v1::DetachRequest request;
  request.set_client_id(client_id_);
  host.Send(stranger, request, {[](int error, auto*) {
              Require(error == ESTALE || error == EPIPE, "8: a stranger used a client's id");
            }});
}

void Rank::AddQueue() { Reserve({}); }

void Rank::Reserve(std::vector<uint32_t> refused) {
  if (host.device.removed.contains(domain)) return;
  const uint32_t srqn = host.device.CreateSrq(domain);
  srqs_.insert(srqn);
  v1::ReserveQueueRequest request;
  request.set_srqn(srqn);
  request.set_request_id(agenda_.Random());
  CallDaemon<v1::ReserveQueueReply>(request, [=, this](int error, const auto& reply) mutable {
    if (reply.incarnation() == 0) refused.push_back(srqn);
    if (error == 0 && reply.incarnation() == 0) return Reserve(refused);
    for (const uint32_t number : refused) DestroySrq(number);
    if (error != 0) return;
    if (DeviceSrq* srq = OwnSrq(srqn)) srq->incarnation = reply.incarnation();
    Publish(reply.incarnation(), srqn);
  });
}

void Rank::Publish(uint64_t incarnation, uint32_t srqn) {
  truth_.owner_of_queue[incarnation] = this;
  v1::PublishQueueRequest request;
  request.set_incarnation(incarnation);
  request.mutable_key()->set_rank(agenda_.Below(kRanksPerNode));
  CallDaemon<v1::PublishQueueReply>(request, [=, this](int error, const auto&) {
    Require(error == 0 || error == EEXIST, "7: the daemon forgot a reserved queue");
    if (error != 0) return Withdraw(incarnation, srqn);
    queues[incarnation] = srqn;
  });
}

void Rank::WithdrawQueue() {
  if (queues.empty()) return;
  const auto [incarnation, srqn] = agenda_.OneOf(queues);
  queues.erase(incarnation);
  Withdraw(incarnation, srqn);
}

void Rank::Withdraw(uint64_t incarnation, uint32_t srqn) {
  v1::WithdrawQueueRequest request;
  request.set_incarnation(incarnation);
  CallDaemon<v1::WithdrawQueueReply>(request, [=, this](int, const auto&) { DestroySrq(srqn); });
}

// After a reload of the driver, the number may be another rank's.
DeviceSrq* Rank::OwnSrq(uint32_t srqn) {
  DeviceSrq* srq = Find(host.device.srqs, srqn);
  return srq && srq->domain == domain ? srq : nullptr;
}

void Rank::DestroySrq(uint32_t srqn) {
  srqs_.erase(srqn);
  if (OwnSrq(srqn)) host.device.srqs.erase(srqn);
}

void Rank::Resolve(Host& target) {
  v1::ResolveRequest request;
  for (size_t rank = 0; rank < kRanksPerNode; ++rank) {
    v1::Destination& destination = *request.add_destinations();
    destination.set_node(target.name());
    destination.mutable_key()->set_rank(rank);
  }
  request.mutable_patience()->set_timeout_ms(kTimeoutMs);
  request.set_must_exist(agenda_.Percent(75));
  const auto remember = [this, &target, stream = streams](int, const v1::ResolveReply& reply) {
    for (const v1::Resolved& result : reply.results()) {
      if (result.has_error()) continue;
      const Rank& owner = *truth_.owner_of_queue.at(result.queue().incarnation());
      Require(owner.key == key && &owner.host == &target, "8: resolved another domain's queue");
      addresses.push_back({&target, result, stream});
    }
  };
  CallDaemon<v1::ResolveReply>(request, remember, false);
}

void Rank::CheckQueue() {
  if (addresses.empty()) return;
  const Address& address = agenda_.OneOf(addresses);
  const uint64_t incarnation = address.resolved.queue().incarnation();
  v1::CheckQueueRequest request;
  request.mutable_destination()->set_node(address.host->name());
  *request.mutable_destination()->mutable_key() = address.resolved.queue().key();
  request.set_incarnation(incarnation);
  request.set_timeout_ms(kTimeoutMs);
  CallDaemon<v1::CheckQueueReply>(request, [this, incarnation](int, const auto& reply) {
    const Rank& owner = *truth_.owner_of_queue.at(incarnation);
    Require(!(reply.gone() && owner.entitled() && owner.queues.contains(incarnation)),
            "4: a live queue was called gone");
  });
}

void Rank::Connect(Host& target) {
  const SendSide& attempt = connections[&target] = {++last_generation_, ++truth_.last_send_qpn};
  v1::ConnectRequest request;
  *request.add_connections()->mutable_id() = IdTo(target, attempt);
  request.mutable_connections(0)->set_send_qpn(attempt.send_qpn);
  request.mutable_connections(0)->set_evictable(caller_.process.pid % 4 != 0);
  request.mutable_patience()->set_timeout_ms(kTimeoutMs);
  CallDaemon<v1::ConnectReply>(
      request, [this, &target, id = IdTo(target, attempt)](int error, const auto& reply) {
        SendSide* connection = Find(connections, &target);
        // A restarted daemon has forgotten the Disconnect that overtook this
        // request.
        if (!connection || connection->generation != id.generation()) return SendDisconnect(id);
        if (error != 0 || reply.results(0).has_error()) return Disconnect(target);
        connection->established = reply.results(0);
      });
}

void Rank::Disconnect(Host& target, bool evicted) {
  const auto connection = connections.extract(&target);
  if (connection) SendDisconnect(IdTo(target, connection.mapped()), evicted);
}

void Rank::SendDisconnect(const v1::ConnectionId& id, bool evicted) {
  v1::DisconnectRequest request;
  request.set_evicted(evicted);
  *request.add_connections() = id;
  CallDaemon<v1::DisconnectReply>(request, [](int, const auto&) {});
}

void Rank::CreateQp() {
  if (std::exchange(busy_with_qps_, true)) return;
  v1::CreateReceiveQpRequest request;
  request.set_request_id(agenda_.Random());
  CallDaemon<v1::CreateReceiveQpReply>(request, [this](int error, const auto& reply) {
    busy_with_qps_ = false;
    unsure_of_qps |= error != 0;
    if (error == 0) NoteRegistration(reply.qpn());
  });
}

void Rank::RegisterQp(uint32_t qpn) {
  if (std::exchange(busy_with_qps_, true)) return;
  v1::RegisterReceiveQpRequest request;
  request.set_qpn(qpn);
  const auto done = [this, qpn](int error, const auto&) {
    busy_with_qps_ = false;
    if (error == 0) NoteRegistration(qpn);
  };
  CallDaemon<v1::RegisterReceiveQpReply>(request, done, false);
}

void Rank::NoteRegistration(uint32_t qpn) {
  const DeviceQp* qp = Find(host.device.qps, qpn);
  Require(!entitled() || (qp && qp->domain == domain), "2: registered with no QP of this domain");
  registered.try_emplace(qpn, qp ? qp->serial : 0);
}

void Rank::UnregisterQp() {
  if (registered.empty() || std::exchange(busy_with_qps_, true)) return;
  v1::UnregisterReceiveQpRequest request;
  request.set_qpn(agenda_.OneOf(registered).first);
  request.set_request_id(agenda_.Random());
  registered.erase(request.qpn());
  CallDaemon<v1::UnregisterReceiveQpReply>(request, [this](int error, const auto&) {
    busy_with_qps_ = false;
    Require(error == 0, "7: the daemon forgot a registration");
  });
}

}  // namespace xrcm::daemon::simulation

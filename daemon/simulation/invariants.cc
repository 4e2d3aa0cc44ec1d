// The invariants, by their numbers in docs/architecture.md.
#include "daemon/simulation/world.h"

namespace xrcm::daemon::simulation {
namespace {

// The QP that this connection's packets would reach.
const DeviceQp* Receiver(const Host& target, const SendSide& connection) {
  if (!connection.established) return nullptr;
  const DeviceQp* qp = Find(target.device.qps, connection.established->receive_qpn());
  const bool paired =
      qp && qp->send_qpn == connection.send_qpn && qp->psn == connection.established->psn();
  return paired && !qp->released ? qp : nullptr;
}

bool AnyRankIn(const World& world, DomainId domain, const auto& condition) {
  return std::ranges::any_of(world.ranks, [&](const Rank& rank) {
    return rank.domain == domain && rank.attached() && condition(rank);
  });
}

bool MayHaveEnded(const World& world, const SendSide& connection, const v1::Epoch& epoch) {
  const DomainId remote{epoch.domain_incarnation()};
  if (connection.excused || world.truth.excused_domains.contains(remote)) return true;
  if (!AnyRankIn(world, remote, [](const Rank&) { return true; })) return true;
  // The daemon may end a connection that keeps half of the quarantine filled. The number of queues
  // that ranks have given up is an upper bound on the number of withdrawals.
  const uint64_t queues = std::ranges::count_if(world.truth.owner_of_queue, [&](const auto& at) {
    return at.second->domain == remote &&
           (at.second->ended || !at.second->queues.contains(at.first));
  });
  return queues >= epoch.withdrawals() + kQuarantineLimit / 2;
}

// Tries every send that the rule of `Epoch` allows.
void CheckSends(const Rank& rank, const Host& target, const v1::Epoch& made, const DeviceQp& qp) {
  for (const auto& [host, resolved, stream] : rank.addresses) {
    if (host != &target || resolved.epoch().domain_incarnation() != made.domain_incarnation() ||
        resolved.epoch().withdrawals() < made.withdrawals()) {
      continue;
    }
    const DeviceSrq* srq = Find(target.device.srqs, resolved.queue().srqn());
    Require(!srq || srq->domain != qp.domain || srq->incarnation == 0 ||
                srq->incarnation == resolved.queue().incarnation(),
            "3: a send would reach the next owner of an SRQ number");
  }
}

bool Wanted(const World& world, const Host& host, uint32_t qpn, const DeviceQp& qp) {
  const auto registered = [&](const Rank& rank) {
    return rank.registered.contains(qpn) || (rank.unsure_of_qps && qp.send_qpn == 0);
  };
  const auto sends_to_it = [&](const Rank& rank) {
    return rank.attached() && std::ranges::any_of(rank.connections, [&](const auto& at) {
             return at.first == &host && Receiver(host, at.second) == &qp;
           });
  };
  return AnyRankIn(world, qp.domain, registered) || std::ranges::any_of(world.ranks, sends_to_it);
}

}  // namespace

void CheckSafety(const World& world) {
  for (const Rank& rank : world.ranks) {
    if (!rank.attached()) continue;
    const bool entitled = rank.entitled();
    for (const auto& [qpn, serial] : rank.registered) {
      const DeviceQp* qp = Find(rank.host.device.qps, qpn);
      Require(!entitled || (qp && qp->serial == serial && !qp->released),
              "2: a QP went while a client was registered");
    }
    for (const auto& [target, connection] : rank.connections) {
      if (!connection.established) continue;
      const v1::Epoch& epoch = connection.established->epoch();
      if (const DeviceQp* qp = Receiver(*target, connection)) {
        if (!qp->failed) CheckSends(rank, *target, epoch, *qp);
      } else {
        Require(!entitled || MayHaveEnded(world, connection, epoch),
                "5, 6 or 7: a live connection lost its receive QP");
      }
    }
  }
}

void CheckSettled(const World& world) {
  for (const Rank& rank : world.ranks) {
    if (rank.ended) continue;
    Require(rank.attached() && rank.host.device.domains.contains(rank.domain),
            "7: a client waits for ever, or was not told that its domain is lost");
    for (const auto& [target, connection] : rank.connections) {
      const DeviceQp* qp = Receiver(*target, connection);
      Require(qp && !qp->failed, "a client was not told that its connection is of no use");
    }
    // A client resolves again after a break in its stream, since events are lost then.
    for (const Address& address : rank.addresses) {
      const uint64_t queue = address.resolved.queue().incarnation();
      const Rank& owner = *world.truth.owner_of_queue.at(queue);
      const bool gone = owner.ended || !owner.queues.contains(queue);
      Require(address.stream != rank.streams || gone == rank.heard_gone.contains(queue),
              "a client was not told of the end of a queue that it had resolved, or wrongly");
    }
  }
  for (const Host& host : world.hosts) {
    for (const auto& [qpn, qp] : host.device.qps) {
      Require(Wanted(world, host, qpn, qp), "2: a QP outlived its registrations");
    }
    for (const DomainId domain : host.device.domains) {
      Require(AnyRankIn(world, domain, [](const Rank&) { return true; }),
              "10: a domain outlived its clients");
    }
  }
}

void CheckEmpty(const World& world) {
  for (const Host& host : world.hosts) {
    Require(host.device.domains.empty() && host.device.qps.empty(), "10: left on the device");
    Require(host.rows() == 1, "10: left in the store");
    Require(host.open_calls() == 0, "9: a call was never answered");
    Require(host.watched_processes() == 0, "10: a process is still watched");
    Require(host.node()->empty(), "10: left in memory");
  }
}

}  // namespace xrcm::daemon::simulation

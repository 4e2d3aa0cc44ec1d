#include "daemon/simulation/schedule.h"

#include "daemon/simulation/world.h"

namespace xrcm::daemon::simulation {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr int kSteps = 600;
constexpr size_t kMostLiveRanks = 7;
constexpr Caller kRoot{0, {1, 1}, true};
// Longer than any request's timeout, and than that of a dial which gets no answer.
constexpr seconds kSettlingTime{14};

class Schedule {
 public:
  Schedule(uint64_t seed, Coverage& coverage, bool trace) : world_(seed), coverage_(coverage) {
    agenda_.trace = trace;
    const std::vector<std::string> names = {"n0", "n1", "n2"};
    for (const std::string& name : names) {
      Settings settings{.node = name, .rails = {"rail"}};
      for (const std::string& peer : names) {
        if (peer != name) settings.peers[peer] = peer;
      }
      settings.limits.quarantine_per_domain = kQuarantineLimit;
      settings.timers.poll = seconds(4);
      world_.network.Add(world_.hosts.emplace_back(agenda_, world_.network, settings));
    }
  }

  void Run() {
    const bool small_adapters = agenda_.Percent(25);
    for (Host& host : world_.hosts) {
      if (small_adapters) host.device.most_qps = 1 + agenda_.Below(4);
      host.Start();
    }
    for (size_t i = 0; i < 4; ++i) AddRank();
    // The rate of faults varies, so that some schedules build up much state and others pile fault
    // on fault.
    const size_t faults_per_mille = size_t{4} << agenda_.Below(5);
    for (int step = 0; step < kSteps; ++step) {
      if (agenda_.Below(1000) < faults_per_mille) {
        InjectFault(agenda_.OneOf(world_.hosts));
      } else if (agenda_.Percent(3)) {
        AdvanceClock(milliseconds(agenda_.Below(300)));
        EndFaults(agenda_.OneOf(world_.hosts));
      } else if (agenda_.Percent(10) || !agenda_.RunOne()) {
        StepARank();
      }
      CheckStep();
    }
    RunUntilQuiet();
    CheckSettled(world_);
    NoteCoverage();
    ConnectAfresh();
    for (Rank& rank : world_.ranks) rank.Die();
    RunAllWork();
    CheckEmpty(world_);
  }

 private:
  void CheckStep() {
    ++coverage_.steps;
    CheckSafety(world_);
  }

  // Most ranks share two nodes and one domain, so that they get in each other's way.
  Host& BusyHost() { return world_.hosts[agenda_.Below(agenda_.Percent(70) ? 2 : 3)]; }

  void AddRank() {
    const DomainKey key{agenda_.Percent(90) ? 1000U : 1001U, "job", "rail"};
    world_.ranks.emplace_back(agenda_, world_.truth, BusyHost(), key, 100 + world_.ranks.size());
  }

  void StepARank() {
    std::vector<Rank*> live;
    for (Rank& rank : world_.ranks) {
      if (!rank.ended) live.push_back(&rank);
    }
    if (live.empty() || (live.size() < kMostLiveRanks && agenda_.Percent(7))) return AddRank();
    Rank& rank = *agenda_.OneOf(live);
    if (agenda_.Percent(3)) return rank.Die();
    if (!rank.attached()) return;
    const size_t roll = agenda_.Below(100);
    if (roll < 22) return rank.AddQueue();
    if (roll < 35) return rank.WithdrawQueue();
    if (roll < 55) return rank.Resolve(BusyHost());
    if (roll < 75) return rank.Connect(BusyHost());
    if (roll < 76) return rank.AwaitQp();
    if (roll < 79) return rank.Disconnect(BusyHost());
    if (roll < 83) return rank.CheckQueue();
    if (roll < 88) return rank.CreateQp();
    if (roll < 93) return rank.RegisterQp(1 + agenda_.Below(rank.host.device.qps.size() + 1));
    if (roll < 98) return rank.UnregisterQp();
    if (roll < 99) return rank.DetachAs({rank.key.uid + agenda_.Percent(50), {2, 1}});
    rank.Detach();
  }

  void InjectFault(Host& host) {
    const size_t roll = agenda_.Below(100);
    host.Trace("fault", roll);
    if (roll < 30) {
      host.Kill();
      if (agenda_.Percent(70)) host.Start();
    } else if (roll < 55) {
      world_.network.BreakAStream();
    } else if (roll < 67) {
      host.partitioned = true;
    } else if (roll < 70) {
      host.device.refuses_to_stop_qps = true;
    } else if (roll < 77) {
      host.BreakAnAttachStream();
    } else if (roll < 81) {
      host.device.out_of_qps = true;
    } else if (roll < 87) {
      FailAQp(host);
    } else if (roll < 90) {
      MovePort(host);
    } else if (roll < 93) {
      Evict(host, agenda_.OneOf(world_.hosts));
    } else if (roll < 95) {
      DestroyDomains(host);
    } else if (roll < 97) {
      ExcuseDomains(host);
      host.ReloadDriver();
    } else {
      LoseState(host);
    }
  }

  static void EndFaults(Host& host) {
    host.partitioned = host.device.out_of_qps = host.device.refuses_to_stop_qps = false;
    if (host.down) host.Start();
  }

  void ExcuseConnections(
      const std::function<bool(const Host& from, const Host& to, const SendSide&)>& hit) {
    for (Rank& rank : world_.ranks) {
      for (auto& [target, connection] : rank.connections) {
        connection.excused |= hit(rank.host, *target, connection);
      }
    }
  }

  void ExcuseDomains(const Host& host) {
    world_.truth.excused_domains.insert(host.device.domains.begin(), host.device.domains.end());
  }

  void FailAQp(Host& host) {
    if (host.device.qps.empty()) return;
    auto& chosen = agenda_.OneOf(host.device.qps);
    DeviceQp& qp = chosen.second;
    // A QP fails through a bad packet, so only one that a sender is connected to can fail.
    bool known = false;
    ExcuseConnections([&](auto&, auto&, const SendSide& connection) {
      const bool its_sender = connection.established && connection.send_qpn == qp.send_qpn &&
                              connection.established->psn() == qp.psn;
      known |= its_sender;
      return its_sender;
    });
    if (!known) return;
    qp.failed = true;
    if (qp.adopted) return;
    host.ReportEvent(
        [&](Node& core) { core.OnQpEvent(qp.domain, chosen.first, IBV_EVENT_QP_REQ_ERR); });
  }

  void MovePort(Host& host) {
    if (host.down) return;
    ++host.device.lid;
    ExcuseConnections([&](auto& from, auto& to, auto&) { return &from == &host || &to == &host; });
    host.ReportEvent([&](Node& core) {
      for (const DomainId id : host.device.domains) core.OnPortChanged(id, host.device.port());
    });
  }

  void Evict(Host& host, const Host& peer) {
    if (host.down) return;
    ExcuseConnections([&](auto& from, auto& to, auto&) {
      return (&from == &host && &to == &peer) || (&from == &peer && &to == &host);
    });
    v1::EvictPeerRequest request;
    request.set_node(peer.name());
    host.DeliverCall(kRoot, request, {[](int, auto*) {}});
  }

  void DestroyDomains(Host& host) {
    if (host.down) return;
    ExcuseDomains(host);
    v1::DestroyDomainRequest request;
    request.mutable_filter()->set_domain("job");
    if (agenda_.Percent(50)) request.mutable_filter()->set_job(1);
    host.DeliverCall(kRoot, request, {[](int, auto*) {}});
  }

  // The host loses its descriptor store or its database. Or it reboots, and loses both and every
  // process.
  void LoseState(Host& host) {
    host.Kill();
    ExcuseDomains(host);
    const size_t kind = agenda_.Below(3);
    if (kind != 0) host.EmptyDescriptorStore();
    if (kind != 1) host.DamageDatabase();
    for (Rank& rank : world_.ranks) {
      if (kind == 2 && &rank.host == &host) rank.Die();
    }
  }

  void AdvanceClock(Time by) {
    agenda_.now += by;
    for (Host& host : world_.hosts) host.FireTimers();
  }

  void RunAllWork() {
    for (int steps = 0; agenda_.RunOne(); ++steps) {
      Require(steps < 100 * kSteps, "work goes on without end");
      CheckStep();
    }
  }

  void RunUntilQuiet() {
    agenda_.hold_slow_lanes = false;
    for (Host& host : world_.hosts) {
      host.device.most_qps = SIZE_MAX;
      EndFaults(host);
    }
    for (const Time end = agenda_.now + kSettlingTime; agenda_.now < end;) {
      RunAllWork();
      AdvanceClock(milliseconds(500));
    }
    RunAllWork();
  }

  // Whatever went before, a rank can connect to its job again.
  void ConnectAfresh() {
    const auto first = std::ranges::find_if(world_.ranks, &Rank::attached);
    std::set<Host*> targets;
    for (const Rank& other : world_.ranks) {
      if (other.attached() && other.key == first->key) targets.insert(&other.host);
    }
    for (Host& target : world_.hosts) {
      if (!targets.contains(&target)) continue;
      first->Connect(target);
      RunAllWork();
      const SendSide* connection = Find(first->connections, &target);
      Require(connection && connection->established, "a connect failed on a healthy cluster");
    }
  }

  void NoteCoverage() {
    for (const Rank& rank : world_.ranks) {
      if (!rank.attached()) continue;
      coverage_.connections += rank.connections.size();
      coverage_.registrations += rank.registered.size();
      for (const auto& [host, resolved, stream] : rank.addresses) {
        const DeviceSrq* srq = Find(host->device.srqs, resolved.queue().srqn());
        coverage_.stale_addresses += srq && srq->incarnation != resolved.queue().incarnation();
      }
    }
    for (const Host& host : world_.hosts) {
      coverage_.evictions += host.evictions;
      for (const auto& [qpn, qp] : host.device.qps) {
        coverage_.adopted_connections += qp.adopted && qp.send_qpn != 0;
      }
    }
  }

  World world_;
  Agenda& agenda_ = world_.agenda;
  Coverage& coverage_;
};

}  // namespace

void RunSchedule(uint64_t seed, Coverage& coverage, bool trace) {
  Schedule(seed, coverage, trace).Run();
}

}  // namespace xrcm::daemon::simulation

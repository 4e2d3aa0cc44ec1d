// A simulated client. It keeps the rules of client.proto, and uses all the freedom that they leave:
// it repeats requests, and keeps what it has resolved for ever. Its public members record what the
// daemon has promised it.
#ifndef DAEMON_SIMULATION_RANK_H_
#define DAEMON_SIMULATION_RANK_H_

#include <map>
#include <set>
#include <vector>

#include "daemon/simulation/host.h"

namespace xrcm::daemon::simulation {

class Rank;

// What only the simulation knows.
struct GroundTruth {
  std::map<uint64_t, const Rank*> owner_of_queue;
  std::set<DomainId> excused_domains;  // A fault hit these, so they may be lost.
  uint32_t last_send_qpn = 0;
};

struct SendSide {
  uint64_t generation = 0;
  uint32_t send_qpn = 0;
  std::optional<v1::Connected> established;
  bool excused = false;  // A fault hit it, so it may be lost.
};

// Pointers differ from run to run, so ordering by them would break the replay of a seed.
struct ByName {
  bool operator()(const Host* a, const Host* b) const { return a->name() < b->name(); }
};

struct Address {
  Host* host = nullptr;
  v1::Resolved resolved;
  uint64_t stream = 0;  // The rank's count of event streams when it asked.
};

class Rank {
 public:
  Rank(Agenda& agenda, GroundTruth& truth, Host& home, DomainKey domain_key, uint32_t pid);

  // Whether it is attached, and no fault has hit its domain, so the daemon's promises to it must
  // hold.
  bool entitled() const { return attached() && !truth_.excused_domains.contains(domain); }
  bool attached() const { return !ended && client_id_ != 0; }

  void Die();
  void Detach();
  void AddQueue();
  void WithdrawQueue();
  void Resolve(Host& target);
  void CheckQueue();
  void Connect(Host& target);
  void Disconnect(Host& target, bool evicted = false);
  void AwaitQp();
  void CreateQp();
  void RegisterQp(uint32_t qpn);
  void UnregisterQp();
  void DetachAs(const Caller& stranger);

  Host& host;
  const DomainKey key;
  DomainId domain{};
  bool ended = false;
  std::map<uint64_t, uint32_t> queues;  // SRQ numbers of published queues, by incarnation.
  std::vector<Address> addresses;
  std::map<Host*, SendSide, ByName> connections;
  std::map<uint32_t, uint64_t> registered;  // The device's serial numbers, by QP number.
  uint64_t streams = 0;
  std::set<uint64_t> heard_gone;  // Incarnations of queues.
  bool unsure_of_qps = false;     // A create failed, but a repeat of it may have worked.

 private:
  static constexpr uint32_t kTimeoutMs = 2000;
  static constexpr size_t kRanksPerNode = 3;

  template <typename Reply, typename Request>
  void CallDaemon(Request request, std::function<void(int, const Reply&)> done,
                  bool may_repeat = true);
  void Attach();
  void OnAttached(const v1::Attached& attached);
  void OnEvent(const v1::Event& event);
  void OnClientUnknown();
  void SendDisconnect(const v1::ConnectionId& id, bool evicted = false);
  void OnAskedToClose(Host& target);
  void Reserve(std::vector<uint32_t> refused);
  void Publish(uint64_t incarnation, uint32_t srqn);
  void Withdraw(uint64_t incarnation, uint32_t srqn);
  DeviceSrq* OwnSrq(uint32_t srqn);
  void DestroySrq(uint32_t srqn);
  void NoteRegistration(uint32_t qpn);

  Agenda& agenda_;
  GroundTruth& truth_;
  const Caller caller_;
  const uint64_t attach_request_id_;
  uint64_t client_id_ = 0;
  uint64_t last_generation_ = 0;
  bool dead_ = false;
  bool busy_with_qps_ = false;
  std::set<uint32_t> srqs_;
};

}  // namespace xrcm::daemon::simulation

#endif  // DAEMON_SIMULATION_RANK_H_

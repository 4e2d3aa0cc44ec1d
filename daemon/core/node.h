// All that one daemon knows, and the means by which the core's rules wait and act. It has no gRPC,
// lock, I/O or clock. The loop thread owns it, and drives it through events.h.
#ifndef DAEMON_CORE_NODE_H_
#define DAEMON_CORE_NODE_H_

#include <functional>
#include <map>
#include <variant>

#include "daemon/config/limits.h"
#include "daemon/core/effects.h"
#include "daemon/core/state.h"

namespace xrcm::daemon {

struct Settings {
  std::string node;
  std::map<std::string, std::string> peers;  // The other nodes, with their addresses.
  std::vector<std::string> rails;            // The first is the default.
  Timers timers;
  Limits limits;
  // For operators.
  uint32_t pid = 0;
  bool restartable = false;
  bool tls = false;
};

struct Ping {
  enum Step { kControl, kLocalQp, kRemoteQp, kFabric } step = kControl;
  Call call;
  std::string node;
  std::string rail;
  Time deadline{};
  Time step_started{};
  uint64_t sync = 0;
  v1::PingPeerReply reply;
  TimerId timeout{};
};

// This node's end of another node's ping.
struct ServedProbe {
  uint64_t probe = 0;
  TimerId expiry{};
};

class Node {
 public:
  // Users see many of the random numbers, and must not be able to guess each other's PSNs.
  Node(Settings initial, std::function<uint64_t()> random, Time start);

  // A random number that is never 0.
  uint64_t NewId();
  bool Knows(const std::string& node) const;

  void Emit(Effect effect) { batch.effects.push_back(std::move(effect)); }
  void Log(Severity level, const char* topic, std::string text);

  // Counts a call that will wait against its user's limit, until it is answered. Past the limit, it
  // fails the call.
  [[nodiscard]] bool HoldOrFail(const Call& call, size_t items = 0);
  template <typename Message>
  void Reply(CallId call, Message message) {
    Finish({call, {std::make_unique<Message>(std::move(message))}});
  }
  void Fail(CallId call, Error error) { Finish({call, std::move(error)}); }
  size_t held_calls() const { return held_.size(); }

  // Continuations capture ids, and look their objects up again.
  using JobDone = std::function<void(Node&, JobResult)>;
  void Run(const std::string& rail, DomainId domain, JobWork work, JobDone done);
  void Run(const Domain& domain, JobWork work, JobDone done);
  void JobFinished(JobId id, JobResult result);

  TimerId At(Time when, std::function<void(Node&)> action);
  // False if the timer has fired.
  bool Cancel(TimerId timer) { return timers_.erase(timer) != 0; }
  std::optional<Time> NextTimer() const;
  void FireDueTimers();

  // These give null for what has ended.
  Domain* FindDomain(DomainId id);
  Domain* FindDomain(const DomainKey& key);
  Domain* DomainOf(ClientId id);
  Qp* FindQp(QpRef ref);

  Settings settings;
  Time now;
  const Time started;
  uint64_t incarnation = 0;
  uint64_t starts = 0;
  bool draining = false;

  std::map<DomainId, Domain> domains;
  std::map<DomainKey, DomainId> domain_by_key;
  std::map<ClientId, DomainId> domain_by_client;
  std::map<CallId, ClientId> client_by_stream;
  // Calls for a receive QP that is being created, by client and request id.
  std::multimap<std::pair<ClientId, uint64_t>, CallId> creating;

  std::map<std::string, Link> links;
  std::map<StreamId, std::string> node_by_stream;
  uint64_t last_dialled_stream = 0;
  // Each watch is a node and its id for the watch.
  std::map<DomainKey, std::set<std::pair<std::string, uint64_t>>> watchers;
  // A node is its own peer too. What it tells itself is handled before the batch leaves.
  std::deque<std::variant<v1::PeerRequest, v1::PeerReply>> to_self;

  std::map<uint64_t, Ping> pings;
  std::map<std::pair<std::string, uint64_t>, ServedProbe> served_probes;

  // The rails at the last inspection, and who waits for the next.
  std::shared_ptr<const v1::ListDevicesReply> devices = std::make_shared<v1::ListDevicesReply>();
  std::vector<std::function<void(Node&)>> next_inspection;
  bool inspecting = false;

  Batch batch;

 private:
  struct Held {
    uint32_t uid;
    size_t weight;
  };
  void Finish(effect::Reply reply);

  std::function<uint64_t()> random_;
  uint64_t serial_ = 0;
  std::map<JobId, JobDone> jobs_;
  std::map<TimerId, std::function<void(Node&)>> timers_;
  std::map<CallId, Held> held_;
  std::map<uint32_t, size_t> held_by_user_;
};

// A pointer to the value under `key`, or null.
template <typename Map, typename Key>
auto* Find(Map& map, const Key& key) {
  auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_NODE_H_

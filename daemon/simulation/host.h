// One simulated node: a real daemon/core, with fakes for all that carries out its effects.
#ifndef DAEMON_SIMULATION_HOST_H_
#define DAEMON_SIMULATION_HOST_H_

#include <functional>
#include <map>
#include <set>

#include "daemon/core/node.h"
#include "daemon/simulation/agenda.h"
#include "daemon/simulation/device.h"

namespace xrcm::daemon::simulation {

class Network;

// The caller's end of one RPC. Its callbacks run in order, some time after the daemon has spoken.
struct Listener {
  // The reply is null after an error. A failure of the transport is EPIPE.
  std::function<void(int error, const google::protobuf::MessageLite* reply)> ended;
  std::function<void(const v1::Attached&)> attached;
  std::function<void(const v1::Event&)> notified;
};

class Host {
 public:
  Host(Agenda& agenda, Network& network, Settings settings)
      : agenda_(agenda), network_(network), settings_(std::move(settings)) {}

  void Start();
  // The daemon dies before, or at some point after, the commit of what it was doing.
  void Kill();
  // These two need the daemon to be down.
  void EmptyDescriptorStore();
  void DamageDatabase() { rows_.clear(); }
  // The device loses all that it had, and is back at once. A running daemon hears of it later.
  void ReloadDriver();

  // Gives the core an event, unless the daemon is down. More events may join the batch before it is
  // taken.
  void ReportEvent(const std::function<void(Node&)>& event);
  void FireTimers();

  // The request waits while the daemon is down.
  template <typename Request>
  void Send(const Caller& caller, Request request, Listener listener) {
    agenda_.Post(agenda_.NewLane(&down), [=, this] { DeliverCall(caller, request, listener); });
  }
  template <typename Request>
  void DeliverCall(const Caller& caller, const Request& request, Listener listener) {
    const CallId id{++last_call_};
    Trace("call", Raw(id), &request);
    calls_[id] = {std::make_shared<Listener>(std::move(listener)), agenda_.NewLane()};
    ReportEvent([&](Node& core) { PassToCore(core, Call{id, caller}, request); });
  }
  void BreakAnAttachStream();
  void ProcessDied(uint32_t pid);
  void Trace(const char* what, uint64_t id = 0,
             const google::protobuf::MessageLite* message = nullptr) const;

  const std::string& name() const { return settings_.node; }
  const Node* node() const { return node_.get(); }
  // A number for the current run of the daemon, or 0 while it is down.
  uint64_t life() const { return down ? 0 : starts_; }
  size_t rows() const { return rows_.size(); }
  size_t open_calls() const { return calls_.size(); }
  size_t watched_processes() const { return watched_.size(); }

  Device device;
  bool down = true;
  uint64_t evictions = 0;
  bool partitioned = false;

 private:
  struct OpenCall {
    std::shared_ptr<Listener> listener;
    LanePtr lane;
    bool streaming = false;
  };

  static void PassToCore(Node& core, const Call& call, const auto& request) {
    core.Handle(call, request);
  }
  static void PassToCore(Node& core, const Call& call, const v1::EvictPeerRequest& request) {
    core.commands().EvictPeer(call, request);
  }
  static void PassToCore(Node& core, const Call& call, const v1::DestroyDomainRequest& request) {
    core.commands().DestroyDomain(call, request);
  }

  void DrainBatch();
  void CommitRows(const std::vector<RowChange>& changes);
  void ApplyEffect(Effect& effect);
  void DeliverReply(effect::Reply& reply);
  void BreakCall(OpenCall& call);
  template <typename Work>
  void RunJob(DomainId domain, Job<Work> job);
  // Runs later, unless this run of the daemon is over by then.
  void RunLater(std::function<void()> task);
  void ReportExit(ClientId client);
  void ReportDeviceLost(DomainId id);

  Agenda& agenda_;
  Network& network_;
  const Settings settings_;
  std::unique_ptr<Node> node_;
  uint64_t starts_ = 0;
  uint64_t last_call_ = 0;
  std::map<RowKey, std::string> rows_;
  std::map<CallId, OpenCall> calls_;
  std::map<ClientId, uint32_t> watched_;
  std::set<uint32_t> dead_pids_;
};

}  // namespace xrcm::daemon::simulation

#endif  // DAEMON_SIMULATION_HOST_H_

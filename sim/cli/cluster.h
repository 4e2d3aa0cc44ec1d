// A running cluster: the fabric's broker, the control network and a daemon for each node, and the
// faults that can be done to them. The supervisor owns it and calls it from its loop.

#ifndef SIM_CLI_CLUSTER_H_
#define SIM_CLI_CLUSTER_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sim/cli/event_loop.h"
#include "sim/cli/layout.h"
#include "sim/cli/network.h"
#include "sim/cli/options.h"
#include "sim/cli/service.h"
#include "sim/softhca/control.h"

namespace sim {

class Cluster {
 public:
  struct Node {
    std::string name;
    std::optional<Port> metrics;
    std::unique_ptr<Service> daemon;  // Null with --no-daemons.
  };

  // Starts the fabric and writes the nodes' files.
  Cluster(EventLoop& loop, const ClusterDir& dir, const ClusterOptions& options);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;

  // `done` is called for each daemon that fails, or once when all are ready.
  void StartDaemons(const Done& done);
  void StopDaemons(const std::function<void()>& stopped);

  // Throws if the fault is refused. Otherwise `done` is called once it has taken effect.
  void Apply(const Fault& fault, const Done& done);

  // Kills the node's processes, those that were started from outside the cluster too.
  void KillProcessesOn(const Node& node);

  const ClusterDir& dir() const { return dir_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  int rails() const { return rails_; }
  const Network& network() const { return *network_; }
  softhca::NodeCounts Counts(const Node& node) { return fabric_->Counts(node.name); }

 private:
  void StartBroker(softhca::FabricSpec fabric);
  int IndexOf(const std::string& name) const;
  Service& DaemonOf(const Node& node) const;
  void StopDaemon(const Node& node, const Fault& fault, const std::function<void()>& then);
  void Reboot(const Node& node, const Done& done);

  EventLoop& loop_;
  const ClusterDir dir_;
  const int rails_;
  std::optional<softhca::Control> fabric_;
  std::optional<Network> network_;
  std::vector<Node> nodes_;
};

}  // namespace sim

#endif  // SIM_CLI_CLUSTER_H_

#include "sim/cli/cluster.h"

#include <fcntl.h>

#include <filesystem>
#include <stdexcept>

#include "sim/cli/node_config.h"

namespace sim {

Cluster::Cluster(EventLoop& loop, const ClusterDir& dir, const ClusterOptions& options)
    : loop_(loop), dir_(dir), rails_(options.fabric.rails) {
  const int count = static_cast<int>(options.fabric.nodes.size());
  const std::string device = Installed("lib/libsofthca.so");
  Check(access(device.c_str(), R_OK), device);
  std::filesystem::create_symlink(device, dir_.preload());
  // First, so that the broker inherits none of the sockets made below.
  StartBroker(options.fabric);
  network_.emplace(loop_, count, options.daemons && options.relays);

  if (options.daemons && !options.plaintext) IssueCertificates(dir_, options);
  if (!options.log_dir.empty()) std::filesystem::create_directories(options.log_dir);
  for (int index = 0; index < count; ++index) {
    Node& node = nodes_.emplace_back(Node{.name = NodeName(index)});
    std::filesystem::create_directory(dir_.node(node.name));
    if (!options.daemons) continue;
    node.metrics.emplace("127.0.0.1");
    WriteConfig(dir_, options, index, *network_, *node.metrics);
    const std::string log =
        options.log_dir.empty()
            ? dir_.node(node.name) + "/xrcmd.log"
            : (std::filesystem::absolute(options.log_dir) / (node.name + ".log")).string();
    node.daemon = std::make_unique<Service>(loop_, dir_, node.name, options.service, log);
  }
}

void Cluster::StartBroker(softhca::FabricSpec fabric) {
  for (int index = 0; index < std::ssize(fabric.nodes); ++index) {
    fabric.nodes[index].addresses = {NodeAddress(index)};
  }
  int ends[2];
  Check(pipe2(ends, O_CLOEXEC), "pipe");
  const Fd is_ready(ends[0]);
  Fd say_ready(ends[1]);
  const pid_t broker = Fork([&] {
    signal(SIGPIPE, SIG_IGN);
    softhca::RunBroker(fabric, dir_.fabric(),
                       [&] { Check(write(say_ready.get(), "", 1), "write"); });
    return 0;
  });
  say_ready.Close();
  char byte;
  if (read(is_ready.get(), &byte, 1) != 1) throw std::runtime_error("the fabric did not start");
  loop_.OnExit(broker, [](int wait_status) {
    throw std::runtime_error("the fabric's broker " + DescribeExit(wait_status));
  });
  fabric_.emplace(dir_.fabric());
}

void Cluster::StartDaemons(const Done& done) {
  auto pending = std::make_shared<size_t>(nodes_.size());
  const Done one_ready = [=](const std::string& error) {
    if (!error.empty() || --*pending == 0) done(error);
  };
  for (const Node& node : nodes_) node.daemon ? node.daemon->Start(one_ready) : one_ready("");
}

void Cluster::StopDaemons(const std::function<void()>& stopped) {
  auto pending = std::make_shared<size_t>(nodes_.size());
  const auto one_stopped = [=] {
    if (--*pending == 0) stopped();
  };
  for (const Node& node : nodes_) {
    node.daemon ? node.daemon->Stop(SIGTERM, one_stopped) : one_stopped();
  }
}

void Cluster::Apply(const Fault& fault, const Done& done) {
  const int index = IndexOf(fault.node);
  const Node& node = nodes_[index];
  const std::string& kind = fault.kind;
  if (!fault.environment.empty()) {
    for (int i = 0; i < fault.starts; ++i) DaemonOf(node).QueueEnvironment(fault.environment);
  }

  if (kind == "kill-daemon" || kind == "restart-daemon") {
    return StopDaemon(node, fault, [&node, done] { node.daemon->Start(done); });
  }
  if (kind == "stop-daemon") return StopDaemon(node, fault, [done] { done(""); });
  if (kind == "start-daemon") return DaemonOf(node).Start(done);
  if (kind == "reboot") return Reboot(node, done);

  if (kind == "partition") {
    network_->SetReach(index, fault.reset ? Network::Reach::kReset : Network::Reach::kBlackHole);
  } else if (kind == "heal") {
    network_->SetReach(index, Network::Reach::kOpen);
  } else if (kind == "break-streams") {
    network_->ResetStreams(index);
  } else if (kind == "port-down" || kind == "port-up") {
    fabric_->SetPort(node.name, fault.rail, kind == "port-up");
  } else if (kind == "fabric-cut" || kind == "fabric-heal") {
    fabric_->SetCut(node.name, fault.rail, kind == "fabric-cut");
  } else if (kind == "change-address") {
    fabric_->ChangeAddress(node.name, fault.rail);
  } else if (kind == "slow-destroy") {
    fabric_->SetDestroyTime(node.name, fault.rail, std::chrono::milliseconds(fault.milliseconds));
  } else if (kind == "corrupt") {
    fabric_->CorruptNext(node.name);
  } else if (kind == "lose-ack") {
    fabric_->LoseNextAck(node.name);
  } else if (kind == "lose-tail") {
    fabric_->LoseNextTail(node.name);
  } else if (kind == "remove-device" || kind == "add-device") {
    fabric_->SetPresent(node.name, fault.rail, kind == "add-device");
  } else if (kind == "refuse-modify" || kind == "accept-modify") {
    fabric_->RefuseModify(node.name, fault.rail, kind == "refuse-modify");
  } else if (kind == "refuse-parking" || kind == "accept-parking") {
    DaemonOf(node).RefuseDevices(kind == "refuse-parking");
  } else if (kind != "daemon-env") {
    throw std::runtime_error("the cluster knows no fault '" + kind + "'");
  }
  done("");
}

void Cluster::KillProcessesOn(const Node& node) {
  KillProcessesWith({std::string(softhca::kSocketVariable) + "=" + dir_.fabric(),
                     std::string(softhca::kNodeVariable) + "=" + node.name});
  // A process can hide its environment, but not from the device that it has open.
  KillProcesses(fabric_->Processes(node.name));
}

int Cluster::IndexOf(const std::string& name) const {
  for (int index = 0; index < std::ssize(nodes_); ++index) {
    if (nodes_[index].name == name) return index;
  }
  throw std::runtime_error("the cluster has no node '" + name + "'; its nodes are n0 to " +
                           nodes_.back().name);
}

Service& Cluster::DaemonOf(const Node& node) const {
  if (!node.daemon) throw std::runtime_error("the cluster was started with --no-daemons");
  return *node.daemon;
}

void Cluster::StopDaemon(const Node& node, const Fault& fault, const std::function<void()>& then) {
  Service& daemon = DaemonOf(node);
  daemon.Stop(fault.kill || fault.kind == "kill-daemon" ? SIGKILL : SIGTERM,
              [&daemon, fault, then] {
                if (fault.empty_store) daemon.EmptyStore();
                if (fault.close_sockets) daemon.CloseSockets();
                then();
              });
}

void Cluster::Reboot(const Node& node, const Done& done) {
  const auto power_cycle = [this, &node, done] {
    KillProcessesOn(node);
    fabric_->Reboot(node.name);
    if (!node.daemon) return done("");
    node.daemon->EmptyStore();
    node.daemon->EmptyRuntimeDirectory();
    node.daemon->Start(done);
  };
  // The daemon dies first, so that it cannot tell its peers about the others.
  node.daemon ? node.daemon->Stop(SIGKILL, power_cycle) : power_cycle();
}

}  // namespace sim

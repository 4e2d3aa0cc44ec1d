// What the command line can ask of a cluster. Plain values.

#ifndef SIM_CLI_OPTIONS_H_
#define SIM_CLI_OPTIONS_H_

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "sim/softhca/control.h"

namespace sim {

// Each ordered pair of nodes has a relay, which costs up to three descriptors.
inline constexpr int kMaxRelayedNodes = 64;

// What a unit file would say.
struct ServiceOptions {
  std::string program;                   // Empty: the xrcmd beside xrcm-sim.
  std::vector<std::string> environment;  // NAME=VALUE.
  std::optional<uid_t> uid;
  int store_size = 4096;
  bool socket_activation = true;
  std::chrono::milliseconds restart_delay{0};
  std::chrono::milliseconds watchdog{0};  // Zero is off.
};

struct ClusterOptions {
  softhca::FabricSpec fabric;
  bool daemons = true;
  bool plaintext = false;
  bool relays = true;
  // For each node, the TOML files to merge into its configuration, in order.
  std::vector<std::vector<std::string>> extra_config;
  std::string log_dir;  // Empty: the logs go when the cluster does.
  ServiceOptions service;
};

struct Fault {
  std::string kind;
  std::string node;
  int rail = softhca::kAllRails;
  int milliseconds = 10;
  bool reset = false;
  bool kill = false;
  bool empty_store = false;
  bool close_sockets = false;
  // NAME=VALUE entries for the daemon's next `starts` starts.
  std::vector<std::string> environment;
  int starts = 1;
};

struct Job {
  int nodes = 0;  // Zero: all of the cluster's.
  int ranks_per_node = 1;
  std::string domain;  // Empty: a fresh name.
  bool kill_on_failure = false;
  std::string provider;  // For mpirun: xrcm, rxm or rxm-xrc. Empty: as the environment says.
  std::vector<std::string> command;
};

}  // namespace sim

#endif  // SIM_CLI_OPTIONS_H_

// The daemon's configuration: one TOML file, the same on every node, read into plain values with
// defaults filled in and `{node}` expanded. Any thread may call these functions.
#ifndef DAEMON_CONFIG_CONFIG_H_
#define DAEMON_CONFIG_CONFIG_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/config/address.h"
#include "daemon/config/limits.h"
#include "verbs_core/rail_spec.h"
#include "xrcm/result.h"

namespace xrcm::daemon {

inline constexpr char kDefaultConfigPath[] = "/etc/xrcm/xrcmd.toml";
inline constexpr uint16_t kDefaultPeerPort = 7473;
inline constexpr uint16_t kDefaultMetricsPort = 9473;

struct NodeConfig {
  std::string name;  // As peers.nodes spells it. Other daemons and the stored rows have that.
  std::string runtime_dir = "/run/xrcm";

  friend bool operator==(const NodeConfig&, const NodeConfig&) = default;
};

struct PeersConfig {
  std::vector<std::string> ListNames() const;
  std::vector<std::string> ListHostnames() const;

  // Every node of the cluster, with the address to dial. Empty: one node, and no TCP port.
  std::map<std::string, Address, std::less<>> nodes;
  std::string node_list;  // The same nodes, as the one hostlist that the file's lists make.
  std::map<std::string, std::string, std::less<>> hostnames;  // By node; for all of them or none.
  Address listen = {"::", kDefaultPeerPort};
  bool plaintext = false;

  friend bool operator==(const PeersConfig&, const PeersConfig&) = default;
};

// Paths of PEM files, which the configuration does not read.
struct TlsConfig {
  std::string ca;
  std::string cert;
  std::string key;

  friend bool operator==(const TlsConfig&, const TlsConfig&) = default;
};

struct MetricsConfig {
  std::optional<Address> listen = Address{"127.0.0.1", kDefaultMetricsPort};  // nullopt is off.
};

enum class LogLevel { kDebug, kInfo, kWarning, kError };

struct LogConfig {
  LogLevel level = LogLevel::kInfo;
};

struct Config {
  std::string path;  // The file that it came from; empty if there was none.
  NodeConfig node;
  PeersConfig peers;
  // With `{node}` as the node's name, and then as each other name of this host. Never empty.
  std::vector<TlsConfig> tls;
  std::vector<verbs::RailSpec> rails;  // Never empty. The first is the default.
  Timers timers;
  Limits limits;
  MetricsConfig metrics;
  LogConfig log;
};

// Reads `path`, or else the default file, whose absence means the defaults. The error has a
// printable line for each mistake: "FILE:LINE: KEY: what is wrong".
Result<Config> LoadConfig(const std::optional<std::string>& path);

// What LoadConfig does with the file's contents. Relative paths start at `path`'s directory.
Result<Config> ParseConfig(std::string_view text, const std::string& path,
                           std::string_view host_name);

// Fails if peers.nodes is set and lacks this node. A daemon must not run with such a file.
// LoadConfig leaves this check to its caller, because an operator may validate the file on a host
// outside the cluster.
Status CheckMembership(const Config& config);

// These fail if this host cannot listen where the file says. They may wait for DNS.
Status CheckPeerListener(const Config& config);
Status CheckMetricsListener(const Config& config);

}  // namespace xrcm::daemon

#endif  // DAEMON_CONFIG_CONFIG_H_

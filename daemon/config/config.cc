#include "daemon/config/config.h"

#include <absl/strings/ascii.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>

#include "base/escape.h"
#include "base/hostlist.h"
#include "base/node_names.h"
#include "base/try.h"
#include "daemon/config/listen_address.h"
#include "daemon/config/peers.h"
#include "daemon/config/table_reader.h"
#include "proto/constants.h"
#include "verbs_core/address.h"

namespace xrcm::daemon {
namespace {

// Room for an address line for each node of the longest hostlist.
constexpr size_t kMaxFileBytes = 8 << 20;
constexpr size_t kMaxRails = 64;
constexpr size_t kMaxLabel = 63;  // IBV_SYSFS_NAME_MAX, less its terminator.
constexpr int64_t kDayMs = 86'400'000;

Error Invalid(std::string message) { return {EINVAL, std::move(message)}; }

template <typename T>
void ReadInteger(TableReader& table, std::string_view key, int64_t least, int64_t most, T& value) {
  if (const auto read = table.Integer(key, least, most)) value = T(*read);
}

// A relative path starts at the configuration file's directory, since whoever writes the file does
// not know the service's working directory.
Result<std::string> ResolvePath(const std::string& path, const Config& config) {
  if (path.empty() || Printable(path) != path) return Invalid(Quote(path) + " is not a path");
  if (path.find_first_of("{}") != path.npos) {
    return Invalid(Quote(path) +
                   " has braces; only {node} is replaced, and only in hosts and [tls]");
  }
  return (std::filesystem::path(config.path).parent_path() / path).lexically_normal().native();
}

void ReadNode(TableReader& table, std::string_view host_name, Config& config) {
  bool named = false;
  table.String("name", [&](const std::string& name) -> Status {
    named = true;
    XRCM_RETURN_IF_ERROR(CheckNodeName(name));
    config.node.name = name;
    return {};
  });
  if (const Status checked = CheckNodeName(host_name.substr(0, host_name.find('.')));
      !named && !checked.ok()) {
    table.Complain("name", "must be set, since the host's name " + checked.error().message);
  }
  table.String("runtime_dir", [&](const std::string& path) -> Status {
    XRCM_ASSIGN_OR_RETURN(config.node.runtime_dir, ResolvePath(path, config));
    constexpr size_t kLongest =
        sizeof(sockaddr_un::sun_path) - sizeof(protocol::kHandoverSocketName) - 1;
    if (config.node.runtime_dir.size() <= kLongest) return {};
    return Invalid("longer than the " + std::to_string(kLongest) +
                   " bytes that leave room for a socket's name");
  });
}

// The names under which this node's certificate may have been issued, its own name first.
std::vector<std::string> FileNamesOfNode(const Config& config, std::string_view host_name) {
  std::vector<std::string> full = {config.node.name};
  if (const auto host = config.peers.hostnames.find(config.node.name);
      host != config.peers.hostnames.end()) {
    full.push_back(host->second);
  }
  const std::string short_host(host_name.substr(0, host_name.find('.')));
  if (CheckNodeName(host_name).ok() && NodeNames(full).Find(short_host)) {
    full.emplace_back(host_name);
  }
  std::vector<std::string> names;
  for (const std::string& name : full) {
    for (const std::string& each : {name, name.substr(0, name.find('.'))}) {
      if (std::ranges::count(names, each) == 0) names.push_back(each);
    }
  }
  return names;
}

void ReadTls(TableReader& table, std::string_view host_name, Config& config) {
  const std::vector<std::string> names = FileNamesOfNode(config, host_name);
  config.tls.resize(names.size());
  const auto read = [&](std::string_view key, const char* fallback, std::string TlsConfig::* path) {
    const auto expand = [&](const std::string& text) -> Status {
      for (size_t i = 0; i < names.size(); ++i) {
        XRCM_ASSIGN_OR_RETURN(config.tls[i].*path, ResolvePath(ForNode(text, names[i]), config));
      }
      return {};
    };
    std::ignore = expand(fallback);  // It fails only for a bad node.name, which is reported.
    table.String(key, expand);
  };
  read("ca", "/etc/xrcm/tls/ca.crt", &TlsConfig::ca);
  read("cert", "/etc/xrcm/tls/{node}.crt", &TlsConfig::cert);
  read("key", "/etc/xrcm/tls/{node}.key", &TlsConfig::key);
}

// The names of rails and devices appear unquoted in logs and metrics, so their characters are
// restricted.
Status CheckLabel(const std::string& label) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  };
  if (!label.empty() && label.size() <= kMaxLabel && std::ranges::all_of(label, allowed)) return {};
  return Invalid(Quote(label) + " is not 1 to " + std::to_string(kMaxLabel) +
                 " letters, digits, '-', '_' and '.'");
}

void ReadRail(TableReader& table, std::vector<verbs::RailSpec>& rails) {
  verbs::RailSpec rail;
  table.String("name", [&](const std::string& name) { return CheckLabel(rail.name = name); });
  table.String("device", [&](const std::string& device) -> Status {
    rail.device = device;
    if (device.find_first_of(":/") != device.npos) {
      return Invalid(Quote(device) + " is not a device's name; its port goes in the key `port`");
    }
    return device.empty() ? Status() : CheckLabel(device);
  });
  ReadInteger(table, "port", 1, UINT8_MAX, rail.port);
  table.String("gid_subnet", [&](const std::string& subnet) -> Status {
    if (!subnet.empty()) XRCM_RETURN_IF_ERROR(verbs::ParseSubnet(subnet));
    rail.gid_subnet = subnet;
    return {};
  });
  ReadInteger(table, "sl", 0, 15, rail.sl);
  ReadInteger(table, "traffic_class", 0, UINT8_MAX, rail.traffic_class);
  ReadInteger(table, "pkey", 1, UINT16_MAX, rail.pkey);
  if (rail.pkey == 0x8000) table.Complain("pkey", "0x8000 is the membership bit of no partition");
  table.Boolean("resolve_routes", rail.resolve_routes);

  if (rails.size() == kMaxRails) {
    table.Complain("name", "there can be at most " + std::to_string(kMaxRails) + " rails");
  } else if (std::ranges::count(rails, rail.name, &verbs::RailSpec::name) != 0) {
    table.Complain("name", "an earlier rail is called " + Quote(rail.name) + " too");
  } else {
    rails.push_back(std::move(rail));
  }
}

void ReadTimers(TableReader& table, Timers& timers) {
  ReadInteger(table, "ack_timeout", 0, 31, timers.qp.ack_timeout);
  ReadInteger(table, "retry_count", 0, 7, timers.qp.retry_count);
  ReadInteger(table, "rnr_retry", 0, 7, timers.qp.rnr_retry);
  ReadInteger(table, "min_rnr_timer", 0, 31, timers.qp.min_rnr_timer);
  ReadInteger(table, "max_wait_ms", 1, kDayMs, timers.max_wait);
  ReadInteger(table, "rotation_ms", 1, kDayMs, timers.rotation);
  ReadInteger(table, "poll_ms", 1, kDayMs, timers.poll);
  ReadInteger(table, "reconnect_ms", 1, kDayMs, timers.reconnect);
}

void ReadLimits(TableReader& table, Limits& limits) {
  ReadInteger(table, "clients_per_user", 1, INT32_MAX, limits.clients_per_user);
  ReadInteger(table, "domains_per_user", 1, INT32_MAX, limits.domains_per_user);
  ReadInteger(table, "queues_per_domain", 1, INT32_MAX, limits.queues_per_domain);
  ReadInteger(table, "qps_per_domain", 1, INT32_MAX, limits.qps_per_domain);
  ReadInteger(table, "qps_per_user", 1, INT32_MAX, limits.qps_per_user);
  ReadInteger(table, "waits_per_user", 1, INT32_MAX, limits.waits_per_user);
  ReadInteger(table, "events_per_client", 1, INT32_MAX, limits.events_per_client);
  ReadInteger(table, "quarantine_per_domain", 1, INT32_MAX, limits.quarantine_per_domain);
  ReadInteger(table, "sockets_per_user", 1, INT32_MAX, limits.sockets_per_user);
  ReadInteger(table, "buffer_bytes_per_user", 1, INT32_MAX, limits.buffer_bytes_per_user);
}

void ReadMetrics(TableReader& table, Config& config) {
  table.String("listen", [&](const std::string& text) -> Status {
    config.metrics.listen.reset();
    if (text.empty()) return {};
    XRCM_ASSIGN_OR_RETURN(config.metrics.listen,
                          ParseAddress(ForNode(text, config.node.name), kDefaultMetricsPort));
    return {};
  });
}

void ReadLog(TableReader& table, LogConfig& log) {
  table.String("level", [&](const std::string& name) -> Status {
    using enum LogLevel;
    const std::map<std::string, LogLevel> levels = {
        {"debug", kDebug}, {"info", kInfo}, {"warning", kWarning}, {"error", kError}};
    const auto level = levels.find(name);
    if (level == levels.end()) {
      return Invalid(R"(expected "debug", "info", "warning" or "error", found )" + Quote(name));
    }
    log.level = level->second;
    return {};
  });
}

Result<std::string> ReadFile(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
  std::string text;
  while (file && std::ferror(file.get()) == 0) {
    if (std::feof(file.get()) != 0) return text;
    char block[4096];
    text.append(block, std::fread(block, 1, sizeof(block), file.get()));
    if (text.size() > kMaxFileBytes) return Error{EFBIG, Printable(path) + ": larger than 8 MiB"};
  }
  const int code = errno;
  return Error{code, Printable(path) + ": " + std::strerror(code)};
}

}  // namespace

Result<Config> ParseConfig(std::string_view text, const std::string& path,
                           std::string_view host_name) {
  Config config;
  config.path = path;
  XRCM_RETURN_IF_ERROR(TableReader::Read(text, path, [&](TableReader& top) {
    // [node] and [peers] decide the node's name, to which the other tables can refer.
    top.Table("node", [&](TableReader& table) { ReadNode(table, host_name, config); });
    top.Table("peers", [&](TableReader& table) { ReadPeers(table, host_name, config); });
    top.Table("tls", [&](TableReader& table) { ReadTls(table, host_name, config); });
    top.Tables("rail", [&](TableReader& table) { ReadRail(table, config.rails); });
    top.Table("timers", [&](TableReader& table) { ReadTimers(table, config.timers); });
    top.Table("limits", [&](TableReader& table) { ReadLimits(table, config.limits); });
    top.Table("metrics", [&](TableReader& table) { ReadMetrics(table, config); });
    top.Table("log", [&](TableReader& table) { ReadLog(table, config.log); });
  }));
  if (config.rails.empty()) config.rails.emplace_back();
  return config;
}

Result<Config> LoadConfig(const std::optional<std::string>& path) {
  char host_name[HOST_NAME_MAX + 1] = {};
  gethostname(host_name, sizeof(host_name));  // If it fails, the empty name is reported later.
  const std::string file = path.value_or(kDefaultConfigPath);
  const Result<std::string> text = ReadFile(file);
  if (!path && text.code() == ENOENT) {
    XRCM_ASSIGN_OR_RETURN(Config defaults, ParseConfig("", file, host_name));
    defaults.path.clear();
    return defaults;
  }
  if (!text.ok()) return text.error();
  return ParseConfig(*text, file, host_name);
}

Status CheckMembership(const Config& config) {
  if (config.peers.nodes.empty() || config.peers.nodes.contains(config.node.name)) return {};
  return Invalid(Printable(config.path) + ": peers.nodes: lacks this node, " + config.node.name +
                 "; add it there, or give the nodes' host names in peers.hostnames");
}

Status CheckPeerListener(const Config& config) {
  const Address& peers = config.peers.listen;
  const Result<std::vector<std::string>> for_peers = FindLocalAddresses(peers.host);
  if (!for_peers.ok()) {
    return Invalid(Printable(config.path) + ": peers.listen: " + for_peers.error().message);
  }
  const std::optional<Address>& metrics = config.metrics.listen;
  if (!metrics || metrics->port != peers.port || config.peers.nodes.empty()) return {};
  const Result<std::vector<std::string>> for_metrics = FindLocalAddresses(metrics->host);
  const bool overlap = IsWildcard(peers.host) || IsWildcard(metrics->host) ||
                       (for_metrics.ok() && !for_metrics->empty() &&
                        std::ranges::count(*for_peers, for_metrics->front()));
  if (!overlap) return {};
  return Invalid(Printable(config.path) + ": metrics.listen: port " + std::to_string(peers.port) +
                 " is also the port for peers");
}

Status CheckMetricsListener(const Config& config) {
  if (!config.metrics.listen) return {};
  const Result<std::vector<std::string>> found = FindLocalAddresses(config.metrics.listen->host);
  if (found.ok()) return {};
  return Invalid(Printable(config.path) + ": metrics.listen: " + found.error().message);
}

}  // namespace xrcm::daemon

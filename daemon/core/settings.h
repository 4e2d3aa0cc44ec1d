// The part of the configuration that the core needs. Plain values.
#ifndef DAEMON_CORE_SETTINGS_H_
#define DAEMON_CORE_SETTINGS_H_

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "daemon/config/limits.h"

namespace xrcm::daemon {

struct Settings {
  // Whether this is the node's own name or that of a configured peer.
  bool HasNode(const std::string& name) const { return name == node || peers.contains(name); }
  bool HasRail(const std::string& name) const { return std::ranges::count(rails, name) != 0; }

  std::string node;
  std::map<std::string, std::string> peers;  // The other nodes, with their addresses.
  std::string node_list;                     // peers.nodes as written, for clients.
  std::vector<std::string> rails;            // The first is the default.
  Timers timers;
  Limits limits;
  // These are only reported to operators.
  uint32_t pid = 0;
  bool restartable = false;
  bool tls = false;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_SETTINGS_H_

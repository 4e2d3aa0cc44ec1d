// Reads the [peers] table, and finds this host among its nodes. Private to this package.
#ifndef DAEMON_CONFIG_PEERS_H_
#define DAEMON_CONFIG_PEERS_H_

#include <string>
#include <string_view>

#include "daemon/config/config.h"
#include "daemon/config/table_reader.h"

namespace xrcm::daemon {

// The pattern, with the node's name in place of "{node}".
std::string ForNode(const std::string& pattern, const std::string& node);

// `config.node.name` is node.name or empty. Afterwards it is this node's name as peers.nodes
// spells it, or unchanged if that lacks this node, or else the short host name.
void ReadPeers(TableReader& table, std::string_view host_name, Config& config);

}  // namespace xrcm::daemon

#endif  // DAEMON_CONFIG_PEERS_H_

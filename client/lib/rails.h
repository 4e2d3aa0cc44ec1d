// What the daemon says of its node, and which rails an option or XRCM_RAIL selects. Any thread may
// call these, and each may wait for the daemon.
#ifndef CLIENT_LIB_RAILS_H_
#define CLIENT_LIB_RAILS_H_

#include <string>
#include <vector>

#include "xrcm/result.h"
#include "xrcm/xrcm.h"

namespace xrcm::client {

// As xrcm_query_node.
Result<xrcm_node_info> QueryNode(const xrcm_options& options);

// As xrcm_list_rails.
Result<std::vector<xrcm_rail>> ListRails(const xrcm_options& options);

// The rail on which to open a domain. Empty for the daemon's first.
Result<std::string> ChooseRail(const xrcm_options& options);

}  // namespace xrcm::client

#endif  // CLIENT_LIB_RAILS_H_

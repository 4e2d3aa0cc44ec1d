// Writes what a node's daemon reads: its configuration and its certificate.

#ifndef SIM_CLI_NODE_CONFIG_H_
#define SIM_CLI_NODE_CONFIG_H_

#include "sim/cli/layout.h"
#include "sim/cli/network.h"
#include "sim/cli/options.h"

namespace sim {

void WriteConfig(const ClusterDir& dir, const ClusterOptions& options, int node,
                 const Network& network, const Port& metrics);

// Runs `xrcctl cert`, as an admin would.
void IssueCertificates(const ClusterDir& dir, const ClusterOptions& options);

}  // namespace sim

#endif  // SIM_CLI_NODE_CONFIG_H_

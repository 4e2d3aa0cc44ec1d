// Finds the device, port, partition and GID that a rail stands for. Any thread. These calls query
// the device, and none of them waits for the network.
#ifndef VERBS_CORE_PORT_H_
#define VERBS_CORE_PORT_H_

#include <cstdint>
#include <vector>

#include "verbs_core/context.h"
#include "verbs_core/path.h"
#include "verbs_core/rail_spec.h"
#include "xrcm/result.h"

namespace xrcm::verbs {

enum class Transport { kXrc, kRc };

// The first active port that fits the rail. Otherwise the error of the port that came closest,
// with its remedy: ENODEV (no such device or port), ENOSYS (no XRC), ENETDOWN (port not active) or
// EADDRNOTAVAIL (no such GID or pkey).
Result<Port> ChoosePort(const RailSpec& rail, Transport transport = Transport::kXrc);

// The facts of one port as they are now, for use after an event. A port that is not active is no
// error, but has no GID or pkey chosen.
Result<Port> ReadPort(const Context& context, uint8_t number, const RailSpec& rail);

// ENETDOWN, with the remedy, unless the port is active.
Status CheckActive(const Port& port);

// Every port of the node that can be opened, with a default rail's GID where it has one.
Result<std::vector<Port>> ListPorts();

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_PORT_H_

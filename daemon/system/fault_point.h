// Named places at which a test can have the daemon die. Arm before starting any thread.
#ifndef DAEMON_SYSTEM_FAULT_POINT_H_
#define DAEMON_SYSTEM_FAULT_POINT_H_

#include <string>
#include <string_view>
#include <vector>

#include "xrcm/result.h"

namespace xrcm::daemon {

std::vector<std::string> ListFaultPoints();

// Takes "name" or "name:n", for the nth time that the point is passed.
Status ArmFaultPoint(const std::string& setting);
bool FaultPointArmed();

void FaultPoint(std::string_view name);

}  // namespace xrcm::daemon

#endif  // DAEMON_SYSTEM_FAULT_POINT_H_

// The checks of `xrcctl node check`. Any thread.
#ifndef DAEMON_SERVICES_HEALTH_H_
#define DAEMON_SERVICES_HEALTH_H_

#include <optional>
#include <string>

#include "daemon/services/certificate.h"
#include "xrcm/v1/admin.pb.h"

namespace xrcm::daemon {

// `certificate` is the one in use, if there is any.
v1::CheckNodeReply CheckHealth(const std::string& node, const v1::ListDevicesReply& devices,
                               const std::optional<Certificate>& certificate);

v1::CheckNodeReply WithListenerCheck(v1::CheckNodeReply reply, const Result<std::string>& trial);

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_HEALTH_H_

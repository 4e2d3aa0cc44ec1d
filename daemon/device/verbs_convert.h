// Converts the values of verbs_core to their Protobuf messages, and back. Any thread.
#ifndef DAEMON_DEVICE_VERBS_CONVERT_H_
#define DAEMON_DEVICE_VERBS_CONVERT_H_

#include <infiniband/verbs.h>

#include <string>

#include "verbs_core/path.h"
#include "xrcm/result.h"
#include "xrcm/v1/types.pb.h"

namespace xrcm::daemon {

v1::PortAddress ToProto(const verbs::PortAddress& address);
v1::Port ToProto(const std::string& rail, const verbs::Port& port);
v1::Path ToProto(const verbs::Path& path, const std::string& description);
v1::QpAttributes ToProto(const ibv_qp_attr& attributes);

// EINVAL, naming the field, for a value that does not fit.
Result<verbs::PortAddress> FromProto(const v1::PortAddress& address);
Result<ibv_qp_attr> FromProto(const v1::QpAttributes& attributes);

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_VERBS_CONVERT_H_

// Converts the core's values to their Protobuf messages, and back. Any thread.
#ifndef DAEMON_CORE_PROTO_CONVERT_H_
#define DAEMON_CORE_PROTO_CONVERT_H_

#include "daemon/core/types.h"
#include "xrcm/result.h"
#include "xrcm/v1/types.pb.h"

namespace xrcm::daemon {

v1::Error ToProto(const Error& error);
v1::DomainKey ToProto(const DomainKey& key);
v1::QueueKey ToProto(QueueKey key);
// The error comes from another daemon, so its text is cut short and made safe to print.
Error FromProto(const v1::Error& error);
DomainKey FromProto(const v1::DomainKey& key);
QueueKey FromProto(const v1::QueueKey& key);

// Converts the errors of one reply's items. Once their texts add up to 1 MiB, later items get a
// short stand-in, so that the reply stays within gRPC's limit of 4 MiB.
class ItemErrors {
 public:
  v1::Error Convert(const Error& error);

 private:
  size_t bytes_ = 0;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_PROTO_CONVERT_H_

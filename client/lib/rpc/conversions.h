// Converts protobuf-c's messages to and from plain values. Any thread.
#ifndef CLIENT_LIB_RPC_CONVERSIONS_H_
#define CLIENT_LIB_RPC_CONVERSIONS_H_

#include "client/lib/rpc/messages.h"
#include "client/lib/rpc/wire.h"

namespace xrcm::client::pb {

// The messages point into their arguments.
wire::ConnectionId From(const ConnectionId& id);
wire::Destination From(const QueueName& name, wire::Parts& parts);
wire::JobLabels From(const Launch& launch);
wire::Patience From(const Timeouts& timeouts);
wire::QpAttributes From(const ibv_qp_attr& attr, wire::Parts& parts);

Error To(const wire::Error& error);
ConnectionId To(const wire::ConnectionId& id);
LocalPort To(const wire::Port& port);
Attached To(const wire::Attached& attached);
ibv_qp_attr To(const wire::QpAttributes& attributes);
Result<ResolvedQueue> To(const wire::Resolved& resolved);
Result<Grant> To(const wire::Connected& connected);

}  // namespace xrcm::client::pb

#endif  // CLIENT_LIB_RPC_CONVERSIONS_H_

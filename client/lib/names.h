// The names that callers give, and the one that the launcher gives. Any thread.
#ifndef CLIENT_LIB_NAMES_H_
#define CLIENT_LIB_NAMES_H_

#include <string>
#include <string_view>

#include "client/lib/rpc/messages.h"
#include "xrcm/result.h"

namespace xrcm::client {

// Empty if it is not set.
std::string Environment(const char* variable);
// The option, unless it is null or empty.
std::string OptionOrVariable(const char* option, const char* variable);
// The daemon's socket: the option, else $XRCM_SOCKET, else the default.
std::string SocketPath(const char* option);
// ENOENT outside a launch.
Result<std::string> DefaultDomainName();
// EINVAL unless the protocol can carry it. `kind` is "domain", "node" or "rail".
Status CheckName(const char* kind, std::string_view name);
// For messages: rank 42 on "n7".
std::string Describe(const std::string& node, QueueKey key);

}  // namespace xrcm::client

#endif  // CLIENT_LIB_NAMES_H_

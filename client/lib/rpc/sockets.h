// The daemon's two Unix sockets. Any thread.
#ifndef CLIENT_LIB_RPC_SOCKETS_H_
#define CLIENT_LIB_RPC_SOCKETS_H_

#include <cstdint>
#include <string>

#include "base/fd.h"
#include "client/lib/host/clock.h"
#include "xrcm/result.h"

namespace xrcm::client {

// A connected socket that does not block. ECONNREFUSED if no daemon is there, EAGAIN if it has too
// many callers waiting.
Result<Fd> Dial(const std::string& path, int type);

// The file of the client's domain, from the socket beside `daemon_socket`. It waits while the
// daemon restarts.
Result<Fd> FetchDomainFile(const std::string& daemon_socket, uint64_t client_id, Deadline deadline);

}  // namespace xrcm::client

#endif  // CLIENT_LIB_RPC_SOCKETS_H_

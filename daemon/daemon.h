// Joins the core to the world: feeds it events, commits its rows, and carries out its effects. The
// thread that calls Serve becomes the loop thread.
#ifndef DAEMON_DAEMON_H_
#define DAEMON_DAEMON_H_

#include <optional>
#include <string>

#include "daemon/config/config.h"

namespace xrcm::daemon {

// Runs the daemon until SIGTERM or a fatal error, and exits without destroying anything on the
// device. `config_path` is read again at SIGHUP. The process must have one thread so far.
[[noreturn]] void Serve(const std::optional<std::string>& config_path, Config config);

}  // namespace xrcm::daemon

#endif  // DAEMON_DAEMON_H_

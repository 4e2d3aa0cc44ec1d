// What the daemon does before it has a loop: claim its directory and read its tables.
#ifndef DAEMON_STARTUP_H_
#define DAEMON_STARTUP_H_

#include <memory>
#include <optional>

#include "base/fd.h"
#include "daemon/config/config.h"
#include "daemon/core/node.h"
#include "daemon/services/certificate.h"
#include "daemon/store/database.h"

namespace xrcm::daemon {

Settings SettingsOf(const Config& config);

// Empty if the configuration needs none.
Result<std::optional<Certificate>> CertificateFor(const Config& config);

struct StoredState {
  Fd lock;  // Keeps a second daemon out of the runtime directory.
  Database database;
  std::unique_ptr<Node> node;  // Loaded, and yet to be resumed.
};

// A damaged database is set aside, and the node starts empty.
Result<StoredState> OpenState(const Config& config);

// Logs the damage, and moves the file to PATH.damaged.
Status SetDatabaseAside(const std::string& path, const Error& damage);

}  // namespace xrcm::daemon

#endif  // DAEMON_STARTUP_H_

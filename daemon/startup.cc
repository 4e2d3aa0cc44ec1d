#include "daemon/startup.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cstdlib>

#include "base/error.h"
#include "base/escape.h"
#include "base/try.h"
#include "daemon/system/log.h"
#include "daemon/system/process.h"
#include "daemon/system/systemd.h"

namespace xrcm::daemon {
namespace {

// Every client is sent the list, each time that it attaches.
constexpr size_t kMaxNodeListBytes = 64 << 10;

Status MakeDirectory(const std::string& path, mode_t mode) {
  // chmod, since the umask must not decide who can reach the sockets.
  if (mkdir(path.c_str(), mode) == 0 ? chmod(path.c_str(), mode) == 0 : errno == EEXIST) return {};
  return SystemError(errno, "create " + path, "Check node.runtime_dir");
}

Result<Fd> LockDirectory(const std::string& path) {
  Fd lock(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (lock && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno == EWOULDBLOCK) return Error{EBUSY, "another xrcmd is using " + path};
  return SystemError(errno, "open " + path, "Run xrcmd as the user that owns it");
}

uint64_t Unguessable() {
  uint64_t number = 0;
  arc4random_buf(&number, sizeof(number));
  return number;
}

Result<StoredState> ReadState(const Config& config, const std::string& path) {
  auto node = std::make_unique<Node>(SettingsOf(config), Unguessable, SinceBoot());
  XRCM_ASSIGN_OR_RETURN(Database database, Database::Open(path));
  XRCM_ASSIGN_OR_RETURN(const std::vector<Row> rows, database.ReadAll());
  XRCM_RETURN_IF_ERROR(node->recovery().LoadRows(rows));
  return StoredState{{}, std::move(database), std::move(node)};
}

}  // namespace

Settings SettingsOf(const Config& config) {
  Settings settings{.node = config.node.name,
                    .timers = config.timers,
                    .limits = config.limits,
                    .pid = static_cast<uint32_t>(getpid()),
                    .restartable = StoreKeepsDomains(),
                    .tls = !config.peers.plaintext};
  if (config.peers.node_list.size() <= kMaxNodeListBytes) {
    settings.node_list = config.peers.nodes.empty() ? config.node.name : config.peers.node_list;
  }
  for (const auto& [peer, address] : config.peers.nodes) {
    if (peer != settings.node) settings.peers[peer] = address.ToString();
  }
  for (const verbs::RailSpec& rail : config.rails) settings.rails.push_back(rail.name);
  return settings;
}

Result<std::optional<Certificate>> CertificateFor(const Config& config) {
  if (config.peers.nodes.empty() || config.peers.plaintext) return std::optional<Certificate>();
  XRCM_ASSIGN_OR_RETURN(Certificate certificate, LoadCertificate(config));
  return std::optional(std::move(certificate));
}

Status SetDatabaseAside(const std::string& path, const Error& damage) {
  Log(Severity::kError, nullptr,
      "the database is damaged (" + Printable(damage.message) +
          "), so every domain on this node is lost. It is kept as " + path + ".damaged");
  return Database::SetAside(path);
}

Result<StoredState> OpenState(const Config& config) {
  const std::string directory = config.node.runtime_dir + "/state";
  XRCM_RETURN_IF_ERROR(MakeDirectory(config.node.runtime_dir, 0755));
  XRCM_RETURN_IF_ERROR(MakeDirectory(directory, 0700));
  XRCM_ASSIGN_OR_RETURN(Fd lock, LockDirectory(directory));
  const std::string path = directory + "/xrcmd.db";
  Result<StoredState> state = ReadState(config, path);
  if (state.code() == EBADMSG) {
    XRCM_RETURN_IF_ERROR(SetDatabaseAside(path, state.error()));
    state = ReadState(config, path);
  }
  if (state.ok()) state->lock = std::move(lock);
  return state;
}

}  // namespace xrcm::daemon

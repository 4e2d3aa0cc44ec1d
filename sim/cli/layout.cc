#include "sim/cli/layout.h"

#include <dlfcn.h>
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <stdexcept>

#include "sim/cli/posix.h"
#include "sim/softhca/control.h"

namespace sim {
namespace {

// sun_path holds 108 bytes, of which "/xrcm-sim.XXXXXX/n511/run/handover.sock" takes 40.
constexpr size_t kMaxBaseLength = 60;

// What the user preloads stays, but for another cluster's device.
std::string PreloadList(const std::string& device) {
  std::vector<std::string> libraries;
#ifdef __SANITIZE_ADDRESS__
  // The device beside an instrumented xrcm-sim is instrumented too, and its runtime must be first.
  Dl_info runtime;
  if (dladdr(dlsym(RTLD_DEFAULT, "__asan_init"), &runtime)) libraries.push_back(runtime.dli_fname);
#endif
  std::istringstream inherited(Variable("LD_PRELOAD"));
  for (std::string library; std::getline(inherited, library, ':');) {
    if (!library.ends_with("/libsofthca.so")) libraries.push_back(library);
  }
  libraries.push_back(device);
  return Join(libraries, ":");
}

}  // namespace

std::string Installed(const std::string& relative) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / relative;
}

std::string NodeName(int index) { return std::string("n").append(std::to_string(index)); }

ClusterDir ClusterDir::Create() {
  std::string base = Variable("TMPDIR");
  const bool usable = base.starts_with('/') && base.size() <= kMaxBaseLength &&
                      base.find_first_of(" :") == std::string::npos;
  // Root's own temporary directory may be closed to the users whom its cluster serves.
  if (!usable || geteuid() == 0) base = "/tmp";
  std::string path = base + "/xrcm-sim.XXXXXX";
  Check(mkdtemp(path.data()) != nullptr ? 0 : -1, "cannot make a directory in " + base);
  if (geteuid() == 0) Check(chmod(path.c_str(), 0755), path);
  return ClusterDir(path);
}

std::optional<ClusterDir> ClusterDir::Enclosing() {
  const std::string path = Variable(kClusterVariable);
  if (path.empty()) return std::nullopt;
  if (access(ClusterDir(path).control().c_str(), F_OK) != 0) {
    throw std::runtime_error("the cluster that $XRCM_SIM names (" + path +
                             ") has ended, or is another user's");
  }
  return ClusterDir(path);
}

ClusterDir ClusterDir::RequireEnclosing() {
  if (std::optional<ClusterDir> dir = Enclosing()) return *dir;
  throw std::runtime_error("there is no enclosing cluster; run this inside `xrcm-sim up`");
}

void ClusterDir::LeaveNode() {
  for (const char* name :
       {softhca::kSocketVariable, softhca::kNodeVariable, "XRCM_SOCKET", "XRCM_NODE"}) {
    unsetenv(name);
  }
}

void ClusterDir::Enter() const {
  LeaveNode();
  SetVariable(kClusterVariable, path_);
  const std::string path = Variable("PATH");
  SetVariable("PATH", Installed("bin") + ":" + (path.empty() ? "/usr/bin:/bin" : path));
}

void ClusterDir::EnterNode(const std::string& name) const {
  if (name.find('/') != std::string::npos || !name.starts_with('n') ||
      !std::filesystem::is_directory(node(name))) {
    throw std::runtime_error("the cluster has no node '" + name + "'; see `xrcm-sim status`");
  }
  SetVariable(kClusterVariable, path_);
  SetVariable("LD_PRELOAD", PreloadList(preload()));
  SetVariable(softhca::kSocketVariable, fabric());
  SetVariable(softhca::kNodeVariable, name);
  SetVariable("XRCM_SOCKET", socket(name));
  SetVariable("XRCM_NODE", name);
  SetVariable("FI_PROVIDER_PATH", Installed("lib/libfabric"));
}

}  // namespace sim

#include "client/lib/names.h"

#include <cstdlib>

#include "base/escape.h"
#include "proto/constants.h"

namespace xrcm::client {

std::string Environment(const char* variable) {
  const char* value = secure_getenv(variable);
  return value == nullptr ? "" : value;
}

std::string OptionOrVariable(const char* option, const char* variable) {
  return option != nullptr && *option != '\0' ? option : Environment(variable);
}

std::string SocketPath(const char* option) {
  const std::string path = OptionOrVariable(option, "XRCM_SOCKET");
  return path.empty() ? protocol::kDefaultSocket : path;
}

Result<std::string> DefaultDomainName() {
  for (const char* variable : {"XRCM_DOMAIN", "PMIX_NAMESPACE"}) {
    if (std::string name = Environment(variable); !name.empty()) return name;
  }
  if (const std::string job = Environment("SLURM_JOB_ID"); !job.empty()) {
    const std::string step = Environment("SLURM_STEP_ID");
    const std::string restart = Environment("SLURM_RESTART_COUNT");
    return job + "." + (step.empty() ? "batch" : step) + "." + (restart.empty() ? "0" : restart);
  }
  return Error{ENOENT,
               "no launcher has named the domain: set XRCM_DOMAIN to a name that is the same for "
               "all ranks and new for each launch"};
}

Status CheckName(const char* kind, std::string_view name) {
  if (name.empty() || name.size() > protocol::kMaxNameBytes) {
    return Error{EINVAL, std::string("a ") + kind + "'s name has 1 to " +
                             std::to_string(protocol::kMaxNameBytes) + " bytes, not " +
                             std::to_string(name.size())};
  }
  // Protobuf drops a whole message in which a string is anything else.
  if (IsUtf8(name)) return {};
  return Error{EINVAL, std::string("the ") + kind + "'s name " + Quote(name) + " is not UTF-8"};
}

std::string Describe(const std::string& node, QueueKey key) {
  return "rank " + std::to_string(key.rank) +
         (key.index == 0 ? "" : " index " + std::to_string(key.index)) + " on " + Quote(node);
}

}  // namespace xrcm::client

#include "daemon/services/certificate_names.h"

#include <algorithm>

#include "absl/strings/ascii.h"

namespace xrcm::daemon {
namespace {

// Empty if the name is no longer than the listed one.
std::string AddedDomain(const std::string& name, const std::string& listed) {
  return absl::AsciiStrToLower(name.substr(std::min(listed.size(), name.size())));
}

}  // namespace

CertificateNames::CertificateNames(const Config& config, const std::vector<std::string>& own_names)
    : nodes_(config.peers.ListNames()),
      hosts_(config.peers.ListHostnames()),
      host_of_(config.peers.hostnames),
      domains_{""} {
  for (const std::string& name : own_names) {
    if (const std::string* listed = FindListedName(name, config.node.name)) {
      domains_.insert(AddedDomain(name, *listed));
      has_full_name_ |= name.size() >= listed->size();
    }
  }
}

bool CertificateNames::AnyStandsFor(const std::vector<std::string>& names,
                                    const std::string& node) const {
  return std::ranges::any_of(names, [&](const std::string& name) {
    if (EqualIgnoringCase(name, node)) return true;
    const std::string* listed = FindListedName(name, node);
    if (listed == nullptr) return false;
    if (name.size() < listed->size()) return !has_full_name_ && name.find('.') == std::string::npos;
    return domains_.contains(AddedDomain(name, *listed));
  });
}

const std::string* CertificateNames::FindListedName(const std::string& name,
                                                    const std::string& node) const {
  // The host name comes first, because it may be the node's name with a domain.
  const std::string* host = hosts_.Find(name);
  if (const auto own = host_of_.find(node); host && own != host_of_.end() && *host == own->second) {
    return host;
  }
  const std::string* listed = nodes_.Find(name);
  return listed != nullptr && *listed == node ? listed : nullptr;
}

}  // namespace xrcm::daemon

// Which DNS names in a certificate count as which node's. A plain value; any thread.
#ifndef DAEMON_SERVICES_CERTIFICATE_NAMES_H_
#define DAEMON_SERVICES_CERTIFICATE_NAMES_H_

#include <set>
#include <string>
#include <vector>

#include "base/node_names.h"
#include "daemon/config/config.h"

namespace xrcm::daemon {

// A node's certificate has its name or its entry in peers.hostnames, in any case, with or without
// the domain. An authority may also sign for hosts of the same short name in other domains. So a
// domain that the configuration does not give counts only if this node's own certificate has it,
// and a domain that it does give may be missing only if this node's own certificate lacks it too.
class CertificateNames {
 public:
  CertificateNames() = default;
  // `own_names` are those in this node's certificate.
  CertificateNames(const Config& config, const std::vector<std::string>& own_names);

  bool AnyStandsFor(const std::vector<std::string>& names, const std::string& node) const;

 private:
  // The listed name of `node` that `name` is a spelling of, or null.
  const std::string* FindListedName(const std::string& name, const std::string& node) const;

  NodeNames nodes_;
  NodeNames hosts_;
  decltype(PeersConfig::hostnames) host_of_;
  std::set<std::string> domains_;  // In lower case, each with its leading dot.
  bool has_full_name_ = false;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_CERTIFICATE_NAMES_H_

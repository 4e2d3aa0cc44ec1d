// The node's certificate, its key and the authority that it trusts. Plain values; any thread.
#ifndef DAEMON_SERVICES_CERTIFICATE_H_
#define DAEMON_SERVICES_CERTIFICATE_H_

#include <chrono>
#include <string>
#include <vector>

#include "daemon/config/config.h"
#include "daemon/services/certificate_names.h"
#include "xrcm/result.h"

namespace xrcm::daemon {

// The three files, as PEM without the text around it.
struct Certificate {
  std::string path;
  std::string authority;
  std::string chain;
  std::string key;
  std::vector<std::string> dns_names;
  CertificateNames node_names;  // For judging this certificate, and those of peers.
  // When peers will stop accepting it: the earliest end of any certificate in its chain.
  std::chrono::system_clock::time_point expiry;
  std::string expiring_authority;  // The subject of that one, unless it is the node's own.
};

// Fails, naming the file, if one cannot be read or the key is not the certificate's.
Result<Certificate> LoadCertificate(const Config& config);

// Whether a peer that trusts the same authority would now take it for `node`.
Status CheckCertificate(const Certificate& certificate, const std::string& node);

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_CERTIFICATE_H_

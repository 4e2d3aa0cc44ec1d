// The cluster's certificate authority, kept as PEM files in one directory. For one thread.
#ifndef XRCCTL_AUTHORITY_H_
#define XRCCTL_AUTHORITY_H_

#include <sys/types.h>

#include <ctime>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "xrcm/result.h"

namespace xrcm::ctl {

struct WrittenCertificate {
  std::string name;
  std::filesystem::path certificate;
  std::filesystem::path key;
  std::time_t expires = 0;
};

// Writes ca.crt and ca.key. EEXIST if either is there, since every node's trust rests on them.
Result<WrittenCertificate> CreateAuthority(const std::filesystem::path& directory, int days);

struct IssueOptions {
  std::filesystem::path authority;  // Holds ca.crt and ca.key.
  std::filesystem::path out;        // Gets NODE.crt, NODE.key and, if it lacks one, ca.crt.
  int days = 0;                     // Cut short at the authority's own expiry.
  std::optional<uid_t> owner;       // Of the keys. Otherwise a key that is replaced keeps its own.
};

// Gives each node a new P-256 key and a certificate for both ends of a TLS connection.
Result<std::vector<WrittenCertificate>> IssueCertificates(const std::vector<std::string>& nodes,
                                                          const IssueOptions& options);

}  // namespace xrcm::ctl

#endif  // XRCCTL_AUTHORITY_H_

// `xrcctl cert`, which needs no daemon.
#include <absl/strings/str_join.h>

#include "base/escape.h"
#include "base/try.h"
#include "xrcctl/authority.h"
#include "xrcctl/invocation.h"
#include "xrcctl/output.h"
#include "xrcctl/reports.pb.h"
#include "xrcctl/words.h"

namespace xrcm::ctl {
namespace {

constexpr int kAuthorityDays = 7300;
constexpr int kNodeDays = 1825;

void Print(const std::vector<WrittenCertificate>& certificates, bool json) {
  CertificateReport report;
  std::vector<Row> rows = {{"NAME", "EXPIRES", "CERTIFICATE", "KEY"}};
  for (const WrittenCertificate& written : certificates) {
    auto& entry = *report.add_certificates();
    entry.set_name(written.name);
    entry.set_certificate(Printable(written.certificate.native()));
    entry.set_key(Printable(written.key.native()));
    entry.set_expires(FormatTime(written.expires));
    rows.push_back({entry.name(), entry.expires(), Word(written.certificate.native()),
                    Word(written.key.native())});
  }
  json ? PrintJson(report) : PrintTable(rows);
}

}  // namespace

Status CertInit(const Invocation& invocation) {
  const int days = invocation.days != 0 ? invocation.days : kAuthorityDays;
  XRCM_ASSIGN_OR_RETURN(const auto written, CreateAuthority(invocation.directory, days));
  Print({written}, invocation.json);
  return {};
}

Status CertIssue(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(const auto nodes, ParseNodes(absl::StrJoin(invocation.words, ",")));
  IssueOptions options = {.authority = invocation.directory,
                          .out = invocation.out.empty() ? invocation.directory : invocation.out,
                          .days = invocation.days != 0 ? invocation.days : kNodeDays};
  if (!invocation.owner.empty()) {
    XRCM_ASSIGN_OR_RETURN(options.owner, ParseUser(invocation.owner));
  }
  XRCM_ASSIGN_OR_RETURN(const auto written, IssueCertificates(nodes, options));
  Print(written, invocation.json);
  return {};
}

}  // namespace xrcm::ctl

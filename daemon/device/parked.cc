#include "daemon/device/parked.h"

#include <cinttypes>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "base/try.h"

namespace xrcm::daemon {

std::string ParkedName(DomainId domain, Role role, uint64_t serial) {
  return absl::StrFormat("%016x.%c.%d", Raw(domain), static_cast<char>(role), serial);
}

std::map<DomainId, std::vector<Parked>> TakeParked(Inherited& inherited) {
  std::map<DomainId, std::vector<Parked>> by_domain;
  for (auto at = inherited.begin(); at != inherited.end();) {
    uint64_t domain = 0, serial = 0;
    char role = 0;
    if (std::sscanf(at->first.c_str(), "%16" SCNx64 ".%c.%" SCNu64, &domain, &role, &serial) != 3) {
      ++at;
      continue;
    }
    by_domain[DomainId{domain}].push_back({at->first, Role{role}, serial, std::move(at->second)});
    at = inherited.erase(at);
  }
  return by_domain;
}

Status Unpark(const std::vector<Parked>& parked) {
  for (const Parked& each : parked) XRCM_RETURN_IF_ERROR(Unpark(each.name));
  return parked.empty() ? Status() : AwaitStore();
}

}  // namespace xrcm::daemon

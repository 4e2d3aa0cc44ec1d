#include "provider/rail/closing.h"

#include <mutex>
#include <new>
#include <vector>

#include "provider/common/log.h"
#include "provider/common/process.h"

namespace xrcm::ofi {
namespace {

struct UnclosedDomains {
  std::mutex mutex;
  std::vector<xrcm_domain*> domains;
};

void WarnOfLibraryError() { FI_WARN(&provider, FI_LOG_EP_CTRL, "%s\n", xrcm_last_error()); }

}  // namespace

void DestroyQueue(xrcm_queue* queue) {
  if (xrcm_destroy_queue(queue) == 0) return;
  WarnOfLibraryError();
  if (xrcm_abandon_queue(queue) != 0) WarnOfLibraryError();
}

void CloseDomain(xrcm_domain* domain) try {
  const bool closed = xrcm_close_domain(domain) == 0;
  if (!closed) WarnOfLibraryError();
  auto& unclosed = InstanceForProcess<UnclosedDomains>();
  const std::lock_guard lock(unclosed.mutex);
  if (!closed) return unclosed.domains.push_back(domain);
  std::erase_if(unclosed.domains, [](xrcm_domain* old) { return xrcm_close_domain(old) == 0; });
} catch (const std::bad_alloc&) {
  // The domain then stays open until the process ends.
}

}  // namespace xrcm::ofi

#include "client/lib/host/shared_threads.h"

#include <mutex>
#include <new>

#include "base/try.h"
#include "client/lib/host/fork.h"

namespace xrcm::client {

struct SharedThreads::Registry {
  // Never destroyed, since a domain may be closed while the process exits.
  static Registry& Get() {
    static Registry* const registry = [] {
      auto made = std::make_unique<Registry>();
      // A child has none of the threads, and the lock may be held by one that it lacks.
      ResetInChildren([] { new (&Get()) Registry; });
      return made.release();
    }();
    return *registry;
  }

  // Held while the threads start and end, so that there are never two sets.
  std::mutex mutex;
  std::weak_ptr<Both> current;
};

Result<SharedThreads> SharedThreads::Acquire() {
  Registry& registry = Registry::Get();
  const std::lock_guard lock(registry.mutex);
  std::shared_ptr<Both> both = registry.current.lock();
  if (both == nullptr) {
    both = std::make_shared<Both>();
    XRCM_RETURN_IF_ERROR(both->loop.Start());
    registry.current = both;
  }
  return SharedThreads(std::move(both));
}

SharedThreads::~SharedThreads() {
  if (both_ == nullptr) return;
  const std::lock_guard lock(Registry::Get().mutex);
  both_.reset();
}

}  // namespace xrcm::client

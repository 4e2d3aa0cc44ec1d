#include "client/lib/host/shared_threads.h"

#include <mutex>
#include <new>

#include "base/try.h"
#include "client/lib/host/fork.h"

namespace xrcm::client {

namespace {

struct Registry {
  // Held while the threads start and end, so that there are never two sets.
  std::mutex mutex;
  std::weak_ptr<SharedThreads::Both> current;
};

Immortal<Registry> g_registry;
// A child has none of the threads, and the lock may be held by one that it lacks.
const bool g_registry_is_reset [[maybe_unused]] =
    ResetInChildren([] { new (&g_registry.value) Registry; });

}  // namespace

Result<SharedThreads> SharedThreads::Acquire() {
  const std::lock_guard lock(g_registry->mutex);
  std::shared_ptr<Both> both = g_registry->current.lock();
  if (both == nullptr) {
    both = std::make_shared<Both>();
    XRCM_RETURN_IF_ERROR(both->loop.Start());
    g_registry->current = both;
  }
  return SharedThreads(std::move(both));
}

SharedThreads::~SharedThreads() {
  if (both_ == nullptr) return;
  const std::lock_guard lock(g_registry->mutex);
  both_.reset();
}

}  // namespace xrcm::client

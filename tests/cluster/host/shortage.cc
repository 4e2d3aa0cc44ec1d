#include "tests/cluster/host/shortage.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <new>

namespace xrcm::probe {
namespace {

std::atomic<bool> g_limited = false;
// Allocations fail while this is from -1 down to -g_refused.
std::atomic<int> g_countdown = 0;
std::atomic<int> g_refused = 0;
std::atomic<int> g_threads_allowed = -1;

bool IsIn(const char* library, void* code) {
  dl_find_object found;
  return _dl_find_object(code, &found) == 0 &&
         std::strstr(found.dlfo_link_map->l_name, library) != nullptr;
}

// Under a sanitizer, the library's strings come from the shared libstdc++. The device has its own.
[[maybe_unused]] bool MustFail(void* caller) {
  if (!g_limited || !(IsIn("libxrcm", caller) || IsIn("libstdc++", caller))) {
    return false;
  }
  const int left = --g_countdown;
  return left < 0 && left >= -g_refused;
}

}  // namespace

void LimitAllocations(int allowed, int refused) {
  g_countdown = allowed;
  g_refused = refused;
  g_limited = true;
}

bool LiftAllocationLimit() {
  g_limited = false;
  return g_countdown < 0;
}

void LimitThreads(int allowed) { g_threads_allowed = allowed; }

}  // namespace xrcm::probe

using xrcm::probe::MustFail;

// The sanitizers have their own malloc, and TSan its own pthread_create.
#if defined(__SANITIZE_ADDRESS__)
void* operator new(size_t size) {
  if (MustFail(__builtin_return_address(0))) throw std::bad_alloc();
  return std::malloc(size);
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t) noexcept { std::free(block); }
#elif !defined(__SANITIZE_THREAD__)
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void* __libc_malloc(size_t);
extern "C" void* __libc_calloc(size_t, size_t);
extern "C" void* __libc_realloc(void*, size_t);
// NOLINTEND(bugprone-reserved-identifier)

extern "C" void* malloc(size_t size) {
  return MustFail(__builtin_return_address(0)) ? nullptr : __libc_malloc(size);
}
extern "C" void* calloc(size_t count, size_t size) {
  return MustFail(__builtin_return_address(0)) ? nullptr : __libc_calloc(count, size);
}
extern "C" void* realloc(void* block, size_t size) {
  return MustFail(__builtin_return_address(0)) ? nullptr : __libc_realloc(block, size);
}

extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*body)(void*), void* argument) {
  using xrcm::probe::g_threads_allowed;
  if (g_threads_allowed >= 0 && xrcm::probe::IsIn("libxrcm", reinterpret_cast<void*>(body))) {
    if (g_threads_allowed == 0) return EAGAIN;
    --g_threads_allowed;
  }
  const auto real = reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  return real(thread, attributes, body, argument);
}
#endif

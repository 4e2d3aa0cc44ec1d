// Protection domains and registered memory. handle.h has the rules of ownership.
#ifndef VERBS_CORE_MEMORY_H_
#define VERBS_CORE_MEMORY_H_

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>

#include "verbs_core/context.h"
#include "verbs_core/handle.h"
#include "xrcm/result.h"

namespace xrcm::verbs {

class Pd : public Handle<ibv_pd> {
 public:
  Pd() = default;
  static Result<Pd> Create(const Context& context);
  static Pd Borrow(ibv_pd* pd) { return Pd(pd, Ownership::kBorrowed); }

 private:
  using Handle::Handle;
};

class Mr : public Handle<ibv_mr> {
 public:
  Mr() = default;
  // `access` is a set of ibv_access_flags. The memory must outlive the region.
  static Result<Mr> Register(const Pd& pd, void* address, size_t length, int access);

  uint32_t lkey() const { return get()->lkey; }
  uint32_t rkey() const { return get()->rkey; }

 private:
  using Handle::Handle;
};

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_MEMORY_H_

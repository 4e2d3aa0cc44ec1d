#include "verbs_core/memory.h"

#include <cerrno>

namespace xrcm::verbs {

Result<Pd> Pd::Create(const Context& context) {
  Pd pd(ibv_alloc_pd(context.get()));
  if (const int code = errno; !pd) {
    return SystemError(code, "create a protection domain on " + context.name());
  }
  return pd;
}

Result<Mr> Mr::Register(const Pd& pd, void* address, size_t length, int access) {
  Mr mr(ibv_reg_mr(pd.get(), address, length, access));
  if (const int code = errno; !mr) {
    return SystemError(
        code, "register " + std::to_string(length) + " bytes on " + Describe(pd.get()->context),
        code == ENOMEM || code == EPERM ? "Check the locked-memory limit (`ulimit -l`)" : "");
  }
  return mr;
}

}  // namespace xrcm::verbs

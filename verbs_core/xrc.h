// XRC domains and the SRQs in them. handle.h has the rules of ownership.
#ifndef VERBS_CORE_XRC_H_
#define VERBS_CORE_XRC_H_

#include <fcntl.h>
#include <infiniband/verbs.h>

#include <cstdint>

#include "verbs_core/context.h"
#include "verbs_core/cq.h"
#include "verbs_core/handle.h"
#include "verbs_core/memory.h"
#include "verbs_core/numbers.h"
#include "xrcm/result.h"

namespace xrcm::verbs {

// Destroy() gives EBUSY while an SRQ or a receive QP that was made through this handle exists.
class XrcDomain : public Handle<ibv_xrcd> {
 public:
  XrcDomain() = default;
  // The domain that the inode of `fd` names on this device; `fd` may be closed afterwards. `oflag`
  // works as in open(2): ENOENT without O_CREAT, EEXIST with O_EXCL. ENOSYS as Context::CheckXrc.
  static Result<XrcDomain> Open(const Context& context, int fd, int oflag = O_CREAT);
  // A domain that nobody else can open.
  static Result<XrcDomain> CreatePrivate(const Context& context) { return Open(context, -1); }

 private:
  using Handle::Handle;
};

struct SrqOptions {
  uint32_t depth = 0;
  uint32_t max_sge = 1;
  void* user_context = nullptr;
};

class XrcSrq : public Handle<ibv_srq> {
 public:
  XrcSrq() = default;
  // Receives complete on `cq`, and remote keys are checked against `pd`. EINVAL for sizes past the
  // device's limits.
  static Result<XrcSrq> Create(const Context& context, const XrcDomain& domain, const Pd& pd,
                               const Cq& cq, const SrqOptions& options);

  Srqn srqn() const { return srqn_; }
  // At least what was asked for.
  uint32_t depth() const { return sizes_.max_wr; }
  uint32_t max_sge() const { return sizes_.max_sge; }
  // Asks for one IBV_EVENT_SRQ_LIMIT_REACHED when fewer than `limit` receives remain.
  Status ArmLimit(uint32_t limit) const;

 private:
  using Handle::Handle;

  Srqn srqn_{};
  ibv_srq_attr sizes_{};
};

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_XRC_H_

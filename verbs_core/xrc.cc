#include "verbs_core/xrc.h"

#include <cerrno>

#include "base/try.h"
#include "verbs_core/sizes.h"

namespace xrcm::verbs {

Result<XrcDomain> XrcDomain::Open(const Context& context, int fd, int oflag) {
  XRCM_RETURN_IF_ERROR(context.CheckXrc());
  if ((oflag & ~(O_CREAT | O_EXCL)) != 0) {
    return Error{EINVAL, "an XRC domain takes no flags but O_CREAT and O_EXCL"};
  }
  ibv_xrcd_init_attr attr{
      .comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = fd, .oflags = oflag};
  XrcDomain domain(ibv_open_xrcd(context.get(), &attr));
  if (domain) return domain;

  // The kernel's errnos here are not those of open(2).
  int code = errno;
  if (code == EAGAIN && (oflag & O_CREAT) == 0) code = ENOENT;
  if (code == EINVAL && (oflag & O_EXCL) != 0) code = EEXIST;
  if (code == EOPNOTSUPP) {
    return Error{ENOSYS,
                 context.name() + " has no XRC in its libibverbs provider. Update rdma-core"};
  }
  return SystemError(code, "open an XRC domain on " + context.name());
}

Result<XrcSrq> XrcSrq::Create(const Context& context, const XrcDomain& domain, const Pd& pd,
                              const Cq& cq, const SrqOptions& options) {
  const ibv_device_attr& limits = context.limits();
  XRCM_RETURN_IF_ERROR(CheckSize(context, "queue depth", options.depth, limits.max_srq_wr));
  XRCM_RETURN_IF_ERROR(CheckSize(context, "queue max_sge", options.max_sge, limits.max_srq_sge));
  ibv_srq_init_attr_ex attr{
      .srq_context = options.user_context,
      .attr = {.max_wr = options.depth, .max_sge = options.max_sge},
      .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
                   IBV_SRQ_INIT_ATTR_CQ,
      .srq_type = IBV_SRQT_XRC,
      .pd = pd.get(),
      .xrcd = domain.get(),
      .cq = cq.get(),
  };
  XrcSrq srq(ibv_create_srq_ex(context.get(), &attr));
  if (const int code = errno; !srq) {
    return SystemError(code,
                       "create an SRQ of " + std::to_string(options.depth) +
                           " entries and max_sge " + std::to_string(options.max_sge) + " on " +
                           context.name(),
                       code == EINVAL ? "Ask for less of either" : MemoryAdvice(code));
  }
  uint32_t number = 0;
  if (const int result = ibv_get_srq_num(srq.get(), &number); result != 0) {
    const int code = ErrnoOf(result);
    return SystemError(code, "get the number of an " + Describe(srq.get()));
  }
  srq.srqn_ = Srqn{number};
  srq.sizes_ = attr.attr;
  return srq;
}

Status XrcSrq::ArmLimit(uint32_t limit) const {
  ibv_srq_attr attr{.srq_limit = limit};
  if (const int result = ibv_modify_srq(get(), &attr, IBV_SRQ_LIMIT); result != 0) {
    const int code = ErrnoOf(result);
    return SystemError(code, "set the limit of an " + Describe(get()));
  }
  return {};
}

}  // namespace xrcm::verbs

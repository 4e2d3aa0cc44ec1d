#include "sim/softhca/lib/domains.h"

#include <fcntl.h>

#include <optional>

#include "sim/softhca/lib/mapping_watch.h"
#include "sim/softhca/lib/pinnable.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace softhca {
namespace {

struct Mr : Object, ibv_mr {
  std::optional<MappingWatch> watch;
};

ibv_xrcd* OpenXrcd(ibv_context* verbs, ibv_xrcd_init_attr* attr) {
  constexpr uint32_t kRequired = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
  Context& context = Context::Of(verbs);
  if (!context.node().xrc || (attr->comp_mask & ~kRequired) != 0) return NullWith(EOPNOTSUPP);
  if (attr->comp_mask != kRequired) return NullWith(EINVAL);
  if (attr->fd != -1) {
    const int flags = fcntl(attr->fd, F_GETFL);
    if (flags < 0 || (flags & O_PATH) != 0) return NullWith(EBADF);
  }
  const Reply reply = context.Command({.op = Op::kOpenXrcd, .value = attr->oflags}, attr->fd);
  if (reply.error != 0) return NullWith(reply.error);
  auto xrcd = std::make_unique<Xrcd>();
  xrcd->context = verbs;
  xrcd->handle = reply.handle;
  return context.Keep(std::move(xrcd), reply.handle);
}

int CloseXrcd(ibv_xrcd* verbs) {
  auto& xrcd = *static_cast<Xrcd*>(verbs);
  Context& context = Context::Of(xrcd.context);
  if (context.HasLostObjects()) return 0;
  int error = context.CheckUnused(xrcd);
  if (error == 0) error = context.Command({.op = Op::kCloseXrcd, .handle = xrcd.handle}).error;
  if (error == 0) context.Erase(xrcd);
  return Result(error);
}

}  // namespace

void InstallDomainOps(verbs_context& verbs) {
  verbs.open_xrcd = OpenXrcd;
  verbs.close_xrcd = CloseXrcd;
}

extern "C" {

ibv_pd* ibv_alloc_pd(ibv_context* verbs) {
  Context& context = Context::Of(verbs);
  if (const int error = context.CheckUsable()) return NullWith(error);
  auto pd = std::make_unique<Pd>();
  pd->context = verbs;
  pd->handle = ++context.arena().fabric().last_pd;
  ++context.record().pds;
  return context.Keep(std::move(pd), 0);
}

int ibv_dealloc_pd(ibv_pd* verbs) {
  auto& pd = *static_cast<Pd*>(verbs);
  Context& context = Context::Of(pd.context);
  if (context.HasLostObjects()) return 0;
  if (const int error = context.CheckUnused(pd)) return Result(error);
  --context.record().pds;
  context.Erase(pd);
  return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* address, size_t length, uint64_t iova, unsigned access) {
  constexpr unsigned kNeedLocalWrite = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
  constexpr unsigned kKnown = kNeedLocalWrite | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
                              IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_HUGETLB;
  Context& context = Context::Of(pd->context);
  if (const int error = context.CheckUsable()) return NullWith(error);
  access &= ~IBV_ACCESS_OPTIONAL_RANGE;
  if ((access & IBV_ACCESS_ON_DEMAND) != 0) return NullWith(EOPNOTSUPP);
  const bool writable = (access & IBV_ACCESS_LOCAL_WRITE) != 0;
  const auto start = reinterpret_cast<uintptr_t>(address);
  if ((access & ~kKnown) != 0 || ((access & kNeedLocalWrite) != 0 && !writable) ||
      start + length <= start || (start ^ iova) % getpagesize() != 0) {
    return NullWith(EINVAL);
  }
  auto mr = std::make_unique<Mr>();
  if (const int error = mr->pinned.PinRange(context.arena(), context.record(), start, length)) {
    return NullWith(error);
  }
  const AddressRange pages = AddressRange{start, start + length}.WholePages();
  const Pinnable kind =
      FaultIn(pages.begin, pages.end, writable || (access & IBV_ACCESS_MW_BIND) != 0);
  if (kind == Pinnable::kRefused) return NullWith(EFAULT);
  const uint32_t index = context.TakeMrIndex();
  if (index == 0) return NullWith(ENOMEM);

  MrRecord& record = *context.arena().Mr(context.device(), index << 8);
  record.pd = pd->handle;
  record.access = access;
  record.iova = (access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : iova;
  record.length = length;
  record.address = start;
  record.lost_begin = record.lost_end = 0;
  record.loss_reported = false;
  const uint32_t key = index << 8 | ++record.variant;
  record.key = key;
  ++context.record().mrs;

  mr->watch.emplace(record, context.remote_memory(), kind == Pinnable::kShared);
  static_cast<ibv_mr&>(*mr) = {pd->context, pd, address, length, index, key, key};
  return context.Keep(std::move(mr), 0, {static_cast<Pd*>(pd)});
}

ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* address, size_t length, uint64_t iova, int access) {
  return ibv_reg_mr_iova2(pd, address, length, iova, access);
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* address, size_t length, int access) {
  return ibv_reg_mr_iova2(pd, address, length, reinterpret_cast<uintptr_t>(address), access);
}

int ibv_dereg_mr(ibv_mr* verbs) {
  auto& mr = *static_cast<Mr*>(verbs);
  Context& context = Context::Of(mr.context);
  if (context.HasLostObjects()) return 0;
  if (const int error = context.CheckUsable()) return Result(error);
  context.remote_memory().Revoke(
      context.arena().Mr(context.device(), mr.handle << 8)->key.exchange(0));
  MappingWatch::AwaitLocalCopies();
  mr.watch.reset();
  context.GiveMrIndex(mr.handle);
  --context.record().mrs;
  context.Erase(mr);
  return 0;
}

}  // extern "C"
}  // namespace softhca

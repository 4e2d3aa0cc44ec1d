#include "provider/api/domain.h"

#include <thread>

#include "provider/api/address_vector.h"
#include "provider/api/completion_queue.h"
#include "provider/api/counter.h"
#include "provider/api/endpoint.h"
#include "provider/api/info.h"
#include "provider/api/provider.h"
#include "provider/api/wait.h"

namespace xrcm::ofi {
namespace {

// The provider registers what it needs by itself, but portable programs register their message
// buffers anyway. Such a region pins nothing, and its descriptor is ignored.
class LocalRegion : public fid_mr, public Parent {
 public:
  using Fid = fid_mr;

  static int Open(struct fid* domain, const fi_mr_attr* attr, uint64_t flags, fid_mr** out) {
    if (flags != 0) return -FI_EBADFLAGS;
    if (attr == nullptr || attr->iov_count > 1) return -FI_EINVAL;
    if ((attr->access & (FI_REMOTE_READ | FI_REMOTE_WRITE)) != 0) {
      FI_WARN(&provider, FI_LOG_MR, "remote access needs FI_RMA, which is not offered\n");
      return -FI_EOPNOTSUPP;
    }
    return Guarded([&] {
      *out = new LocalRegion(ObjectOf<Domain>(domain), *attr);
      return 0;
    });
  }

  static int OpenVector(struct fid* domain, const iovec* iov, size_t count, uint64_t access,
                        uint64_t offset, uint64_t key, uint64_t flags, fid_mr** out,
                        void* context) {
    const fi_mr_attr attr = {iov, count, access, offset, key, context};
    return Open(domain, &attr, flags, out);
  }

  static int OpenBuffer(struct fid* domain, const void* buffer, size_t size, uint64_t access,
                        uint64_t offset, uint64_t key, uint64_t flags, fid_mr** out,
                        void* context) {
    const iovec iov = {const_cast<void*>(buffer), size};
    return OpenVector(domain, &iov, 1, access, offset, key, flags, out, context);
  }

 private:
  LocalRegion(Domain* domain, const fi_mr_attr& attr) : domain_(domain) {
    fid = {FI_CLASS_MR, attr.context, &closing_ops<LocalRegion>};
    mem_desc = this;
    key = attr.requested_key;
  }

  const Use<Domain> domain_;
};

}  // namespace

int Domain::Open(fid_fabric* fabric, fi_info* info, fid_domain** out, void* context) {
  if (info == nullptr || !CanSatisfy(fabric->api_version, *info)) return -FI_EINVAL;
  if (const int code = WatchForks()) return -code;
  return Guarded([&] {
    *out = new Domain(static_cast<Fabric*>(fabric), context);
    return 0;
  });
}

Domain::Domain(Fabric* fabric, void* context) : fabric_(fabric), always_yield_(settings().yield) {
  static fi_ops_domain operations = {
      .size = sizeof(fi_ops_domain),
      .av_open = AddressVector::Open,
      .cq_open = CompletionQueue::Open,
      .endpoint = Endpoint::Open,
      .scalable_ep = NotOffered,
      .cntr_open = Counter::Open,
      .poll_open = NotOffered,
      .stx_ctx = NotOffered,
      .srx_ctx = NotOffered,
      .query_atomic = NotOffered,
      .query_collective = NotOffered,
      .endpoint2 =
          [](fid_domain* domain, fi_info* info, fid_ep** endpoint, uint64_t flags, void* user) {
            return flags != 0 ? -FI_EBADFLAGS : Endpoint::Open(domain, info, endpoint, user);
          },
  };
  static fi_ops_mr region_operations = {
      .size = sizeof(fi_ops_mr),
      .reg = LocalRegion::OpenBuffer,
      .regv = LocalRegion::OpenVector,
      .regattr = LocalRegion::Open,
  };
  fid = {FI_CLASS_DOMAIN, context, &closing_ops<Domain>};
  ops = &operations;
  mr = &region_operations;
}

bool Domain::Progress() {
  bool any_failed = false;
  for (Engine* engine : engines_) any_failed |= engine->Progress() != 0;
  return any_failed;
}

int Domain::FinalErrorFor(const Parent& queue_or_counter) {
  int result = 0;
  for (Engine* engine : engines_) {
    const int error = engine->ReportsTo(queue_or_counter) ? engine->FinalError() : 0;
    if (error == -FI_EAGAIN) return error;
    if (error != 0) result = error;
  }
  return result;
}

void Domain::WaitForLock() {
  ++waiting_;
  WaitUntil(-1, [this] { return !held_.exchange(true, std::memory_order_acquire); });
  --waiting_;
}

void Domain::YieldIfContended() const {
  if (always_yield_ || waiting_.load(std::memory_order_relaxed) != 0) std::this_thread::yield();
}

}  // namespace xrcm::ofi

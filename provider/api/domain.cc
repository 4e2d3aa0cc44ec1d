#include "provider/api/domain.h"

#include <thread>

#include "provider/api/address_vector.h"
#include "provider/api/completion_queue.h"
#include "provider/api/counter.h"
#include "provider/api/endpoint.h"
#include "provider/api/info.h"
#include "provider/api/memory_region.h"
#include "provider/api/poll_set.h"
#include "provider/api/provider.h"
#include "provider/api/rma_calls.h"
#include "provider/api/wait.h"

namespace xrcm::ofi {
namespace {

RegionTable RegionTableFor(const fi_info& info) {
  const int mode = info.domain_attr != nullptr ? info.domain_attr->mr_mode : 0;
  const bool is_direct = mode == FI_MR_BASIC || (mode & kDirectMrMode) == kDirectMrMode;
  using enum RegionTable::Naming;
  return {is_direct ? kProviderKeyAndAddress : kRequestedKeyAndOffset,
          (info.caps & FI_RMA_EVENT) != 0};
}

}  // namespace

int Domain::Open(fid_fabric* fabric, fi_info* info, fid_domain** out, void* context) {
  if (info == nullptr || !CanSatisfy(fabric->api_version, *info)) return -FI_EINVAL;
  if (const int code = WatchForks()) return -code;
  return Guarded([&] {
    *out = new Domain(static_cast<Fabric*>(fabric), *info, context);
    return 0;
  });
}

Domain::Domain(Fabric* fabric, const fi_info& info, void* context)
    : fabric_(fabric),
      always_yield_(settings().yield),
      automatic_progress_(info.domain_attr != nullptr &&
                          info.domain_attr->data_progress == FI_PROGRESS_AUTO),
      regions_(RegionTableFor(info)) {
  static fi_ops_domain operations = {
      .size = sizeof(fi_ops_domain),
      .av_open = AddressVector::Open,
      .cq_open = CompletionQueue::Open,
      .endpoint = Endpoint::Open,
      .scalable_ep = NotOffered,
      .cntr_open = Counter::Open,
      .poll_open = PollSet::Open,
      .stx_ctx = NotOffered,
      .srx_ctx = NotOffered,
      .query_atomic = QueryAtomic,
      .query_collective = NotOffered,
#if FI_MAJOR_VERSION > 1 || FI_MINOR_VERSION >= 17
      .endpoint2 =
          [](fid_domain* domain, fi_info* info, fid_ep** endpoint, uint64_t flags, void* user) {
            return flags != 0 ? -FI_EBADFLAGS : Endpoint::Open(domain, info, endpoint, user);
          },
#endif
  };
  fid = {FI_CLASS_DOMAIN, context, &closing_ops<Domain>};
  ops = &operations;
  mr = &memory_region_calls;
}

int Domain::Control(int command, void* argument) { return ControlRawKeys(command, argument); }

int Domain::Bind(struct fid* other, uint64_t flags) {
  if (flags != 0) return flags == FI_REG_MR ? -FI_ENOSYS : -FI_EBADFLAGS;
  if (inherited()) return -ECHILD;
  const std::lock_guard lock(*this);
  if (other == nullptr || !Is<EventQueue>(*other) || events_) return -FI_EINVAL;
  events_.Set(ObjectOf<EventQueue>(other));
  return 0;
}

void Domain::Add(Engine* engine) {
  engines_.push_back(engine);
  if (automatic_progress_ || has_sleepers()) engine->PrepareForSleeper();
}

bool Domain::PrepareForSleeper() {
  bool any_failed = false;
  for (Engine* engine : engines_) any_failed |= engine->PrepareForSleeper() != 0;
  return any_failed;
}

void Domain::WakeSleepers() {
  while (has_sleepers()) sleepers_.front()->WakeIfArmed();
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

// The holder may be a rank on the same core, which this thread has preempted. After a yield the
// thread would wait for the rest of that rank's time slice, but after a nap it preempts it again.
// The naps grow, so that a holder that copies a large message is not preempted all the time.
void Domain::LockFromBackground() {
  constexpr int kTriesPerNap = 2000;
  constexpr std::chrono::microseconds kLongestNap(640);
  std::chrono::microseconds nap(20);
  ++waiting_;
  for (int tries = 1;
       held_.load(std::memory_order_relaxed) || held_.exchange(true, std::memory_order_acquire);
       ++tries) {
    if (tries % kTriesPerNap != 0) continue;
    std::this_thread::sleep_for(nap);
    nap = std::min(2 * nap, kLongestNap);
  }
  --waiting_;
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

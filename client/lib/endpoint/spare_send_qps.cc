#include "client/lib/endpoint/spare_send_qps.h"

#include <utility>

#include "proto/constants.h"

namespace xrcm::client {

void SpareSendQps::StartCreating(uint32_t count) {
  if (count == 0) return;
  to_create_ = count;
  started_ = true;
  for (uint32_t i = 0; i < count; ++i) creations_.Run([this] { CreateOne(); });
  ExpireLater();
}

void SpareSendQps::CreateOne() try {
  const xrcm_port port = context_.domain.port();
  const std::lock_guard lock(mutex_);
  if (to_create_ == 0 || ended_) return;
  Spare spare{.pkey_index = port.pkey_index};
  Result<verbs::SendQp> qp = resources_.CreateSendQp(context_.domain.context(), spare.depth);
  if (spare.depth.crowded()) {
    // The rest of the limit is for the application's memory, and for rings that are really needed.
    to_create_ = 0;
    return;
  }
  if (!qp || !qp->Modify(verbs::SendQpToInit(port.port_num, port.pkey_index))) {
    // The hint is too large for the adapter or for the limit on pinned memory, which real
    // connections will need.
    to_create_ = 0;
    return ready_.clear();
  }
  spare.qp = *std::move(qp);
  ready_.push_back(std::move(spare));
  active_ = true;
  --to_create_;
} catch (const std::bad_alloc&) {
  // The QP is then created when it is needed.
}

verbs::SendQp SpareSendQps::Take(RingSize& depth) {
  const uint16_t pkey_index = context_.domain.port().pkey_index;
  const std::lock_guard lock(mutex_);
  if (ready_.empty()) {
    if (to_create_ != 0) --to_create_;
    return {};
  }
  Spare spare = std::move(ready_.back());
  ready_.pop_back();
  active_ = true;
  if (spare.pkey_index != pkey_index) return {};
  depth = std::move(spare.depth);
  return std::move(spare.qp);
}

// A daemon of release 0.1.0 does not say when spares end.
void SpareSendQps::ExpireLater() {
  context_.scheduler.After(protocol::kLifeOfSpareQps / 2,
                           [this] { active_.exchange(false) ? ExpireLater() : StartDestroying(); });
}

void SpareSendQps::StartDestroying() {
  ended_ = true;
  if (started_.exchange(false)) creations_.Run([this] { DestroyAll(); });
}

void SpareSendQps::Close() {
  creations_.Cancel();
  DestroyAll();
}

void SpareSendQps::DestroyAll() {
  const std::lock_guard lock(mutex_);
  to_create_ = 0;
  ready_.clear();
}

}  // namespace xrcm::client

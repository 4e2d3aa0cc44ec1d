#include "client/lib/queue.h"

#include <unordered_set>
#include <vector>

#include "base/try.h"
#include "client/lib/endpoint/endpoint.h"
#include "client/lib/names.h"
#include "verbs_core/sizes.h"

namespace xrcm::client {
namespace {

constexpr uint32_t kDefaultQueueDepth = 1024;

}  // namespace

Result<std::unique_ptr<Queue>> Queue::Create(Domain& domain, const xrcm_queue_options& options) {
  XRCM_RETURN_IF_ERROR(domain.Alive());
  const verbs::SrqOptions sizes{options.depth != 0 ? options.depth : kDefaultQueueDepth,
                                std::max(options.max_sge, 1U)};
  const verbs::Context& context = domain.context();
  XRCM_RETURN_IF_ERROR(
      verbs::CheckSize(context, "queue depth", sizes.depth, context.limits().max_srq_wr));
  if (domain.IsShrunkCq(options.cq)) {
    return Error{ENOMEM,
                 "create queue: the endpoint's CQ was made small to fit `ulimit -l`, and has no "
                 "room for receives. Raise that limit, or give the queue another CQ"};
  }
  std::unique_ptr<Queue> queue(new Queue(domain));
  XRCM_ASSIGN_OR_RETURN(const verbs::Pd pd, domain.ChoosePd(options.pd));
  XRCM_ASSIGN_OR_RETURN(queue->cq_, domain.ChooseCq(options.cq, sizes.depth));
  XRCM_RETURN_IF_ERROR(queue->CreateCleanSrq(pd, sizes));
  try {
    domain.AddQueue(queue->srq_.get(), queue.get());
  } catch (const std::bad_alloc&) {
    (void)queue->Destroy();
    throw;
  }
  return queue;
}

// A sender may still address a number that is in quarantine to the queue that had it before. So no
// receive is posted until the daemon has accepted the number, and such a message finds no buffer.
Status Queue::CreateCleanSrq(const verbs::Pd& pd, const verbs::SrqOptions& sizes) {
  const verbs::Context& context = domain_.context();
  const Deadline deadline = domain_.DeadlineIn();
  std::unordered_set<uint32_t> quarantined;
  // These occupy the refused numbers, so that the device gives others. They are small, and their
  // PD has no memory that a stale write could reach.
  verbs::Pd empty_pd;
  std::vector<verbs::XrcSrq> placeholders;
  for (;;) {
    XRCM_ASSIGN_OR_RETURN(verbs::XrcSrq srq,
                          verbs::XrcSrq::Create(context, domain_.xrcd(), pd, cq_, sizes));
    const uint32_t number = Value(srq.srqn());
    if (!quarantined.contains(number)) {
      XRCM_ASSIGN_OR_RETURN(const Reservation answer,
                            domain_.daemon().ReserveQueue(number, deadline));
      if (answer.incarnation != 0) {
        srq_ = std::move(srq);
        incarnation_ = answer.incarnation;
        return {};
      }
      quarantined.insert(number);
      quarantined.insert(answer.quarantined.begin(), answer.quarantined.end());
    }
    XRCM_RETURN_IF_ERROR(srq.Destroy());
    if (Clock::now() >= deadline) {
      return Error{ETIMEDOUT, "create queue: every SRQ number that " + context.name() +
                                  " gave in the time allowed was in quarantine"};
    }
    if (!empty_pd) {
      XRCM_ASSIGN_OR_RETURN(empty_pd, verbs::Pd::Create(context));
    }
    for (;;) {
      XRCM_ASSIGN_OR_RETURN(
          verbs::XrcSrq placeholder,
          verbs::XrcSrq::Create(context, domain_.xrcd(), empty_pd, cq_, {.depth = 1}));
      if (!quarantined.contains(Value(placeholder.srqn()))) break;
      placeholders.push_back(std::move(placeholder));
    }
  }
}

Status Queue::Destroy() {
  // First, so that the number is in quarantine before the device can give it out again.
  if (domain_.Alive()) {
    const Status withdrawn = domain_.daemon().WithdrawQueue(incarnation_, domain_.DeadlineIn());
    if (!withdrawn && withdrawn.code() != ESTALE) return withdrawn;
  }
  return DestroySrq();
}

// To the daemon this is like a death that it has yet to notice. It accepts the SRQ's number for no
// other queue until it has heard, and then puts the number in quarantine.
Status Queue::Abandon() {
  if (domain_.Alive()) domain_.daemon().WithdrawQueueEventually(incarnation_);
  return DestroySrq();
}

Status Queue::DestroySrq() {
  key_.reset();
  domain_.RemoveQueue(this);
  Endpoint* const sharer = domain_.EndpointOn(cq_.get());
  // mlx5 would charge the leftover completions to a QP that is created before the sweep.
  if (sharer != nullptr) sharer->FinishSlowVerbs();
  const verbs::Srqn number = srq_.srqn();
  Status destroyed = srq_.Destroy();
  if (destroyed && sharer != nullptr) sharer->SweepCq(number);
  if (!destroyed) domain_.AddQueue(srq_.get(), this);
  return destroyed;
}

Status Queue::Publish(QueueKey key, std::string data) {
  XRCM_RETURN_IF_ERROR(domain_.Alive());
  const std::lock_guard lock(mutex_);
  if (key_) {
    return Error{EINVAL, "publish: the queue is already " + Describe(domain_.node(), *key_)};
  }
  XRCM_ASSIGN_OR_RETURN(key_, domain_.daemon().PublishQueue(incarnation_, key, std::move(data),
                                                            domain_.DeadlineIn()));
  return {};
}

Result<xrcm_address> Queue::address() {
  const std::lock_guard lock(mutex_);
  if (!key_) return Error{ENOENT, "the queue has no address until it is published"};
  return xrcm_address{domain_.node().c_str(), key_->rank, key_->index};
}

}  // namespace xrcm::client

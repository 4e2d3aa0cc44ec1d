#include "client/lib/endpoint.h"

#include <algorithm>

#include "base/try.h"
#include "client/lib/names.h"
#include "client/lib/send_sizes.h"

namespace xrcm::client {
namespace {

// With the entry that the library keeps for itself, these fill rings of 128, 8 and 4 KiB on mlx5.
constexpr RingSize::Choices kDefaultDepths{255, 24, 11};
constexpr uint32_t kDefaultInlineBytes = 64;
constexpr RingSize::Choices kDefaultCqEntries{4096, 1023, 255};
constexpr size_t kCqEntryBytes = 64;
constexpr Milliseconds kShortestAbsence{100};

// For a CQ of the endpoint's own. It does not shrink below a depth that the caller has asked for.
RingSize::Choices CqChoices(const xrcm_endpoint_options& asked) {
  if (asked.cq_entries != 0) return RingSize::Choices::Exactly(asked.cq_entries);
  const auto [full, reduced, least] = kDefaultCqEntries;
  return {full, std::clamp(asked.depth, reduced, full), std::clamp(asked.depth, least, full)};
}

}  // namespace

Endpoint::Endpoint(Domain& domain, const xrcm_endpoint_options& options, verbs::Pd pd, verbs::Cq cq)
    : raw_cq_(cq.get()),
      domain_(domain),
      options_(options),
      pd_(std::move(pd)),
      cq_(std::move(cq)) {}

Result<std::unique_ptr<Endpoint>> Endpoint::Create(Domain& domain, xrcm_endpoint_options options) {
  if (Environment("MLX5_SINGLE_THREADED") == "1") {
    return Error{EINVAL,
                 "create endpoint: MLX5_SINGLE_THREADED turns off the locks that the library's "
                 "own thread needs; unset it"};
  }
  XRCM_RETURN_IF_ERROR(domain.Alive());
  RingSize cq_size =
      options.cq == nullptr ? RingSize(CqChoices(options), kCqEntryBytes) : RingSize();
  const RingSize::Choices depths =
      options.depth == 0 ? kDefaultDepths : RingSize::Choices::Exactly(options.depth);
  options.depth = depths.full;
  if (options.max_sge == 0) options.max_sge = 1;
  if (options.max_inline == 0) options.max_inline = kDefaultInlineBytes;
  XRCM_ASSIGN_OR_RETURN(verbs::Pd pd, domain.ChoosePd(options.pd));
  XRCM_ASSIGN_OR_RETURN(verbs::Cq cq, cq_size.Make([&](uint32_t entries) {
    return domain.ChooseCq(options.cq, entries);
  }));
  if (options.cq_entries == 0) {
    options.cq_entries = options.cq == nullptr ? cq_size.entries() : (options.cq->cqe + 1) / 2;
  }
  if (options.cq_entries > static_cast<uint32_t>(cq.depth())) {
    return Error{EINVAL, "create endpoint: cq_entries is " + std::to_string(options.cq_entries) +
                             ", but the CQ holds " + std::to_string(cq.depth())};
  }
  XRCM_RETURN_IF_ERROR(CheckSendQpSizes(domain.context(), pd, cq, options));
  options.pd = pd.get();
  options.cq = cq.get();
  std::unique_ptr<Endpoint> endpoint(new Endpoint(domain, options, std::move(pd), std::move(cq)));
  endpoint->cq_size_ = std::move(cq_size);
  endpoint->depths_ = depths;
  XRCM_ASSIGN_OR_RETURN(endpoint->number_, domain.AddEndpoint(*endpoint));
  return endpoint;
}

Endpoint::~Endpoint() {
  domain_.watchlist().Remove(*this);
  domain_.events().Forget(static_cast<xrcm_endpoint*>(this));
  // The worker's jobs use the CQ, and they and the tasks that they leave own QPs.
  domain_.worker().Drain();
  mailbox_->Close();
  for (auto& [node, connection] : connections_) {
    if (connection.generation != 0) to_disconnect_.push_back(IdOf(connection));
  }
  connections_.clear();
  cq_ = {};
  if (!lost_) domain_.daemon().Disconnect(to_disconnect_);
  // Last, since another thread may close the domain from then on.
  domain_.RemoveEndpoint(number_);
}

void Endpoint::OnDomainLost(const Error& error) {
  lost_ = error;
  for (Destination& destination : destinations_) Fail(destination, error);
  for (auto& [node, connection] : connections_) Drain(connection, false);
}

// A rank may compute for minutes between two polls, and that is no sign that a peer is silent.
void Endpoint::ForgiveAbsence() {
  const Clock::time_point now = Clock::now();
  const Clock::duration absence = now - std::max(attended_at_, mailbox_->raised_at());
  if (absence < kShortestAbsence) return;
  attended_at_ = now;
  for (Destination& destination : destinations_) destination.deadline += absence;
  for (auto& [node, connection] : connections_) connection.deadline += absence;
}

void Endpoint::RunTasks() {
  if (!blocked_) ForgiveAbsence();
  for (const Mailbox::Task& task : mailbox_->Take()) task(*this);
}

void Endpoint::StartQueued() {
  StartResolves();
  StartConnects();
  attended_at_ = Clock::now();
}

bool Endpoint::HasQueued() const {
  return !to_resolve_.empty() || !to_connect_.empty() || !to_collect_.empty() ||
         !to_finish_.empty() || !to_disconnect_.empty();
}

void Endpoint::UpdateMailbox() {
  // Without a device every poll takes the slow path, which has the error.
  const bool needs_poll = HasQueued() || !verdicts_.empty() || released_since_poll_ || device_lost_;
  needs_poll ? mailbox_->Raise() : mailbox_->LowerIfEmpty();
}

void Endpoint::Block(Deadline deadline, const std::function<bool()>& done) {
  const auto unblock = [](bool* blocked) { *blocked = false; };
  const std::unique_ptr<bool, decltype(unblock)> scope(&blocked_, unblock);
  blocked_ = true;
  for (;;) {
    StartQueued();
    if (done() || Clock::now() >= deadline || !mailbox_->Wait(deadline)) return;
    RunTasks();
  }
}

void Endpoint::Offload(std::function<void()> job) {
  blocked_ ? job() : domain_.worker().Run(std::move(job));
}

void Endpoint::After(Milliseconds pause, Mailbox::Task task) {
  domain_.worker().After(pause,
                         [mailbox = mailbox_, task = std::move(task)] { mailbox->Post(task); });
}

// The daemon answers a batch as a whole, so one absent rank would hold up all the others.
Milliseconds Endpoint::AnswerWithin(size_t items, uint8_t rounds) {
  return Milliseconds(items == 1 ? 0 : 32 << std::min<int>(rounds, 4));
}

}  // namespace xrcm::client

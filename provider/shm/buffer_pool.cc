#include "provider/shm/buffer_pool.h"

namespace xrcm::ofi::shm {
namespace {

// A peer that runs reads its ring well within this time of a wake-up.
constexpr std::chrono::milliseconds kLoanPeriod(5);

}  // namespace

template <typename Predicate>
void BufferPool::TakeBackIf(const Predicate& is_over) {
  idle_.reserve(idle_.size() + loans_.size());
  std::erase_if(loans_, [&](const Loan& loan) {
    if (!is_over(loan)) return false;
    idle_.push_back(loan.buffer);
    --loan.peer->buffers_held;
    overdue_ -= loan.overdue ? 1 : 0;
    return true;
  });
}

// The last kMaxPeers buffers go only to peers that hold none, so each can always get one.
bool BufferPool::CanLendTo(const LocalPeer& peer) const {
  return peer.buffers_held < (loans_.size() < kMaxBuffers - kMaxPeers ? kBuffersPerPeer : 1) &&
         loans_.size() - overdue_ < kSharedBuffers;
}

std::optional<uint16_t> BufferPool::Lend(LocalPeer& peer) {
  if (!CanLendTo(peer)) {
    TakeBackIf([](const Loan& loan) { return loan.peer->out.IsConsumed(loan.position); });
    if (!CanLendTo(peer) && peer.buffers_held < kBuffersPerPeer) WaitForHolders();
    if (!CanLendTo(peer)) return std::nullopt;
  }
  // With none idle, the loans are exactly the buffers that have been used so far.
  const auto buffer = idle_.empty() ? static_cast<uint16_t>(loans_.size()) : idle_.back();
  loans_.push_back({&peer, peer.out.position(), buffer});
  if (!idle_.empty()) idle_.pop_back();
  ++peer.buffers_held;
  return buffer;
}

void BufferPool::WaitForHolders() {
  const auto now = std::chrono::steady_clock::now();
  for (Loan& loan : loans_) {
    if (loan.overdue) continue;
    AskForRoom(*loan.peer);
    if (!loan.due_at) loan.due_at = now + kLoanPeriod;
    loan.overdue = now >= *loan.due_at;
    overdue_ += loan.overdue ? 1 : 0;
  }
}

void BufferPool::TakeBackFrom(const LocalPeer& peer) {
  TakeBackIf([&](const Loan& loan) { return loan.peer == &peer; });
}

}  // namespace xrcm::ofi::shm

#include "provider/protocol/fence_queue.h"

#include <algorithm>

namespace xrcm::ofi {

int FenceQueue::Add(Peer& peer, const Operation& send) {
  RmaOperation stored = {.flags = send.flags, .context = send.context, .data = send.data};
  stored.source.Assign(send.segments);
  if (stored.source.size() > kInjectSize && send.has(FI_INJECT)) return -FI_EMSGSIZE;
  AddEntry(peer, stored).tag = send.tag;
  return 0;
}

void FenceQueue::Add(Peer& peer, const RmaOperation& access) { AddEntry(peer, access); }

FenceQueue::Entry& FenceQueue::AddEntry(Peer& peer, const RmaOperation& operation) {
  if (peer.fence_queue_id == 0) peer.fence_queue_id = ++last_queue_id_;
  Queue& queue = queues_[peer.fence_queue_id];
  queue.peer = &peer;
  Entry& entry = queue.entries.emplace_back(Entry{operation});
  if (operation.has(FI_INJECT)) entry.operation.CopyInputsTo(entry.injected);
  ++peer.fenced;
  return entry;
}

bool FenceQueue::Cancel(const void* context) {
  for (auto& [id, queue] : queues_) {
    const auto found = std::ranges::find_if(
        queue.entries, [=](const Entry& entry) { return entry.operation.context == context; });
    if (found == queue.entries.end()) continue;
    // What was posted behind a fence still waits for all that was before it.
    if (const auto next = std::next(found); next != queue.entries.end()) {
      next->operation.flags |= found->operation.flags & FI_FENCE;
    }
    Fail(*found, {FI_ECANCELED});
    queue.entries.erase(found);
    --queue.peer->fenced;
    return true;
  }
  return false;
}

void FenceQueue::OnPeerFailed(Peer& peer, const Failure& failure) {
  const auto queue = queues_.extract(peer.fence_queue_id);
  if (queue.empty()) return;
  peer.fenced = 0;
  for (const Entry& entry : queue.mapped().entries) Fail(entry, failure);
}

bool FenceQueue::has_silent_entries() const {
  const auto is_silent = [](const Entry& entry) { return !entry.operation.has(FI_COMPLETION); };
  return std::ranges::any_of(queues_, [&](const auto& queue) {
    return std::ranges::any_of(queue.second.entries, is_silent);
  });
}

void FenceQueue::StartUnblocked() {
  for (auto next = queues_.begin(); next != queues_.end();) {
    auto& [peer, entries] = next->second;
    while (!entries.empty() && !MustWait(*peer, entries.front().operation.flags)) {
      Start(*peer, entries.front());
      entries.pop_front();
      --peer->fenced;
    }
    next = entries.empty() ? queues_.erase(next) : std::next(next);
  }
}

void FenceQueue::Start(Peer& peer, const Entry& entry) {
  const RmaOperation& operation = entry.operation;
  if (peer.gone()) return Fail(entry, peer.failure());
  if (operation.has(FI_RMA | FI_ATOMIC)) return initiator_.Start(peer, operation);
  const int result = sender_.StartSend(peer, {.flags = operation.flags,
                                              .segments = operation.source.segments(),
                                              .context = operation.context,
                                              .tag = entry.tag,
                                              .data = operation.data});
  if (result != 0) Fail(entry, FromErrno(-result, "cannot send to " + peer.address().ToString()));
}

void FenceQueue::Fail(const Entry& entry, const Failure& failure) {
  const RmaOperation& operation = entry.operation;
  if (operation.has(FI_RMA | FI_ATOMIC)) return initiator_.ReportEnd(operation, failure);
  sent_.ReportTransfer({operation.context, FI_SEND | (operation.flags & (FI_MSG | FI_TAGGED))},
                       kNoSource, failure, operation.has(FI_COMPLETION));
}

}  // namespace xrcm::ofi

#include "provider/protocol/wait_list.h"

#include <cstring>

namespace xrcm::ofi {

void WaitEntry::Withdraw() { list_->Remove(*this); }

void WaitList::Add(WaitEntry& entry, xrcm_operation operation, PeerName peer, uint64_t bytes) {
  if (entry.listed()) return;
  entry.list_ = this;
  entry.operation_ = operation;
  entry.peer_ = peer;
  entry.bytes_ = bytes;
  entry.since_ns_ = survey_ns_;
  ListFor(entry).PushBack(&entry);
  if (oldest() == &entry) PublishOldest();
}

void WaitList::Remove(WaitEntry& entry) {
  const bool was_oldest = oldest() == &entry;
  ListFor(entry).Remove(&entry);
  entry.list_ = nullptr;
  if (was_oldest) PublishOldest();
}

void WaitList::PublishOldest() {
  const WaitEntry* const entry = oldest();
  if (entry == nullptr) return counters_.SetOldestWait(nullptr);
  xrcm_wait wait = {.operation = entry->operation_,
                    .rank = entry->peer_.rank,
                    .since_ns = entry->since_ns_,
                    .bytes = entry->bytes_};
  if (const xrcm_traffic* const node = entry->peer_.node) {
    std::memcpy(wait.node, node->node, sizeof(wait.node));
  }
  counters_.SetOldestWait(&wait);
}

}  // namespace xrcm::ofi

#include "client/lib/watchlist.h"

#include "client/lib/endpoint/endpoint.h"
#include "client/lib/names.h"

namespace xrcm::client {
namespace {

// The news of a queue's end can overtake the answer that names the queue, so the latest ends are
// remembered. If one is forgotten too soon, the first request to that queue finds it out.
constexpr size_t kRememberedEnds = 1024;

}  // namespace

bool Watchlist::Add(QueueId queue, QueueKey key, Endpoint& endpoint,
                    xrcm_destination* destination) {
  {
    const std::lock_guard lock(mutex_);
    watchers_.emplace(queue, Watcher{key, &endpoint, destination});
    if (!recently_gone_.contains(queue)) return true;
  }
  ReportGone(queue);
  return false;
}

void Watchlist::Remove(QueueId queue, const xrcm_destination* destination) {
  const std::lock_guard lock(mutex_);
  for (auto [entry, end] = watchers_.equal_range(queue); entry != end; ++entry) {
    if (entry->second.destination != destination) continue;
    watchers_.erase(entry);
    return;
  }
}

void Watchlist::Remove(const Endpoint& endpoint) {
  const std::lock_guard lock(mutex_);
  std::erase_if(watchers_, [&](const auto& entry) { return entry.second.endpoint == &endpoint; });
}

void Watchlist::ReportGone(QueueId queue) {
  const std::lock_guard lock(mutex_);
  if (!recently_gone_.contains(queue)) {
    recently_gone_order_.push_back(queue);
    recently_gone_.insert(queue);
  }
  if (recently_gone_order_.size() > kRememberedEnds) {
    recently_gone_.erase(recently_gone_order_.front());
    recently_gone_order_.pop_front();
  }
  const auto [first, end] = watchers_.equal_range(queue);
  for (auto entry = first; entry != end; ++entry) {
    const QueueKey key = entry->second.key;
    // The endpoint first, so that a post that follows the event is refused.
    Endpoint* const endpoint = entry->second.endpoint;
    endpoint->mailbox().Post([endpoint, queue, key] { endpoint->OnQueueGone(queue, key); });
    events_.Push({.type = XRCM_EVENT_DESTINATION_GONE,
                  .endpoint = endpoint,
                  .destination = entry->second.destination,
                  .address = {queue.node->c_str(), key.rank, key.index}},
                 Describe(*queue.node, key) + " is gone");
  }
  watchers_.erase(first, end);
}

std::vector<std::pair<QueueId, QueueKey>> Watchlist::List(const std::string* node) {
  const std::lock_guard lock(mutex_);
  std::vector<std::pair<QueueId, QueueKey>> queues;
  auto entry = node == nullptr ? watchers_.begin() : watchers_.lower_bound({node, 0});
  for (; entry != watchers_.end() && (node == nullptr || entry->first.node == node); ++entry) {
    if (queues.empty() || queues.back().first != entry->first) {
      queues.emplace_back(entry->first, entry->second.key);
    }
  }
  return queues;
}

}  // namespace xrcm::client

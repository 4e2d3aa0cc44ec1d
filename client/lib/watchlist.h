// The resolved destinations of all of a domain's endpoints, so that the end of a queue becomes an
// event whether or not its endpoint is being polled. Any thread.
#ifndef CLIENT_LIB_WATCHLIST_H_
#define CLIENT_LIB_WATCHLIST_H_

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "client/lib/events.h"
#include "client/lib/rpc/messages.h"

namespace xrcm::client {

class Endpoint;

// `node` comes from Domain::Intern, so the pointer identifies it.
struct QueueId {
  const std::string* node = nullptr;
  uint64_t incarnation = 0;

  friend auto operator<=>(const QueueId&, const QueueId&) = default;
};

class Watchlist {
 public:
  explicit Watchlist(EventQueue& events) : events_(events) {}

  // False if the news of the queue's end has overtaken the answer that named it.
  bool Add(QueueId queue, QueueKey key, Endpoint& endpoint, xrcm_destination* destination);
  void Remove(QueueId queue, const xrcm_destination* destination);
  void Remove(const Endpoint& endpoint);
  // Tells each endpoint that has the queue, and the application, once.
  void ReportGone(QueueId queue);
  // The queues of one node, or of all for null.
  std::vector<std::pair<QueueId, QueueKey>> List(const std::string* node);

 private:
  struct Watcher {
    QueueKey key;
    Endpoint* endpoint;
    xrcm_destination* destination;
  };

  EventQueue& events_;
  std::mutex mutex_;
  std::multimap<QueueId, Watcher> watchers_;
  std::set<QueueId> recently_gone_;
  std::deque<QueueId> recently_gone_order_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_WATCHLIST_H_

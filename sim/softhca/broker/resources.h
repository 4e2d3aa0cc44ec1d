// What the broker hands out: pages of the arena, numbers, and event descriptors. All of it belongs
// to the broker's one thread.

#ifndef SIM_SOFTHCA_BROKER_RESOURCES_H_
#define SIM_SOFTHCA_BROKER_RESOURCES_H_

#include <pthread.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <queue>
#include <string>
#include <unordered_set>
#include <vector>

#include "sim/softhca/common/layout.h"
#include "sim/softhca/common/wire.h"

namespace softhca {

// Throws std::system_error with errno unless `ok`. For start-up only.
void Require(bool ok, const std::string& what);

// Makes a lock that processes share, and that its holder's death releases.
void InitRobustLock(pthread_mutex_t* lock);

// Owns the arena. It allocates onward from its last allocation, so that freed pages rest for as
// long as possible; layout.h says why.
class PageAllocator {
 public:
  PageAllocator();
  ~PageAllocator();

  int fd() const { return fd_.get(); }
  Arena arena() const { return Arena(base_); }

  // Zeroed pages, or 0 if the arena is full.
  Page Allocate(size_t bytes);
  void Free(Page page);

 private:
  void Zero(Page page, uint32_t count) const;

  Fd fd_;
  void* base_;
  std::map<Page, uint32_t> used_;
  Page next_;
  bool wrapped_ = false;
};

// Gives the lowest free number, so a freed one comes back at once.
class NumberPool {
 public:
  NumberPool(uint32_t first, uint32_t count) : next_(first), end_(first + count) {}

  std::optional<uint32_t> Take();
  void Give(uint32_t number) { freed_.push(number); }

 private:
  uint32_t next_;
  uint32_t end_;
  std::priority_queue<uint32_t, std::vector<uint32_t>, std::greater<>> freed_;
};

// The writing end of an async_fd or a completion channel. It keeps what the socket has no room for.
class EventQueue {
 public:
  // While there is a backlog, `epoll` reports this object when Flush can go on.
  explicit EventQueue(int epoll) : epoll_(epoll) {}
  EventQueue(const EventQueue&) = delete;
  EventQueue& operator=(const EventQueue&) = delete;

  // Gives the reading end; it is empty if descriptors have run out.
  Fd Open();
  void Push(Event event);
  void Flush();
  // Takes back the unread events of an object, as Linux does when it is destroyed. `reader` is the
  // reading end.
  void Withdraw(uint32_t handle, const Fd& reader);

 private:
  int epoll_;
  Fd socket_;
  std::deque<Event> backlog_;
  std::unordered_set<uint32_t> mentioned_;
  bool watched_ = false;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_BROKER_RESOURCES_H_

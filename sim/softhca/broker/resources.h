// What the broker hands out: pages of the arena, numbers, and replies. All of it belongs to the
// broker's one thread.

#ifndef SIM_SOFTHCA_BROKER_RESOURCES_H_
#define SIM_SOFTHCA_BROKER_RESOURCES_H_

#include <pthread.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <queue>
#include <string>
#include <vector>

#include "sim/softhca/common/layout.h"
#include "sim/softhca/common/wire.h"

namespace softhca {

// One request, and what goes back.
struct Call {
  Request request;
  Fd received;
  Reply reply;
  Fd to_send;
};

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

}  // namespace softhca

#endif  // SIM_SOFTHCA_BROKER_RESOURCES_H_

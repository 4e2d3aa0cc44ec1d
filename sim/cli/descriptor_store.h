// A service's file descriptor store, with systemd's rules. Its Service owns it and calls it from
// the supervisor's loop.

#ifndef SIM_CLI_DESCRIPTOR_STORE_H_
#define SIM_CLI_DESCRIPTOR_STORE_H_

#include <list>
#include <string>

#include "sim/cli/event_loop.h"
#include "sim/cli/posix.h"

namespace sim {

class DescriptorStore {
 public:
  struct Entry {
    std::string name;
    Fd fd;
    EventLoop::Subscription hang_up;
  };

  DescriptorStore(EventLoop& loop, size_t capacity) : loop_(loop), capacity_(capacity) {}

  // False if the store is full; the sender is never told. A second copy of an open file is dropped.
  // With `poll`, the descriptor is dropped when it hangs up.
  bool Add(const std::string& name, Fd fd, bool poll);
  // Removes every descriptor of that name.
  void Remove(const std::string& name);
  void Clear() { entries_.clear(); }

  const std::list<Entry>& entries() const { return entries_; }

 private:
  EventLoop& loop_;
  size_t capacity_;
  std::list<Entry> entries_;
};

}  // namespace sim

#endif  // SIM_CLI_DESCRIPTOR_STORE_H_

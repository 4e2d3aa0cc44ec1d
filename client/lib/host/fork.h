// What the library does when its process forks. Any thread.
//
// A child has none of the parent's threads, and shares its sockets and its device rings. So the
// child must not touch any object that it inherited, but it can make objects of its own.
#ifndef CLIENT_LIB_HOST_FORK_H_
#define CLIENT_LIB_HOST_FORK_H_

#include <atomic>
#include <cstdint>

namespace xrcm::client {

// Whether this process was forked from one that had begun to use the library.
bool IsForkedChild();

// Has a child call `reset` before fork returns there, to forget the parent's global state. Call it
// when the library is loaded. A function's static variable would not do: a child that is forked
// during its initialisation would wait for that for ever.
bool ResetInChildren(void (*reset)());

// A global that is never destroyed, since the library's threads run on while the process exits.
template <typename T>
union Immortal {
  Immortal() : value() {}
  ~Immortal() {}
  T* operator->() { return &value; }

  T value;
};

// A child gets /dev/null in place of `fd`. Otherwise its copy would keep the parent's SRQs, QPs
// and sockets alive after the parent's death.
void KeepFromChildren(int fd);
// Before such a descriptor is closed. A socket does not need it.
void StopKeepingFromChildren(int fd);

// A flag that every child finds set. An object holds one to tell whether it was inherited.
class ForkFlag {
 public:
  ForkFlag();
  ForkFlag(const ForkFlag&) = delete;
  ~ForkFlag();

  bool set() const { return word.load(std::memory_order_relaxed) != 0; }

  // Pointer-sized, so that xrcm_post can OR it with `wr->next` and branch once. A Mailbox also sets
  // its flag when it has work.
  std::atomic<uintptr_t> word = 0;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_HOST_FORK_H_

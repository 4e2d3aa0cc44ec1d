// A poll set: tells in one call which of a domain's completion queues and counters have news. Its
// entry points take the domain's lock.

#ifndef PROVIDER_API_POLL_SET_H_
#define PROVIDER_API_POLL_SET_H_

#include <list>

#include "provider/api/completion_queue.h"
#include "provider/api/counter.h"

namespace xrcm::ofi {

class PollSet : public fid_poll, public Parent {
 public:
  using Fid = fid_poll;

  static int Open(fid_domain* domain, fi_poll_attr* attr, fid_poll** out);

 private:
  // One of the two is set.
  struct Member {
    const struct fid* handle() const { return queue ? &queue->fid : &counter->fid; }

    Use<CompletionQueue> queue;
    Use<Counter> counter;
    uint64_t counter_changes_seen = 0;
    Use<PollSet> set;  // A set with members cannot be closed.
  };

  explicit PollSet(Domain* domain);

  static int Poll(fid_poll* set, void** contexts, int count);
  static int Add(fid_poll* set, struct fid* object, uint64_t flags);
  static int Delete(fid_poll* set, struct fid* object, uint64_t flags);

  const Use<Domain> domain_;
  std::list<Member> members_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_POLL_SET_H_

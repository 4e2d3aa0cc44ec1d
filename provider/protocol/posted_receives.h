// The receives that wait for a message, in the order of their posting. Finding a message's receive
// takes one lookup for each Pattern in use, however many there are. An endpoint has one of these
// for tagged messages and one for the rest. It owns no receive, and is used under the domain's
// lock.

#ifndef PROVIDER_PROTOCOL_POSTED_RECEIVES_H_
#define PROVIDER_PROTOCOL_POSTED_RECEIVES_H_

#include <vector>

#include "provider/protocol/matching.h"

namespace xrcm::ofi {

class PostedReceives {
 public:
  void Add(Receive* receive) {
    if (indexed_) [[unlikely]]
      AddToIndexes(receive);
    receive->order = ++posted_;
    ListOf(*receive).PushBack(receive);
    all_.PushBack(receive);
  }
  void Remove(Receive* receive) {
    ListOf(*receive).Remove(receive);
    all_.Remove(receive);
    receive->wait.End();
    if (indexed_) [[unlikely]]
      RemoveFromIndexes(receive);
  }

  // Each of these gives the earliest, or null if there is none.
  Receive* Find(SourceQueues& source, uint64_t tag) {
    Receive* const first = source.receives.front();
    if (first != nullptr && any_source_.empty() && first->filter.AllowsTag(tag)) [[likely]]
      return first;
    return Search(source, tag);
  }
  Receive* FindByContext(const void* context);
  Receive* oldest() const { return all_.front(); }

  // Lists the receives that were posted since the last survey. A multi-receive is a standing
  // buffer, for which nobody waits.
  void SurveyWaits(WaitList& waits);

 private:
  struct ByFilter {
    static Link<Receive>& LinkOf(Receive& receive) { return receive.by_filter; }
    static uint64_t HashOf(const Receive& receive) { return receive.filter.Hash(); }
  };
  struct ByContext {
    static uint64_t Hash(const void* context) {
      return MixBits(reinterpret_cast<uintptr_t>(context));
    }
    static Link<Receive>& LinkOf(Receive& receive) { return receive.by_context; }
    static uint64_t HashOf(const Receive& receive) { return Hash(receive.context); }
  };
  struct PatternInUse {
    Pattern pattern;
    size_t receives = 0;
  };

  List<Receive, &Receive::in_source>& ListOf(const Receive& receive) {
    return receive.filter.source != nullptr ? receive.filter.source->receives : any_source_;
  }
  Receive* Search(SourceQueues& source, uint64_t tag);
  void StartFilterIndex();
  PatternInUse& FindOrAddPattern(const Pattern& pattern);
  [[gnu::noinline]] void AddToIndexes(Receive* receive);
  [[gnu::noinline]] void RemoveFromIndexes(Receive* receive);

  uint64_t posted_ = 0;
  List<Receive, &Receive::in_source> any_source_;
  List<Receive, &Receive::in_all> all_;
  bool indexed_ = false;  // Either index may have been started.
  HashIndex<Receive, ByFilter> by_filter_;
  std::vector<PatternInUse> patterns_;  // Those in `by_filter_`.
  HashIndex<Receive, ByContext> by_context_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_POSTED_RECEIVES_H_

// The messages that wait for a receive, in the order of their arrival. They are indexed by each
// Pattern whose searches have been long, so a search takes one lookup however many there are. An
// endpoint has one of these for tagged messages and one for the rest. It owns no message, and is
// used under the domain's lock.

#ifndef PROVIDER_PROTOCOL_UNEXPECTED_MESSAGES_H_
#define PROVIDER_PROTOCOL_UNEXPECTED_MESSAGES_H_

#include <vector>

#include "provider/protocol/matching.h"

namespace xrcm::ofi {

class UnexpectedMessages {
 public:
  void Add(Unexpected* message);
  void Remove(Unexpected* message);

  // Each of these gives the earliest, or null if there is none.
  Unexpected* Find(const Filter& filter) { return all_.empty() ? nullptr : Search(filter); }
  Unexpected* oldest() const { return all_.front(); }

 private:
  struct ByPattern {
    Filter FilterOf(const Unexpected& message) const {
      return Filter::Taking(pattern, message.source, message.message.header.tag);
    }
    Link<Unexpected>& LinkOf(Unexpected& message) const { return message.by_pattern[link]; }
    uint64_t HashOf(const Unexpected& message) const { return FilterOf(message).Hash(); }

    Pattern pattern;
    size_t link = 0;
  };
  using Index = HashIndex<Unexpected, ByPattern>;

  Unexpected* Search(const Filter& filter);
  Index& StartIndex(const Pattern& pattern);

  List<Unexpected, &Unexpected::in_all> all_;
  size_t count_ = 0;
  std::vector<Index> indexes_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_UNEXPECTED_MESSAGES_H_

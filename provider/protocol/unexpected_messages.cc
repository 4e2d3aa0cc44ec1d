#include "provider/protocol/unexpected_messages.h"

#include <cstdint>

namespace xrcm::ofi {

void UnexpectedMessages::Add(Unexpected* message) {
  message->source->messages.PushBack(message);
  all_.PushBack(message);
  ++count_;
  for (Index& index : indexes_) index.Insert(message);
}

void UnexpectedMessages::Remove(Unexpected* message) {
  message->source->messages.Remove(message);
  all_.Remove(message);
  if (--count_ == 0) indexes_.clear();
  for (Index& index : indexes_) index.Remove(message);
}

Unexpected* UnexpectedMessages::Search(const Filter& filter) {
  const auto look_up = [&filter](Index& index) {
    return index.Find(filter.Hash(), [&](const Unexpected& message) {
      return index.keying().FilterOf(message) == filter;
    });
  };
  for (Index& index : indexes_) {
    if (index.keying().pattern == filter.pattern()) return look_up(index);
  }
  const auto allowed = [&filter](const Unexpected& unexpected) {
    return filter.AllowsTag(unexpected.message.header.tag);
  };
  const size_t limit = indexes_.size() < Unexpected::kIndexes ? kLongestWalk : SIZE_MAX;
  bool too_long = false;
  Unexpected* const found = filter.source != nullptr
                                ? filter.source->messages.FindAmongFirst(limit, allowed, too_long)
                                : all_.FindAmongFirst(limit, allowed, too_long);
  return too_long ? look_up(StartIndex(filter.pattern())) : found;
}

UnexpectedMessages::Index& UnexpectedMessages::StartIndex(const Pattern& pattern) {
  Index empty(ByPattern{pattern, indexes_.size()});
  empty.Start(count_);
  Index& index = indexes_.emplace_back(std::move(empty));
  for (Unexpected* each = all_.front(); each != nullptr; each = each->in_all.next) {
    index.Insert(each);
  }
  return index;
}

}  // namespace xrcm::ofi

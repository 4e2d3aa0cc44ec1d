#include "provider/protocol/posted_receives.h"

#include <algorithm>

namespace xrcm::ofi {
namespace {

Receive* EarlierOf(Receive* a, Receive* b) {
  return a == nullptr || (b != nullptr && b->order < a->order) ? b : a;
}

}  // namespace

Receive* PostedReceives::Search(SourceQueues& source, uint64_t tag) {
  if (!by_filter_.started()) {
    const auto allows = [tag](const Receive& receive) { return receive.filter.AllowsTag(tag); };
    bool too_long = false;
    Receive* const directed = source.receives.FindAmongFirst(kLongestWalk, allows, too_long);
    const auto ends_walk = [&](const Receive& receive) {
      return allows(receive) || (directed != nullptr && directed->order < receive.order);
    };
    Receive* const wild = any_source_.FindAmongFirst(kLongestWalk, ends_walk, too_long);
    if (!too_long) return EarlierOf(directed, wild);
    StartFilterIndex();
  }
  Receive* earliest = nullptr;
  for (const PatternInUse& each : patterns_) {
    const Filter wanted = Filter::Taking(each.pattern, &source, tag);
    earliest = EarlierOf(earliest, by_filter_.Find(wanted.Hash(), [&](const Receive& receive) {
      return receive.filter == wanted;
    }));
  }
  return earliest;
}

// All that can run out of memory comes before the index counts as started.
void PostedReceives::StartFilterIndex() {
  patterns_.clear();
  size_t count = 0;
  for (Receive* each = all_.front(); each != nullptr; each = each->in_all.next) {
    ++count;
    ++FindOrAddPattern(each->filter.pattern()).receives;
  }
  by_filter_.Start(count);
  indexed_ = true;
  for (Receive* each = all_.front(); each != nullptr; each = each->in_all.next) {
    by_filter_.Insert(each);
  }
}

Receive* PostedReceives::FindByContext(const void* context) {
  const auto has_context = [=](const Receive& receive) { return receive.context == context; };
  if (!by_context_.started()) {
    bool too_long = false;
    Receive* const found = all_.FindAmongFirst(kLongestWalk, has_context, too_long);
    if (!too_long) return found;
    by_context_.Start(0);
    indexed_ = true;
    for (Receive* each = all_.front(); each != nullptr; each = each->in_all.next) {
      by_context_.Insert(each);
    }
  }
  return by_context_.Find(ByContext::Hash(context), has_context);
}

PostedReceives::PatternInUse& PostedReceives::FindOrAddPattern(const Pattern& pattern) {
  const auto found = std::ranges::find(patterns_, pattern, &PatternInUse::pattern);
  return found != patterns_.end() ? *found : patterns_.emplace_back(PatternInUse{pattern});
}

void PostedReceives::AddToIndexes(Receive* receive) {
  if (by_filter_.started()) ++FindOrAddPattern(receive->filter.pattern()).receives;
  by_filter_.Insert(receive);
  by_context_.Insert(receive);
}

void PostedReceives::RemoveFromIndexes(Receive* receive) {
  if (all_.empty()) {
    by_filter_.Stop();
    by_context_.Stop();
    indexed_ = false;
    return;
  }
  by_filter_.Remove(receive);
  by_context_.Remove(receive);
  if (!by_filter_.started()) return;
  PatternInUse& in_use = FindOrAddPattern(receive->filter.pattern());
  if (--in_use.receives != 0) return;
  in_use = patterns_.back();
  patterns_.pop_back();
}

void PostedReceives::SurveyWaits(WaitList& waits) {
  Receive* first_new = nullptr;
  for (Receive* each = all_.back(); each != nullptr && !each->wait.listed();
       each = each->in_all.previous) {
    first_new = each;
  }
  for (Receive* each = first_new; each != nullptr; each = each->in_all.next) {
    if ((each->flags & FI_MULTI_RECV) != 0) continue;
    const SourceQueues* const source = each->filter.source;
    waits.Add(each->wait, XRCM_OPERATION_RECEIVE, source != nullptr ? source->name : PeerName{},
              each->buffers.size());
  }
}

}  // namespace xrcm::ofi

#include "provider/api/poll_set.h"

#include <algorithm>

namespace xrcm::ofi {

int PollSet::Open(fid_domain* domain, fi_poll_attr* attr, fid_poll** out) {
  if (attr != nullptr && attr->flags != 0) return -FI_EBADFLAGS;
  return Guarded([&] {
    *out = new PollSet(static_cast<Domain*>(domain));
    return 0;
  });
}

PollSet::PollSet(Domain* domain) : domain_(domain) {
  static fi_ops_poll operations = {
      .size = sizeof(fi_ops_poll), .poll = Poll, .poll_add = Add, .poll_del = Delete};
  fid = {FI_CLASS_POLL, nullptr, &closing_ops<PollSet>};
  ops = &operations;
}

int PollSet::Poll(fid_poll* set, void** contexts, int count) {
  auto& self = *static_cast<PollSet*>(set);
  if (self.domain_->inherited()) return -ECHILD;
  std::unique_lock lock(*self.domain_);
  const bool any_failed = self.domain_->Progress();
  int found = 0;
  for (Member& member : self.members_) {
    if (found >= count) break;
    const bool has_news = member.queue
                              ? member.queue->IsReadable(any_failed)
                              : member.counter->HasChangedSince(member.counter_changes_seen);
    if (has_news) contexts[found++] = member.handle()->context;
  }
  lock.unlock();
  if (found == 0) self.domain_->YieldIfContended();
  return found;
}

int PollSet::Add(fid_poll* set, struct fid* object, uint64_t flags) {
  auto& self = *static_cast<PollSet*>(set);
  if (flags != 0) return -FI_EBADFLAGS;
  if (object == nullptr || !(Is<CompletionQueue>(*object) || Is<Counter>(*object))) {
    return -FI_EINVAL;
  }
  if (self.domain_->inherited()) return -ECHILD;
  const auto add = [&]<typename T>(Use<T> Member::* slot) {
    if (ObjectOf<T>(object)->domain() != self.domain_.get()) return -FI_EDOMAIN;
    Member& member = self.members_.emplace_back();
    (member.*slot).Set(ObjectOf<T>(object));
    member.set.Set(&self);
    return 0;
  };
  return Guarded([&] {
    const std::lock_guard lock(*self.domain_);
    if (std::ranges::count(self.members_, object, &Member::handle) != 0) return -FI_EALREADY;
    return Is<Counter>(*object) ? add(&Member::counter) : add(&Member::queue);
  });
}

int PollSet::Delete(fid_poll* set, struct fid* object, uint64_t flags) {
  auto& self = *static_cast<PollSet*>(set);
  if (flags != 0) return -FI_EBADFLAGS;
  if (self.domain_->inherited()) return -ECHILD;
  const std::lock_guard lock(*self.domain_);
  const size_t removed =
      self.members_.remove_if([object](const Member& member) { return member.handle() == object; });
  return removed != 0 ? 0 : -FI_EINVAL;
}

}  // namespace xrcm::ofi

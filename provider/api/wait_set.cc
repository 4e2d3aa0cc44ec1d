#include "provider/api/wait_set.h"

#include <span>

#include "provider/api/completion_queue.h"
#include "provider/api/counter.h"
#include "provider/api/event_queue.h"

namespace xrcm::ofi {
namespace {

// Calls `visit` with the object in its own type. -FI_EINVAL if it is of a type that has no waits.
template <typename Visit>
int VisitWaitable(fid& object, const Visit& visit) {
  if (Is<CompletionQueue>(object)) return visit(*ObjectOf<CompletionQueue>(&object));
  if (Is<Counter>(object)) return visit(*ObjectOf<Counter>(&object));
  if (Is<EventQueue>(object)) return visit(*ObjectOf<EventQueue>(&object));
  return Is<WaitSet>(object) ? visit(*ObjectOf<WaitSet>(&object)) : -FI_EINVAL;
}

}  // namespace

int WaitSet::Open(fid_fabric* fabric, fi_wait_attr* attr, fid_wait** out) {
  if (attr == nullptr || attr->wait_obj == FI_WAIT_NONE || attr->wait_obj == FI_WAIT_SET) {
    return -FI_EINVAL;
  }
  if (attr->flags != 0) return -FI_EBADFLAGS;
  return Guarded([&] {
    return OpenWaitable(new WaitSet(static_cast<Fabric*>(fabric)), attr->wait_obj, nullptr, out);
  });
}

WaitSet::WaitSet(Fabric* fabric) : fabric_(fabric) {
  static fi_ops_wait operations = {.size = sizeof(fi_ops_wait), .wait = Wait};
  fid = {FI_CLASS_WAIT, nullptr, &closing_ops<WaitSet>};
  ops = &operations;
}

// A thread that sleeps already has not armed the new member, so it must look again.
void WaitSet::Add(struct fid& member) {
  const std::lock_guard lock(mutex_);
  members_.push_back(&member);
  wait_.Wake();
}

void WaitSet::Remove(struct fid& member) {
  const std::lock_guard lock(mutex_);
  std::erase(members_, &member);
}

int WaitSet::ArmUnlessReady() {
  const std::lock_guard lock(mutex_);
  for (struct fid* const member : members_) {
    const int result = VisitWaitable(*member, [](auto& object) { return object.ArmUnlessReady(); });
    if (result != 0) return result;
  }
  return 0;
}

int WaitSet::Wait(fid_wait* set, int timeout_ms) {
  auto& self = *static_cast<WaitSet*>(set);
  int result = 0;
  // Looking at the members has armed them too.
  const bool ended = self.wait_.Block(
      timeout_ms, WaitObject::OnSignal::kGoOn,
      [&] { return (result = self.ArmUnlessReady()) != 0; }, [] { return true; });
  if (!ended) return -FI_ETIMEDOUT;
  return result == -FI_EAGAIN ? 0 : result;
}

int TryWait(fid_fabric*, fid** objects, int count) {
  if (count < 0 || (objects == nullptr && count != 0)) return -FI_EINVAL;
  const auto try_wait = [](auto& object) {
    if (!object.wait_object().allows_blocking()) return -FI_EINVAL;
    object.wait_object().ClearDescriptor();
    return object.ArmUnlessReady();
  };
  for (fid* const object : std::span(objects, count)) {
    if (object == nullptr) return -FI_EINVAL;
    if (const int result = VisitWaitable(*object, try_wait)) return result;
  }
  return 0;
}

}  // namespace xrcm::ofi

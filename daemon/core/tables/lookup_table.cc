#include "daemon/core/tables/lookup_table.h"

namespace xrcm::daemon {
namespace {

// A call that comes this soon after an unfinished one is taken to continue the same wait.
constexpr Time kSameWait = std::chrono::seconds(1);

}  // namespace

bool Lookup::Advance(const std::string& node, const Directory& directory, uint64_t synced) {
  Part& part = unfinished.at(node);
  if (!directory.received) return false;
  if (part.sync != 0 && synced >= part.sync) return true;
  if (kind == kCheck) return !directory.Contains(part.missing[0], checked);
  // Stopping at the first key that is still missing keeps the cost of each change constant.
  while (!part.missing.empty() && directory.queues.contains(part.missing.back())) {
    part.missing.pop_back();
  }
  return part.missing.empty();
}

std::vector<CallId> LookupTable::CallsOf(ClientId client) const {
  std::vector<CallId> calls;
  for (const auto& [call, lookup] : lookups_) {
    if (lookup.client == client) calls.push_back(call);
  }
  return calls;
}

void LookupTable::Add(CallId call, Lookup lookup) {
  for (const auto& [node, part] : lookup.unfinished) {
    Waiters& waiters = by_node_[node];
    if (waiters.calls.empty() && env_.now() - waiters.last_given_up > kSameWait) {
      waiters.since = env_.now();
    }
    waiters.calls.insert(call);
  }
  lookups_[call] = std::move(lookup);
}

void LookupTable::SetSync(CallId call, const std::string& node, uint64_t sync) {
  lookups_.at(call).unfinished.at(node).sync = sync;
}

std::vector<CallId> LookupTable::AdvanceAll(const std::string& node, const Directory& directory,
                                            uint64_t synced) {
  std::vector<CallId> finished;
  Waiters* waiters = Find(by_node_, node);
  if (!waiters) return finished;
  std::erase_if(waiters->calls, [&](CallId call) {
    Lookup& lookup = lookups_.at(call);
    if (!lookup.Advance(node, directory, synced)) return false;
    lookup.unfinished.erase(node);
    if (lookup.unfinished.empty()) finished.push_back(call);
    return true;
  });
  return finished;
}

Lookup LookupTable::Remove(CallId call) {
  Lookup lookup = std::move(lookups_.extract(call).mapped());
  env_.CancelTimer(lookup.timeout);
  for (const auto& [node, part] : lookup.unfinished) {
    Waiters& waiters = by_node_.at(node);
    waiters.calls.erase(call);
    waiters.last_given_up = env_.now();
  }
  return lookup;
}

}  // namespace xrcm::daemon

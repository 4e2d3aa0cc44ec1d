#include "daemon/core/tables/connect_call_table.h"

namespace xrcm::daemon {

std::vector<CallId> ConnectCallTable::CallsOf(ClientId client) const {
  std::vector<CallId> calls;
  for (const auto& [id, entry] : calls_) {
    if (entry.call.client == client) calls.push_back(id);
  }
  return calls;
}

size_t ConnectCallTable::CountCallsOf(const std::function<bool(ClientId)>& chosen) const {
  size_t count = 0;
  for (const auto& [id, entry] : calls_) count += chosen(entry.call.client);
  return count;
}

void ConnectCallTable::Add(CallId id, ConnectCall call, const std::set<ConnectionSlot>& awaited) {
  for (const ConnectionSlot& slot : awaited) by_slot_[slot].insert(id);
  calls_[id] = {std::move(call), awaited.size()};
}

std::vector<CallId> ConnectCallTable::FinishAttempt(const ConnectionSlot& slot) {
  std::vector<CallId> finished;
  if (const auto waiting = by_slot_.extract(slot)) {
    for (CallId id : waiting.mapped()) {
      if (--calls_.at(id).unfinished == 0) finished.push_back(id);
    }
  }
  return finished;
}

ConnectCall ConnectCallTable::Remove(CallId id) {
  ConnectCall call = std::move(calls_.extract(id).mapped().call);
  env_.CancelTimer(call.timeout);
  for (const ConnectCall::Item& item : call.items) EraseFromGroup(by_slot_, item.slot, id);
  return call;
}

}  // namespace xrcm::daemon

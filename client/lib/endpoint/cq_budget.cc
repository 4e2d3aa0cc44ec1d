#include "client/lib/endpoint/cq_budget.h"

#include <algorithm>

namespace xrcm::client {
namespace {

// A recount visits every connection, so it is rare until the CQ is fully reserved.
constexpr size_t kPostsBetweenRecounts = 256;

}  // namespace

size_t CqBudget::MakeRoom(Connection& connection, size_t wanted) {
  ReleaseUnused(connection);
  const size_t in_flight = connection.ring.size();
  const size_t depth = connection.depth.entries();
  if (in_flight >= depth) return 0;
  if (reserved_ >= entries_ ||
      (2 * reserved_ >= entries_ && ++posts_since_recount_ >= kPostsBetweenRecounts)) {
    posts_since_recount_ = 0;
    for (Connection& other : connections_.all()) {
      if (other.cq_entries != 0) ReleaseUnused(other);
    }
  }
  return std::min({wanted, depth - in_flight, entries_ - std::min(entries_, reserved_)});
}

void CqBudget::ReserveRun(Connection& connection) {
  ReleaseUnused(connection);
  Ring& ring = connection.ring;
  const size_t half = entries_ / 2;
  if (reserved_ + 2 > half) return;
  const size_t depth = connection.depth.entries();
  const size_t run =
      std::min({depth / 2, depth - ring.size(), ring.until_wrap(), half - reserved_ - 1});
  ring.limit += run;
  connection.cq_entries += run + 1;
  reserved_ += run + 1;
}

void CqBudget::ReleaseUnused(Connection& connection) {
  Ring& ring = connection.ring;
  size_t needed = ring.size();
  // For the empty write that a flush puts behind an unsignalled request.
  if (needed != 0 && !ring.newest().completes()) ++needed;
  reserved_ = reserved_ - connection.cq_entries + needed;
  connection.cq_entries = needed;
  ring.limit = ring.head;
}

}  // namespace xrcm::client

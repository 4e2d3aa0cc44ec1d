#include "client/lib/endpoint/destination_table.h"

namespace xrcm::client {

Destination& DestinationTable::FindOrAdd(const xrcm_address& address, bool must_exist) {
  Connection& connection = connections_.FindOrAdd(domain_.node_names().Respell(address.node));
  const QueueKey key{address.rank, address.index};
  for (auto [entry, end] = connection.destinations.equal_range(Pack(key)); entry != end; ++entry) {
    Destination& cached = *entry->second;
    // A resolve that waits for its queue and one that must not wait can end differently.
    if (!cached.known() && cached.must_exist != must_exist) continue;
    ++cached.references;
    return cached;
  }
  Destination& destination = destinations_.emplace_back(connection, key, must_exist);
  destination.position = std::prev(destinations_.end());
  connection.destinations.emplace(Pack(key), &destination);
  return destination;
}

void DestinationTable::Fail(Destination& destination, Error error) {
  if (destination.phase() == Destination::Phase::kFailed) return;
  destination.error = std::make_shared<const Error>(std::move(error));
  Connection& connection = *destination.connection;
  auto entry = connection.destinations.equal_range(Pack(destination.key)).first;
  while (entry->second != &destination) ++entry;
  connection.destinations.erase(entry);
  destination.Enter(Destination::Phase::kFailed);
  // With nobody left to reach, an attempt would only wait for a domain that may never return.
  if (connection.users == 0 && connection.is_being_made()) connector_.Drop(connection);
}

void DestinationTable::Release(Destination& destination) {
  if (--destination.references != 0) return;
  domain_.watchlist().Remove({&destination.connection->node(), destination.incarnation},
                             &destination);
  domain_.events().Forget(static_cast<xrcm_destination*>(&destination));
  Fail(destination, {EINVAL, "the destination has been released"});
  if (destination.was_open || destination.resolve.pending) {
    released_.push_back(&destination);
    RequestSweep();
  } else {
    destinations_.erase(destination.position);
  }
}

void DestinationTable::FreeReleased() {
  if (!std::exchange(sweep_due_, false)) return;
  std::erase_if(released_, [this](Destination* destination) {
    Connection& connection = *destination->connection;
    if (destination->resolve.pending || connection.has_verdicts() ||
        connection.ring.CountRequestsTo(destination) != 0) {
      return false;
    }
    destinations_.erase(destination->position);
    return true;
  });
}

}  // namespace xrcm::client

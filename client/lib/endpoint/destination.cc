#include "client/lib/endpoint/destination.h"

#include "client/lib/endpoint/connection.h"
#include "client/lib/names.h"

namespace xrcm::client {

void Destination::Enter(Phase phase) {
  const auto uses_connection = [](Phase any) {
    return any != Phase::kLazy && any != Phase::kFailed;
  };
  if (uses_connection(phase_)) --connection->users;
  if (uses_connection(phase)) ++connection->users;
  if (phase == Phase::kFailed) Close();
  phase_ = phase;
}

xrcm_state Destination::PublicState() const {
  if (open()) return XRCM_STATE_READY;
  if (phase_ == Phase::kFailed) return XRCM_STATE_FAILED;
  if (phase_ == Phase::kLazy) return XRCM_STATE_UNRESOLVED;
  if (!known()) return XRCM_STATE_RESOLVING;
  if (CurrentError() != nullptr) return XRCM_STATE_UNREACHABLE;
  const bool idle = connection->state() == Connection::State::kIdle;
  return idle ? XRCM_STATE_RESOLVED : XRCM_STATE_CONNECTING;
}

const Error* Destination::CurrentError() const {
  if (error != nullptr) return error.get();
  return known() ? connection->failure() : nullptr;
}

xrcm_in_flight Destination::QueryInFlight() const {
  Ring& ring = connection->ring;
  xrcm_in_flight in_flight{.to_node = static_cast<uint32_t>(ring.size()),
                           .to_destination = static_cast<uint32_t>(ring.CountRequestsTo(this))};
  if (!ring.empty() && connection->state() != Connection::State::kBroken) {
    in_flight.oldest = ring.oldest().destination;
    in_flight.oldest_opcode = ring.oldest().opcode;
  }
  in_flight.failed_connects = connection->failed_attempts();
  return in_flight;
}

std::string Destination::Name() const { return Describe(connection->node(), key); }

}  // namespace xrcm::client

#include "provider/channel/rail_selector.h"

#include <algorithm>
#include <tuple>

#include "provider/channel/channel.h"

namespace xrcm::ofi {
namespace {

bool IsClosed(const Rail& rail) { return rail.rail_id().generation == 0; }

bool IsPreferredTo(const Rail& rail, const Rail& other) {
  return rail.role().preference < other.role().preference;
}

}  // namespace

Rail& PreferredRail(const std::vector<Rail*>& rails) {
  return **std::ranges::min_element(rails, {}, [](const Rail* rail) {
    return std::pair(IsClosed(*rail), rail->role().preference);
  });
}

RailSelector::RailSelector(Channel& channel, const ChannelOptions& options)
    : channel_(channel), options_(options) {
  for (Rail* const rail : options.rails) sides_.emplace_back(channel, *rail);
}

void RailSelector::ProbeOtherRails(const Rail& current, TimePoint now) {
  for (SidePath& side : sides_) {
    if (has_striped_ ? &side.rail() != &current : IsPreferredTo(side.rail(), current)) {
      side.Advance(now);
    }
  }
}

bool RailSelector::HasBetterRail(const Rail& current) const {
  return std::ranges::any_of(sides_, [&](const SidePath& side) {
    return side.works() && IsPreferredTo(side.rail(), current);
  });
}

bool RailSelector::TryToStripe(TransferRequest& transfer, const Rail& current) {
  has_striped_ = true;
  ProbeOtherRails(current, options_.clock());
  const size_t most_sides = transfer.size / options_.smallest_stripe - 1;
  SidePath* carriers[kMaxRails];
  size_t count = 0;
  for (SidePath& side : sides_) {
    if (count < most_sides && side.CanCarry(transfer)) carriers[count++] = &side;
  }
  if (count == 0) return false;
  // A transfer that is too short for all rails leaves the next one to the others.
  if (count == most_sides) sides_.splice(sides_.end(), sides_, sides_.begin());

  StripedTransfer& striped = StripedTransfer::Add(transfers_, transfer, count + 1);
  channel_.SubmitUnstriped(striped.stripe(0));
  for (size_t i = 0; i < count; ++i) carriers[i]->Submit(striped.stripe(i + 1));
  return true;
}

void RailSelector::NoteFailure(const Rail& current, bool peer_lacks_rail) {
  for (SidePath& side : sides_) {
    if (&side.rail() == &current) side.NoteFailure(options_.clock(), peer_lacks_rail);
  }
}

// The best of the rails that are known to work; else the one that failed longest ago, so that all
// get their turn.
Path RailSelector::TakeNextPath(const Rail& current) {
  const auto order = [&](const SidePath& side) {
    return std::tuple(IsClosed(side.rail()), &side.rail() == &current, !side.works(),
                      side.works() ? TimePoint::min() : side.failed_at(),
                      side.rail().role().preference);
  };
  return std::ranges::min_element(sides_, {}, order)->TakePath();
}

void RailSelector::CloseSidePaths() {
  for (SidePath& side : sides_) side.Close();
}

}  // namespace xrcm::ofi

// The names of an endpoint's rails. Its peers get a hash of them, by which they can tell whether it
// has a rail that they lack, and may live on there when it has left theirs.

#ifndef PROVIDER_RAIL_RAIL_NAMES_H_
#define PROVIDER_RAIL_RAIL_NAMES_H_

#include <array>
#include <string_view>
#include <vector>

#include "provider/rail/rail.h"

namespace xrcm::ofi {

// In any order. An empty name stands for no rail.
using RailNames = std::array<std::string_view, kMaxRails>;

RailNames NamesOf(const std::vector<Rail*>& rails);
uint32_t HashOf(RailNames names);
// Whether some or all of `rails` have names with this hash.
bool AnySubsetHasHash(const std::vector<Rail*>& rails, uint32_t hash);

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_RAIL_NAMES_H_

#include "provider/rail/rail_names.h"

#include <algorithm>

#include "provider/common/stable_hash.h"

namespace xrcm::ofi {

RailNames NamesOf(const std::vector<Rail*>& rails) {
  RailNames names;
  std::ranges::transform(rails, names.begin(), [](const Rail* rail) { return rail->role().name; });
  return names;
}

uint32_t HashOf(RailNames names) {
  std::ranges::sort(names);
  StableHash hash;
  for (const std::string_view name : names) {
    for (const char c : name) hash.Add(static_cast<uint8_t>(c));
    if (!name.empty()) hash.Add(0);
  }
  return static_cast<uint32_t>(hash.value);
}

bool AnySubsetHasHash(const std::vector<Rail*>& rails, uint32_t hash) {
  const RailNames all = NamesOf(rails);
  for (uint32_t subset = (1U << rails.size()) - 1; subset != 0; --subset) {
    RailNames names;
    for (size_t i = 0; i < rails.size(); ++i) {
      if ((subset >> i & 1) != 0) names[i] = all[i];
    }
    if (HashOf(names) == hash) return true;
  }
  return false;
}

}  // namespace xrcm::ofi

// The objects that a command line's filters pick. The daemon applies `filter`; xrcctl the rest.
#ifndef XRCCTL_SELECTION_H_
#define XRCCTL_SELECTION_H_

#include <algorithm>
#include <string>
#include <string_view>

#include "xrcctl/invocation.h"
#include "xrcm/result.h"
#include "xrcm/v1/admin.pb.h"

namespace xrcm::ctl {

struct Selection {
  v1::Filter filter;
  std::string prefix;  // Of the domain's name.
  std::string state;   // In the daemon's spelling.

  template <typename Item>
  bool Matches(const Item& item) const {
    if constexpr (requires { item.domain(); }) {
      if (!item.domain().name().starts_with(prefix)) return false;
    }
    if constexpr (requires { item.state(); }) {
      if (!state.empty() && item.state() != state) return false;
    }
    return true;
  }

  template <typename Item>
  void KeepMatches(google::protobuf::RepeatedPtrField<Item>& items) const {
    const auto dropped = [this](const Item& item) { return !Matches(item); };
    items.erase(std::remove_if(items.begin(), items.end(), dropped), items.end());
  }
};

// `states` lists what the filter "state" may be, separated by spaces. Errors have the code kUsage.
Result<Selection> ParseSelection(const Invocation& invocation, std::string_view states = "");

}  // namespace xrcm::ctl

#endif  // XRCCTL_SELECTION_H_

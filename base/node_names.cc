#include "base/node_names.h"

#include <algorithm>

namespace xrcm {
namespace {

// Not tolower, which follows the host program's locale.
char LowerAscii(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; }

bool LessIgnoringCase(std::string_view a, std::string_view b) {
  return std::ranges::lexicographical_compare(a, b, {}, LowerAscii, LowerAscii);
}

}  // namespace

bool EqualIgnoringCase(std::string_view a, std::string_view b) {
  return std::ranges::equal(a, b, {}, LowerAscii, LowerAscii);
}

NodeNames::NodeNames(std::vector<std::string> names) : sorted_(std::move(names)) {
  std::ranges::sort(sorted_, LessIgnoringCase);
  sorted_.erase(std::unique(sorted_.begin(), sorted_.end()), sorted_.end());
}

const std::string* NodeNames::Find(std::string_view spelling) const {
  const auto find_same = [&](std::string_view name) -> const std::string* {
    const auto at = std::ranges::lower_bound(sorted_, name, LessIgnoringCase);
    return at != sorted_.end() && EqualIgnoringCase(*at, name) ? &*at : nullptr;
  };
  if (const std::string* same = find_same(spelling)) return same;

  const std::string prefix = std::string(spelling) + '.';
  const auto longer = std::ranges::equal_range(
      sorted_, std::string_view(prefix), LessIgnoringCase,
      [&](std::string_view name) { return name.substr(0, prefix.size()); });
  if (!longer.empty()) return longer.size() == 1 ? &longer.front() : nullptr;

  for (size_t dot = spelling.rfind('.'); dot != spelling.npos; dot = spelling.rfind('.')) {
    spelling = spelling.substr(0, dot);
    if (const std::string* shorter = find_same(spelling)) return shorter;
  }
  return nullptr;
}

std::string NodeNames::Respell(std::string_view spelling) const {
  const std::string* name = Find(spelling);
  return name != nullptr ? *name : std::string(spelling);
}

}  // namespace xrcm

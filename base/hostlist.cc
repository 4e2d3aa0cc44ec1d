#include "base/hostlist.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdint>
#include <iterator>
#include <optional>

#include "base/escape.h"
#include "base/try.h"

namespace xrcm {
namespace {

using Names = std::vector<std::string>;

constexpr std::string_view kSeparators = ", \t\r\n";

bool IsAlphanumeric(char c) {
  return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

// Keeps a message short when the input is not.
std::string Excerpt(std::string_view text) {
  constexpr size_t kShown = 80;
  return Quote(text.substr(0, kShown)) + (text.size() > kShown ? "..." : "");
}

Error TooMany() {
  return {E2BIG, "the list names more than " + std::to_string(kMaxHostlistNodes) + " nodes"};
}

Error TooLong(std::string_view name) {
  return {EINVAL, "the node name " + Excerpt(name) + " is longer than " +
                      std::to_string(kMaxNodeName) + " characters"};
}

std::string_view Trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSeparators), text.size()));
  return text.substr(0, text.find_last_not_of(kSeparators) + 1);
}

std::optional<uint32_t> ParseNumber(std::string_view digits) {
  uint32_t value = 0;
  const char* end = digits.data() + digits.size();
  const auto parsed = std::from_chars(digits.data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end || digits.size() > kMaxNodeName) return {};
  return value;
}

// Appends the numbers of "7" or "007-012".
Status AppendRange(std::string_view range, Names& numbers) {
  const size_t dash = range.find('-');
  const std::string_view first_digits = Trim(range.substr(0, dash));
  const auto first = ParseNumber(first_digits);
  const auto last = dash == range.npos ? first : ParseNumber(Trim(range.substr(dash + 1)));
  if (!first || !last) {
    return Error{EINVAL, Excerpt(range) + " in brackets is not a number or a range such as 01-16"};
  }
  if (*first > *last) return Error{EINVAL, "the range " + Excerpt(range) + " runs backwards"};
  if (*last - *first >= kMaxHostlistNodes - numbers.size()) return TooMany();
  for (uint64_t value = *first; value <= *last; ++value) {
    std::string digits = std::to_string(value);
    digits.insert(0, std::max(first_digits.size(), digits.size()) - digits.size(), '0');
    numbers.push_back(std::move(digits));
  }
  return {};
}

// Takes "[...]" or a run of plain text from the front of `rest`, and gives what it stands for.
Result<Names> TakePart(std::string_view& rest) {
  if (rest.front() == ']') return Error{EINVAL, "a ] has no [ before it, at " + Excerpt(rest)};
  if (rest.front() != '[') {
    const std::string_view text = rest.substr(0, rest.find_first_of("[], \t\r\n"));
    rest.remove_prefix(text.size());
    return Names{std::string(text)};
  }
  const size_t close = rest.find_first_of("[]", 1);
  if (close == rest.npos || rest[close] != ']') {
    return Error{EINVAL, "a [ is not closed, at " + Excerpt(rest)};
  }
  const std::string_view ranges = rest.substr(1, close - 1);
  rest.remove_prefix(close + 1);
  Names numbers;
  for (size_t start = 0; start <= ranges.size();) {
    const size_t comma = std::min(ranges.find(',', start), ranges.size());
    XRCM_RETURN_IF_ERROR(AppendRange(ranges.substr(start, comma - start), numbers));
    start = comma + 1;
  }
  return numbers;
}

// Takes one item, such as "rack[1-2]n[1-4]", from the front of `rest`.
Result<Names> TakeItem(std::string_view& rest) {
  Names names = {""};
  while (!rest.empty() && kSeparators.find(rest.front()) == kSeparators.npos) {
    XRCM_ASSIGN_OR_RETURN(const Names endings, TakePart(rest));
    if (names.size() * endings.size() > kMaxHostlistNodes) return TooMany();
    Names longer;
    longer.reserve(names.size() * endings.size());
    for (const std::string& name : names) {
      for (const std::string& ending : endings) {
        longer.push_back(name + ending);
        if (longer.back().size() > kMaxNodeName) return TooLong(longer.back());
      }
    }
    names = std::move(longer);
  }
  return names;
}

}  // namespace

Status CheckNodeName(std::string_view name) {
  if (name.size() > kMaxNodeName) return TooLong(name);
  const auto allowed = [](char c) { return IsAlphanumeric(c) || c == '-' || c == '_' || c == '.'; };
  if (name.empty() || !IsAlphanumeric(name.front()) || !std::ranges::all_of(name, allowed)) {
    return Error{EINVAL, Quote(name) +
                             " is not a node name, which starts with a letter or a digit and "
                             "holds only those, '-', '_' and '.'"};
  }
  return {};
}

Result<Names> ExpandHostlist(std::string_view hostlist) {
  Names all;
  for (std::string_view rest = Trim(hostlist); !rest.empty(); rest = Trim(rest)) {
    XRCM_ASSIGN_OR_RETURN(Names names, TakeItem(rest));
    if (all.size() + names.size() > kMaxHostlistNodes) return TooMany();
    for (const std::string& name : names) XRCM_RETURN_IF_ERROR(CheckNodeName(name));
    std::ranges::move(names, std::back_inserter(all));
  }
  return all;
}

}  // namespace xrcm

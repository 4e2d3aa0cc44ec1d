#include "xrcctl/words.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <pwd.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "base/escape.h"
#include "base/hostlist.h"

namespace xrcm::ctl {

std::vector<std::string> Split(std::string_view list) {
  return absl::StrSplit(std::string(list), ' ', absl::SkipEmpty());
}

Result<std::map<std::string, std::string>> ParsePairs(const Invocation& invocation) {
  const std::vector<std::string> keys = Split(invocation.filters);
  std::vector<std::string> words = invocation.words;
  if (words.size() % 2 == 1 && !invocation.operand.empty()) {
    words.emplace(words.begin(), invocation.operand);
  }
  std::map<std::string, std::string> pairs;
  for (size_t i = 0; i < words.size(); i += 2) {
    if (std::ranges::count(keys, words[i]) == 0) {
      return Error{kUsage,
                   Quote(words[i]) + " is not a filter; there are: " + absl::StrJoin(keys, ", ")};
    }
    // An unset shell variable must not widen a command to everything.
    if (i + 1 == words.size() || words[i + 1].empty()) {
      return Error{kUsage, words[i] + " needs a value"};
    }
    if (!pairs.emplace(words[i], words[i + 1]).second) {
      return Error{kUsage, words[i] + " is given twice"};
    }
  }
  return pairs;
}

Result<uint32_t> ParseNumber(const std::string& text, const std::string& what) {
  const bool hexadecimal = text.starts_with("0x");
  const char* end = text.data() + text.size();
  uint32_t value = 0;
  const auto parsed =
      std::from_chars(text.data() + (hexadecimal ? 2 : 0), end, value, hexadecimal ? 16 : 10);
  if (parsed.ec != std::errc() || parsed.ptr != end) {
    return Error{kUsage, what + " takes a number from 0 to 4294967295, not " + Quote(text)};
  }
  return value;
}

Result<uint32_t> ParseJob(const std::string& text) {
  if (auto job = ParseNumber(text, "job"); job.ok() && *job != 0) return job;
  return Error{kUsage,
               "job takes a number from 1 to 4294967295, as in SLURM_JOB_ID, not " + Quote(text)};
}

Result<uint32_t> ParseUser(const std::string& text) {
  if (auto uid = ParseNumber(text, "uid"); uid.ok()) return uid;
  if (const passwd* user = getpwnam(text.c_str())) return user->pw_uid;
  return Error{kUsage, "there is no user " + Quote(text)};
}

Result<std::vector<std::string>> ParseNodes(const std::string& hostlist) {
  auto nodes = ExpandHostlist(hostlist);
  if (!nodes.ok()) return Error{kUsage, nodes.error().message};
  if (nodes->empty()) return Error{kUsage, "the list of nodes is empty"};
  std::set<std::string> seen;
  std::erase_if(*nodes, [&](const std::string& node) { return !seen.insert(node).second; });
  return nodes;
}

}  // namespace xrcm::ctl

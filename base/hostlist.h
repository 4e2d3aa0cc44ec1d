// Node names, and Slurm's notation for lists of them. Any thread may call these.
#ifndef BASE_HOSTLIST_H_
#define BASE_HOSTLIST_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "xrcm/result.h"

namespace xrcm {

// HOST_NAME_MAX, and the longest common name that a certificate can hold.
inline constexpr size_t kMaxNodeName = 64;
inline constexpr size_t kMaxHostlistNodes = 65536;

// A node name is letters, digits, '-', '_' and '.', and starts with a letter or a digit. So it
// needs no escaping in a path, a certificate, an address or a log.
Status CheckNodeName(std::string_view name);

// Expands "n[001-003,007],rack[1-2]gpu[1-4] login" in the order written, keeping repeats.
// Commas or white space part the items; a range is as wide as its first number.
// EINVAL for bad syntax or a bad name, E2BIG past kMaxHostlistNodes.
Result<std::vector<std::string>> ExpandHostlist(std::string_view hostlist);

}  // namespace xrcm

#endif  // BASE_HOSTLIST_H_

// How the core's state is laid out for the store. The bodies are the messages of records.proto.
#ifndef DAEMON_CORE_ROWS_H_
#define DAEMON_CORE_ROWS_H_

#include <optional>
#include <string>

#include "daemon/core/types.h"

namespace xrcm::daemon {

// Stored as numbers. Within a domain, a row refers only to rows of lower kinds.
enum class RowKind {
  kNode = 0,  // One row, under domain 0.
  kDomain = 1,
  kClient = 2,
  kQueue = 3,
  kQuarantine = 4,
  kQp = 5,
  kConnection = 6,
  kRelease = 7,
};
inline constexpr RowKind kLastRowKind = RowKind::kRelease;

struct RowKey {
  DomainId domain{};
  RowKind kind{};
  uint64_t id = 0;
  friend auto operator<=>(const RowKey&, const RowKey&) = default;
};

struct Row {
  RowKey key;
  std::string body;
};

// Without a body it deletes the row. Deleting a kDomain row deletes all rows of the domain.
struct RowChange {
  RowKey key;
  std::optional<std::string> body;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ROWS_H_

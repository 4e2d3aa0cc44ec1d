// Guards each stored row with a CRC-32 of its key and body, since SQLite notices no damage inside a
// value. The checksum is a Protobuf field in front of the record, which release 0.1.0 skips. A row
// that it wrote has none in front, and is taken on trust. Any thread.
#ifndef DAEMON_STORE_CHECKSUM_H_
#define DAEMON_STORE_CHECKSUM_H_

#include <optional>
#include <string>
#include <string_view>

#include "daemon/core/rows.h"

namespace xrcm::daemon {

std::string AddChecksum(const RowKey& key, std::string_view body);
// Returns the body, or nothing if the row is damaged.
std::optional<std::string_view> VerifyAndStripChecksum(const RowKey& key, std::string_view stored);

}  // namespace xrcm::daemon

#endif  // DAEMON_STORE_CHECKSUM_H_

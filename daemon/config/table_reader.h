// Typed access to one TOML table, which notes each mistake with its line and goes on, so that one
// run shows them all. A key that nobody asked for is a mistake too. Private to this package.
#ifndef DAEMON_CONFIG_TABLE_READER_H_
#define DAEMON_CONFIG_TABLE_READER_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "xrcm/result.h"

namespace xrcm::daemon {

class TableReader {
 public:
  using Visit = std::function<void(TableReader&)>;
  // Takes a string value, and says what is wrong with it, if anything.
  using Accept = std::function<Status(const std::string&)>;

  // Parses `text` and visits its top table. The error lists every mistake, in the file's order.
  static Status Read(std::string_view text, const std::string& file, const Visit& visit);

  // A table that is absent is visited as an empty one.
  void Table(std::string_view key, const Visit& visit);
  // [[key]].
  void Tables(std::string_view key, const Visit& visit);

  // These do nothing when the key is absent.
  void String(std::string_view key, const Accept& accept);
  void StringOrStrings(std::string_view key, const Accept& accept);
  void Boolean(std::string_view key, bool& value);
  std::optional<int64_t> Integer(std::string_view key, int64_t least, int64_t most);

  // For a table whose keys are data.
  std::vector<std::string> Keys() const;

  // Notes a mistake at the key's line, or at the table's if the key is absent.
  void Complain(std::string_view key, const std::string& problem);

 private:
  struct State;

  explicit TableReader(State& state) : state_(state) {}
  static void VisitTable(State state, const Visit& visit);

  State& state_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CONFIG_TABLE_READER_H_

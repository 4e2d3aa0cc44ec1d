// The core's rows in SQLite. One thread at a time.
//
// The file must outlast the process, but not a reboot, which destroys the QPs that it describes. So
// a commit is atomic if the daemon is killed, but never waits for a disk.
#ifndef DAEMON_STORE_DATABASE_H_
#define DAEMON_STORE_DATABASE_H_

#include <cerrno>
#include <memory>
#include <string>
#include <vector>

#include "daemon/core/rows.h"
#include "xrcm/result.h"

struct sqlite3;
struct sqlite3_stmt;

namespace xrcm::daemon {

// Rises only for a change that an earlier release could not read. New fields and kinds of row do
// not need it. It must skip the numbers that one flipped bit would make of an earlier one: 3,
// 5, 9...
inline constexpr int kSchemaVersion = 1;

// Errors: EBADMSG for a damaged file, ENOTSUP for one of a later schema, else the system's.
class Database {
 public:
  // Creates the file if there is none, and otherwise checks all its pages.
  static Result<Database> Open(const std::string& path);
  // Moves a damaged file to PATH.damaged. If it is open, the process must exit without closing it.
  static Status SetAside(const std::string& path);

  const std::string& path() const { return path_; }

  // Each domain's rows are together, in the order of their kinds.
  Result<std::vector<Row>> ReadAll();
  // All of the changes, or none. After a failure, close the database.
  Status Commit(const std::vector<RowChange>& changes);

 private:
  struct Closer {
    void operator()(sqlite3* connection) const;
    void operator()(sqlite3_stmt* statement) const;
  };
  using Statement = std::unique_ptr<sqlite3_stmt, Closer>;

  Status CheckSchema();
  Status CheckPages();
  // The first value of the first row, or "" if there is no row.
  Result<std::string> QueryText(const char* sql);
  Result<Statement> Prepare(const char* sql);
  Status Execute(const std::string& sql);
  Status Run(const Statement& statement);
  Error LastError() const;
  Error Damage(const std::string& what) const { return {EBADMSG, path_ + ": " + what}; }

  std::string path_;
  std::unique_ptr<sqlite3, Closer> connection_;
  Statement begin_, commit_, put_, erase_, erase_domain_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_STORE_DATABASE_H_

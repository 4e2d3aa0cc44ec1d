#include "daemon/store/database.h"

#include <sqlite3.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdio>

#include "base/error.h"
#include "base/try.h"
#include "daemon/store/checksum.h"

namespace xrcm::daemon {
namespace {

// The file is in a memory file system. So SQLite's own cache is kept small, and the file is made to
// shrink as domains end.
constexpr char kSettings[] = R"(
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = OFF;
    PRAGMA journal_size_limit = 4194304;
    PRAGMA cache_size = -512;)";

// SQLite keeps this text, and CheckSchema compares it, spaces included.
constexpr char kSchema[] = R"(CREATE TABLE records (
      domain INTEGER, kind INTEGER, id INTEGER, body BLOB NOT NULL,
      PRIMARY KEY (domain, kind, id)) WITHOUT ROWID)";

// Whether inverting one bit or one byte of `original` gives `version`. The file's header has no
// checksum, so this is the only way to tell damage there from a later schema.
constexpr bool IsFlipOf(uint32_t version, uint32_t original) {
  const uint32_t difference = version ^ original;
  return std::has_single_bit(difference) || difference == 0xff || difference == 0xff00 ||
         difference == 0xff0000 || difference == 0xff000000;
}
static_assert(!IsFlipOf(kSchemaVersion, 1), "an earlier release would take this number for damage");

}  // namespace

void Database::Closer::operator()(sqlite3* connection) const { sqlite3_close_v2(connection); }
void Database::Closer::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

Result<Database> Database::Open(const std::string& path) {
  Database database;
  database.path_ = path;
  sqlite3* connection = nullptr;
  const int opened =
      sqlite3_open_v2(path.c_str(), &connection,
                      SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX, nullptr);
  database.connection_.reset(connection);
  if (opened != SQLITE_OK) return database.LastError();
  // With exclusive access, the write-ahead log needs no shared memory, and a commit no file lock.
  XRCM_RETURN_IF_ERROR(database.Execute("PRAGMA locking_mode = EXCLUSIVE"));
  XRCM_RETURN_IF_ERROR(database.CheckSchema());
  XRCM_RETURN_IF_ERROR(database.CheckPages());
  XRCM_ASSIGN_OR_RETURN(database.begin_, database.Prepare("BEGIN"));
  XRCM_ASSIGN_OR_RETURN(database.commit_, database.Prepare("COMMIT"));
  XRCM_ASSIGN_OR_RETURN(database.put_, database.Prepare("REPLACE INTO records VALUES (?,?,?,?)"));
  XRCM_ASSIGN_OR_RETURN(
      database.erase_,
      database.Prepare("DELETE FROM records WHERE domain = ? AND kind = ? AND id = ?"));
  XRCM_ASSIGN_OR_RETURN(database.erase_domain_,
                        database.Prepare("DELETE FROM records WHERE domain = ?"));
  return database;
}

Status Database::CheckSchema() {
  XRCM_ASSIGN_OR_RETURN(const std::string number, QueryText("PRAGMA user_version"));
  XRCM_ASSIGN_OR_RETURN(const std::string table,
                        QueryText("SELECT sql FROM sqlite_master WHERE name = 'records'"));
  const int version = std::stoi(number);
  if (version > kSchemaVersion && !(table == kSchema && IsFlipOf(version, kSchemaVersion))) {
    return Error{ENOTSUP,
                 path_ + " has schema " + std::to_string(version) +
                     ", from a later release; this one reads schema " +
                     std::to_string(kSchemaVersion) +
                     ". Install that release again, or remove the file to give up its jobs"};
  }
  const bool is_new = version == 0 && table.empty();
  if (!is_new && version != kSchemaVersion) return Damage("its schema version is " + number);
  if (!is_new && table != kSchema) return Damage("its table is not that of schema " + number);
  XRCM_RETURN_IF_ERROR(Execute(kSettings));
  if (!is_new) return {};
  return Execute(std::string("BEGIN;") + kSchema +
                 "; PRAGMA user_version = " + std::to_string(kSchemaVersion) + "; COMMIT");
}

// Reading the rows does not meet all the damage that a later write would, such as that to a page's
// list of free space, or a header that forbids writing.
Status Database::CheckPages() {
  XRCM_ASSIGN_OR_RETURN(std::string finding, QueryText("PRAGMA integrity_check(1)"));
  std::ranges::replace(finding, '\n', ' ');
  if (finding != "ok") return Damage(finding);
  return Execute("BEGIN IMMEDIATE; COMMIT");
}

Status Database::SetAside(const std::string& path) {
  // The write-ahead log goes first, because it must never be replayed into a new database.
  for (const char* suffix : {"-wal", ""}) {
    if (std::rename((path + suffix).c_str(), (path + ".damaged" + suffix).c_str()) != 0 &&
        errno != ENOENT) {
      return SystemError(errno, "move " + path + suffix + " aside");
    }
  }
  return {};
}

Result<std::vector<Row>> Database::ReadAll() {
  XRCM_ASSIGN_OR_RETURN(const Statement query,
                        Prepare("SELECT domain, kind, id, body FROM records ORDER BY 1, 2, 3"));
  sqlite3_stmt* const row = query.get();
  std::vector<Row> rows;
  int result = 0;
  while ((result = sqlite3_step(row)) == SQLITE_ROW) {
    const RowKey key{static_cast<DomainId>(sqlite3_column_int64(row, 0)),
                     static_cast<RowKind>(sqlite3_column_int(row, 1)),
                     static_cast<uint64_t>(sqlite3_column_int64(row, 2))};
    if (sqlite3_column_type(row, 3) != SQLITE_BLOB) return Damage("a row's body is not a blob");
    const auto* stored = static_cast<const char*>(sqlite3_column_blob(row, 3));
    const auto body = VerifyAndStripChecksum(key, {stored, stored + sqlite3_column_bytes(row, 3)});
    if (!body) return Damage("a row does not match its checksum");
    rows.push_back({key, std::string(*body)});
  }
  if (result != SQLITE_DONE) return LastError();
  return rows;
}

Status Database::Commit(const std::vector<RowChange>& changes) {
  XRCM_RETURN_IF_ERROR(Run(begin_));
  for (const auto& [key, body] : changes) {
    const bool whole_domain = !body && key.kind == RowKind::kDomain;
    const Statement& statement = body ? put_ : (whole_domain ? erase_domain_ : erase_);
    sqlite3_bind_int64(statement.get(), 1, static_cast<int64_t>(key.domain));
    if (!whole_domain) {
      sqlite3_bind_int(statement.get(), 2, static_cast<int>(key.kind));
      sqlite3_bind_int64(statement.get(), 3, static_cast<int64_t>(key.id));
    }
    const std::string stored = body ? AddChecksum(key, *body) : "";
    if (body) sqlite3_bind_blob64(statement.get(), 4, stored.data(), stored.size(), SQLITE_STATIC);
    XRCM_RETURN_IF_ERROR(Run(statement));
  }
  return Run(commit_);
}

Result<Database::Statement> Database::Prepare(const char* sql) {
  sqlite3_stmt* statement = nullptr;
  if (sqlite3_prepare_v2(connection_.get(), sql, -1, &statement, nullptr) != SQLITE_OK) {
    return LastError();
  }
  return Statement(statement);
}

Result<std::string> Database::QueryText(const char* sql) {
  XRCM_ASSIGN_OR_RETURN(const Statement query, Prepare(sql));
  const int result = sqlite3_step(query.get());
  if (result == SQLITE_DONE) return std::string();
  if (result != SQLITE_ROW) return LastError();
  const unsigned char* text = sqlite3_column_text(query.get(), 0);
  return std::string(text, text + sqlite3_column_bytes(query.get(), 0));
}

Status Database::Execute(const std::string& sql) {
  if (sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr) == SQLITE_OK) {
    return {};
  }
  return LastError();
}

Status Database::Run(const Statement& statement) {
  sqlite3_step(statement.get());
  return sqlite3_reset(statement.get()) == SQLITE_OK ? Status() : LastError();
}

Error Database::LastError() const {
  const std::string what = path_ + ": " + sqlite3_errmsg(connection_.get());
  switch (sqlite3_errcode(connection_.get())) {
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
    case SQLITE_ERROR:  // The statements never change, so the table must be wrong.
      return {EBADMSG, what};
    case SQLITE_READONLY:  // If the file system allows writing, then the file's header forbids it.
      return {access(path_.c_str(), W_OK) == 0 &&
                      sqlite3_extended_errcode(connection_.get()) == SQLITE_READONLY
                  ? EBADMSG
                  : EIO,
              what};
    case SQLITE_FULL:
      return {ENOSPC, what + ". Free some space there"};
    default:
      return {EIO, what};
  }
}

}  // namespace xrcm::daemon

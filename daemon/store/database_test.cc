#include "daemon/store/database.h"

#include <gtest/gtest.h>
#include <sqlite3.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>

#include "base/try.h"
#include "daemon/core/node.h"

namespace xrcm::daemon {
namespace {

class DatabaseTest : public testing::Test {
 protected:
  ~DatabaseTest() override { std::filesystem::remove(path_); }

  void Execute(const std::string& sql) {
    sqlite3* connection = nullptr;
    ASSERT_EQ(sqlite3_open(path_.c_str(), &connection), SQLITE_OK);
    EXPECT_EQ(sqlite3_exec(connection, sql.c_str(), nullptr, nullptr, nullptr), SQLITE_OK);
    sqlite3_close(connection);
  }

  void WriteSchema1() {
    std::string dump;
    std::getline(std::ifstream("daemon/store/schema_1.sql"), dump, '\0');
    Execute(dump);
  }

  std::vector<Row> Reopened() { return Database::Open(path_).value().ReadAll().value(); }

  const std::string path_ = testing::TempDir() + "xrcmd.db";
  Node node_{Settings(), nullptr, Time()};
};

TEST_F(DatabaseTest, ErasingADomainTakesItsRowsAndNoOthers) {
  const DomainId ended{~uint64_t{0}}, kept{1};
  const std::string body("a\0b", 3);
  ASSERT_TRUE(Database::Open(path_)
                  ->Commit({{{ended, RowKind::kDomain}, "x"},
                            {{ended, RowKind::kQp, 7}, "x"},
                            {{kept, RowKind::kQp, 7}, body},
                            {{kept, RowKind::kQp, 8}, "x"},
                            {{kept, RowKind::kDomain}, ""},
                            {{kept, RowKind::kQp, 8}, std::nullopt},
                            {{ended, RowKind::kDomain}, std::nullopt}})
                  .ok());
  const std::vector<Row> rows = Reopened();
  ASSERT_EQ(rows.size(), 2U);
  EXPECT_EQ(rows[0].key, (RowKey{kept, RowKind::kDomain}));
  EXPECT_EQ(rows[1].key, (RowKey{kept, RowKind::kQp, 7}));
  EXPECT_EQ(rows[1].body, body);
}

TEST_F(DatabaseTest, AFailedCommitChangesNothing) {
  Reopened();
  Execute(
      "CREATE TRIGGER t BEFORE INSERT ON records WHEN new.id = 2 "
      "BEGIN SELECT RAISE(ABORT, 'full'); END");
  EXPECT_FALSE(Database::Open(path_)
                   ->Commit({{{{}, RowKind::kQp, 1}, "x"}, {{{}, RowKind::kQp, 2}, "x"}})
                   .ok());
  EXPECT_TRUE(Reopened().empty());
}

TEST_F(DatabaseTest, TheStoreOfSchema1OpensWhole) {
  WriteSchema1();
  ASSERT_TRUE(node_.recovery().LoadRows(Reopened()).ok());
  EXPECT_TRUE(node_.record().draining());
  ASSERT_EQ(node_.domains().all().size(), 1U);
  const Domain& domain = node_.domains().all().begin()->second;
  EXPECT_EQ(domain.key(), (DomainKey{0, "job", "default"}));
  EXPECT_EQ(domain.port().address().lid(), 1U);
  EXPECT_EQ(domain.clients.size(), 2U);
  EXPECT_EQ(domain.assigned_ranks(), 1U);
  EXPECT_EQ(domain.quarantine.all(), (std::map<uint64_t, uint32_t>{{1, 66}}));

  EXPECT_EQ(domain.queues.size(), 3U);
  EXPECT_EQ(domain.queues.at(domain.queues.by_key().at({1U << 31})).entry.data(), "hello");
  const Queue& first = domain.queues.at(domain.queues.by_key().at({0}));
  EXPECT_EQ(first.entry.srqn(), 64U);

  EXPECT_EQ(domain.qps.at(domain.qps.FindLive(256).value()).clients.size(), 2U);
  const ReceiveQp& served = domain.qps.at(domain.qps.FindLive(257).value());
  EXPECT_EQ(served.state, IBV_QPS_RTR);
  EXPECT_EQ(served.sender.value_or(RemoteSender()).node, "n1");

  const Client& client = domain.clients.at(first.client);
  EXPECT_EQ(client.process.pid, 19321U);
  EXPECT_EQ(client.answers.size(), 4U);
  EXPECT_TRUE(client.label.empty());
  EXPECT_EQ(client.counter_slot, 0U);
  const Connection& connection = domain.connections.at({first.client, "n1", 1});
  EXPECT_EQ(connection.receive_qpn, 513U);
  EXPECT_EQ(connection.path->ah_attr().dlid(), 2U);
}

// So that a node can go back one release under a running job.
TEST_F(DatabaseTest, FieldsAndRowsThatALaterReleaseAddedAreSkipped) {
  WriteSchema1();
  Execute(
      "UPDATE records SET body = CAST(body || x'f80701' AS BLOB);"
      "INSERT INTO records SELECT domain, 99, 1, x'00' FROM records WHERE kind = 1");
  ASSERT_TRUE(node_.recovery().LoadRows(Reopened()).ok());
  EXPECT_EQ(node_.domains().all().begin()->second.qps.all().size(), 2U);
}

TEST_F(DatabaseTest, RowsThatContradictEachOtherAreDamage) {
  WriteSchema1();
  Execute("DELETE FROM records WHERE kind = 2");
  EXPECT_EQ(node_.recovery().LoadRows(Reopened()).code(), EBADMSG);
}

class DamageTest : public DatabaseTest {
 protected:
  // The file gets interior, leaf, overflow and pointer-map pages, and free space within pages.
  void SetUp() override {
    std::vector<RowChange> changes;
    for (uint64_t id = 0; id < 150; ++id) {
      changes.push_back({Key(id), std::string(id == 70 ? 6000 : 20 + id % 40, 'a' + id % 26)});
    }
    for (uint64_t id = 0; id < 150; id += 9) changes.push_back({Key(id), std::nullopt});
    ASSERT_TRUE(Database::Open(path_)->Commit(changes).ok());
    rows_ = Reopened();
    image_ = FileContents();
  }

  static RowKey Key(uint64_t id) { return {DomainId{77}, RowKind::kQp, id}; }

  std::string FileContents() const {
    return (std::ostringstream() << std::ifstream(path_).rdbuf()).str();
  }

  // Does what a daemon would: reads every row, then adds some, and in the end deletes them all.
  Status UseDatabase() {
    XRCM_ASSIGN_OR_RETURN(Database database, Database::Open(path_));
    XRCM_ASSIGN_OR_RETURN(const std::vector<Row> rows, database.ReadAll());
    EXPECT_TRUE(std::ranges::equal(rows, rows_, [](const Row& left, const Row& right) {
      return left.key == right.key && left.body == right.body;
    })) << "damaged rows were read as good";
    std::vector<RowChange> changes;
    for (uint64_t id = 0; id < 300; id += 3) changes.push_back({Key(id), std::string(90, 'z')});
    XRCM_RETURN_IF_ERROR(database.Commit(changes));
    return database.Commit({{{DomainId{77}, RowKind::kDomain}, std::nullopt}});
  }

  // Returns whether it was reported. If not, it must have been harmless, as in unused space.
  bool FlipAndUse(size_t offset, int mask) {
    SCOPED_TRACE("byte " + std::to_string(offset) + " ^ " + std::to_string(mask));
    std::string damaged = image_;
    damaged[offset] = static_cast<char>(damaged[offset] ^ mask);
    std::filesystem::remove(path_);
    std::filesystem::remove(path_ + "-wal");
    std::ofstream(path_) << damaged;
    const Status used = UseDatabase();
    EXPECT_TRUE(used.ok() || used.code() == EBADMSG) << used.error().message;
    return !used.ok();
  }

  static constexpr int kMasks[] = {1, 2, 4, 8, 16, 32, 64, 128, 255};
  std::vector<Row> rows_;
  std::string image_;
};

TEST_F(DamageTest, EveryFlipInTheHeaderIsReportedOrHarmless) {
  for (size_t offset = 0; offset < 110; ++offset) {
    for (const int mask : kMasks) FlipAndUse(offset, mask);
  }
}

TEST_F(DamageTest, AFlipInTheSchemaIsReported) {
  const size_t start = image_.find("CREATE TABLE");
  for (size_t offset = start; offset < image_.find("ROWID") + 5; ++offset) {
    EXPECT_TRUE(FlipAndUse(offset, kMasks[offset % std::size(kMasks)])) << offset;
  }
}

// --gtest_shuffle varies the seed, and --gtest_repeat then makes a longer sweep.
TEST_F(DamageTest, SeededFlipsInPagesAndRecordsAreReportedOrHarmless) {
  std::mt19937 random(GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed()
                                              : 1);
  int reported = 0;
  for (int round = 0; round < 600; ++round) {
    size_t offset = random() % image_.size();
    if (round % 3 == 0) offset = offset / 4096 * 4096 + offset % 16;  // A page's own header.
    reported += FlipAndUse(offset, kMasks[random() % std::size(kMasks)]);
  }
  EXPECT_GT(reported, 200);
}

TEST_F(DamageTest, ALaterSchemaIsRefusedAndLeftAlone) {
  for (const char* change : {"PRAGMA user_version = 2", "PRAGMA user_version = 4",
                             "ALTER TABLE records ADD more; PRAGMA user_version = 3"}) {
    Execute(change);
    const std::string before = FileContents();
    EXPECT_EQ(Database::Open(path_).code(), ENOTSUP) << change;
    EXPECT_EQ(FileContents(), before);
  }
}

}  // namespace
}  // namespace xrcm::daemon

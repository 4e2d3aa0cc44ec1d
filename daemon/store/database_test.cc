#include "daemon/store/database.h"

#include <gtest/gtest.h>
#include <sqlite3.h>

#include <filesystem>
#include <fstream>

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

}  // namespace
}  // namespace xrcm::daemon

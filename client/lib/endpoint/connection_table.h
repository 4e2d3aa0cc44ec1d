// An endpoint's connections, by node and by the number of their open QP. For the endpoint's thread.
#ifndef CLIENT_LIB_ENDPOINT_CONNECTION_TABLE_H_
#define CLIENT_LIB_ENDPOINT_CONNECTION_TABLE_H_

#include <ranges>
#include <string>
#include <unordered_map>

#include "client/lib/domain.h"
#include "client/lib/endpoint/connection.h"
#include "client/lib/endpoint/qp_table.h"

namespace xrcm::client {

class ConnectionTable {
 public:
  ConnectionTable(Endpoint& endpoint, Domain& domain, const ForkFlag& raised)
      : endpoint_(endpoint), domain_(domain), raised_(raised) {}

  // A new one is idle.
  Connection& FindOrAdd(const std::string& node) {
    if (Connection* known = Find(node)) return *known;
    return by_node_.try_emplace(node, endpoint_, domain_.Intern(node), raised_).first->second;
  }
  // These two give null if there is none.
  Connection* Find(const std::string& node) {
    const auto found = by_node_.find(node);
    return found == by_node_.end() ? nullptr : &found->second;
  }
  Connection* FindByQpn(uint32_t qpn) const { return by_qpn_.Find(qpn); }

  // The two transitions that change the index.
  void Open(Connection& connection) {
    connection.Open();
    by_qpn_.Insert(Value(connection.send_qp.qpn()), &connection);
  }
  verbs::SendQp Reset(Connection& connection) {
    if (connection.qp != nullptr) by_qpn_.Erase(&connection);
    return connection.Reset();
  }

  void NoteUses() {
    const Clock::time_point now = Clock::now();
    for (auto& [node, connection] : by_node_) connection.NoteUse(now);
  }

  auto all() { return std::views::values(by_node_); }

 private:
  QpTable by_qpn_;
  std::unordered_map<std::string, Connection> by_node_;
  Endpoint& endpoint_;
  Domain& domain_;
  const ForkFlag& raised_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_CONNECTION_TABLE_H_

// One XRC domain on this node: its own row, and a table for each kind of thing in it. The
// DomainTable owns it. Loop thread only.
#ifndef DAEMON_CORE_TABLES_DOMAIN_H_
#define DAEMON_CORE_TABLES_DOMAIN_H_

#include "daemon/core/tables/client_table.h"
#include "daemon/core/tables/connect_call_table.h"
#include "daemon/core/tables/connection_table.h"
#include "daemon/core/tables/directory_table.h"
#include "daemon/core/tables/lookup_table.h"
#include "daemon/core/tables/quarantine.h"
#include "daemon/core/tables/queue_table.h"
#include "daemon/core/tables/receive_qp_table.h"

namespace xrcm::daemon {

class Domain {
 public:
  Domain(Environment& env, DomainId id, DomainKey key, ClientIndex& client_index,
         SenderIndex& sender_index);

  DomainId id() const { return id_; }
  const DomainKey& key() const { return key_; }
  // False until the device has opened it. Until then it has no row, no port and no clients.
  bool open() const { return open_; }
  const v1::Port& port() const { return port_; }
  Time created() const { return created_; }
  // How many published queues have been withdrawn. See `Epoch` in types.proto.
  uint64_t withdrawals() const { return withdrawals_; }
  uint32_t assigned_ranks() const { return assigned_ranks_; }

  // The first call marks the domain as open.
  void SetPort(const v1::Port& port);
  // Removes the queue, and if senders may know its SRQ number, puts that in quarantine.
  Queue WithdrawQueue(QueueId id);
  // For a client that has no rank of its own: picks one that this domain has never assigned.
  Result<QueueKey> AssignRank(uint32_t index);

  // Runs a job on the domain's rail.
  template <typename Work>
  void RunJob(Work work, JobCallback<Work> done = {}) {
    env_.RunJob(key_.rail, id_, std::move(work), std::move(done));
  }

  // Takes each row of the domain, in the order of their keys. Returns false for one that is damaged
  // or contradicts earlier ones.
  bool Restore(const Row& row);

  ClientTable clients;
  QueueTable queues;
  Quarantine quarantine;
  ReceiveQpTable qps;
  ConnectionTable connections;
  ConnectCallTable connect_calls;
  DirectoryTable directories;
  LookupTable lookups;
  // SpareQps keeps these.
  struct {
    uint64_t expected = 0;  // How many receive QPs the domain should have, spare or not.
    size_t count = 0;       // With those that are being created.
    size_t creating = 0;
    TimerId expiry{};
    std::vector<ClientId> clients;  // Those that gave a hint. Some may have ended.
  } spare_qps;
  size_t qps_awaiting_rotation = 0;  // Adopted, released, and still on the device.

 private:
  void Save();
  bool RestoreOwnRow(const Row& row);

  Environment& env_;
  const DomainId id_;
  DomainKey key_;
  bool open_ = false;
  v1::Port port_;
  Time created_;
  uint64_t withdrawals_ = 0;
  uint32_t assigned_ranks_ = 0;
};

// A call whose client is known to belong to the calling process.
struct ClientCall : Call {
  Domain& domain;
  ClientId client;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_DOMAIN_H_

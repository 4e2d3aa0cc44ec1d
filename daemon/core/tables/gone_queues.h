// Tells one domain's clients of the end of the queues that they have resolved. At the end of a job
// of 500 × 128 ranks, that can be 8 million pairs of client and queue on a node. So a pair costs
// one bit while the queue lives, and 8 bytes in a batch when it ends. The DirectoryTable owns this.
// Loop thread only.
#ifndef DAEMON_CORE_TABLES_GONE_QUEUES_H_
#define DAEMON_CORE_TABLES_GONE_QUEUES_H_

#include <map>
#include <string>
#include <vector>

#include "daemon/core/tables/client_table.h"

namespace xrcm::daemon {

class GoneQueues {
 public:
  // A bit for each client that has resolved one queue. A client that ends leaves its bits to the
  // next one, which then hears of some queues that it does not know.
  using Readers = std::vector<uint64_t>;

  GoneQueues(Environment& env, ClientTable& clients) : env_(env), clients_(clients) {}
  GoneQueues(const GoneQueues&) = delete;
  GoneQueues& operator=(const GoneQueues&) = delete;
  ~GoneQueues() { env_.CancelTimer(next_batch_); }

  void AddReader(Readers& readers, ClientId client);
  void RemoveReader(ClientId client);
  // The readers hear of it at the end of this turn, or within 10 ms during a burst.
  void Report(const std::string& node, uint64_t incarnation, const Readers& readers);

 private:
  struct Reader {
    ClientId client{};  // Zero while its bit is free.
    v1::QueuesGone unsent;
    size_t unsent_count = 0;
  };

  void SendBatches();
  void SendBatch(Reader& reader);

  Environment& env_;
  ClientTable& clients_;
  std::vector<Reader> by_bit_;
  std::map<ClientId, size_t> bit_of_;
  TimerId next_batch_{};
  Time quiet_at_{};  // The earliest time for the next batch.
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_GONE_QUEUES_H_

// One endpoint of a simulation: the real Messenger over fake rails. It turns the ledger's records
// into operations, and reports their completions to the ledger. One thread.

#ifndef PROVIDER_SIMULATION_RANK_H_
#define PROVIDER_SIMULATION_RANK_H_

#include <deque>

#include "provider/protocol/messenger.h"
#include "provider/rail/fake_rail.h"
#include "provider/simulation/checked_counters.h"
#include "provider/simulation/ledger.h"

namespace xrcm::ofi::simulation {

class Rank final : private CompletionSink {
 public:
  // Add the ranks to a fabric in the order of their numbers. It fills in the options' rails.
  // `rails` are those of the fabric that it has, in its own order; by default all.
  Rank(FakeFabric& fabric, Ledger& ledger, Messenger::Options options,
       std::vector<size_t> rails = {});

  // The buffer is passed in that many segments.
  void PostSend(SendRecord& send, size_t segments = 1);
  void PostReceive(ReceiveRecord& receive, size_t segments = 1);
  // Peeks and claims, and receives or discards what it finds.
  void ClaimMessage(ReceiveRecord& receive);

  // Does what the progress thread and a polling application would, if there is any call for that.
  // False if there was none.
  bool ProgressIfNeeded();

  // Its own ports, in its own order.
  FakeFabric::Port& port(size_t index) { return rails_[index].port(); }
  FakeFabric::Host& host() { return host_; }
  Messenger& messenger() { return messenger_; }
  void CheckNothingWaits() { counters_->CheckNothingWaits(messenger_); }

 private:
  void ReportTransfer(const fi_cq_tagged_entry& entry, uint64_t source_id, const Failure& failure,
                      bool wanted) override;
  void ReportNotice(const fi_cq_tagged_entry& entry, uint64_t source_id,
                    const Failure& failure) override;

  Messenger::Options WithNewRails(FakeFabric& fabric, Messenger::Options options,
                                  std::vector<size_t> rails);
  void StartReceive(ReceiveRecord& receive, uint64_t flags, size_t segments);

  Ledger& ledger_;
  FakeFabric::Host& host_;
  std::deque<FakeRail> rails_;
  const std::shared_ptr<CheckedCounters> counters_ = std::make_shared<CheckedCounters>();
  Messenger messenger_;
  bool peeking_ = false;
};

}  // namespace xrcm::ofi::simulation

#endif  // PROVIDER_SIMULATION_RANK_H_

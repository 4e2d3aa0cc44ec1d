// What one rank of `alltoall` has counted, and the account that it keeps of each sender's numbers.
#ifndef BENCH_JOB_LEDGER_H_
#define BENCH_JOB_LEDGER_H_

#include <algorithm>
#include <cstdint>
#include <map>

namespace xrcm::bench {

struct Counts {
  uint64_t faults() const { return lost + duplicated + reordered + corrupt + misdelivered; }

  void Add(const Counts& other) {
    for (uint64_t Counts::* field :
         {&Counts::ranks, &Counts::sent, &Counts::received, &Counts::lost, &Counts::duplicated,
          &Counts::reordered, &Counts::corrupt, &Counts::misdelivered, &Counts::rdma_checks,
          &Counts::atomic_checks, &Counts::send_qps, &Counts::recv_qps}) {
      this->*field += other.*field;
    }
    connect_seconds = std::max(connect_seconds, other.connect_seconds);
  }

  uint64_t ranks = 0;
  uint64_t sent = 0;
  uint64_t received = 0;
  uint64_t lost = 0;
  uint64_t duplicated = 0;
  uint64_t reordered = 0;
  uint64_t corrupt = 0;
  uint64_t misdelivered = 0;
  uint64_t rdma_checks = 0;
  uint64_t atomic_checks = 0;
  uint64_t send_qps = 0;
  uint64_t recv_qps = 0;
  double connect_seconds = 0;  // The slowest rank's.
};

// The messages of one sender, which numbers them from 0.
class Ledger {
 public:
  // One more than the highest number so far.
  uint64_t next() const { return next_; }

  // A number that is skipped counts as lost until it turns up.
  void Enter(uint64_t sequence, Counts& counts) {
    if (sequence >= next_) {
      if (sequence > next_) gaps_[sequence] = next_;
      counts.lost += sequence - next_;
      ++counts.received;
      next_ = sequence + 1;
      return;
    }
    const auto gap = gaps_.upper_bound(sequence);
    if (gap == gaps_.end() || gap->second > sequence) {
      ++counts.duplicated;
      return;
    }
    gaps_[sequence] = gap->second;
    gap->second = sequence + 1;
    --counts.lost;
    ++counts.reordered;
    ++counts.received;
  }

 private:
  uint64_t next_ = 0;
  std::map<uint64_t, uint64_t> gaps_;  // The end of each run of missing numbers, to its start.
};

}  // namespace xrcm::bench

#endif  // BENCH_JOB_LEDGER_H_

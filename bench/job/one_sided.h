// The checks of RDMA and atomics in `alltoall`. A rank writes to its place in another's memory,
// reads it back, adds to a counter that all ranks share, and swaps a word of its own. At the end
// the owner compares its memory with what each rank says that it did. One thread.
#ifndef BENCH_JOB_ONE_SIDED_H_
#define BENCH_JOB_ONE_SIDED_H_

#include <array>
#include <cstdint>
#include <vector>

#include "bench/buffer.h"
#include "bench/job/ledger.h"
#include "xrcm/client.h"

namespace xrcm::bench {

// What a rank publishes with its queue.
struct Window {
  uint64_t address = 0;
  uint32_t rkey = 0;
  uint32_t atomics = 0;  // Whether its device has them.
};

// What one rank has done to another's window.
struct Farewell {
  uint64_t atomic_checks = 0;
  uint64_t last_read = 0;  // The checksum of its place.
};

class OneSided {
 public:
  // Set in the `wr_id` of its requests.
  static constexpr uint64_t kTag = uint64_t{1} << 63;

  OneSided(const Domain& domain, uint32_t rank, uint32_t size);

  const Window& window() const { return window_; }
  bool CanStart() const { return !free_.empty(); }
  bool Idle() const { return free_.size() == checks_.slots(); }

  // A chain of requests, valid until the next call. Only the last is signalled.
  ibv_send_wr* Start(uint32_t target, const Window& theirs);
  // Each of these is false if it finds the wrong bytes.
  bool Finish(uint64_t wr_id, Counts& counts);
  bool Agrees(uint32_t source, const Farewell& farewell);
  // Once every rank has said farewell.
  bool CounterAgrees() { return places_.As<Place>(size_).word == announced_adds_; }

  // Once it is idle.
  const Farewell& FarewellTo(uint32_t target) const { return targets_[target].done; }

 private:
  using Block = std::array<std::byte, 248>;
  struct Place {
    Block block;
    uint64_t word;
  };
  struct Check {
    Block written, read;
    uint64_t before_add, before_swap;
    uint32_t target;
    bool atomics;
  };
  struct Target {
    uint64_t started = 0;
    uint64_t counter_at_least = 0;
    Farewell done;
  };

  const uint32_t rank_, size_;
  Buffer places_;  // One for each rank, and a last one whose word is the counter.
  Buffer checks_;
  Window window_;
  std::vector<uint64_t> free_;
  std::vector<Target> targets_;
  uint64_t announced_adds_ = 0;
  std::array<ibv_sge, 4> elements_;
  std::array<ibv_send_wr, 4> chain_;
};

}  // namespace xrcm::bench

#endif  // BENCH_JOB_ONE_SIDED_H_

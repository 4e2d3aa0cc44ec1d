// Which rank this process is and where the others are, as the launcher's variables say.
#ifndef BENCH_JOB_LAYOUT_H_
#define BENCH_JOB_LAYOUT_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace xrcm::bench {

inline constexpr uint32_t kMaxRanks = 1 << 20;

// Ranks fill the nodes in blocks.
struct Layout {
  // Gives a variable's value, or null.
  using Environment = std::function<const char*(const char*)>;

  // From XRCM_RANK, XRCM_SIZE and XRCM_NODES, or else from Slurm's variables. Throws if they are
  // missing or contradict each other.
  static Layout Read(const Environment& environment);

  uint32_t size() const { return static_cast<uint32_t>(node_index.size()); }
  const std::string& NodeOf(uint32_t other) const { return nodes[node_index[other]]; }
  bool FirstOnItsNode() const { return rank == 0 || node_index[rank - 1] != node_index[rank]; }
  // "rank 5 on n1".
  std::string Describe(uint32_t other) const;

  uint32_t rank = 0;
  std::vector<std::string> nodes;
  std::vector<uint32_t> node_index;  // By rank.
};

}  // namespace xrcm::bench

#endif  // BENCH_JOB_LAYOUT_H_

// Which rank this process is and where the others are, as the launcher's variables say.
#ifndef BENCH_JOB_LAYOUT_H_
#define BENCH_JOB_LAYOUT_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace xrcm::bench {

inline constexpr uint32_t kMaxRanks = 1 << 20;

// Unless ranks fill the nodes in blocks, Slurm tells a rank only where it is itself and how many
// ranks each node has. Its rules for the rest depend on CPU counts that a rank does not see. Such
// a layout is *scattered*, and the ranks complete it by asking each other (see Member).
struct Layout {
  static constexpr uint32_t kUnknownNode = UINT32_MAX;

  // Gives a variable's value, or null.
  using Environment = std::function<const char*(const char*)>;

  // From XRCM_RANK, XRCM_SIZE and XRCM_NODES, or else from Slurm's variables. Throws if they are
  // missing or contradict each other.
  static Layout Read(const Environment& environment);

  uint32_t size() const { return static_cast<uint32_t>(node_index.size()); }
  const std::string& NodeOf(uint32_t other) const { return nodes.at(node_index[other]); }
  // "rank 5 on n1", or "rank 5" while its node is unknown.
  std::string Describe(uint32_t other) const;
  // Notes where a rank of a scattered layout is. Throws if that contradicts what is known.
  void Place(uint32_t other, uint32_t node);

  uint32_t rank = 0;
  uint32_t local_rank = 0;  // Among the ranks of its node.
  bool scattered = false;
  std::vector<std::string> nodes;
  std::vector<uint32_t> ranks_per_node;
  std::vector<uint32_t> node_index;  // By rank.
};

}  // namespace xrcm::bench

#endif  // BENCH_JOB_LAYOUT_H_

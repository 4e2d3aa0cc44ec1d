// Runs this program again as the ranks of a new simulated cluster. Failures are thrown.
#ifndef BENCH_COMPARE_SIMULATION_H_
#define BENCH_COMPARE_SIMULATION_H_

#include <string>
#include <vector>

#include "bench/report.h"

namespace xrcm::bench {

// The first argument of a rank. The hub's port and the task follow.
inline constexpr char kRankArgument[] = "rank";

struct Simulation {
  int nodes = 1;
  int ranks_per_node = 1;
  std::vector<std::string> flags;    // For `xrcm-sim run`.
  std::vector<std::string> wrapper;  // A command that each rank runs under.
  Json task;                         // Its "role" names what the ranks do.
};

// Returns what rank 0 found.
Json Simulate(const Simulation& simulation);

// A file in the directory of the enclosing cluster.
std::string ClusterPath(const std::string& relative);

// Runs a program of this installation to its end, and returns its standard output.
std::string RunInstalled(std::vector<std::string> command);

// What `xrcm-sim REPORT --json` says of n0.
Json FirstNode(const std::string& report);

// A new, empty file that goes with this object.
class TemporaryFile {
 public:
  TemporaryFile();
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile();

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace xrcm::bench

#endif  // BENCH_COMPARE_SIMULATION_H_

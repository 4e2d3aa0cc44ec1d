#include "bench/job/layout.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string_view>

#include "base/escape.h"
#include "base/hostlist.h"

namespace xrcm::bench {
namespace {

struct Variable {
  [[noreturn]] void Refuse(const std::string& why) const {
    throw std::runtime_error(name + "=" + Quote(value) + ": " + why);
  }

  uint32_t Number(std::string_view text) const {
    uint32_t number = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
    if (error != std::errc() || end != text.end() || number > kMaxRanks) {
      Refuse("expected a number from 0 to " + std::to_string(kMaxRanks));
    }
    return number;
  }
  uint32_t Number() const { return Number(value); }

  std::vector<std::string> Nodes() const {
    const Result<std::vector<std::string>> nodes = ExpandHostlist(value);
    if (!nodes) Refuse(nodes.error().message);
    if (nodes->empty()) Refuse("expected a list of nodes");
    if (std::set(nodes->begin(), nodes->end()).size() != nodes->size()) Refuse("a node repeats");
    return *nodes;
  }

  std::string name;
  std::string value;
};

// The first of these that is set.
Variable Require(const Layout::Environment& environment, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = environment(name)) return {name, value};
  }
  throw std::runtime_error(std::string(*names.begin()) +
                           " is not set. Start the job with `srun` or `xrcm-sim run`, or set "
                           "XRCM_RANK, XRCM_SIZE and XRCM_NODES");
}

std::vector<uint32_t> EvenCounts(const Variable& size, size_t nodes) {
  const uint32_t ranks = size.Number();
  if (ranks == 0 || ranks % nodes != 0) {
    size.Refuse("expected a positive multiple of the " + std::to_string(nodes) + " nodes");
  }
  std::vector<uint32_t> counts(nodes, ranks / nodes);
  return counts;
}

// "4(x2),3" is two nodes of four ranks and one of three.
std::vector<uint32_t> SlurmCounts(const Variable& tasks, size_t nodes) {
  std::vector<uint32_t> counts;
  uint64_t total = 0;
  std::istringstream items(tasks.value);
  for (std::string item; std::getline(items, item, ',');) {
    const size_t times = item.ends_with(')') ? item.find("(x") : std::string::npos;
    const uint32_t ranks = tasks.Number(item.substr(0, times));
    uint32_t repeats = 1;
    if (times != std::string::npos) {
      repeats = tasks.Number(item.substr(times + 2, item.size() - times - 3));
    }
    total += uint64_t{ranks} * repeats;
    if (total > kMaxRanks) tasks.Refuse("more than " + std::to_string(kMaxRanks) + " ranks");
    counts.insert(counts.end(), repeats, ranks);
    if (counts.size() > nodes) break;
  }
  if (counts.size() != nodes) {
    tasks.Refuse("expected counts for " + std::to_string(nodes) + " nodes");
  }
  return counts;
}

// In "block:cyclic,pack", only the first word is about nodes.
bool IsScattered(const char* distribution) {
  const std::string_view text = distribution == nullptr ? "" : distribution;
  const std::string_view over_nodes = text.substr(0, text.find_first_of(":,"));
  return !over_nodes.empty() && over_nodes != "block" && over_nodes != "*";
}

// Forgets the nodes of all ranks, and takes this one's place from Slurm.
void KeepOwnPlace(const Layout::Environment& environment, Layout& layout) {
  const Variable node = Require(environment, {"SLURM_NODEID"});
  const Variable local_rank = Require(environment, {"SLURM_LOCALID"});
  if (node.Number() >= layout.nodes.size()) {
    node.Refuse("the job has only " + std::to_string(layout.nodes.size()) + " nodes");
  }
  layout.local_rank = local_rank.Number();
  if (const uint32_t ranks = layout.ranks_per_node[node.Number()]; layout.local_rank >= ranks) {
    local_rank.Refuse("the node has only " + std::to_string(ranks) + " ranks");
  }
  std::ranges::fill(layout.node_index, Layout::kUnknownNode);
  layout.Place(layout.rank, node.Number());
}

}  // namespace

Layout Layout::Read(const Environment& environment) {
  Layout layout;
  const Variable rank = Require(environment, {"XRCM_RANK", "SLURM_PROCID"});
  if (rank.name == "XRCM_RANK") {
    layout.nodes = Require(environment, {"XRCM_NODES"}).Nodes();
    layout.ranks_per_node = EvenCounts(Require(environment, {"XRCM_SIZE"}), layout.nodes.size());
  } else {
    layout.nodes =
        Require(environment, {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"})
            .Nodes();
    const bool counted =
        environment("SLURM_STEP_TASKS_PER_NODE") || environment("SLURM_TASKS_PER_NODE");
    layout.ranks_per_node =
        counted ? SlurmCounts(
                      Require(environment, {"SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"}),
                      layout.nodes.size())
                : EvenCounts(Require(environment, {"SLURM_NTASKS"}), layout.nodes.size());
    layout.scattered = IsScattered(environment("SLURM_DISTRIBUTION"));
  }
  for (uint32_t node = 0; node < layout.nodes.size(); ++node) {
    layout.node_index.insert(layout.node_index.end(), layout.ranks_per_node[node], node);
  }
  layout.rank = rank.Number();
  if (layout.rank >= layout.size()) {
    rank.Refuse("the job has only " + std::to_string(layout.size()) + " ranks");
  }
  if (layout.scattered) {
    KeepOwnPlace(environment, layout);
  } else {
    const auto first = std::ranges::find(layout.node_index, layout.node_index[layout.rank]);
    layout.local_rank = layout.rank - (first - layout.node_index.begin());
  }
  return layout;
}

std::string Layout::Describe(uint32_t other) const {
  const bool placed = other < size() && node_index[other] != kUnknownNode;
  return "rank " + std::to_string(other) + (placed ? " on " + NodeOf(other) : "");
}

void Layout::Place(uint32_t other, uint32_t node) {
  if (other >= size() || node_index[other] != kUnknownNode) {
    throw std::runtime_error("a process on " + nodes[node] + " says that it is " + Describe(other) +
                             ", of " + std::to_string(size()) +
                             " ranks. Does another launch use the same XRCM_DOMAIN?");
  }
  node_index[other] = node;
}

}  // namespace xrcm::bench

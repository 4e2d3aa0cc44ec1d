#include "bench/job/layout.h"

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

std::vector<uint32_t> EvenBlocks(const Variable& size, size_t nodes) {
  const uint32_t ranks = size.Number();
  if (ranks == 0 || ranks % nodes != 0) {
    size.Refuse("expected a positive multiple of the " + std::to_string(nodes) + " nodes");
  }
  std::vector<uint32_t> node_index;
  for (uint32_t rank = 0; rank < ranks; ++rank) node_index.push_back(rank / (ranks / nodes));
  return node_index;
}

// "4(x2),3" is two nodes of four ranks and one of three.
std::vector<uint32_t> SlurmBlocks(const Variable& tasks, size_t nodes) {
  std::vector<uint32_t> node_index;
  uint32_t node = 0;
  std::istringstream items(tasks.value);
  for (std::string item; std::getline(items, item, ',');) {
    const size_t times = item.ends_with(')') ? item.find("(x") : std::string::npos;
    const uint32_t ranks = tasks.Number(item.substr(0, times));
    uint32_t repeats = 1;
    if (times != std::string::npos) {
      repeats = tasks.Number(item.substr(times + 2, item.size() - times - 3));
    }
    if (node_index.size() + uint64_t{ranks} * repeats > kMaxRanks) {
      tasks.Refuse("more than " + std::to_string(kMaxRanks) + " ranks");
    }
    for (; repeats > 0; --repeats) node_index.insert(node_index.end(), ranks, node++);
  }
  if (node != nodes) tasks.Refuse("expected counts for " + std::to_string(nodes) + " nodes");
  return node_index;
}

}  // namespace

Layout Layout::Read(const Environment& environment) {
  Layout layout;
  const Variable rank = Require(environment, {"XRCM_RANK", "SLURM_PROCID"});
  if (rank.name == "XRCM_RANK") {
    layout.nodes = Require(environment, {"XRCM_NODES"}).Nodes();
    layout.node_index = EvenBlocks(Require(environment, {"XRCM_SIZE"}), layout.nodes.size());
  } else {
    layout.nodes =
        Require(environment, {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"})
            .Nodes();
    const bool counted =
        environment("SLURM_STEP_TASKS_PER_NODE") || environment("SLURM_TASKS_PER_NODE");
    layout.node_index =
        counted ? SlurmBlocks(
                      Require(environment, {"SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"}),
                      layout.nodes.size())
                : EvenBlocks(Require(environment, {"SLURM_NTASKS"}), layout.nodes.size());
  }
  layout.rank = rank.Number();
  if (layout.rank >= layout.size()) {
    rank.Refuse("the job has only " + std::to_string(layout.size()) + " ranks");
  }
  return layout;
}

std::string Layout::Describe(uint32_t other) const {
  return "rank " + std::to_string(other) + " on " + NodeOf(other);
}

}  // namespace xrcm::bench

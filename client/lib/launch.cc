#include "client/lib/launch.h"

#include <algorithm>
#include <charconv>

#include "base/escape.h"
#include "base/hostlist.h"
#include "base/try.h"
#include "client/lib/names.h"
#include "proto/constants.h"

namespace xrcm::client {
namespace {

// A launcher that srun has started passes Slurm's variables on to its ranks. Those then hold the
// number of the launcher's own task, so each launcher's variable comes before Slurm's.
constexpr const char* kRankVariables[] = {
    "XRCM_RANK",
    "OMPI_COMM_WORLD_RANK",  // Open MPI's mpirun.
    "PMI_RANK",              // Hydra, which starts MPICH and Intel MPI, and srun --mpi=pmi2.
    "PMI_ID",                // Hydra with -pmi-port.
    "PMIX_RANK",             // srun --mpi=pmix, and other PMIx launchers.
    "SLURM_PROCID",
};

std::optional<uint32_t> ParseDecimal(std::string_view text) {
  uint32_t number = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  return error == std::errc() && stop == end ? std::optional(number) : std::nullopt;
}

uint32_t FindJob() {
  if (const std::optional<uint32_t> job = ParseDecimal(Environment("SLURM_JOB_ID"))) return *job;
  constexpr std::string_view kSrunPrefix = "slurm.pmix.";  // Then JOB.STEP.
  std::string name = Environment("PMIX_NAMESPACE");
  if (!name.starts_with(kSrunPrefix)) return 0;
  name.erase(0, kSrunPrefix.size());
  return ParseDecimal(name.substr(0, name.find('.'))).value_or(0);
}

std::optional<uint32_t> FindRank() {
  for (const char* variable : kRankVariables) {
    if (const std::optional<uint32_t> rank = ParseDecimal(Environment(variable))) return rank;
  }
  return std::nullopt;
}

Result<uint32_t> ChooseExpectedNodes(const xrcm_options& options) {
  const std::string variable = Environment("XRCM_EXPECTED_NODES");
  const bool from_variable = options.expected_nodes == 0 && !variable.empty();
  const std::optional<uint32_t> nodes =
      from_variable ? ParseDecimal(variable) : options.expected_nodes;
  if (nodes && *nodes <= protocol::kMaxExpectedNodes) return *nodes;
  return Error{EINVAL, "open domain: " +
                           (from_variable ? "XRCM_EXPECTED_NODES is " + Quote(variable)
                                          : "expected_nodes is " + std::to_string(*nodes)) +
                           ", and must be a number from 0 to " +
                           std::to_string(protocol::kMaxExpectedNodes)};
}

}  // namespace

Launch FindLaunch() {
  const uint32_t job = FindJob();
  constexpr size_t kLongestName = 256;  // The daemon keeps even less.
  return {.job = job,
          .job_name = job != 0 ? Environment("SLURM_JOB_NAME").substr(0, kLongestName) : "",
          .rank = FindRank()};
}

Result<Hints> ChooseHints(const xrcm_options& options) {
  Hints hints;
  XRCM_ASSIGN_OR_RETURN(hints.expected_nodes, ChooseExpectedNodes(options));
  const bool given = options.connect_ahead != nullptr && *options.connect_ahead != '\0';
  const std::string list = given ? options.connect_ahead : Environment("XRCM_CONNECT_AHEAD");
  if (list.empty()) return hints;
  Result<std::vector<std::string>> nodes = ExpandHostlist(list);
  if (!nodes) {
    return Error{EINVAL, std::string("open domain: ") +
                             (given ? "connect_ahead: " : "XRCM_CONNECT_AHEAD: ") +
                             nodes.error().message};
  }
  hints.connect_ahead = *std::move(nodes);
  // The list usually has this node too.
  if (hints.expected_nodes == 0)
    hints.expected_nodes = std::max<size_t>(hints.connect_ahead.size(), 1) - 1;
  return hints;
}

}  // namespace xrcm::client

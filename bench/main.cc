// xrcm-bench: jobs that run on any cluster, and comparisons that start simulated ones.

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <optional>

#include "base/escape.h"
#include "bench/job/alltoall.h"
#include "bench/job/footprint.h"
#include "bench/job/pair.h"
#include "bench/report.h"
#include "bench/system.h"
#include "xrcm/xrcm.h"

namespace xrcm::bench {
namespace {

constexpr int kUsageError = 2;
constexpr char kJobs[] = "Jobs, for srun or `xrcm-sim run`";
constexpr char kSimulations[] = "Measurements that start their own simulated clusters";
constexpr char kExamples[] = R"(Examples:
  xrcm-sim run --nodes 4 --ranks-per-node 4 -- xrcm-bench alltoall
  srun --nodes 2 --ntasks-per-node 1 xrcm-bench latency
  xrcm-bench compare --quick)";

struct Flags {
  bool json = false;
  int timeout = 120;
  int pause_ms = 0;
  AllToAllOptions alltoall;
  PairOptions pair;
  double idle_seconds = 2;
  bool quick = false;
  bool no_cost_model = false;
  std::vector<std::string> keys;
  int nodes = 4;
  int peers = 500;
  std::optional<int> ranks_per_node;
  int rounds = 5;
};

// CLI::Range would let "nan" through.
const CLI::Validator kSeconds(
    [](const std::string& text) {
      double seconds = 0;
      const bool valid = CLI::detail::lexical_cast(text, seconds) && seconds > 0 && seconds <= 1e7;
      return valid ? "" : Quote(text) + " is not a number of seconds above 0 and up to 10000000";
    },
    "");

void AddCommands(CLI::App& app, Flags& flags) {
  const auto add = [&](const char* group, const char* name, const char* help) {
    CLI::App* command = app.add_subcommand(name, help)->group(group);
    command->add_flag("--json", flags.json, "Print JSON");
    if (group == kJobs) {
      command->add_option("--timeout", flags.timeout, "Seconds to wait for other ranks (120)")
          ->check(CLI::Range(1, 86'400));
    }
    return command;
  };

  CLI::App* alltoall = add(kJobs, "alltoall", "Check messages, RDMA and atomics between all ranks");
  alltoall->add_option("--rounds", flags.alltoall.rounds, "Messages to each rank (64)")
      ->check(CLI::Range(1, 1'000'000'000));
  alltoall->add_option("--seconds", flags.alltoall.seconds, "Run so long, or until SIGUSR1")
      ->check(kSeconds)
      ->excludes("--rounds");
  alltoall->add_option("--pause-ms", flags.pause_ms, "Sleep after each round (0)")
      ->check(CLI::Range(0, 10'000));
  for (CLI::App* pair : {add(kJobs, "latency", "Time round trips between two ranks"),
                         add(kJobs, "rate", "Time a stream of messages between two ranks")}) {
    pair->add_option("--bytes", flags.pair.bytes, "The size of a message (8)")
        ->check(CLI::Range(1, 1 << 24));
    pair->add_option("--seconds", flags.pair.seconds, "How long to measure (1)")->check(kSeconds);
  }
  add(kJobs, "footprint", "Show the library's memory, threads and idle CPU in a connected rank")
      ->add_option("--seconds", flags.idle_seconds, "How long to idle (2)")
      ->check(kSeconds);

  CLI::App* compare = add(kSimulations, "compare", "Measure xrcm beside its alternatives");
  compare->add_flag("--quick", flags.quick, "Fewer rounds");
  compare->add_option("key", flags.keys, "Only these rows")
      ->check(CLI::IsMember({"message_rate_vs_raw", "resolve_vs_grpc", "connect_vs_floor",
                             "wireup_speedup_vs_rc", "wireup_vs_daemonless_xrc"}));
  CLI::App* wireup = add(kSimulations, "wireup", "Time the wire-up of a job of any size");
  wireup->add_option("--nodes", flags.nodes, "Nodes (4)")->check(CLI::Range(1, 64));
  wireup->add_option("--ranks-per-node", flags.ranks_per_node, "Ranks on each (16)")
      ->check(CLI::Range(1, 128));
  wireup->add_option("--rounds", flags.rounds, "Rounds (5)")->check(CLI::Range(1, 1000));
  wireup->add_flag("--no-cost-model", flags.no_cost_model, "Control verbs take no extra time");
  CLI::App* scale = add(kSimulations, "scale", "Load one daemon with a large job's receive QPs");
  scale->add_option("--peers", flags.peers, "Simulated nodes (500)")->check(CLI::Range(10, 1000));
  scale->add_option("--ranks-per-node", flags.ranks_per_node, "Ranks on each (128)")
      ->check(CLI::Range(1, 128));
  add(kSimulations, "instructions", "Count the library's instructions for a message (valgrind)");
}

// The baselines need gRPC and Protobuf, which every rank of a job would otherwise load.
[[noreturn]] void ExecSimulation(const std::string& name, const Flags& flags) {
  const Json request = {
      {"command", name},
      {"json", flags.json},
      {"quick", flags.quick},
      {"keys", flags.keys},
      {"nodes", flags.nodes},
      {"peers", flags.peers},
      {"ranks_per_node", flags.ranks_per_node.value_or(name == "scale" ? 128 : 16)},
      {"rounds", flags.rounds},
      {"cost_model", !flags.no_cost_model}};
  const std::string program =
      ThisProgram().parent_path().parent_path() / "libexec/xrcm/xrcm-compare";
  execl(program.c_str(), program.c_str(), request.dump().c_str(), nullptr);
  throw std::system_error(errno, std::generic_category(), program);
}

bool RunJob(const std::string& name, const Layout& layout, Flags flags) {
  const std::chrono::seconds timeout(flags.timeout);
  if (name == "alltoall") {
    flags.alltoall.pause = std::chrono::milliseconds(flags.pause_ms);
    flags.alltoall.timeout = timeout;
    flags.alltoall.json = flags.json;
    return RunAllToAll(layout, flags.alltoall);
  }
  flags.pair.timeout = timeout;
  const Json figures = name == "latency" ? MeasureLatency(layout, flags.pair)
                       : name == "rate"  ? MeasureRate(layout, flags.pair)
                                         : MeasureFootprint(layout, flags.idle_seconds, timeout);
  if (layout.rank == 0) PrintFigures(figures, flags.json);
  return true;
}

int Main(int argc, char** argv) {
  Flags flags;
  CLI::App app("Checks and measures xrcm.", "xrcm-bench");
  app.set_version_flag("--version", std::string("xrcm-bench ") + xrcm_version());
  app.require_subcommand(0, 1);
  AddCommands(app, flags);
  app.footer(kExamples);
  try {
    app.parse(argc, argv);
    // Checked here, since CLI11's own check would hide the name of a misspelt one.
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A subcommand");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }

  const CLI::App& command = *app.get_subcommands().front();
  std::string speaker;
  try {
    if (command.get_group() == kSimulations) ExecSimulation(command.get_name(), flags);
    const Layout layout = Layout::Read(std::getenv);
    speaker = layout.Describe(layout.rank) + ": ";
    return RunJob(command.get_name(), layout, flags) ? 0 : 1;
  } catch (const std::exception& error) {
    Say(speaker + Printable(error.what()));
    return 1;
  }
}

}  // namespace
}  // namespace xrcm::bench

int main(int argc, char** argv) { return xrcm::bench::Main(argc, argv); }

// xrcm-sim: a cluster of simulated nodes, each with a softhca device and a real xrcmd.

#include <CLI/CLI.hpp>
#include <filesystem>
#include <string>
#include <vector>

#include "sim/cli/control.h"
#include "sim/cli/launch.h"
#include "sim/cli/layout.h"
#include "sim/cli/mpirun.h"
#include "sim/cli/options.h"
#include "sim/cli/supervisor.h"

namespace sim {
namespace {

constexpr int kDefaultNodes = 2;
constexpr int kMaxRanksPerNode = 1024;
constexpr int kUsageError = 2;
constexpr char kClusterGroup[] = "Cluster";

constexpr char kExamples[] = R"(Examples:
  xrcm-sim run --nodes 4 --ranks-per-node 4 -- xrcm-bench alltoall
  xrcm-sim up --nodes 2                  # a shell; then, inside it:
  xrcm-sim on n0 -- ibv_devinfo
  xrcm-sim fault kill-daemon n1)";

// The flags that describe a new cluster, as they were typed.
struct ClusterFlags {
  int nodes = 0;
  std::string link = "ib";
  std::vector<std::string> mtu, read_depth, qp_limit, no_xrc, no_last_wqe, no_device, config;
  std::vector<std::string> local_cpus;
  bool cost_model = false;
  std::optional<int> create_us, modify_us, destroy_us;
  int restart_delay_ms = 0, watchdog_ms = 0;
  ClusterOptions options;
};

const CLI::Validator kAssignment(
    [](const std::string& text) {
      const size_t equals = text.find('=');
      return equals == 0 || equals == std::string::npos ? "'" + text + "' is not NAME=VALUE" : "";
    },
    "");

CLI::Option* Repeatable(CLI::Option* option, const std::string& type) {
  return option->type_name(type)->allow_extra_args(false);
}

void AddClusterFlags(CLI::App& app, ClusterFlags& flags) {
  ClusterOptions& options = flags.options;
  const CLI::Range second_in_us(0, 1'000'000), hour_in_ms(0, 3'600'000);
  app.add_option("--nodes", flags.nodes, "How many nodes: n0, n1, ... (a new cluster has 2)")
      ->check(CLI::Range(1, softhca::kMaxNodes));

  app.option_defaults()->group(kClusterGroup);
  app.add_option("--link", flags.link, "InfiniBand or RoCE v2")
      ->transform(CLI::IsMember({"ib", "infiniband", "roce"}, CLI::ignore_case));
  app.add_option("--rails", options.fabric.rails, "Devices on each node")
      ->check(CLI::Range(1, softhca::kMaxRails));
  app.add_option("--bandwidth", options.fabric.bandwidth, "Model what each port carries (no limit)")
      ->type_name("MB/S")
      ->check(CLI::Range(1, 1'000'000));
  Repeatable(app.add_option("--local-cpus", flags.local_cpus, "The CPUs near that rail's device"),
             "RAIL=CPUS");
  app.add_flag("--no-ip{false}", options.fabric.ip, "librdmacm resolves no IP address");
  Repeatable(app.add_option("--mtu", flags.mtu, "The ports' MTU (4096)"), "[NODE=]BYTES");
  Repeatable(app.add_option("--read-depth", flags.read_depth, "Reads in flight on a QP (16)"),
             "[NODE=]N");
  Repeatable(app.add_option("--qp-limit", flags.qp_limit, "Run out of QPs below the stated max_qp"),
             "[NODE=]N");
  Repeatable(app.add_option("--no-xrc", flags.no_xrc, "This node's devices lack XRC"), "NODE");
  Repeatable(app.add_option("--no-last-wqe", flags.no_last_wqe,
                            "This node's XRC receive QPs raise no last-WQE event"),
             "NODE");
  Repeatable(app.add_option("--no-device", flags.no_device, "This node has no device"), "NODE");
  app.add_flag("--no-memlock-limit{false}", options.fabric.memlock_limit,
               "Programs may pin memory past `ulimit -l`");
  app.add_option("--in-flight", options.fabric.in_flight_seed,
                 "Requests take time and overlap, as on a wire; SEED decides how")
      ->type_name("SEED");
  app.add_flag("--cost-model", flags.cost_model, "Control verbs take as long as an adapter's");
  app.add_option("--create-us", flags.create_us, "Time to create a QP")->check(second_in_us);
  app.add_option("--modify-us", flags.modify_us, "Time to modify a QP")->check(second_in_us);
  app.add_option("--destroy-us", flags.destroy_us, "Time to destroy a QP")->check(second_in_us);

  app.add_flag("--no-daemons{false}", options.daemons, "Only the devices, for any verbs program");
  app.add_flag("--plaintext", options.plaintext, "No TLS between the daemons");
  app.add_flag("--direct{false}", options.relays, "No relays between the daemons: no partitions");
  Repeatable(app.add_option("--config", flags.config, "TOML to merge into the configuration"),
             "[NODE=]FILE");
  app.add_option("--log-dir", options.log_dir, "Keep each daemon's log as DIR/NODE.log")
      ->type_name("DIR");
  app.add_option("--xrcmd", options.service.program, "The daemon's executable")
      ->check(CLI::ExistingFile);
  Repeatable(app.add_option("--daemon-env", options.service.environment, "Set for every daemon"),
             "NAME=VALUE")
      ->check(kAssignment);
  app.add_option("--daemon-uid", options.service.uid, "Run the daemons as this user (needs root)");
  app.add_option("--store-size", options.service.store_size, "Descriptor store; 0 is none (4096)")
      ->check(CLI::Range(0, 1'000'000));
  app.add_flag("--no-socket-activation{false}", options.service.socket_activation,
               "The daemons bind their own sockets");
  app.add_option("--restart-delay-ms", flags.restart_delay_ms, "Pause after a daemon dies (0)")
      ->check(hour_in_ms);
  app.add_option("--watchdog-ms", flags.watchdog_ms, "Abort a daemon that is silent so long (off)")
      ->check(hour_in_ms);
  app.option_defaults()->group("Options");
}

int NodeIndex(const std::string& flag, const std::string& name, int nodes) {
  for (int index = 0; index < nodes; ++index) {
    if (NodeName(index) == name) return index;
  }
  throw CLI::ValidationError(flag,
                             "there is no node '" + name + "' in n0 to " + NodeName(nodes - 1));
}

// For each node, the values of a [NODE=]VALUE flag that concern it, in the order given.
std::vector<std::vector<std::string>> ByNode(const std::string& flag,
                                             const std::vector<std::string>& arguments, int nodes,
                                             const CLI::Validator& valid) {
  std::vector<std::vector<std::string>> values(nodes);
  for (const std::string& argument : arguments) {
    const size_t end = argument.find_first_not_of("0123456789", 1);
    const bool named =
        argument.starts_with('n') && end != std::string::npos && argument[end] == '=';
    std::string value = named ? argument.substr(end + 1) : argument;
    if (const std::string why = valid(value); !why.empty()) throw CLI::ValidationError(flag, why);
    if (named) {
      values[NodeIndex(flag, argument.substr(0, end), nodes)].push_back(value);
    } else {
      for (auto& list : values) list.push_back(value);
    }
  }
  return values;
}

ClusterOptions Interpret(const ClusterFlags& flags) {
  ClusterOptions options = flags.options;
  const int count = flags.nodes > 0 ? flags.nodes : kDefaultNodes;
  if (count > kMaxRelayedNodes && options.daemons && options.relays) {
    throw CLI::ValidationError("--nodes",
                               "more than " + std::to_string(kMaxRelayedNodes) + " need --direct");
  }
  if (options.service.uid && geteuid() != 0)
    throw CLI::ValidationError("--daemon-uid", "needs root");

  std::vector<softhca::NodeSpec>& nodes = options.fabric.nodes;
  for (int index = 0; index < count; ++index) nodes.push_back({.name = NodeName(index)});
  const auto set = [&](const std::string& flag, const std::vector<std::string>& arguments,
                       const CLI::Validator& valid, int softhca::NodeSpec::* field) {
    const auto values = ByNode(flag, arguments, count, valid);
    for (int index = 0; index < count; ++index) {
      if (!values[index].empty()) nodes[index].*field = std::stoi(values[index].back(), nullptr, 0);
    }
  };
  set("--mtu", flags.mtu, CLI::IsMember({"256", "512", "1024", "2048", "4096"}),
      &softhca::NodeSpec::mtu);
  set("--read-depth", flags.read_depth, CLI::Range(1, 255), &softhca::NodeSpec::read_depth);
  set("--qp-limit", flags.qp_limit, CLI::Range(0, 1 << 24), &softhca::NodeSpec::qp_limit);
  for (const auto& name : flags.no_xrc) nodes[NodeIndex("--no-xrc", name, count)].xrc = false;
  for (const auto& name : flags.no_last_wqe) {
    nodes[NodeIndex("--no-last-wqe", name, count)].last_wqe = false;
  }
  for (const auto& name : flags.no_device) {
    nodes[NodeIndex("--no-device", name, count)].has_device = false;
  }
  for (const std::string& text : flags.local_cpus) {
    const int rail = text.size() > 2 && text[1] == '=' ? text[0] - '0' : -1;
    if (rail < 0 || rail >= options.fabric.rails ||
        text.find_first_not_of("0123456789,-", 2) != std::string::npos) {
      throw CLI::ValidationError("--local-cpus", "'" + text +
                                                     "' is not the index of a rail and a list of "
                                                     "CPUs, such as 0=0-3,8");
    }
    options.fabric.local_cpus[rail] = text.substr(2);
  }
  options.fabric.link = flags.link == "roce" ? softhca::Link::kRoce : softhca::Link::kInfiniBand;

  softhca::CostModel& costs = options.fabric.costs;
  if (flags.cost_model) costs = softhca::kAdapterCosts;
  if (flags.create_us) costs.create = std::chrono::microseconds(*flags.create_us);
  if (flags.modify_us) costs.modify = std::chrono::microseconds(*flags.modify_us);
  if (flags.destroy_us) costs.destroy = std::chrono::microseconds(*flags.destroy_us);

  options.extra_config = ByNode("--config", flags.config, count, CLI::ExistingFile);
  std::string& program = options.service.program;
  if (!program.empty()) program = std::filesystem::absolute(program);
  options.service.restart_delay = std::chrono::milliseconds(flags.restart_delay_ms);
  options.service.watchdog = std::chrono::milliseconds(flags.watchdog_ms);
  return options;
}

void AddFaults(CLI::App& app, Fault& fault) {
  enum Takes { kRail = 1, kEnvironment = 2, kEmptyStore = 4 };
  const auto add = [&](const char* kind, const char* help, int takes = 0) {
    CLI::App* command = app.add_subcommand(kind, help);
    command->add_option("node", fault.node, "The node that it happens to")->required();
    command->callback([&fault, kind] { fault.kind = kind; });
    if (takes & kRail) {
      command->add_option("--rail", fault.rail, "Only this rail")
          ->check(CLI::Range(0, softhca::kMaxRails - 1));
    }
    if (takes & kEnvironment) {
      Repeatable(command->add_option("--env", fault.environment, "Set for the daemon's next start"),
                 "NAME=VALUE")
          ->check(kAssignment);
      command->add_option("--starts", fault.starts, "How many starts --env holds for (1)")
          ->check(CLI::Range(1, 10'000))
          ->needs("--env");
    }
    if (takes & kEmptyStore) {
      command->add_flag("--empty-store", fault.empty_store, "Drop the parked descriptors");
    }
    return command;
  };
  add("kill-daemon", "SIGKILL the daemon; wait for the next", kEnvironment | kEmptyStore);
  add("restart-daemon", "SIGTERM the daemon; wait for the next", kEnvironment | kEmptyStore);
  CLI::App* stop = add("stop-daemon", "End the daemon until start-daemon", kEmptyStore);
  stop->add_flag("--kill", fault.kill, "With SIGKILL");
  stop->add_flag("--close-sockets", fault.close_sockets, "Refuse callers, who otherwise wait");
  add("start-daemon", "Start the daemon if need be; wait until it is ready", kEnvironment);
  add("daemon-env", "Set variables for the daemon's next start", kEnvironment)
      ->get_option("--env")
      ->required();
  add("refuse-parking", "Make the descriptor store drop the device's descriptors, as SELinux can");
  add("accept-parking", "End a refuse-parking");
  add("reboot", "Kill the node's processes, lose all its state, start its daemon", kEnvironment);
  add("partition", "Cut the node off the control network, silently")
      ->add_flag("--reset", fault.reset, "Reset its streams, old and new");
  add("heal", "End a partition");
  add("break-streams", "Reset the node's streams on the control network, once");
  add("port-down", "Take the node's ports down", kRail);
  add("port-up", "Bring them up again", kRail);
  add("fabric-cut", "Drop the node's packets while its ports stay up", kRail);
  add("fabric-heal", "End a fabric-cut", kRail);
  add("change-address", "Give the node's ports a new LID or GID", kRail);
  add("remove-device", "Take the node's devices away, as unloading their driver does", kRail);
  add("add-device", "Bring them back", kRail);
  add("refuse-modify", "Make ibv_modify_qp fail on the node", kRail);
  add("accept-modify", "End a refuse-modify", kRail);
  add("slow-destroy", "Make the node's QPs slow to destroy", kRail)
      ->add_option("--ms", fault.milliseconds, "Time for each QP; 0 ends it (10)")
      ->check(CLI::Range(0, 10'000));
  add("corrupt", "Flip a bit in the next payload delivered to the node");
  add("lose-ack", "Deliver the next request to the node, but lose its acknowledgement");
  add("lose-tail", "Deliver only the first half of the next long send to the node");
  app.require_subcommand(0, 1);
}

CLI::App* AddJobCommand(CLI::App& app, const char* name, const char* help, ClusterFlags& flags,
                        Job& job) {
  CLI::App* command = app.add_subcommand(name, help);
  command->add_option("--ranks-per-node", job.ranks_per_node, "Copies on each node (1)")
      ->check(CLI::Range(1, kMaxRanksPerNode));
  command->add_option("--domain", job.domain, "XRCM_DOMAIN (run: a fresh name; mpirun: not set)");
  AddClusterFlags(*command, flags);
  return command;
}

int Launch(const CLI::App& command, const ClusterFlags& flags, Job job,
           int (*launcher)(const ClusterDir&, const Job&)) {
  job.nodes = flags.nodes;
  const std::optional<ClusterDir> enclosing = ClusterDir::Enclosing();
  if (!enclosing) {
    return WithCluster(Interpret(flags), [&](const ClusterDir& dir) { return launcher(dir, job); });
  }
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_group() == kClusterGroup && option->count() > 0) {
      throw CLI::ValidationError(option->get_name(), "cannot change the enclosing cluster");
    }
  }
  return launcher(*enclosing, job);
}

int Main(const std::string& program, std::vector<std::string> arguments) {
  if (program == kMpiAgentName) ExecMpiAgent(arguments);
  if (program == kMpiRankName) ExecMpiRank(arguments);

  ClusterFlags flags;
  Job job;
  Fault fault;
  std::string node;
  bool json = false, all = false;

  CLI::App app("Simulates a cluster: each node has a software RDMA device and a real xrcmd.",
               "xrcm-sim");
  app.require_subcommand(0, 1);
  CLI::App* up = app.add_subcommand("up", "Keep a cluster up while -- CMD runs (default: a shell)");
  AddClusterFlags(*up, flags);
  CLI::App* on = app.add_subcommand("on", "Exec -- CMD on a node of the enclosing cluster");
  on->add_option("node", node, "n0, n1, ...")->required();
  CLI::App* run = AddJobCommand(
      app, "run", "Run copies of -- CMD in the enclosing cluster, or in a new one", flags, job);
  run->add_flag("--kill-on-failure", job.kill_on_failure, "Kill all ranks when one fails");
  CLI::App* mpirun =
      AddJobCommand(app, "mpirun", "The same under the MPI on PATH, over xrcm", flags, job);
  mpirun
      ->add_option("--provider", job.provider,
                   "Or over libfabric's verbs;ofi_rxm, with RC or with its own XRC (xrcm)")
      ->check(CLI::IsMember({"xrcm", "rxm", "rxm-xrc"}));
  CLI::App* objects = app.add_subcommand("objects", "Show the devices' own count of objects");
  objects->add_flag("--all", all, "Contexts, PDs, MRs and CQs too");
  CLI::App* status = app.add_subcommand("status", "Show each node's daemon and traffic");
  for (CLI::App* report : {objects, status}) report->add_flag("--json", json, "Print JSON");
  AddFaults(*app.add_subcommand("fault", "Break something; return once it has taken effect"),
            fault);
  app.footer(kExamples);

  const auto dashes = std::ranges::find(arguments, "--");
  if (dashes != arguments.end()) job.command.assign(dashes + 1, arguments.end());
  try {
    app.parse(std::vector<std::string>(std::make_reverse_iterator(dashes), arguments.rend()));
    // Checked here, since CLI11's own check would hide the name of a misspelt one.
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A subcommand");
    if (app.got_subcommand("fault") && fault.kind.empty())
      throw CLI::RequiredError("A kind of fault");
    const bool needs_command = *on || *run || *mpirun;
    if (needs_command && job.command.empty()) throw CLI::RequiredError("A command after --");
    if (!needs_command && !*up && !job.command.empty()) throw CLI::ExtrasError(job.command);

    if (*run) return Launch(*run, flags, job, RunJob);
    if (*mpirun) return Launch(*mpirun, flags, job, RunMpiJob);
    if (*up) {
      return WithCluster(Interpret(flags), [&](const ClusterDir&) -> int {
        if (!job.command.empty()) Exec(job.command);
        Say("the cluster is up until this shell exits; try `xrcm-sim status`");
        Exec({Variable("SHELL").empty() ? "/bin/sh" : Variable("SHELL")});
      });
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }

  const ClusterDir dir = ClusterDir::RequireEnclosing();
  if (*on) {
    dir.EnterNode(node);
    Exec(job.command);
  } else if (*objects) {
    PrintObjects(dir, all, json);
  } else if (*status) {
    PrintStatus(dir, json);
  } else {
    RequestFault(dir, fault);
  }
  return 0;
}

}  // namespace
}  // namespace sim

int main(int argc, char** argv) {
  try {
    return sim::Main(std::filesystem::path(argv[0]).filename(), {argv + 1, argv + argc});
  } catch (const std::exception& error) {
    sim::Say(error.what());
    return 1;
  }
}

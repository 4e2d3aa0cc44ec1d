#include "sim/cli/mpirun.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <stdexcept>

#include "sim/cli/launch.h"
#include "sim/cli/posix.h"

namespace sim {
namespace {

// Holds the links to xrcm-sim, and a temporary directory for each node's share of the launcher.
constexpr char kJobVariable[] = "XRCM_SIM_JOB";
// Links in there, if the ranks need those libraries. LD_PRELOAD cannot hold every prefix.
constexpr char kWindowsLibrary[] = "/open-mpi-windows.so";
constexpr char kOneDomainLibrary[] = "/one-verbs-domain.so";

void AskToPreload(const std::string& job_dir, const char* library) {
  std::filesystem::create_symlink(Installed("lib/xrcm-sim") + library, job_dir + library);
}

void PreloadIfAsked(const char* name) {
  const std::string library = Variable(kJobVariable) + name, others = Variable("LD_PRELOAD");
  if (!std::filesystem::is_symlink(library)) return;
  SetVariable("LD_PRELOAD", others.empty() ? library : others + ":" + library);
}

// Settings travel in the environment, where the user's own win.
void SetDefaults(std::initializer_list<std::pair<const char*, std::string>> settings) {
  for (const auto& [name, value] : settings) setenv(name, value.c_str(), /*overwrite=*/0);
}

// The variables that name a provider. One that names libfabric's verbs provider decides for all.
constexpr const char* kProviderVariables[] = {"OMPI_MCA_mtl_ofi_provider_include", "FI_PROVIDER"};
constexpr char kRxm[] = "verbs;ofi_rxm";

// Gives libfabric's name for the job's provider. The flag wins over the environment.
std::string ChooseProvider(const std::string& flag, const std::string& job_dir) {
  bool rxm = flag.starts_with("rxm");
  for (const char* name : kProviderVariables) {
    if (!flag.empty()) unsetenv(name);
    rxm = rxm || Variable(name).starts_with("verbs") || Variable(name) == "ofi_rxm";
  }
  if (!rxm) return "xrcm";
  if (!flag.empty()) SetVariable("FI_VERBS_PREFER_XRC", flag == "rxm-xrc" ? "1" : "0");
  if (flag == "rxm-xrc") SetVariable("FI_OFI_RXM_USE_SRX", "1");
  // The default is one file in /tmp for all jobs, which only its first user can open.
  SetDefaults({{"FI_VERBS_XRCD_FILENAME", job_dir + "/verbs_xrcd"}});
  AskToPreload(job_dir, kOneDomainLibrary);
  return kRxm;
}

std::string LauncherVersion() {
  const std::unique_ptr<FILE, int (*)(FILE*)> output(popen("mpirun --version 2>&1", "r"), pclose);
  std::string text(4096, '\0');
  text.resize(output ? std::fread(text.data(), 1, text.size(), output.get()) : 0);
  return text;
}

void SelectProviderInOpenMpi(const std::string& provider) {
  // btl ofi does not take this provider, so its one-sided calls go as messages.
  if (provider == kRxm) SetDefaults({{"OMPI_MCA_btl", "self"}, {"OMPI_MCA_osc", "^rdma,ucx"}});
  SetDefaults({{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
               {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
               {"OMPI_MCA_pml", "cm"},
               {"OMPI_MCA_mtl", "ofi"},
               {"OMPI_MCA_mtl_ofi_provider_include", provider},
               // One-sided calls take these, and open a second endpoint.
               {"OMPI_MCA_osc", "sm,rdma"},
               {"OMPI_MCA_btl", "self,ofi"},
               {"OMPI_MCA_btl_ofi_provider_include", provider},
               {"OMPI_MCA_btl_ofi_progress_mode", "auto"},
               // On softhca, its cache of registrations keeps those of freed windows.
               {"OMPI_MCA_mpi_leave_pinned", "0"},
               // Accumulates as single atomics abort or go wrong in btl ofi, over any provider.
               {"OMPI_MCA_osc_rdma_network_max_amo", "0"},
               // Open MPI takes each simulated node for a machine with cores of its own.
               {"OMPI_MCA_mpi_yield_when_idle", "1"}});
}

// open_mpi_windows.c has the reason.
void SendDynamicWindowsToPt2pt(const std::string& job_dir) {
  SetDefaults({{"OMPI_MCA_osc", "sm,rdma,pt2pt"}});
  AskToPreload(job_dir, kWindowsLibrary);
}

std::vector<std::string> OpenMpi4(const std::string& agent, const std::string& hosts) {
  SetDefaults({{"OMPI_MCA_osc_rdma_btls", "ofi"},
               // Below osc sm's: within one host, a compare-and-swap crashes osc rdma.
               {"OMPI_MCA_osc_rdma_priority", "90"},
               {"OMPI_MCA_plm", "rsh"},
               {"OMPI_MCA_plm_rsh_agent", agent},
               {"OMPI_MCA_plm_rsh_no_tree_spawn", "1"},
               {"OMPI_MCA_if_base_do_not_resolve", "1"},
               {"OMPI_MCA_oob_tcp_if_include", "lo"},
               // The first ranks take every slot, and may spawn more.
               {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
               // The nodes have one host name, so their windows' files would get the same name.
               {"OMPI_MCA_shmem_mmap_relocate_backing_file", "-1"},
               {"OMPI_MCA_shmem_mmap_backing_file_base_dir", "/dev/shm"},
               // The nodes' launchers would share one mapping of the topology, and crash.
               {"OMPI_MCA_rtc", "^hwloc"}});
  return {"mpirun", "--host", hosts, "--map-by", "slot", "--bind-to", "none"};
}

// Its launchers need a host name each and refuse the loopback interface, and changing either takes
// privileges. So it sees one host, while the ranks still use their own nodes' devices and daemons.
std::vector<std::string> OpenMpi5(const std::string& wrapper) {
  SetDefaults({{"OMPI_MCA_coll", "^sm,xhc"},
               // These two let the processes that MPI spawns start, and put them on nodes.
               {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"},
               {"PRTE_MCA_odls_base_exec_agent", wrapper}});
  return {"mpirun", "--map-by", "slot:oversubscribe", "--bind-to", "none"};
}

std::vector<std::string> Mpich(const std::string& agent, const std::string& hosts) {
  SetDefaults({{"MPIR_CVAR_CH4_NETMOD", "ofi"},
               {"MPIR_CVAR_NOLOCAL", "1"},
               {"MPIR_CVAR_ENABLE_HEAVY_YIELD", "1"},
               {"MPIR_CVAR_CH4_OFI_ENABLE_DATA_AUTO_PROGRESS", "1"}});
  return {"mpirun", "-launcher", "rsh", "-launcher-exec", agent, "-iface", "lo", "-hosts", hosts};
}

// It keeps its own shared memory within a node: with I_MPI_FABRICS=ofi, its shared windows fail.
std::vector<std::string> IntelMpi(const std::string& agent, int ranks_per_node) {
  // Without the first, it would pin the first rank of every node to the same core.
  SetDefaults({{"I_MPI_PIN", "0"}, {"FI_XRCM_YIELD", "1"}});
  // Its launcher does not read a count after a host's name.
  return {"mpirun",
          "-launcher",
          "rsh",
          "-launcher-exec",
          agent,
          "-iface",
          "lo",
          "-hosts",
          Variable("XRCM_NODES"),
          "-ppn",
          std::to_string(ranks_per_node)};
}

std::vector<std::string> LauncherCommand(const std::string& job_dir, const std::string& hosts,
                                         int ranks_per_node, const std::string& provider) {
  const std::string version = LauncherVersion();
  const std::string agent = job_dir + "/" + kMpiAgentName;
  for (const char* release : {"4.1.0", "4.1.1", "4.1.2", "4.1.3", "4.1.4"}) {
    if (provider != kRxm &&
        version.find(std::string("(Open MPI) ") + release + "\n") != std::string::npos) {
      SendDynamicWindowsToPt2pt(job_dir);
    }
  }
  if (version.find("Open MPI") != std::string::npos) SelectProviderInOpenMpi(provider);
  if (version.find("(Open MPI) 4.") != std::string::npos) return OpenMpi4(agent, hosts);
  if (version.find("Open MPI") != std::string::npos) {
    return OpenMpi5(job_dir + "/" + kMpiRankName);
  }
  if (version.find("HYDRA") != std::string::npos) return Mpich(agent, hosts);
  if (version.find("Intel(R) MPI") != std::string::npos) return IntelMpi(agent, ranks_per_node);
  throw std::runtime_error(
      "PATH needs the mpirun of Open MPI, MPICH or Intel MPI; `mpirun --version` says: " +
      version.substr(0, version.find('\n')));
}

// Owns a directory for one job.
class JobDir {
 public:
  // Inside the cluster's own if that is allowed, so that it goes even if this process is killed.
  explicit JobDir(const ClusterDir& dir)
      : path_(access(dir.path().c_str(), W_OK) == 0 ? dir.path() + "/job.XXXXXX"
                                                    : "/tmp/xrcm-sim-job.XXXXXX") {
    Check(mkdtemp(path_.data()) != nullptr ? 0 : -1, path_);
  }
  JobDir(const JobDir&) = delete;
  JobDir& operator=(const JobDir&) = delete;
  ~JobDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace

int RunMpiJob(const ClusterDir& dir, const Job& job) {
  std::vector<std::string> hosts = EnterJob(dir, job);
  for (std::string& host : hosts) host.append(":").append(std::to_string(job.ranks_per_node));
  // MPICH would pass the node that this command runs on to the processes that it spawns.
  ClusterDir::LeaveNode();
  const JobDir job_dir(dir);
  for (const char* name : {kMpiAgentName, kMpiRankName}) {
    std::filesystem::create_symlink(Installed("bin/xrcm-sim"), job_dir.path() + "/" + name);
  }
  SetVariable(kJobVariable, job_dir.path());
  SetVariable("TMPDIR", job_dir.path());
  const std::string provider = ChooseProvider(job.provider, job_dir.path());
  SetDefaults({{"FI_PROVIDER", provider}});

  std::vector<std::string> command =
      LauncherCommand(job_dir.path(), Join(hosts, ","), job.ranks_per_node, provider);
  command.insert(command.end(), {"-n", Variable("XRCM_SIZE"), job_dir.path() + "/" + kMpiRankName});
  command.insert(command.end(), job.command.begin(), job.command.end());

  signal(SIGCHLD, SIG_DFL);
  const sigset_t signals = BlockSignals({SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGCHLD});
  const pid_t launcher = Fork([&]() -> int { Exec(command); });
  const int code = ExitCode(WaitForwardingSignals(launcher, signals));
  rlimit pinned;
  if (code == 1 && provider == kRxm && getrlimit(RLIMIT_MEMLOCK, &pinned) == 0 &&
      pinned.rlim_cur != RLIM_INFINITY) {
    // Open MPI then says only that it found no component.
    Say("if MPI_Init failed: verbs;ofi_rxm pins more than the usual `ulimit -l`, so its cluster "
        "needs --no-memlock-limit");
  }
  return code;
}

void ExecMpiAgent(const std::vector<std::string>& arguments) {
  const auto host = std::ranges::find_if(
      arguments, [](const std::string& argument) { return !argument.starts_with('-'); });
  if (host == arguments.end()) throw std::runtime_error("the launcher named no host");
  const std::string temporary = Variable(kJobVariable) + "/" + *host;
  std::filesystem::create_directory(temporary);
  SetVariable("TMPDIR", temporary);
  PreloadIfAsked(kWindowsLibrary);
  // A process that MPI spawns has no wrapper, and inherits its node from the launcher there.
  ClusterDir::RequireEnclosing().EnterNode(*host);
  // Like ssh, which hands the words to a shell.
  Exec({"/bin/sh", "-c", Join({host + 1, arguments.end()}, " ")});
}

void ExecMpiRank(const std::vector<std::string>& command) {
  std::string rank = Variable("OMPI_COMM_WORLD_RANK");
  if (rank.empty()) rank = Variable("PMI_RANK");
  if (rank.empty() || command.empty()) throw std::runtime_error("the launcher gave no rank");
  PreloadIfAsked(kOneDomainLibrary);
  ExecRank(ClusterDir::RequireEnclosing(), std::stoi(rank), command);
}

}  // namespace sim

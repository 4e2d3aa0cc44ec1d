#include "bench/compare/simulation.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>

#include "bench/compare/group.h"
#include "bench/system.h"

namespace xrcm::bench {
namespace {

// A program of this installation whose standard output is a pipe. It ends if this process does.
class Child {
 public:
  explicit Child(std::vector<std::string> command) : name_(command[0]) {
    // This program is PREFIX/libexec/xrcm/xrcm-compare.
    command[0] = ThisProgram().parent_path().parent_path().parent_path() / "bin" / name_;
    CheckSystem(access(command[0].c_str(), X_OK), "this benchmark needs " + command[0]);
    std::vector<char*> argv;
    for (std::string& word : command) argv.push_back(word.data());
    argv.push_back(nullptr);

    int ends[2];
    CheckSystem(pipe2(ends, O_CLOEXEC), "pipe");
    output_ = Fd(ends[0]);
    const Fd theirs(ends[1]);
    pid_ = CheckSystem(fork(), "fork");
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(theirs.get(), STDOUT_FILENO);
    execv(argv[0], argv.data());
    _exit(127);
  }

  int output() const { return output_.get(); }

  std::string Finish() {
    std::string text;
    char block[4096];
    for (ssize_t size; (size = read(output(), block, sizeof(block))) > 0;) text.append(block, size);
    int status = 0;
    CheckSystem(waitpid(pid_, &status, 0), "waitpid");
    if (status != 0) throw std::runtime_error(name_ + " failed; its messages are above");
    return text;
  }

 private:
  std::string name_;
  Fd output_;
  pid_t pid_;
};

}  // namespace

Json Simulate(const Simulation& simulation) {
  unsetenv("XRCM_SIM");  // Or the ranks would join that cluster.
  Hub hub;
  // Without relays, the daemons talk to each other as they do on a real network. The RC
  // baseline pins a ring for each pair of ranks, which is more than `ulimit -l` allows by default.
  std::vector<std::string> command = {
      "xrcm-sim",           "run",
      "--direct",           "--kill-on-failure",
      "--no-memlock-limit", "--nodes=" + std::to_string(simulation.nodes),
      "--ranks-per-node",   std::to_string(simulation.ranks_per_node)};
  command.insert(command.end(), simulation.flags.begin(), simulation.flags.end());
  command.push_back("--");
  command.insert(command.end(), simulation.wrapper.begin(), simulation.wrapper.end());
  command.insert(command.end(), {ThisProgram(), kRankArgument, std::to_string(hub.port()),
                                 simulation.task.dump()});
  Child cluster(std::move(command));
  hub.Serve(simulation.nodes * simulation.ranks_per_node, cluster.output());
  return Json::parse(cluster.Finish());
}

std::string ClusterPath(const std::string& relative) {
  const char* directory = std::getenv("XRCM_SIM");
  if (directory == nullptr) throw std::runtime_error("there is no enclosing cluster");
  return directory + ("/" + relative);
}

std::string RunInstalled(std::vector<std::string> command) {
  return Child(std::move(command)).Finish();
}

Json FirstNode(const std::string& report) {
  return Json::parse(RunInstalled({"xrcm-sim", report, "--json"})).at("n0");
}

TemporaryFile::TemporaryFile()
    : path_(std::filesystem::temp_directory_path() / "xrcm-bench.XXXXXX") {
  close(CheckSystem(mkstemp(path_.data()), path_));
}

TemporaryFile::~TemporaryFile() { unlink(path_.c_str()); }

}  // namespace xrcm::bench

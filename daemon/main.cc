// xrcmd's command line.
#include <CLI/CLI.hpp>
#include <cstdlib>
#include <iostream>
#include <sstream>

#include "daemon/config/config.h"
#include "daemon/daemon.h"
#include "daemon/system/fault_point.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

int Refuse(const Error& error) {
  std::cerr << error.message << '\n';
  return 1;
}

void Warn(const Status& status) {
  std::istringstream lines(status.ok() ? "" : status.error().message);
  for (std::string line; std::getline(lines, line);) std::cerr << "warning: " << line << '\n';
}

int Main(int argc, char** argv) {
  CLI::App app("The XRC connection manager's daemon. It runs in the foreground; see xrcmd(8).",
               "xrcmd");
  std::optional<std::string> path;
  bool check = false, list_fault_points = false;
  app.add_option("--config", path, std::string("Read FILE in place of ") + kDefaultConfigPath)
      ->type_name("FILE");
  app.add_flag("--check-config", check, "Name each mistake in the configuration, and exit");
  app.add_flag("--list-fault-points", list_fault_points, "List the values of XRCMD_FAULT_POINT");
  app.set_version_flag("--version", std::string("xrcmd ") + protocol::kRelease);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (list_fault_points) {
    for (const std::string& name : ListFaultPoints()) std::cout << name << '\n';
    return 0;
  }

  Result<Config> config = LoadConfig(path);
  if (!config.ok()) return Refuse(config.error());
  const Status member = CheckMembership(*config);
  if (check) {
    // The file may well be checked on a host outside the cluster, which need not have the nodes'
    // interfaces and addresses. A file without nodes does not say which hosts it is for.
    const Status usable = member.ok() ? CheckPeerListener(*config) : member;
    if (!usable.ok() && member.ok() && !config->peers.nodes.empty()) return Refuse(usable.error());
    Warn(usable);
    // The unit checks before each reload, and the daemon runs without its metrics.
    if (member.ok()) Warn(CheckMetricsListener(*config));
    std::cout << (config->path.empty() ? "no file, so the defaults apply"
                                       : config->path + " is valid")
              << '\n';
    return 0;
  }
  if (!member.ok()) return Refuse(member.error());
  if (const char* point = std::getenv("XRCMD_FAULT_POINT"); point && *point) {
    if (const Status armed = ArmFaultPoint(point); !armed.ok()) return Refuse(armed.error());
  }
  Serve(path, *std::move(config));
}

}  // namespace
}  // namespace xrcm::daemon

int main(int argc, char** argv) { return xrcm::daemon::Main(argc, argv); }

// xrcm-compare, the part of xrcm-bench that starts simulated clusters. xrcm-bench runs it with the
// parsed command line as JSON, and it runs itself again as the ranks.

#include <cstdlib>
#include <map>

#include "base/escape.h"
#include "bench/compare/commands.h"
#include "bench/compare/roles.h"
#include "bench/compare/simulation.h"

namespace xrcm::bench {
namespace {

void RunCommand(const Json& request) {
  const std::map<std::string, void (*)(const Json&)> commands = {
      {"compare", Compare},
      {"wireup", WireUp},
      {"scale", Scale},
      {"instructions", CountInstructions}};
  commands.at(request.at("command"))(request);
}

void RunRank(uint16_t hub_port, const Json& task) {
  const std::map<std::string, Json (*)(Group&, const Json&)> roles = {
      {"message_rate", MessageRateRole},
      {"instructions", InstructionsRole},
      {"control", ControlRole},
      {"wireup", WireUpRole},
      {"scale", ScaleRole}};
  Group group(Layout::Read(std::getenv), hub_port);
  const Json result = roles.at(task.at("role"))(group, task);
  if (group.rank() == 0) PrintFigures(result, /*json=*/true);
}

}  // namespace
}  // namespace xrcm::bench

int main(int argc, char** argv) {
  namespace bench = xrcm::bench;
  try {
    if (argc == 4 && std::string(argv[1]) == bench::kRankArgument) {
      bench::RunRank(std::stoi(argv[2]), bench::Json::parse(argv[3]));
    } else if (argc == 2 && argv[1][0] == '{') {
      bench::RunCommand(bench::Json::parse(argv[1]));
    } else {
      bench::Say("this program is a part of xrcm-bench; see `xrcm-bench --help`");
      return 2;
    }
    return 0;
  } catch (const std::exception& error) {
    bench::Say(xrcm::Printable(error.what()));
    return 1;
  }
}

#include "bench/compare/commands.h"

#include <arpa/inet.h>

#include <array>
#include <fstream>

#include "base/fd.h"
#include "bench/compare/simulation.h"
#include "bench/statistics.h"
#include "bench/system.h"

namespace xrcm::bench {
namespace {

using Samples = std::vector<double>;

struct Row {
  enum Ratio { kOursOverBaseline, kBaselineOverOurs };

  const char* key;
  Ratio ratio;  // Of times. The target is an upper bound for the first, a lower one for the second.
  double target;
  const char* unit;
  double per_second;
};

constexpr Row kMessageRate = {"message_rate_vs_raw", Row::kBaselineOverOurs, 0.9, "ns", 1e9};
constexpr Row kResolve = {"resolve_vs_grpc", Row::kOursOverBaseline, 1.1, "us", 1e6};
constexpr Row kConnect = {"connect_vs_floor", Row::kOursOverBaseline, 1.25, "us", 1e6};
constexpr Row kVersusRc = {"wireup_speedup_vs_rc", Row::kBaselineOverOurs, 8, "ms", 1e3};
constexpr Row kVersusXrc = {"wireup_vs_daemonless_xrc", Row::kOursOverBaseline, 1.0, "ms", 1e3};

Json Summary(const Samples& samples, double scale = 1) {
  return {{"median", Rounded(scale * Median(samples))},
          {"spread",
           {Rounded(scale * Quantile(samples, 0.25)), Rounded(scale * Quantile(samples, 0.75))}}};
}

// The ratio is taken within each round.
Json Ratios(const Row& row, const Samples& ours, const Samples& baseline) {
  Samples ratios;
  for (size_t i = 0; i < ours.size(); ++i) {
    ratios.push_back(row.ratio == Row::kOursOverBaseline ? ours[i] / baseline[i]
                                                         : baseline[i] / ours[i]);
  }
  Json figures = Summary(ratios);
  figures.update({{"rounds", ratios.size()},
                  {"unit", row.unit},
                  {"ours", Summary(ours, row.per_second)},
                  {"baseline", Summary(baseline, row.per_second)}});
  return figures;
}

Json Judged(const Row& row, const Samples& ours, const Samples& baseline) {
  Json figures = Ratios(row, ours, baseline);
  const bool upper = row.ratio == Row::kOursOverBaseline;
  figures[upper ? "at_most" : "at_least"] = row.target;
  figures["met"] = upper ? figures["median"] <= row.target : figures["median"] >= row.target;
  return figures;
}

void PrintRow(const std::string& name, const Json& row) {
  const auto time = [&](const char* side) {
    return row[side]["median"].dump() + " " + row["unit"].get<std::string>();
  };
  const std::string target = row.contains("at_most")    ? "<= " + row["at_most"].dump()
                             : row.contains("at_least") ? ">= " + row["at_least"].dump()
                                                        : "";
  std::printf("%-36s %6.2f  %5.2f to %-5.2f %10s %10s  %-6s %s\n", name.c_str(),
              row["median"].get<double>(), row["spread"][0].get<double>(),
              row["spread"][1].get<double>(), time("ours").c_str(), time("baseline").c_str(),
              target.c_str(), row.value("met", true) ? "" : "missed");
}

void PrintRows(const Json& rows) {
  std::printf("%-36s %6s  %-14s %10s %10s  %s\n", "on softhca", "median", "  quartiles", "xrcm",
              "baseline", "target");
  for (const auto& [key, row] : rows.items()) {
    PrintRow(key + (row.contains("modelled") ? " (modelled)" : ""), row);
    for (const auto& [part, name] : {std::pair("from_open", "  from the first open"),
                                     {"without_hint", "  without the hint"},
                                     {"without_cost_model", "  without the cost model"},
                                     {"vs_health_check", "  against the daemon's health check"}}) {
      if (row.contains(part)) PrintRow(name, row[part]);
    }
  }
}

Json SimulateWireUp(int nodes, int ranks_per_node, int rounds, bool cost_model) {
  Say("wire-up of " + std::to_string(nodes) + " x " + std::to_string(ranks_per_node) + " ranks, " +
      (cost_model ? "with" : "without") + " the cost model");
  Simulation simulation = {.nodes = nodes,
                           .ranks_per_node = ranks_per_node,
                           .task = {{"role", "wireup"}, {"rounds", rounds}}};
  if (cost_model) simulation.flags = {"--cost-model"};
  return Simulate(simulation);
}

Json SimulateScale(int peers, int ranks_per_node) {
  Say(std::to_string(peers * ranks_per_node) + " receive QPs from " + std::to_string(peers) +
      " peers");
  // Held here, so that whatever the daemon dials can only be the simulated peers.
  const Fd holder(CheckSystem(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
  sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  const int on = 1;
  CheckSystem(bind(holder.get(), reinterpret_cast<sockaddr*>(&address), size), "bind");
  CheckSystem(getsockname(holder.get(), reinterpret_cast<sockaddr*>(&address), &size),
              "getsockname");
  CheckSystem(setsockopt(holder.get(), SOL_SOCKET, SO_REUSEPORT, &on, sizeof(on)), "SO_REUSEPORT");
  const int port = ntohs(address.sin_port);

  const TemporaryFile config;
  std::ofstream file(config.path());
  file << "[peers]\nnodes = 'n[0-" << peers << "]'\n[peers.addresses]\n";
  for (int peer = 1; peer <= peers; ++peer)
    file << 'n' << peer << " = '127.0.0.1:" << port << "'\n";
  file.close();
  return Simulate({.flags = {"--config", config.path()},
                   .task = {{"role", "scale"},
                            {"peers", peers},
                            {"ranks_per_node", ranks_per_node},
                            {"port", port}}});
}

// For a message, in each of the passes of InstructionsRole.
std::array<double, 5> SimulateInstructions() {
  constexpr int kMessages = 1 << 14;
  const TemporaryFile counts;
  Simulate({.wrapper = {"valgrind", "--quiet", "--tool=callgrind", "--collect-atstart=no",
                        "--toggle-collect=XrcmCountedPass", "--dump-after=XrcmCountedPass",
                        "--callgrind-out-file=" + counts.path()},
            .task = {{"role", "instructions"}, {"messages", kMessages}}});
  std::array<double, 5> passes;
  for (size_t pass = 0; pass < passes.size(); ++pass) {
    const std::string dump = counts.path() + "." + std::to_string(pass + 1);
    passes[pass] = ReadField(dump, "totals") / kMessages;
    std::filesystem::remove(dump);
  }
  return passes;
}

}  // namespace

void Compare(const Json& request) {
  const bool quick = request["quick"];
  const Json& keys = request["keys"];
  const auto wanted = [&](const Row& row) {
    return keys.empty() || std::find(keys.begin(), keys.end(), row.key) != keys.end();
  };
  Json rows;
  if (wanted(kMessageRate)) {
    Say("message rate");
    const Json times = Simulate(
        {.task = {{"role", "message_rate"}, {"rounds", quick ? 101 : 1001}, {"messages", 8192}}});
    rows[kMessageRate.key] = Judged(kMessageRate, times["ours"], times["raw"]);
  }
  if (wanted(kResolve) || wanted(kConnect)) {
    Say("resolve and connect");
    const Json times =
        Simulate({.nodes = 2, .task = {{"role", "control"}, {"rounds", quick ? 25 : 201}}});
    if (wanted(kResolve)) {
      rows[kResolve.key] = Judged(kResolve, times["resolve"], times["empty_call"]);
      rows[kResolve.key]["cached"] =
          Rounded(times["cached_resolve"].get<double>() * kResolve.per_second);
      rows[kResolve.key]["vs_health_check"] =
          Ratios(kResolve, times["resolve"], times["health_check"]);
    }
    if (wanted(kConnect)) rows[kConnect.key] = Judged(kConnect, times["connect"], times["floor"]);
  }
  if (wanted(kVersusRc) || wanted(kVersusXrc)) {
    const Json modelled = SimulateWireUp(4, 16, quick ? 3 : 15, /*cost_model=*/true);
    const Json plain = SimulateWireUp(4, 16, quick ? 3 : 15, /*cost_model=*/false);
    for (const auto& [row, side] : {std::pair(kVersusRc, "rc"), {kVersusXrc, "daemonless"}}) {
      if (!wanted(row)) continue;
      rows[row.key] = Judged(row, modelled["ours"], modelled[side]);
      rows[row.key].update(
          {{"modelled", true},
           {"from_open", Ratios(row, modelled["from_open"]["ours"], modelled["from_open"][side])},
           {"without_hint", Ratios(row, modelled["unhinted"], modelled[side])},
           {"without_cost_model", Ratios(row, plain["ours"], plain[side])}});
    }
  }
  request["json"] ? PrintFigures(rows, /*json=*/true) : PrintRows(rows);
}

void WireUp(const Json& request) {
  const Json times = SimulateWireUp(request["nodes"], request["ranks_per_node"], request["rounds"],
                                    request["cost_model"]);
  Json figures = {{"nodes", request["nodes"]},
                  {"ranks_per_node", request["ranks_per_node"]},
                  {"modelled", request["cost_model"]}};
  for (const auto& [name, side] : {std::pair<std::string, const char*>("xrcm", "ours"),
                                   {"xrcm_without_hint", "unhinted"},
                                   {"daemonless_xrc", "daemonless"},
                                   {"rc", "rc"}}) {
    figures[name + "_ms"] = Rounded(1e3 * Median(times[side]));
    figures[name + "_from_open_ms"] = Rounded(1e3 * Median(times["from_open"][side]));
    figures[name + "_qps_per_node"] = times["qps"][side];
  }
  PrintFigures(figures, request["json"]);
}

void Scale(const Json& request) {
  const int peers = request["peers"];
  const Json tenth = SimulateScale(peers / 10, request["ranks_per_node"]);
  const Json all = SimulateScale(peers, request["ranks_per_node"]);
  const auto per_qp = [](const Json& run) {
    return run["connect_seconds"].get<double>() / run["receive_qps"].get<double>();
  };
  const auto life_per_qp = [](const Json& run) {
    return run["life_cpu_seconds"].get<double>() / run["receive_qps"].get<double>();
  };
  // libmlx5's handle is larger than softhca's. tools/guest-memory measures this, which also has the
  // daemon's own share of a QP, so the sum counts that twice.
  constexpr double kBytesPerQpWithMlx5 = 4200;
  const double life_peak = all["life_peak_bytes"];
  const double mlx5_peak = life_peak + all["receive_qps"].get<double>() * kBytesPerQpWithMlx5;
  const double idle = all["idle_p99"], busy = all["busy_p99"];
  PrintFigures({{"peers", peers},
                {"receive_qps", all["receive_qps"]},
                {"link_seconds", Rounded(all["link_seconds"])},
                {"kib_per_peer", Rounded(all["bytes_per_peer"].get<double>() / 1024)},
                {"bytes_per_qp", std::lround(all["bytes_per_qp"].get<double>())},
                {"store_bytes_per_qp", std::lround(all["store_bytes_per_qp"].get<double>())},
                {"daemon_mib", Rounded(all["bytes"].get<double>() / (1 << 20))},
                {"daemon_peak_mib", Rounded(all["peak_bytes"].get<double>() / (1 << 20))},
                {"us_per_qp", Rounded(1e6 * per_qp(all))},
                {"us_per_qp_at_a_tenth", Rounded(1e6 * per_qp(tenth))},
                {"time_per_qp_vs_tenth", Rounded(per_qp(all) / per_qp(tenth))},
                {"resolve_p99_idle_us", Rounded(1e6 * idle)},
                {"resolve_p99_busy_us", Rounded(1e6 * busy)},
                {"resolve_p99_vs_idle", Rounded(busy / idle)},
                {"restart_seconds", Rounded(all["restart_seconds"])},
                {"relink_seconds", Rounded(all["relink_seconds"])},
                {"connections", all["connections"]},
                {"resolved_queues", all["resolved_queues"]},
                {"resolve_seconds", Rounded(all["resolve_seconds"])},
                {"connect_out_seconds", Rounded(all["connect_out_seconds"])},
                {"end_seconds", Rounded(all["end_seconds"])},
                {"life_peak_mib", Rounded(life_peak / (1 << 20))},
                {"life_peak_mib_with_mlx5", Rounded(mlx5_peak / (1 << 20))},
                {"life_cpu_us_per_qp", Rounded(1e6 * life_per_qp(all))},
                {"life_cpu_per_qp_vs_tenth", Rounded(life_per_qp(all) / life_per_qp(tenth))}},
               request["json"]);
}

void CountInstructions(const Json& request) {
  const auto [raw, sends, both, raw_sparse, sends_sparse] = SimulateInstructions();
  PrintFigures({{"raw_verbs", Rounded(raw)},
                {"extra_for_post_and_poll", Rounded(sends - raw)},
                {"extra_with_1_in_16_signalled", Rounded(sends_sparse - raw_sparse)},
                {"extra_for_post_receive", Rounded(both - sends)}},
               request["json"]);
}

}  // namespace xrcm::bench

// A client of libxrcm that a test drives: one JSON command a line in, one JSON reply a line out.
#include <chrono>
#include <iostream>
#include <thread>

#include "tests/cluster/rank/rank.h"

namespace xrcm::rank {

// Never destroyed: a rank may exit with everything open.
State& state() {
  static auto* all = new State;
  return *all;
}

Memory& Register(size_t bytes, unsigned access) {
  Memory& memory = state().memory.emplace_back(Memory{std::vector<char>(bytes)});
  memory.mr = Made(ibv_reg_mr(xrcm_pd(state().domain), memory.bytes.data(), bytes, access));
  return memory;
}

bool Await(const Json& in, const std::function<bool()>& step) {
  using namespace std::chrono;
  const auto deadline = steady_clock::now() + milliseconds(in.value("wait_ms", 60'000));
  while (!step()) {
    if (steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(microseconds(500));
  }
  return true;
}

std::vector<xrcm_address> ToAddresses(const Json& in) {
  std::vector<xrcm_address> addresses;
  for (const Json& address : in) {
    addresses.push_back({address.at(0).get_ref<const std::string&>().c_str(), address.at(1),
                         address.size() > 2 ? address.at(2).get<uint32_t>() : 0});
  }
  return addresses;
}

}  // namespace xrcm::rank

// A script's own mistake, such as an unknown command, ends the rank with the exception's text.
int main() {  // NOLINT(bugprone-exception-escape)
  using namespace xrcm::rank;
  Commands commands;
  for (const auto& part : {DomainCommands, DataCommands, HostCommands, TrafficCommands}) {
    commands.merge(part());
  }
  for (std::string line; std::getline(std::cin, line);) {
    const Json in = Json::parse(line);
    Json out;
    try {
      out = {{"errno", 0}, {"value", commands.at(in.at("command"))(in)}};
    } catch (const Failure& failure) {
      out = {{"errno", failure.code}, {"error", failure.message}, {"value", failure.details}};
    }
    std::cout << out.dump(-1, ' ', true, Json::error_handler_t::replace) << '\n' << std::flush;
  }
}

// Each rank sends a greeting to the next one, and prints the one that it gets.
//
//   g++ -std=c++20 ring.cc $(pkg-config --cflags --libs xrcm) -o ring
//   xrcm-sim run --nodes 2 --ranks-per-node 2 -- ./ring
//   srun --nodes 2 --ntasks-per-node 2 ./ring
#include <xrcm/client.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <sstream>

namespace {

uint32_t Number(const char* ours, const char* slurms) {
  for (const char* name : {ours, slurms}) {
    if (const char* value = std::getenv(name)) return std::stoul(value);
  }
  throw std::runtime_error(std::string(ours) +
                           " is not set: start this with `xrcm-sim run` or `srun`");
}

std::vector<std::string> Nodes() {
  std::vector<std::string> nodes;
  if (const char* ours = std::getenv("XRCM_NODES")) {
    std::istringstream list(ours);
    for (std::string node; std::getline(list, node, ',');) nodes.push_back(node);
  } else if (FILE* list = popen(R"(scontrol show hostnames "$SLURM_STEP_NODELIST")", "r")) {
    for (char node[256]; std::fscanf(list, "%255s", node) == 1;) nodes.emplace_back(node);
    if (pclose(list) != 0) nodes.clear();
  }
  if (nodes.empty()) throw std::runtime_error("neither XRCM_NODES nor scontrol lists the nodes");
  return nodes;
}

// An address is a node and a rank. A runtime learns a rank's node from its launcher, through PMIx
// for instance. To work with any layout without that, this asks every node for the rank.
xrcm::Destination Find(xrcm::Endpoint& endpoint, uint32_t rank) {
  std::vector<xrcm::Address> addresses;
  for (const std::string& node : Nodes()) addresses.push_back({.node = node, .rank = rank});
  const std::vector<xrcm::Destination> asked =
      endpoint.Resolve(addresses, {.flags = XRCM_NOWAIT}).value();

  // Polling advances the resolves. One succeeds once the rank has published.
  const auto state = &xrcm::Destination::state;
  auto found = asked.end();
  while ((found = std::ranges::find(asked, XRCM_STATE_RESOLVED, state)) == asked.end()) {
    if (std::ranges::find(asked, XRCM_STATE_RESOLVING, state) == asked.end()) {
      throw std::runtime_error("no node has rank " + std::to_string(rank) + ": " +
                               asked.front().status().error().message);
    }
    xrcm::Completion none[1];
    endpoint.Poll(none);
  }
  for (const xrcm::Destination other : asked) {
    if (other != *found) endpoint.Release(other).value();
  }
  return *found;
}

}  // namespace

int main() try {
  const uint32_t rank = Number("XRCM_RANK", "SLURM_PROCID");
  const uint32_t size = Number("XRCM_SIZE", "SLURM_NTASKS");

  // value() throws if the call failed.
  xrcm::Domain domain = xrcm::Domain::Open().value();
  char inbox[64];
  const xrcm::Region region = domain.Register(inbox, sizeof inbox).value();
  xrcm::Queue queue = domain.CreateQueue().value();
  queue.PostReceive(0, region.Slice(0, sizeof inbox)).value();
  queue.Publish(rank).value();

  // The first post connects to the next rank's node.
  xrcm::Endpoint endpoint = domain.CreateEndpoint().value();
  const xrcm::Destination next = Find(endpoint, (rank + 1) % size);

  const std::string greeting = "hello from rank " + std::to_string(rank);
  ibv_sge text{reinterpret_cast<uintptr_t>(greeting.data()),
               static_cast<uint32_t>(greeting.size())};
  ibv_send_wr send{.sg_list = &text,
                   .num_sge = 1,
                   .opcode = IBV_WR_SEND,
                   .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE};
  xrcm::Completion sent[1];
  int code = 0;
  while ((code = endpoint.Post(next, &send)) == EAGAIN) endpoint.Poll(sent);
  if (code != 0) throw xrcm::BadResult(xrcm::LastError(code));
  while (endpoint.Poll(sent).empty()) {
  }
  if (sent[0].verdict != XRCM_VERDICT_DELIVERED) {
    throw std::runtime_error(std::string("the greeting: ") + xrcm_verdict_str(sent[0].verdict));
  }

  ibv_wc received[1];
  for (;;) {
    if (queue.Poll(received).empty()) continue;
    if (received[0].status != IBV_WC_WR_FLUSH_ERR) break;
    // A connection ended in the middle of a message, and gave the buffer back.
    queue.PostReceive(0, region.Slice(0, sizeof inbox)).value();
  }
  if (received[0].status != IBV_WC_SUCCESS) throw std::runtime_error("the receive failed");
  std::cout << "rank " + std::to_string(rank) + " got " + std::string(inbox, received[0].byte_len) +
                   "\n";
} catch (const std::exception& error) {
  std::cerr << "ring: " << error.what() << '\n';
  return 1;
}

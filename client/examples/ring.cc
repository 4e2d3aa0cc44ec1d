// Each rank sends a greeting to the next one, and prints the one that it gets.
//
//   g++ -std=c++20 ring.cc $(pkg-config --cflags --libs xrcm) -o ring
//   xrcm-sim run --nodes 2 --ranks-per-node 2 -- ./ring
#include <xrcm/client.h>

#include <cstdlib>
#include <iostream>
#include <sstream>

namespace {

std::string Variable(const char* name) {
  if (const char* value = std::getenv(name)) return value;
  throw std::runtime_error(std::string(name) + " is not set: start this with `xrcm-sim run`");
}

// The launcher knows where each rank is. This one fills the nodes in blocks.
xrcm::Address AddressOf(uint32_t rank, uint32_t size) {
  std::vector<std::string> nodes;
  std::istringstream list(Variable("XRCM_NODES"));
  for (std::string node; std::getline(list, node, ',');) nodes.push_back(node);
  return {.node = nodes.at(rank * nodes.size() / size), .rank = rank};
}

}  // namespace

int main() try {
  const uint32_t rank = std::stoul(Variable("XRCM_RANK"));
  const uint32_t size = std::stoul(Variable("XRCM_SIZE"));

  // value() throws if the call failed.
  xrcm::Domain domain = xrcm::Domain::Open().value();
  char inbox[64];
  const xrcm::Region region = domain.Register(inbox, sizeof inbox).value();
  xrcm::Queue queue = domain.CreateQueue().value();
  queue.PostReceive(0, region.Slice(0, sizeof inbox)).value();
  queue.Publish(rank).value();

  // This waits for the next rank to publish, and connects to its node.
  xrcm::Endpoint endpoint = domain.CreateEndpoint().value();
  const xrcm::Destination next = endpoint.Resolve(AddressOf((rank + 1) % size, size)).value();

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

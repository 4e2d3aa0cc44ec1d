// Reads a client's counters from its domain's file, without that client's help. Any thread may call
// it. It takes a few preads of a memfd, and never waits for the client.
//
// Every client of the domain can write anything to the file. So the result is well formed, but its
// numbers are only what the client claims, and sums of them may wrap.
#ifndef PROTO_COUNTER_READER_H_
#define PROTO_COUNTER_READER_H_

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace xrcm::protocol {

struct Traffic {
  // Letters, digits, '.', '-' and '_' only. Empty for the nodes that have no entry of their own.
  std::string node;
  uint64_t messages_sent = 0;
  uint64_t bytes_sent = 0;
  uint64_t messages_received = 0;
  uint64_t bytes_received = 0;
  uint64_t resends = 0;
};

struct WaitingOperation {
  const char* kind = "";  // "receive", "send", "read", "write" or "atomic".
  // The peer is the client of `node` that has published a queue under `queue_rank` and index 0, in
  // the domain of the same key. `node` is empty if any peer could complete the operation.
  std::string node;
  uint32_t queue_rank = 0;
  uint64_t bytes = 0;
  std::chrono::milliseconds age{0};
};

struct ClientCounters {
  Traffic total;               // The sum of `nodes`.
  std::vector<Traffic> nodes;  // The client's own node too. Only those with traffic.
  uint64_t unexpected_bytes = 0;
  uint64_t pinned_bytes = 0;  // Of the whole process, so do not add up those of one process.
  std::optional<WaitingOperation> oldest;
  // Since the application was last seen polling. It grows while the process computes, sleeps in a
  // blocking wait, or is stopped.
  std::optional<std::chrono::milliseconds> since_active;
};

// nullopt if the client shares no counters, as when `slot` is 0 or the file is from release 0.1.0.
std::optional<ClientCounters> ReadClientCounters(int domain_file, uint32_t slot,
                                                 uint64_t client_id);

}  // namespace xrcm::protocol

#endif  // PROTO_COUNTER_READER_H_

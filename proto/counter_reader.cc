#include "proto/counter_reader.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <cstring>
#include <iterator>

#include "proto/counter_file.h"

namespace xrcm::protocol {
namespace {

// A wait that changes during each of so many reads is too short to matter.
constexpr int kAttemptsToReadWait = 4;

constexpr const char* kOperationNames[] = {nullptr, "receive", "send", "read", "write", "atomic"};

// One client's slot. The daemon does not map the file, so nothing in it can raise a signal.
struct Slot {
  template <typename T>
  bool Read(size_t offset, T* values, size_t count = 1) const {
    const size_t size = count * sizeof(T);
    return pread(file, values, size, start + static_cast<off_t>(offset)) ==
           static_cast<ssize_t>(size);
  }
  uint64_t ReadNumber(size_t offset) const {
    uint64_t value = 0;
    return Read(offset, &value) ? value : 0;
  }

  int file;
  off_t start;
};

// Empty unless it could be a node's name.
std::string ReadNodeName(const char (&bytes)[XRCM_COUNTED_NAME_SIZE]) {
  std::string name(bytes, strnlen(bytes, sizeof(bytes)));
  const bool plain = std::ranges::all_of(name, [](unsigned char c) {
    return (c < 128 && std::isalnum(c) != 0) || c == '.' || c == '-' || c == '_';
  });
  return plain && name.size() < sizeof(bytes) ? name : "";
}

std::chrono::milliseconds TimeSince(uint64_t monotonic_ns) {
  const uint64_t now_ns =
      std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  return std::chrono::milliseconds((now_ns - std::min(now_ns, monotonic_ns)) / 1'000'000);
}

std::optional<WaitingOperation> DecodeWait(const xrcm_wait& wait) {
  if (wait.operation == XRCM_OPERATION_NONE || wait.operation >= std::size(kOperationNames)) {
    return std::nullopt;
  }
  return WaitingOperation{.kind = kOperationNames[wait.operation],
                          .node = ReadNodeName(wait.node),
                          .queue_rank = wait.rank,
                          .bytes = wait.bytes,
                          .age = TimeSince(wait.since_ns)};
}

std::optional<WaitingOperation> ReadWait(const Slot& slot) {
  for (int attempt = 0; attempt < kAttemptsToReadWait; ++attempt) {
    const uint64_t serial = slot.ReadNumber(offsetof(xrcm_counters, wait_serial));
    xrcm_wait wait = {};
    if (!slot.Read(offsetof(xrcm_counters, waits) + serial % 2 * sizeof(wait), &wait)) break;
    if (slot.ReadNumber(offsetof(xrcm_counters, wait_serial)) == serial) return DecodeWait(wait);
  }
  return std::nullopt;
}

void AddTraffic(const xrcm_traffic& entry, Traffic& sum) {
  sum.messages_sent += entry.messages_sent;
  sum.bytes_sent += entry.bytes_sent;
  sum.messages_received += entry.messages_received;
  sum.bytes_received += entry.bytes_received;
  sum.resends += entry.resends;
}

void ReadTraffic(const Slot& slot, ClientCounters& counters) {
  const uint64_t claimed = slot.ReadNumber(offsetof(xrcm_counters, node_count));
  std::vector<xrcm_traffic> entries(std::min<uint64_t>(claimed, XRCM_COUNTED_NODES));
  if (!slot.Read(offsetof(xrcm_counters, nodes), entries.data(), entries.size())) return;
  for (const xrcm_traffic& entry : entries) {
    if ((entry.messages_sent | entry.bytes_sent | entry.messages_received | entry.bytes_received |
         entry.resends) == 0) {
      continue;
    }
    AddTraffic(entry, counters.nodes.emplace_back(Traffic{.node = ReadNodeName(entry.node)}));
    AddTraffic(entry, counters.total);
  }
}

}  // namespace

std::optional<ClientCounters> ReadClientCounters(int domain_file, uint32_t slot_number,
                                                 uint64_t client_id) {
  if (slot_number == 0 || slot_number > kCounterSlots || client_id == 0) return std::nullopt;
  const Slot slot{domain_file, CounterSlotOffset(slot_number)};
  // The slot may still hold what an earlier client left there.
  if (slot.ReadNumber(offsetof(xrcm_counters, client_id)) != client_id) return std::nullopt;
  ClientCounters counters;
  counters.unexpected_bytes = slot.ReadNumber(offsetof(xrcm_counters, unexpected_bytes));
  counters.pinned_bytes = slot.ReadNumber(offsetof(xrcm_counters, pinned_bytes));
  if (const uint64_t polled_ns = slot.ReadNumber(offsetof(xrcm_counters, polled_ns))) {
    counters.since_active = TimeSince(polled_ns);
  }
  counters.oldest = ReadWait(slot);
  ReadTraffic(slot, counters);
  return counters;
}

}  // namespace xrcm::protocol

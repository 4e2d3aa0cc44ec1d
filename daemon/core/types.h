// The ids and small values of daemon/core. Timers, jobs and messages refer to objects by these ids
// and never by pointers, since the objects may end meanwhile.
#ifndef DAEMON_CORE_TYPES_H_
#define DAEMON_CORE_TYPES_H_

#include <chrono>
#include <compare>
#include <cstdint>
#include <string>

namespace xrcm::daemon {

// A duration, or a time since boot. A stored time is therefore still right after the daemon
// restarts.
using Time = std::chrono::microseconds;

enum class Severity { kDebug, kInfo, kWarning, kError };

// Random and never 0. The id of a domain or a queue is what the protocol calls its incarnation: it
// tells the object from an earlier one of the same name.
enum class DomainId : uint64_t {};
enum class ClientId : uint64_t {};
enum class QueueId : uint64_t {};
// Rises within a domain, so the lowest is the oldest QP. A device reuses QP numbers, whereas a
// running daemon never reuses a QpId.
enum class QpId : uint64_t {};
// These rise within one run of the daemon; 0 is none.
enum class CallId : uint64_t {};
enum class StreamId : uint64_t {};

template <typename Id>
constexpr uint64_t Raw(Id id) {
  return static_cast<uint64_t>(id);
}

// The start time tells a process apart from a later one that has the same pid.
struct Process {
  uint32_t pid = 0;
  uint64_t start_time = 0;
  friend auto operator<=>(const Process&, const Process&) = default;
};

// Who makes a call, as the kernel reports it. Nothing here comes from the request.
struct Caller {
  uint32_t uid = 0;
  Process process;
  bool privileged = false;  // Root or the daemon's user.
};

// A local RPC. It gets exactly one Reply.
struct Call {
  CallId id{};
  Caller caller;
  Time deadline = Time::max();  // The last moment at which an answer still reaches the caller.
};

struct DomainKey {
  uint32_t uid = 0;
  std::string name;
  std::string rail;
  friend auto operator<=>(const DomainKey&, const DomainKey&) = default;
};

struct QueueKey {
  uint32_t rank = 0;
  uint32_t index = 0;
  friend auto operator<=>(const QueueKey&, const QueueKey&) = default;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TYPES_H_

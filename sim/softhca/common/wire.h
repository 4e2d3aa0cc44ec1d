// The messages between the broker and its clients, which stand in for the kernel's uverbs commands,
// and the socket calls that carry them. A request gets one reply, unless HasReply says not.

#ifndef SIM_SOFTHCA_COMMON_WIRE_H_
#define SIM_SOFTHCA_COMMON_WIRE_H_

#include <infiniband/verbs.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "sim/softhca/common/cm_wire.h"
#include "sim/softhca/common/rings.h"
#include "sim/softhca/control.h"

namespace softhca {

// Owns a descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.Release()) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (fd_ >= 0) close(fd_);
  }

  explicit operator bool() const { return fd_ >= 0; }
  int get() const { return fd_; }
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

// The monotonic clock, which all processes of a fabric share.
using Clock = std::chrono::steady_clock;

// Changes with the messages or the arena's layout. Library and broker must agree.
inline constexpr uint32_t kWireVersion = 5;

enum class Op : uint8_t {
  // On any connection.
  kMapArena,
  kFindAddress,  // name: an address from NodeSpec::addresses.
  kAwaitClose,   // number: the serial of a context that the caller has just closed.
  kOpenDevice,   // Makes the connection a context. Brings /proc/self/mem; gives the async_fd.
  // Control, by node name and rail.
  kCounts,
  kNextProcess,  // value: the pid to go on from.
  kSetPort,
  kChangeAddress,
  kSetCut,
  kCorrupt,
  kLoseAck,
  kLoseTail,
  kRefuseModify,
  kSetPresent,
  kSetDestroyTime,
  kReboot,
  // Verbs, on a context. A destroy brings the descriptor that the object's events are read from.
  kTakeMrBlock,
  kOpenXrcd,  // Brings the file; value: oflags.
  kCloseXrcd,
  kCreateChannel,
  kDestroyChannel,
  kCreateCq,  // handle: the channel; value: the ring's order.
  kDestroyCq,
  kCreateSrq,  // handle: the XRC domain.
  kDestroySrq,
  kCreateQp,  // handle: the XRC domain; value: the type.
  kOpenQp,    // handle: the XRC domain.
  kModifyQp,  // value: the mask.
  kDestroyQp,
  // What a sender reports or asks, on its context, about objects of any context.
  kSync,           // Returns once the broker has acted on every death so far.
  kFailQp,         // node, number and serial name it; value: an ibv_event_type, or kNoEvent.
  kEstablish,      // A packet has reached a QP in RTR, which is named likewise.
  kHoldReceive,    // That QP keeps `receive` of `sink` for a message that has begun to arrive.
  kResumeReceive,  // Takes it back from that QP, for the message's end. ENOENT if it was flushed.
  kNotifyCq,       // value: the position; number: whether it is solicited.
  kOverrunCq,      // page.
  kSrqLimit,       // page.
  kCopy,           // With the owner of sink.queue. Gives ENOKEY if refused, ESRCH if it is dead.
  kIsStopped,      // page: a context.
  // librdmacm's, with their arguments in `cm`.
  kCmOpenChannel,  // Makes the connection a channel of `node`, and gives the events' descriptor.
  kCmBind,         // Gives the port as `number`.
  kCmResolved,     // Raises the event that ends the search for an address or a route.
  kCmListen,       // value: the backlog.
  kCmRequestRead,  // The program has read the request that made this id.
  kCmConnect,      // attr.ah_attr: the path.
  kCmAccept,
  kCmConfirm,
  kCmReject,
  kCmNotify,
  kCmDisconnect,
  kCmMigrate,  // value: the new channel. This and the next bring the events' descriptor.
  kCmDestroyId,
};

inline bool HasReply(Op op) {
  return op != Op::kEstablish && op != Op::kCmResolved && op != Op::kCmRequestRead;
}

inline constexpr int64_t kNoEvent = -1;

// Bounds the time that one kCopy keeps the broker from others.
inline constexpr uint32_t kLongestBrokeredCopy = 256 << 10;

struct CopyRequest {
  ibv_sge remote;
  uint64_t local;
  uint32_t access;
  bool read;
};

struct Request {
  Op op;
  uint32_t version = kWireVersion;
  uint64_t token;
  char name[64];
  int32_t node;
  int32_t rail;
  uint32_t handle;
  uint32_t number;
  uint32_t serial;
  Page page;  // For kCreateQp, the send CQ.
  int64_t value;
  uint32_t pd;
  Sink sink;  // With no queue, the broker makes one of this shape.
  QueueShape shape;
  ibv_wc_status status;  // For kFailQp of a sender, with its `attr`: how its request has ended.
  ibv_qp_attr attr;
  CopyRequest copy;
  SharedQueue::Claimed receive;
  CmMessage cm;

  void SetName(std::string_view text) { text.copy(name, sizeof(name) - 1); }
};

struct Reply {
  uint64_t token;
  int error;
  uint32_t handle;
  uint32_t number;
  uint32_t serial;
  Page page;
  // A slow command takes effect at once, and its caller sleeps until then. So the broker never
  // does.
  Clock::time_point done_at;
  NodeCounts counts;
  SharedQueue::Claimed receive;
  uint64_t channel;
};

// What async_fd and a completion channel carry.
struct Event {
  uint32_t type;    // An ibv_event_type; unused on a channel.
  uint32_t handle;  // Zero for the port or the device.
};

// Nothing if the path is too long.
std::optional<sockaddr_un> SocketAddress(const std::string& path);

// On failure the result is empty and errno says why.
Fd Connect(const std::string& path);

// One message, with a descriptor unless `fd` is -1. They give 0 or an errno: EPIPE at the end of
// the stream, EPROTO for a message of another size, EMFILE if its descriptor had to be dropped.
int SendMessage(int socket, const void* data, size_t size, int fd);
int ReceiveMessage(int socket, void* data, size_t size, Fd* fd);

// Sends a request and waits for its reply, but not for `done_at`. One caller at a time on a socket.
// The error is EIO if the broker is gone.
Reply Exchange(int socket, Request request, int fd = -1, Fd* received = nullptr);

// The inode of the caller's PID namespace; zero without /proc.
uint64_t PidNamespace();

}  // namespace softhca

#endif  // SIM_SOFTHCA_COMMON_WIRE_H_

// One connection to the daemon: gRPC's streams of messages, over HTTP/2 by nghttp2, on a socket
// that does not block. It never waits and has no thread. Its owner's lock guards it.
//
// Any failure, a lack of memory included, ends the whole connection. Read then says so.
#ifndef CLIENT_LIB_RPC_GRPC_SOCKET_H_
#define CLIENT_LIB_RPC_GRPC_SOCKET_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"
#include "client/lib/host/clock.h"
#include "client/lib/rpc/call_status.h"
#include "client/lib/rpc/framing.h"

struct nghttp2_session;

namespace xrcm::client {

// HTTP/2's number of a stream. It is never 0.
using StreamId = int32_t;

// A whole message, or else the end of its stream.
struct StreamEvent {
  StreamId stream;
  std::string message;
  std::optional<CallStatus> end;
};

class GrpcSocket {
 public:
  explicit GrpcSocket(Fd socket);
  GrpcSocket(const GrpcSocket&) = delete;
  ~GrpcSocket();

  // These three only queue their frames for Write.
  // Starts a call. The daemon gives it up at `deadline`. It gives 0 if the connection has ended.
  StreamId Open(const char* method, Deadline deadline) noexcept;
  void Send(StreamId id, std::string_view message, bool last) noexcept;
  // No event of the stream follows.
  void Cancel(StreamId id) noexcept;

  // Writes as much as the socket takes.
  void Write() noexcept;
  bool has_unwritten_bytes() const { return !unwritten_.empty(); }
  // Reads once, and sets `events`. False if the connection has ended after those.
  bool Read(std::vector<StreamEvent>& events) noexcept;

  int fd() const { return socket_.get(); }
  // Why it ended. It completes the message "xrcmd at PATH ...".
  const char* failure() const { return failure_; }

 private:
  struct Stream {
    std::string unsent;
    size_t sent = 0;
    bool last_is_queued = false;
    MessageReader reader;
    CallStatus status;
  };
  // nghttp2's C callbacks.
  struct Callbacks;

  // Runs `step`, which gives nghttp2's result, unless the connection has ended.
  template <typename Step>
  void Guard(const Step& step) noexcept;
  void Fail(const char* why) noexcept;
  void Reset(StreamId id) noexcept;
  Stream* Find(StreamId id);
  void EndStream(StreamId id);

  Fd socket_;
  nghttp2_session* session_ = nullptr;
  std::map<StreamId, Stream> streams_;
  std::string unwritten_;
  // Those that the next Read gives.
  std::vector<StreamEvent> events_;
  const char* failure_ = nullptr;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_RPC_GRPC_SOCKET_H_

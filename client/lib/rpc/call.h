// One gRPC call through its tries, from the first to the report of its outcome. It decides what
// each ending means. It belongs to a Channel, whose lock guards it.
#ifndef CLIENT_LIB_RPC_CALL_H_
#define CLIENT_LIB_RPC_CALL_H_

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "client/lib/host/clock.h"
#include "client/lib/rpc/grpc_socket.h"
#include "xrcm/result.h"

namespace xrcm::client {

// The callbacks run on the event loop's thread or on any caller's, and must not wait. One that
// throws std::bad_alloc is run again: for a stream of replies, by starting the call again.
struct Rpc {
  enum class Shape : uint8_t {
    kUnary,
    kStreamOfReplies,  // It must have no deadline.
    // One request and one reply, on a stream that stays open for the method's next call. That saves
    // about half of gRPC's work in the daemon.
    kUnaryOnReusedStream,
  };

  const char* method = nullptr;
  Shape shape = Shape::kUnary;
  Deadline deadline = kNever;
  // Called for each try, under the channel's lock. `repeated` says that an earlier try may have
  // reached the daemon.
  std::function<std::string(bool repeated)> request;
  // False for a message that cannot be decoded, which ends the call with EPROTO.
  std::function<bool(std::string_view)> on_message;
  // Called at the end, unless the channel stops first.
  std::function<void(Status)> on_end;
};

// ETIMEDOUT, for a daemon that is there and silent.
Error NoAnswerFrom(const std::string& path);

class Call {
 public:
  enum class State : uint8_t {
    kWaiting,  // For its next try.
    kRunning,  // On a stream.
    kEnded,    // All that is left is Report.
  };

  explicit Call(Rpc rpc) : rpc_(std::move(rpc)) {}

  const Rpc& rpc() const { return rpc_; }
  State state() const { return state_; }
  // 0 unless it is running.
  StreamId stream() const { return stream_; }
  // When it must be tried, timed out or reported.
  Deadline due() const { return due_; }

  std::string EncodeRequest() const { return rpc_.request(sent_); }

  // What can happen to it. None of these allocates, so none can fail.
  void OnSent(StreamId stream);
  void OnReply(std::string message);
  void OnStreamedReply();
  void OnStreamEnd(CallStatus status);
  void OnUnreachable(std::string sentence);
  // `why` completes the message "xrcmd at PATH ...".
  void OnBrokenOff(const char* why);
  void OnDeadline();
  void OnReportFailed();

  // Runs the last callbacks. `path` is the daemon's socket.
  void Report(const std::string& path) const;

 private:
  void Enter(State state, Deadline due);
  void WaitForNextTry();
  Status Outcome(const std::string& path) const;

  Rpc rpc_;
  State state_ = State::kWaiting;
  StreamId stream_ = 0;
  Deadline due_;
  bool sent_ = false;
  bool answered_ = false;
  Milliseconds pause_{0};
  std::string reply_;
  CallStatus status_;
  // Why the last try failed: it was broken off, or else `status_.message` says why it never began.
  const char* broken_off_ = nullptr;
  bool out_of_time_ = false;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_RPC_CALL_H_

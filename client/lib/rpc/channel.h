// A domain's gRPC calls to the daemon, as bytes. A call is sent again, on a new connection if need
// be, until it has an answer or its deadline passes. Any thread may call it.
//
// One thread at a time is the *reader*, which reads the socket and runs the callbacks of what has
// arrived. That is the event loop's thread, unless a caller is inside Wait. Such a caller reads its
// own answer, which spares it a hand-over between threads.
#ifndef CLIENT_LIB_RPC_CHANNEL_H_
#define CLIENT_LIB_RPC_CHANNEL_H_

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "client/lib/host/event_loop.h"
#include "client/lib/host/poll_flag.h"
#include "client/lib/rpc/call.h"
#include "client/lib/rpc/grpc_socket.h"

namespace xrcm::client {

class Channel {
 public:
  Channel(std::string path, EventLoop& loop);

  // Fails at once if there is no daemon. From then on, calls wait for one.
  Status Start();
  // Waits for a callback on the loop's thread. No other runs. No thread may be inside Wait.
  void Stop() { source_.Close(); }

  // It runs none of the callbacks but `request`.
  void Send(Rpc rpc);

  // False if the deadline passes before `done`. That runs under the channel's lock, and is asked
  // again after each callback and each Wake.
  bool Wait(Deadline deadline, const std::function<bool()>& done);
  void Wake();

  const std::string& path() const { return path_; }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Calls = std::list<Call>;

  void OnSocketOrAlarm();
  // The rest need the lock. Those that take it as an argument release it during callbacks.
  Status Connect();
  void StartTry(Call& call) noexcept;
  void AbandonTry(Call& call) noexcept;
  void WriteAndWatch() noexcept;

  void ReadAsCaller(Deadline deadline, const std::function<bool()>& done, Lock& lock) noexcept;
  void Read(Lock& lock) noexcept;
  void Dispatch(StreamEvent& event, Lock& lock) noexcept;
  void DeliverStreamed(Calls::iterator call, std::string_view message, Lock& lock) noexcept;
  void KeepForNextCall(const char* method, StreamId stream) noexcept;
  void Report(Calls::iterator call, Lock& lock) noexcept;
  void RunDueCalls(Lock& lock) noexcept;

  void SetAlarm(Deadline deadline);
  void WakeWaiters();

  const std::string path_;

  std::mutex mutex_;
  // Only the reader closes it, so the reader can wait on its descriptor without the lock.
  std::optional<GrpcSocket> socket_;
  Calls calls_;
  // For each method, a stream that was kept open for its next call.
  std::map<std::string_view, StreamId> idle_streams_;
  // No call has anything due before this.
  Deadline alarm_ = kNever;

  std::optional<std::thread::id> reader_;
  bool reader_is_caller_ = false;
  uint32_t watched_events_ = 0;
  // Wakes a caller that is the reader. `changed_` wakes the others.
  PollFlag interrupt_;
  int interrupt_fd_ = -1;
  std::condition_variable changed_;

  // Last, so that the loop lets go of the rest before it is destroyed.
  EventLoop::Source source_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_RPC_CHANNEL_H_

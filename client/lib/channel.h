// gRPC calls to the daemon, as bytes, sent again for as long as the transport fails. Any thread may
// start one. Its callbacks run on the channel's thread, the worker's or the caller's, and must not
// wait.
#ifndef CLIENT_LIB_CHANNEL_H_
#define CLIENT_LIB_CHANNEL_H_

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "client/lib/process.h"
#include "client/lib/worker.h"

struct grpc_channel;
struct grpc_completion_queue;

namespace xrcm::client {

struct Rpc {
  enum class Shape : uint8_t {
    kUnary,
    kStreamOfReplies,
    // One request and one reply, on a stream that stays open for the method's next call. That saves
    // about half of gRPC's work at both ends.
    kOneOfASeries,
  };

  const char* method = nullptr;
  Shape shape = Shape::kUnary;
  Deadline deadline = Deadline::max();
  // Called for each try. `repeated` says that an earlier one may have reached the daemon.
  std::function<std::string(bool repeated)> request;
  // False for a message that cannot be decoded, which ends the call with EPROTO.
  std::function<bool(std::string_view)> on_message;
  // Called once, unless the channel stops first.
  std::function<void(Status)> on_end;
};

class Channel {
 public:
  Channel(std::string socket, Worker& worker) : socket_(std::move(socket)), worker_(worker) {}
  ~Channel() { Stop(); }

  // Fails at once if there is no daemon. From then on, calls wait for one.
  Status Start();
  // Drops all calls. No callback runs on the channel's thread after this.
  void Stop();
  void Send(Rpc rpc);

  const std::string& socket() const { return socket_; }

 private:
  struct Call;
  struct Try;

  Status EnsureLink();
  void Begin(const std::shared_ptr<Call>& call);
  // A stream that the call can go out on. These two need the lock.
  std::shared_ptr<Try> TakeStream(const Rpc& rpc);
  void SetAlarm(Deadline deadline);
  void Advance(Try& attempt, bool ok);
  void KeepForNextCall(Try& attempt);
  void CancelOverdue();
  void End(Try& attempt);
  void Retry(const std::shared_ptr<Call>& call, const std::string& cause);

  const std::string socket_;
  Worker& worker_;
  grpc_completion_queue* completions_ = nullptr;

  std::mutex mutex_;
  std::condition_variable idle_;
  // One connection, made on a socket of our own: gRPC's dialling hides errno, backs off for
  // seconds, and keeps timers running.
  std::shared_ptr<grpc_channel> link_;
  std::map<Try*, std::shared_ptr<Try>> tries_;
  // For each method, a stream of `link_` that is between two calls of its series.
  std::map<std::string_view, std::shared_ptr<Try>> resting_;
  // When the worker next looks for overdue calls of a series, whose streams have no deadline.
  Deadline alarm_ = Deadline::max();
  bool stopped_ = false;

  Thread thread_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_CHANNEL_H_

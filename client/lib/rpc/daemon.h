// One client's side of the Client service. Any thread may call it. Calls that return a result wait
// for it; the others return at once, and their callbacks follow the rules of Rpc, in call.h.
#ifndef CLIENT_LIB_RPC_DAEMON_H_
#define CLIENT_LIB_RPC_DAEMON_H_

#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/lib/host/timers.h"
#include "client/lib/rpc/channel.h"
#include "client/lib/rpc/messages.h"

namespace xrcm::client {

// What the daemon says unasked.
class DaemonListener {
 public:
  virtual void OnResumed(const Attached& attached) = 0;
  virtual void OnQueueGone(const std::string& node, uint64_t incarnation) = 0;
  virtual void OnReceiveQpEvent(uint32_t qpn, ibv_event_type type) = 0;
  // Without a reason, the connection still works and is only to be renewed.
  virtual void OnConnectionEnding(const ConnectionId& id, const std::optional<Error>& reason) = 0;
  // An adapter is out of QPs. These are `evict_connection` and `yield_attempt` in client.proto.
  virtual void OnEvictionAsked(const IdleConnection& least) = 0;
  virtual void OnYieldAsked(const ConnectionId& id) = 0;
  virtual void OnSparesEnded() = 0;
  virtual void OnPortChanged(const LocalPort& port) = 0;
  // The daemon no longer knows the client. It may come more than once.
  virtual void OnClientLost(const Error& reason) = 0;

 protected:
  ~DaemonListener() = default;
};

// These two ask the Admin service, so they need no domain. They wait for the answer.
Result<xrcm_node_info> AskForNode(std::string socket, EventLoop& loop, Deadline deadline);
Result<std::vector<xrcm_rail>> AskForRails(std::string socket, EventLoop& loop, Deadline deadline);

class Daemon {
 public:
  // One result for each item, in order.
  template <typename T>
  using Batch = std::function<void(std::vector<Result<T>>)>;

  // A call waits this long past its deadline, because the daemon's own error says more than ours.
  static constexpr Milliseconds kGrace{1000};

  Daemon(std::string socket, EventLoop& loop, Timers& timers, DaemonListener& listener)
      : timers_(timers), listener_(listener), channel_(std::move(socket), loop) {}

  // First, and once. The stream then resumes by itself whenever it breaks.
  Result<Attached> Attach(const std::string& domain, const std::string& rail, int oflag,
                          const Launch& launch, uint32_t expected_connections, Deadline deadline);
  Status Detach(Deadline deadline);
  void Stop() { channel_.Stop(); }
  const std::string& socket() const { return channel_.path(); }
  // As the Channel's: a thread that waits here reads the daemon's answers itself.
  bool Wait(Deadline deadline, const std::function<bool()>& done) {
    return channel_.Wait(deadline, done);
  }
  void Wake() { channel_.Wake(); }

  Result<uint32_t> CreateReceiveQp(Deadline deadline);
  Status ModifyReceiveQp(uint32_t qpn, const ibv_qp_attr& attr, int mask, Deadline deadline);
  Result<ibv_qp_attr> QueryReceiveQp(uint32_t qpn, Deadline deadline);
  Status RegisterReceiveQp(uint32_t qpn, Deadline deadline);
  Status UnregisterReceiveQp(uint32_t qpn, Deadline deadline);

  Result<Reservation> ReserveQueue(uint32_t srqn, Deadline deadline);
  Result<QueueKey> PublishQueue(uint64_t incarnation, QueueKey key, std::string data,
                                Deadline deadline);
  Status WithdrawQueue(uint64_t incarnation, Deadline deadline);
  // Returns at once, and keeps trying through any outage.
  void WithdrawQueueEventually(uint64_t incarnation);

  // Each takes at most protocol::kMaxBatch items, but for Disconnect.
  void Resolve(std::vector<QueueName> names, ResolveManner manner, Timeouts timeouts,
               Batch<ResolvedQueue> done);
  void Connect(std::vector<ConnectionRequest> requests, Timeouts timeouts, Batch<Grant> done);
  void Disconnect(std::span<const ConnectionId> ids, bool evicted = false);
  void KeepConnection(const IdleConnection& connection);
  // `done` learns whether QPs are short.
  void AwaitQp(bool refused, Deadline deadline, std::function<void(const Result<bool>&)> done);
  // True only if the queue's own daemon confirms that it is gone.
  void CheckQueue(QueueName name, uint64_t incarnation, Deadline deadline,
                  std::function<void(bool gone)> done);

 private:
  struct Subscription;

  void Subscribe(const std::shared_ptr<Subscription>& subscription);
  bool OnStreamMessage(Subscription& subscription, std::string_view bytes);
  void OnStreamEnd(const std::shared_ptr<Subscription>& subscription, const Status& status);
  // `done` gets the status, and the reply if that is ok.
  template <typename Reply, typename Request, typename Done>
  void Call(const char* method, Deadline deadline, Request request, Done done,
            Rpc::Shape shape = Rpc::Shape::kUnary);
  // Gives `read(reply)`.
  template <typename Reply, typename T, typename Request, typename Read>
  Result<T> Await(const char* method, Deadline deadline, Request request, Read read);

  Timers& timers_;
  DaemonListener& listener_;
  std::atomic<uint64_t> client_id_ = 0;
  std::atomic<bool> detaching_ = false;
  Channel channel_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_RPC_DAEMON_H_

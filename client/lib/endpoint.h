// A client's sending side: its destinations, its connections, and their repair.
//
// One thread at a time uses it, and all of its state is that thread's. Answers from the daemon and
// the results of slow verbs come back as tasks in its mailbox, which run inside the caller's next
// call. A task names a connection and a generation, and does nothing if that has been superseded.
#ifndef CLIENT_LIB_ENDPOINT_H_
#define CLIENT_LIB_ENDPOINT_H_

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "client/lib/connection.h"
#include "client/lib/domain.h"
#include "client/lib/mailbox.h"
#include "client/lib/qp_table.h"

struct xrcm_endpoint {};

namespace xrcm::client {

class Endpoint final : public xrcm_endpoint {
 public:
  // endpoint.cc: its life, and running its tasks.
  static Result<std::unique_ptr<Endpoint>> Create(Domain& domain, xrcm_endpoint_options options);
  ~Endpoint();
  // These three are safe from any thread.
  bool cq_shrunk() const { return cq_size_.shrunk(); }
  const xrcm_endpoint_options& options() const { return options_; }
  Mailbox& mailbox() { return *mailbox_; }
  void OnDomainLost(const Error& error);

  // destinations.cc
  Status Resolve(std::span<const xrcm_address> addresses, int flags, uint32_t timeout_ms,
                 xrcm_destination** out);
  Status Connect(std::span<xrcm_destination* const> destinations, int flags, uint32_t timeout_ms);
  void Release(Destination& destination);
  static xrcm_state StateOf(const Destination& destination);
  // Null unless it is unreachable or has failed.
  static const Error* ErrorOf(const Destination& destination);
  void OnQueueGone(QueueId queue, QueueKey key);

  // connecting.cc
  void Disconnect(const std::string& node);

  // repair.cc
  void OnConnectionEnding(const ConnectionId& id, const std::optional<Error>& reason);
  void OnResumed(const std::map<std::string, uint64_t>& generations, Deadline asked_at);
  void OnPortUp();
  // After OnDomainLost. The device will complete nothing more, so the endpoint does that for it.
  void OnDeviceLost();

  // data_path.cc, beside xrcm_post and xrcm_poll. These give an errno, negative for a poll.
  int PostSlowly(Destination& destination, ibv_send_wr* wr, ibv_send_wr** bad_wr);
  int Poll(xrcm_completion* out, int max);
  bool Flush();
  // After the end of an SRQ on this CQ. The next polls give the completions of all else.
  void SweepCq(verbs::Srqn destroyed);

 private:
  struct Step;
  using Steps = std::shared_ptr<std::vector<Step>>;
  // Of one poll of the device: a count or a negative errno, and whether to poll it again.
  struct Batch {
    int taken;
    bool more;
  };
  struct Ticket {
    Connection* connection;
    uint64_t generation;

    bool current() const {
      return connection->generation == generation &&
             connection->state == Connection::State::kConnecting;
    }
  };

  Endpoint(Domain& domain, const xrcm_endpoint_options& options, verbs::Pd pd, verbs::Cq cq);
  void RunTasks();
  void ForgiveAbsence();
  // Sends what has been queued since the last time, in batches.
  void StartQueued();
  bool HasQueued() const;
  void UpdateMailbox();
  // Runs tasks until `done`, or the deadline. Slow verbs meanwhile run on this thread.
  void Block(Deadline deadline, const std::function<bool()>& done);
  // Runs slow verbs on the domain's worker, unless the caller is blocked anyway.
  void Offload(std::function<void()> job);
  void After(Milliseconds pause, Mailbox::Task task);
  // For a batch, how long to wait before taking the answers that are there.
  static Milliseconds AnswerWithin(size_t items, uint8_t rounds);

  // destinations.cc
  Connection& ConnectionTo(const std::string& node);
  Destination& FindOrAdd(const xrcm_address& address, bool must_exist);
  void Need(Destination& destination, Deadline deadline, bool connect);
  Status AwaitAll(std::span<xrcm_destination* const> destinations, Deadline deadline, bool connect);
  void Ask(Destination& destination, Deadline deadline);
  void StartResolves();
  void SendResolve(std::vector<Destination*> batch, bool must_exist);
  void OnResolved(Destination& destination, const Result<ResolvedQueue>& answer);
  void Admit(Destination& destination);
  void AdmitAll(Connection& connection);
  void Fail(Destination& destination, Error error);
  void Unlist(Destination& destination);
  void FreeReleased();

  // connecting.cc
  ConnectionId IdOf(const Connection& connection) const;
  void Want(Connection& connection, Deadline deadline);
  void StartConnects();
  void CreateQps(const Steps& steps, Deadline deadline);
  void RequestGrants(std::vector<Ticket> tickets, std::vector<ConnectionRequest> requests,
                     Patience patience);
  void OnQpCreated(Step& step);
  void OnGrant(Ticket ticket, const ConnectionRequest& request, const Result<Grant>& answer);
  void OnQpReady(Step& step);
  void OnAttemptFailed(Connection& connection, const Error& error);
  // Ends the attempt or the drained connection, here and on the other node.
  void Drop(Connection& connection);
  void Discard(verbs::SendQp qp);

  // repair.cc
  void StopPosts(Connection& connection, Connection::State state);
  void Drain(Connection& connection, bool reconnect);
  void ReportLost(Connection& connection, const Error& reason);
  void OnFailedRequest(Connection& connection, const ibv_wc& wc);
  void JudgeFirstFailure(Connection& connection, const Slot& slot, const ibv_wc& wc);
  void OnChecked(Connection& connection, bool gone);
  void RetireDrained();
  void OfferVerdicts(Connection& connection);
  int TakeVerdicts(xrcm_completion* out, int max);

  // data_path.cc
  int Refuse(Destination& destination);
  size_t MakeRoom(Connection& connection, size_t wanted);
  void Allow(Connection& connection);
  void Settle(Connection& connection);
  void RequestCompletion(Connection& connection);
  Batch Harvest(xrcm_completion* out, int max);
  // Moves all that the CQ holds to `verdicts_`.
  void EmptyCq();
  int PollSlowly(xrcm_completion* out, int max);
  int HarvestMore(xrcm_completion* out, int max, int taken);

  ibv_cq* const raw_cq_;
  const std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  QpTable by_qpn_;
  // The connections that are draining or broken.
  std::vector<Connection*> closing_;

  Domain& domain_;
  const xrcm_endpoint_options options_;
  uint32_t number_ = 0;
  verbs::Pd pd_;
  verbs::Cq cq_;
  RingSize cq_size_;  // Empty for the caller's CQ.
  RingSize::Choices depths_{};

  std::unordered_map<std::string, Connection> connections_;
  std::list<Destination> destinations_;
  // Released, but something may still point to them.
  std::vector<Destination*> released_;
  bool released_since_poll_ = false;
  // For the next polls, ahead of the CQ.
  std::deque<xrcm_completion> verdicts_;
  std::optional<Error> lost_;
  // The CQ is no longer polled: a late completion would name a request that has had its verdict.
  bool device_lost_ = false;

  // Of options_.cq_entries, by all connections.
  size_t reserved_ = 0;
  size_t posts_since_recount_ = 0;

  std::vector<Destination*> to_resolve_;
  std::vector<Connection*> to_connect_;
  std::vector<Ticket> to_collect_;
  std::vector<Ticket> to_finish_;
  std::vector<ConnectionId> to_disconnect_;
  bool blocked_ = false;
  Clock::time_point attended_at_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_H_

// Makes an endpoint's connections, and takes them down. For the endpoint's thread.
//
// An attempt creates the send QP. Then it asks the daemon for a *grant*, which is the receive QP's
// number and the path to it, while it moves its own QP to INIT. With both it goes on to RTS.
// Each step is first queued, so that StartQueued can batch those of many nodes.
#ifndef CLIENT_LIB_ENDPOINT_CONNECTOR_H_
#define CLIENT_LIB_ENDPOINT_CONNECTOR_H_

#include <memory>
#include <vector>

#include "client/lib/endpoint/context.h"
#include "client/lib/endpoint/cq_budget.h"
#include "client/lib/endpoint/qp_turns.h"
#include "client/lib/endpoint/resources.h"
#include "client/lib/endpoint/spare_send_qps.h"

namespace xrcm::client {

class Connector {
 public:
  Connector(EndpointContext& context, const EndpointResources& resources,
            ConnectionTable& connections, CqBudget& budget, OnConnectionUsable on_open)
      : context_(context),
        resources_(resources),
        connections_(connections),
        budget_(budget),
        on_open_(std::move(on_open)),
        spares_(context, resources),
        turns_(context,
               [this](Connection& connection, const Status& turn) { OnTurn(connection, turn); }) {}

  SpareSendQps& spares() { return spares_; }

  void RequestConnect(Connection& connection, Deadline deadline);
  // Ends an attempt or a drained connection, here and on the other node.
  void Drop(Connection& connection);
  // Drops the attempt, and tries again or gives up.
  void FailAttempt(Connection& connection, const Error& error);
  // Drops the attempt, whose QP is needed for something else, and waits for a turn to try again.
  void YieldAttempt(Connection& connection);

  bool HasQueued() const;
  void StartQueued();
  // For the end of the endpoint: destroys every QP here, and has the daemon release the other ends.
  void DisconnectAll() noexcept;

 private:
  // Names one attempt, for results that may come after it has ended.
  struct Attempt {
    bool is_current() const {
      return connection->generation() == generation &&
             connection->state() == Connection::State::kConnecting;
    }

    Connection* connection;
    uint64_t generation;
  };
  // What the verbs thread needs for one attempt, and what came of it.
  struct QpJob {
    Attempt attempt;
    ConnectionRequest request;
    Grant grant;
    verbs::SendQp qp;
    RingSize depth;
    bool in_init = false;
    Status outcome;
    bool device_is_full = false;
  };
  using QpJobs = std::shared_ptr<std::vector<QpJob>>;

  void OnTurn(Connection& connection, const Status& turn);
  void StartAttempts();
  void AskAgainForGrants();
  void StartMoveToRts(const Attempt& attempt);
  void DestroyQp(verbs::SendQp qp);
  // As Drop, but the daemon hears of it only once the QP is free for the next.
  void DropForOthers(Connection& connection, bool evicted);

  // These three may run on the verbs thread.
  void CreateQp(QpJob& job);
  void CreateQps(const QpJobs& jobs, Deadline deadline);
  void RequestGrants(std::vector<Attempt> attempts, std::vector<ConnectionRequest> requests,
                     Timeouts timeouts);

  void OnQpInInit(QpJob& job);
  void OnGrant(Attempt attempt, const ConnectionRequest& request, const Result<Grant>& answer);
  void OnQpInRts(QpJob& job);

  EndpointContext& context_;
  const EndpointResources& resources_;
  ConnectionTable& connections_;
  CqBudget& budget_;
  const OnConnectionUsable on_open_;
  SpareSendQps spares_;
  QpTurns turns_;

  std::vector<Connection*> to_attempt_;
  // The daemon had no grant for these yet.
  std::vector<Attempt> to_ask_again_;
  std::vector<Attempt> to_move_to_rts_;
  std::vector<ConnectionId> to_disconnect_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_CONNECTOR_H_

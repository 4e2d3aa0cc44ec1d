// While the adapter is out of QPs, an endpoint creates a send QP only when the daemon gives it a
// *turn*, having had another connection closed. This keeps the connections that wait, and asks for
// one turn at a time. The Connector owns it. For the endpoint's thread.
#ifndef CLIENT_LIB_ENDPOINT_QP_TURNS_H_
#define CLIENT_LIB_ENDPOINT_QP_TURNS_H_

#include <functional>
#include <optional>
#include <vector>

#include "client/lib/endpoint/context.h"

namespace xrcm::client {

class QpTurns {
 public:
  // Gets success if the connection's attempt may begin, or else the error with which it fails.
  using OnTurn = std::function<void(Connection&, const Status&)>;

  QpTurns(EndpointContext& context, OnTurn on_turn)
      : context_(context), on_turn_(std::move(on_turn)) {}

  // Whether a new attempt has to wait for a turn.
  bool needed() const { return !waiting_.empty() || Clock::now() < needed_until_; }
  // The connection is in kWanted.
  void Await(Connection& connection) { waiting_.push_back(&connection); }
  void AwaitAfterRefusal(Connection& connection, Error refusal);

  bool HasQueued() const { return !asking_ && !waiting_.empty(); }
  void StartQueued();

 private:
  void DropEnded();
  void OnAnswer(const Result<bool>& waited);

  EndpointContext& context_;
  const OnTurn on_turn_;
  std::vector<Connection*> waiting_;  // The first is next.
  bool asking_ = false;
  std::optional<Error> last_refusal_;
  bool refusal_unreported_ = false;
  Deadline needed_until_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_QP_TURNS_H_

// Gives each failed request its *verdict*, which says whether it may have taken effect. It also
// holds the completions that wait for the caller's next polls. For the endpoint's thread.
#ifndef CLIENT_LIB_ENDPOINT_VERDICTS_H_
#define CLIENT_LIB_ENDPOINT_VERDICTS_H_

#include <deque>

#include "client/lib/endpoint/context.h"

namespace xrcm::client {

// Whether the responder turned the request down, as opposed to silence or a local error.
inline bool IsRefusal(ibv_wc_status status) {
  return status == IBV_WC_REM_INV_REQ_ERR || status == IBV_WC_REM_ACCESS_ERR;
}

class Verdicts {
 public:
  Verdicts(EndpointContext& context, OnConnectionUsable on_failures_taken)
      : context_(context), on_failures_taken_(std::move(on_failures_taken)) {}

  // For the completion that broke a QP. It may ask the daemon whether the queue still exists.
  void OnFirstFailure(Connection& connection, const ibv_wc& wc);
  // For each later one: the request that it names and all before it were flushed.
  void OnFlushed(Connection& connection, const ibv_wc& wc);
  // News that may settle what OnFirstFailure asked.
  void OnQueueGone(Connection& connection, uint64_t incarnation);
  // Gives a pending verdict as *rejected*, without waiting for the daemon.
  void StopChecking(Connection& connection);
  // For when the connection's ring is empty. It hands the withheld completions to polls, unless the
  // daemon's answer is pending.
  void Offer(Connection& connection);

  // Keeps any completion for a later poll.
  void SetAside(const xrcm_completion& done);
  void DropReceivesOf(verbs::Srqn destroyed);
  bool empty() const { return ready_.empty(); }
  int Take(xrcm_completion* out, int max);

 private:
  void CheckQueue(Connection& connection, const Destination& destination);
  void OnChecked(Connection& connection, bool gone);

  EndpointContext& context_;
  const OnConnectionUsable on_failures_taken_;
  // Polls give these before anything from the CQ.
  std::deque<xrcm_completion> ready_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_VERDICTS_H_

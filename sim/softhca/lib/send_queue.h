// A QP's send queue. Any thread may use it.
//
// A request has two steps: it is delivered to the responder, and it completes when the answer is
// back. Both happen inside the post that brings it, unless it must be retried, is behind one that
// must, or the fabric has a bandwidth or is in its in-flight mode. Then it is stored, and the
// Retrier moves it on.

#ifndef SIM_SOFTHCA_LIB_SEND_QUEUE_H_
#define SIM_SOFTHCA_LIB_SEND_QUEUE_H_

#include <infiniband/verbs.h>

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "sim/softhca/lib/context.h"
#include "sim/softhca/lib/cq.h"
#include "sim/softhca/lib/flight_plan.h"
#include "sim/softhca/lib/spin_lock.h"
#include "sim/softhca/lib/transport.h"

namespace softhca {

// A request that owns its scatter list and its inline data.
struct StoredRequest {
  void SetSges(std::span<const ibv_sge> list);
  void AppendInline(const void* data, size_t length);

  ibv_send_wr wr;
  std::vector<ibv_sge> sges;
  std::vector<char> bytes;
};

class SendQueue {
 public:
  SendQueue(Context& context, Cq& cq, const Reply& created, const ibv_qp_cap& cap, bool signal_all);

  // As ibv_post_send. With `all_or_none`, a list that has a bad request posts nothing.
  // A short send is one flat function, which keeps its state in registers; the rest is noinline.
  [[gnu::flatten]] int Post(ibv_send_wr* wr, ibv_send_wr** bad_wr, bool all_or_none = false);

  // For the Retrier. Gives the time to come back, if anything still waits.
  std::optional<Clock::time_point> Retry(Clock::time_point now);

  void SetPsn(uint32_t psn);
  uint32_t psn();

  // Drops all requests and completions. `serial` is that of the QP's next life.
  void Reset(uint32_t serial);

 private:
  // The retries of the oldest request.
  struct Wait {
    ibv_wc_status reason = IBV_WC_SUCCESS;
    Clock::time_point since;
    Clock::time_point period_end;
    int periods_left;
  };

  // A request that has not completed.
  struct Pending {
    StoredRequest request;
    Flight flight;
    Clock::time_point due;  // Of its next step.
    uint32_t length = 0;
    // Set once it needs no further delivery: it has taken effect, or has failed for good.
    std::optional<ibv_wc_status> answer;
    bool answer_lost = false;
  };

  int Check(const ibv_send_wr& wr, uint32_t ahead) const;
  // Runs a request that has none before it, and stores it unless it completes.
  void RunAtOnce(const ibv_send_wr& wr);
  [[gnu::noinline]] Pending& Store(const ibv_send_wr& wr);
  [[gnu::noinline]] void StartWaiting();
  // Checks the request's own keys, and then calls `action` with its Message.
  template <typename Action>
  ibv_wc_status WithMessage(const ibv_send_wr& wr, uint32_t* length, const Action& action);
  ibv_wc_status Deliver(const ibv_send_wr& wr, uint32_t* length);

  // Each makes one step if it can, and says whether it did.
  bool DeliverNext(Clock::time_point now);
  bool CompleteOldest(Clock::time_point now);
  // Keeps what came of an attempt at delivery. False if the request must be tried again.
  [[gnu::noinline]] bool NoteDelivery(Pending& pending, ibv_wc_status answer);
  // What the oldest request ends with, or nothing while it waits.
  std::optional<ibv_wc_status> Outcome(Pending& oldest, Clock::time_point now);

  bool MayRetry(ibv_wc_status reason);
  void Complete(const ibv_send_wr& wr, ibv_wc_status status, uint32_t length);
  [[gnu::noinline]] void MoveToErr(ibv_wc_status cause);
  ibv_qp_state State() const;
  bool Idle() const { return unanswered_.empty() && undelivered_.empty(); }

  Context& context_;
  Cq& cq_;
  QpRecord& record_;
  const ibv_qp_cap cap_;
  const bool signal_all_;
  const bool has_bandwidth_;
  bool runs_at_once_ = false;  // Requests take no time.
  SpinLock lock_;
  uint32_t serial_;
  uint32_t posted_ = 0;
  uint32_t finished_ = 0;
  SendProgress progress_;
  Transport transport_;
  std::optional<FlightPlan> plan_;  // In the in-flight mode.
  // Oldest first. All of `unanswered_` were posted before all of `undelivered_`.
  std::list<Pending> unanswered_;
  std::list<Pending> undelivered_;
  Wait wait_;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_SEND_QUEUE_H_

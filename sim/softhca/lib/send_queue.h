// A QP's send queue. A request runs inside the post that brings it, unless it must be retried or is
// behind one that must. Any thread may use it.

#ifndef SIM_SOFTHCA_LIB_SEND_QUEUE_H_
#define SIM_SOFTHCA_LIB_SEND_QUEUE_H_

#include <infiniband/verbs.h>

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "sim/softhca/lib/context.h"
#include "sim/softhca/lib/cq.h"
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

  int Check(const ibv_send_wr& wr, uint32_t ahead) const;
  // Makes one attempt at the oldest request. False if it must be tried again.
  bool Advance(const ibv_send_wr& wr);
  ibv_wc_status Execute(const ibv_send_wr& wr, uint32_t* length);
  [[gnu::noinline]] bool MayRetry(ibv_wc_status reason);
  [[gnu::noinline]] void Store(const ibv_send_wr& wr);
  ibv_qp_state State() const;

  Context& context_;
  Cq& cq_;
  QpRecord& record_;
  const ibv_qp_cap cap_;
  const bool signal_all_;
  SpinLock lock_;
  uint32_t serial_;
  uint32_t posted_ = 0;
  uint32_t finished_ = 0;
  SendProgress progress_;
  Transport transport_;
  std::list<StoredRequest> waiting_;
  Wait wait_;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_SEND_QUEUE_H_

// One rank's share of a job: its domain, queue and endpoint. One thread; failures are thrown.
#ifndef BENCH_JOB_MEMBER_H_
#define BENCH_JOB_MEMBER_H_

#include <algorithm>
#include <chrono>
#include <string>
#include <vector>

#include "bench/buffer.h"
#include "bench/job/layout.h"
#include "xrcm/client.h"

namespace xrcm::bench {

struct MemberOptions {
  DomainOptions domain;
  uint32_t receives = 0;
  size_t message_bytes = 0;
  EndpointOptions endpoint;
  // Receives past this many share the last buffer, for a job that does not read its messages.
  size_t most_buffers = SIZE_MAX;
};

class Member {
 public:
  // Posts every receive, with its slot as `wr_id`. It does not publish `queue`.
  Member(Layout launched, const MemberOptions& options);

  // In a scattered layout, the first call waits for every rank to start, and completes `layout`.
  Address AddressOf(uint32_t rank);
  // Resolves every rank, itself too, and connects.
  std::vector<Destination> ConnectToAll();
  void PostReceive(uint64_t slot) {
    queue.PostReceive(slot, inbox.Element(std::min<size_t>(slot, last_buffer_))).value();
  }
  // False means "poll, then try again". Other errors are thrown.
  bool TryPost(Destination to, ibv_send_wr* requests, ibv_send_wr** rest = nullptr) {
    const int code = endpoint.Post(to, requests, rest);
    if (code != 0 && code != EAGAIN) throw BadResult(LastError(code));
    return code == 0;
  }

  // Throws unless the request succeeded.
  void CheckSent(const Completion& completion) const;
  // False for a buffer that has come back unused, and is only to be posted again. Throws if the
  // receive failed.
  static bool HasMessage(const ibv_wc& completion);

  Layout layout;
  Domain domain;
  Buffer inbox;
  Queue queue;
  Endpoint endpoint;

 private:
  void LocateRanks();

  const size_t last_buffer_ = inbox.slots() - 1;
  // In a scattered layout, a queue that only tells the others which rank this is. They can find it
  // without knowing that, by the node and the local rank.
  Queue nameplate_;
};

}  // namespace xrcm::bench

#endif  // BENCH_JOB_MEMBER_H_

// The three C functions of the data path. On a healthy connection a post tests one pointer for room
// and one flag for news, and leaves all other reckoning to the slow path.
#include "base/error.h"
#include "client/lib/boundary.h"
#include "client/lib/endpoint/endpoint.h"
#include "client/lib/endpoint/posting.h"
#include "client/lib/queue.h"

namespace xrcm::client {
namespace {

// One branch for both.
inline bool IsListOrHasNews(const ibv_send_wr& wr, const PostTarget& target) {
  const uintptr_t news = target.raised->word.load(std::memory_order_relaxed);
  return (reinterpret_cast<uintptr_t>(wr.next) | news) != 0;
}

[[gnu::noinline]] int EnterSlowPost(xrcm_destination* handle, ibv_send_wr* wr,
                                    ibv_send_wr** bad_wr) noexcept try {
  ibv_send_wr* ignored = nullptr;
  if (bad_wr == nullptr) bad_wr = &ignored;
  *bad_wr = wr;
  if (handle == nullptr || wr == nullptr) return RefuseCall("xrcm_post", IsInherited(handle));
  auto& destination = *static_cast<Destination*>(handle);
  return destination.connection->endpoint().PostSlowly(destination, wr, bad_wr);
} catch (const std::exception&) {
  return ReportException();
}

[[gnu::always_inline]] inline int Post(Destination& destination, ibv_send_wr* wr,
                                       ibv_send_wr** bad_wr) {
  PostTarget& target = *destination.target;
  Slot* const slot = target.ring.head;
  if (slot == target.ring.limit || IsListOrHasNews(*wr, target)) [[unlikely]] {
    return EnterSlowPost(&destination, wr, bad_wr);
  }
  target.ring.head = slot + 1;
  RecordRequest(*slot, destination, *wr);
  const int result = bad_wr != nullptr ? ibv_post_send(target.qp, wr, bad_wr)
                                       : ibv_post_send(target.qp, wr, &target.ignored_bad_wr);
  // Finding the slot again is cheaper than saving a second register across the call.
  Slot* const posted = reinterpret_cast<Slot*>(wr->wr_id);
  wr->wr_id = posted->wr_id;
  // An errno fits in 16 bits. Testing only those keeps GCC from clearing the result once more.
  return static_cast<uint16_t>(result) == 0 ? result : OnDeviceRefusal(posted, result);
}

[[gnu::noinline]] int PostUnlessNull(xrcm_destination* handle, ibv_send_wr* wr,
                                     ibv_send_wr** bad_wr) {
  if (handle == nullptr || wr == nullptr) return EnterSlowPost(handle, wr, bad_wr);
  return Post(*static_cast<Destination*>(handle), wr, bad_wr);
}

[[gnu::cold, gnu::noinline]] int RefuseReceive(const xrcm_queue* queue, ibv_recv_wr* wr,
                                               ibv_recv_wr** bad_wr) {
  if (bad_wr != nullptr) *bad_wr = wr;
  return RefuseCall("xrcm_post_receive", IsInherited(queue));
}

[[gnu::cold, gnu::noinline]] int OnReceiveRefusal(int result) {
  const int code = ErrnoOf(result);
  if (code == EIO) return Report(code, "post a receive: the device has failed or was removed");
  return Report(code, code == ENOMEM ? "post a receive: the queue is full"
                                     : "post a receive: the device refuses it; check max_sge");
}

}  // namespace
}  // namespace xrcm::client

int xrcm_post(xrcm_destination* handle, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  using namespace xrcm::client;
  // Two pointers nearly always have a bit in common, so one test rules out that either is null.
  if ((reinterpret_cast<uintptr_t>(handle) & reinterpret_cast<uintptr_t>(wr)) == 0) [[unlikely]] {
    return PostUnlessNull(handle, wr, bad_wr);
  }
  return Post(*static_cast<Destination*>(handle), wr, bad_wr);
}

int xrcm_post_receive(xrcm_queue* queue, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  using namespace xrcm::client;
  if (queue == nullptr || queue->inherited.set() || wr == nullptr) [[unlikely]]
    return RefuseReceive(queue, wr, bad_wr);
  ibv_recv_wr* ignored;
  const int result = ibv_post_srq_recv(static_cast<Queue*>(queue)->srq().get(), wr,
                                       bad_wr != nullptr ? bad_wr : &ignored);
  return result == 0 ? 0 : OnReceiveRefusal(result);
}

int xrcm_poll(xrcm_endpoint* endpoint, xrcm_completion* completions, int max) try {
  using namespace xrcm::client;
  if (endpoint == nullptr || completions == nullptr || max < 0) [[unlikely]] {
    return -RefuseCall("xrcm_poll", IsInherited(endpoint));
  }
  return static_cast<Endpoint*>(endpoint)->Poll(completions, max);
} catch (const std::exception&) {
  return -xrcm::client::ReportException();
}

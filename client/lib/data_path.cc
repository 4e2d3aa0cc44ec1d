// Post and poll.
//
// The fast path of a post checks one pointer for room and one flag for news. All reckoning is left
// to the slow path, which allows a run of slots at a time. It signals its own request, so a full
// ring always holds one that will complete, whatever the caller signals.
//
// Any request may fail and take a CQ entry, so all rings together hold at most `cq_entries`. An
// unsignalled request at the end of an idle ring keeps its entry indefinitely. Runs therefore come
// out of the first half only, and the other half always drains.
#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "base/escape.h"
#include "client/lib/boundary.h"
#include "client/lib/endpoint.h"
#include "client/lib/queue.h"

namespace xrcm::client {
namespace {

constexpr int kPollBatch = 64;
constexpr size_t kPostsBetweenRecounts = 256;

inline void Record(Slot& slot, Destination& destination, ibv_send_wr& wr) {
  slot.wr_id = std::exchange(wr.wr_id, reinterpret_cast<uintptr_t>(&slot));
  slot.destination = &destination;
  static_assert(offsetof(ibv_send_wr, send_flags) == offsetof(ibv_send_wr, opcode) + 4);
  std::memcpy(reinterpret_cast<char*>(&slot) + offsetof(Slot, opcode),
              reinterpret_cast<char*>(&wr) + offsetof(ibv_send_wr, opcode), 8);
  wr.qp_type.xrc.remote_srqn = destination.srqn;
}

inline bool IsChainOrNews(const ibv_send_wr& wr, const Lane& lane) {
  const uintptr_t news = lane.attention->load(std::memory_order_relaxed);
  return (reinterpret_cast<uintptr_t>(wr.next) | news) != 0;
}

// A receive can outlast its receive QP in the CQ, and a send QP may have that number by now.
inline bool IsSuccessfulRequest(const ibv_wc& wc) {
  static_assert(IBV_WC_SUCCESS == 0 && offsetof(ibv_wc, opcode) == offsetof(ibv_wc, status) + 4);
  constexpr auto kFailedOrReceived = std::bit_cast<uint64_t>(std::array<int, 2>{~0, IBV_WC_RECV});
  uint64_t both;
  std::memcpy(&both, reinterpret_cast<const char*>(&wc) + offsetof(ibv_wc, status), sizeof both);
  return (both & kFailedOrReceived) == 0;
}

// Field by field, since GCC clears an aggregate before it fills it.
inline void Fill(xrcm_completion& out, const ibv_wc& wc, Destination* destination,
                 xrcm_verdict verdict) {
  out.wc = wc;
  out.destination = destination;
  out.verdict = verdict;
  out.reserved = 0;
}

// Takes back `first` and the slots after it.
[[gnu::cold, gnu::noinline]] int OnDeviceRefusal(Slot* first, int result) noexcept try {
  const int code = ErrnoOf(result);
  Connection& connection = *first->destination->connection;
  connection.ring.head = connection.ring.limit = first;
  return Report(SystemError(
      code, "post to " + Quote(*connection.node),
      code == EIO ? "The device has failed or was removed"
                  : "Check the request's opcode, and its sizes against the endpoint's max_sge and "
                    "max_inline"));
} catch (const std::exception&) {
  return ReportException();
}

[[gnu::noinline]] int EnterSlowPost(xrcm_destination* handle, ibv_send_wr* wr,
                                    ibv_send_wr** bad_wr) noexcept try {
  ibv_send_wr* ignored = nullptr;
  if (bad_wr == nullptr) bad_wr = &ignored;
  *bad_wr = wr;
  if (g_forked || handle == nullptr || wr == nullptr) return RefuseCall("xrcm_post");
  auto& destination = *static_cast<Destination*>(handle);
  return destination.connection->endpoint->PostSlowly(destination, wr, bad_wr);
} catch (const std::exception&) {
  return ReportException();
}

[[gnu::cold, gnu::noinline]] int RefuseReceive(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  if (bad_wr != nullptr) *bad_wr = wr;
  return RefuseCall("xrcm_post_receive");
}

[[gnu::cold, gnu::noinline]] int OnReceiveRefusal(int result) {
  const int code = ErrnoOf(result);
  if (code == EIO) return Report(code, "post a receive: the device has failed or was removed");
  return Report(code, code == ENOMEM ? "post a receive: the queue is full"
                                     : "post a receive: the device refuses it; check max_sge");
}

}  // namespace

int Endpoint::PostSlowly(Destination& destination, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  if (mailbox_->raised()) {
    RunTasks();
    UpdateMailbox();
  }
  if (!destination.open()) return Refuse(destination);
  Connection& connection = *destination.connection;
  Ring& ring = connection.ring;

  size_t length = 0;
  for (ibv_send_wr* at = wr; at != nullptr && length <= options_.depth; at = at->next) ++length;
  const bool allowed = length <= static_cast<size_t>(ring.limit - ring.head);
  const size_t count = allowed ? length : MakeRoom(connection, length);
  if (count == 0) return EAGAIN;

  ibv_send_wr* last = wr;
  Slot* slot = nullptr;
  for (size_t i = 0; i < count; ++i) {
    if (i != 0) last = last->next;
    slot = &ring.Push();
    Record(*slot, destination, *last);
  }
  if (!allowed) {
    slot->flags |= Slot::kForced;
    last->send_flags |= IBV_SEND_SIGNALED;
    Allow(connection);
  }
  ibv_send_wr* const rest = std::exchange(last->next, nullptr);
  const int result = ibv_post_send(connection.qp, wr, bad_wr);
  Slot* const refused = result == 0 ? nullptr : reinterpret_cast<Slot*>((*bad_wr)->wr_id);
  for (ibv_send_wr* at = wr; at != nullptr; at = at->next) {
    at->wr_id = reinterpret_cast<const Slot*>(at->wr_id)->wr_id;
  }
  last->send_flags = slot->flags & ~Slot::kForced;
  last->next = rest;
  if (result != 0) return OnDeviceRefusal(refused, result);
  if (rest == nullptr) return 0;
  *bad_wr = rest;
  return EAGAIN;
}

// For a post to a destination that is not open: it starts what is missing.
int Endpoint::Refuse(Destination& destination) {
  Connection& connection = *destination.connection;
  if (destination.phase == Destination::Phase::kFailed) return Report(*destination.error);
  if (connection.failure && destination.known() &&
      (!std::exchange(connection.failure_reported, true) || Clock::now() < connection.retry_at)) {
    return Report(*connection.failure);
  }
  const std::shared_ptr<const Error> stale = destination.error;
  const bool under_way = destination.phase != Destination::Phase::kLazy && stale == nullptr &&
                         connection.state != Connection::State::kIdle;
  if (under_way) {
    // Not Need: its deadline would move on with every post.
    connection.reconnect = true;
  } else if (!connection.failure || destination.phase != Destination::Phase::kAsking) {
    Need(destination, domain_.DeadlineIn(destination.timeout_ms), true);
    UpdateMailbox();
  }
  return stale != nullptr ? Report(*stale) : EAGAIN;
}

// Takes back what the connection was allowed and no longer needs.
void Endpoint::Settle(Connection& connection) {
  Ring& ring = connection.ring;
  size_t needed = ring.size();
  // For RequestCompletion.
  if (needed != 0 && !ring.newest().completes()) ++needed;
  reserved_ = reserved_ - connection.reserved + needed;
  connection.reserved = needed;
  ring.limit = ring.head;
}

// How many of `wanted` requests can be posted now.
size_t Endpoint::MakeRoom(Connection& connection, size_t wanted) {
  Settle(connection);
  const size_t held = connection.ring.size();
  const size_t depth = connection.depth.entries();
  if (held >= depth) return 0;
  const size_t entries = options_.cq_entries;
  if (reserved_ >= entries ||
      (2 * reserved_ >= entries && ++posts_since_recount_ >= kPostsBetweenRecounts)) {
    posts_since_recount_ = 0;
    for (auto& [node, other] : connections_) {
      if (other.reserved != 0) Settle(other);
    }
  }
  return std::min({wanted, depth - held, entries - std::min(entries, reserved_)});
}

// Opens the fast path for the next run of slots.
void Endpoint::Allow(Connection& connection) {
  Settle(connection);
  Ring& ring = connection.ring;
  const size_t half = options_.cq_entries / 2;
  if (reserved_ + 2 > half) return;
  const size_t depth = connection.depth.entries();
  const size_t run =
      std::min({depth / 2, depth - ring.size(), ring.until_wrap(), half - reserved_ - 1});
  ring.limit += run;
  connection.reserved += run + 1;
  reserved_ += run + 1;
}

// The device says nothing of an unsignalled request that succeeded. An empty write behind it does.
void Endpoint::RequestCompletion(Connection& connection) {
  Ring& ring = connection.ring;
  if (ring.empty() || ring.newest().completes()) return;
  // If the last request went to a queue that is gone now, so as not to break the QP.
  const Destination* target = ring.newest().destination;
  for (const auto& [key, other] : connection.destinations) {
    if (target->phase != Destination::Phase::kFailed) break;
    if (other->open()) target = other;
  }
  Slot& slot = ring.Push();
  slot = {0, nullptr, IBV_WR_RDMA_WRITE, Slot::kForced};
  ibv_send_wr wr{.wr_id = reinterpret_cast<uintptr_t>(&slot),
                 .opcode = IBV_WR_RDMA_WRITE,
                 .send_flags = IBV_SEND_SIGNALED,
                 .qp_type = {.xrc = {target->srqn}}};
  ibv_send_wr* bad = nullptr;
  if (ibv_post_send(connection.qp, &wr, &bad) != 0) ring.head = &slot;
  Settle(connection);
}

bool Endpoint::Flush() {
  bool finished = true;
  for (auto& [node, connection] : connections_) {
    if (connection.state != Connection::State::kBroken) RequestCompletion(connection);
    finished &= connection.ring.empty() && !connection.has_verdicts();
  }
  return finished;
}

[[gnu::always_inline]] inline Endpoint::Batch Endpoint::Harvest(xrcm_completion* out, int max) {
  ibv_wc entries[kPollBatch];
  const int count = ibv_poll_cq(raw_cq_, std::min(max, kPollBatch), entries);
  if (count <= 0) return {count == 0 ? 0 : -Report(EIO, "xrcm_poll: the CQ has failed"), false};
  xrcm_completion* next = out;
  const ibv_wc* const end = entries + count;
  const ibv_wc* wc = entries;
  do {
    const uint32_t qpn = wc->qp_num;
    Connection* const connection = by_qpn_.Find(qpn);
    if (connection == nullptr || !IsSuccessfulRequest(*wc)) {
      if (connection != nullptr && wc->status != IBV_WC_SUCCESS &&
          connection->ring.IsSlot(wc->wr_id)) {
        OnFailedRequest(*connection, *wc);
      } else {
        Fill(*next++, *wc, nullptr, XRCM_VERDICT_NONE);
      }
      ++wc;
      continue;
    }
    Slot* slot = nullptr;
    do {
      slot = reinterpret_cast<Slot*>(wc->wr_id);
      if ((slot->flags & IBV_SEND_SIGNALED) == 0) [[unlikely]]
        continue;
      Fill(*next, *wc, slot->destination, XRCM_VERDICT_DELIVERED);
      next++->wc.wr_id = slot->wr_id;
    } while (++wc != end && wc->qp_num == qpn && IsSuccessfulRequest(*wc));
    connection->ring.tail = slot + 1;
  } while (wc != end);
  const int taken = static_cast<int>(next - out);
  // A short count must mean that the CQ is empty, or a caller would sleep with entries in it.
  return {taken, taken < max && (count == max || count == kPollBatch)};
}

[[gnu::noinline]] int Endpoint::HarvestMore(xrcm_completion* out, int max, int taken) {
  for (bool more = true;;) {
    if (!closing_.empty()) {
      RetireDrained();
      UpdateMailbox();
    }
    if (!more || taken == max) return taken;
    const Batch batch = Harvest(out + taken, max - taken);
    if (batch.taken < 0) return taken == 0 ? batch.taken : taken;
    taken += batch.taken;
    more = batch.more;
  }
}

void Endpoint::SweepCq(verbs::Srqn destroyed) {
  // An earlier sweep may have set some of them aside.
  std::erase_if(verdicts_, [destroyed](const xrcm_completion& done) {
    return done.destination == nullptr && done.wc.status == IBV_WC_SUCCESS &&
           (done.wc.opcode & IBV_WC_RECV) != 0 && done.wc.src_qp == Value(destroyed);
  });
  EmptyCq();
  UpdateMailbox();
}

// mlx5 leaves the completions of a destroyed XRC SRQ in the CQ. Each fails the poll that meets it,
// and that loses whatever else the call had taken, so this takes one at a time.
void Endpoint::EmptyCq() {
  if (device_lost_) return;
  for (int left = raw_cq_->cqe; left >= 0; --left) {
    xrcm_completion done;
    const int count = HarvestMore(&done, 1, 0);
    if (count == 0) break;
    if (count < 0) continue;
    verdicts_.push_back(done);
    if (auto* to = static_cast<Destination*>(done.destination)) ++to->connection->untaken;
  }
}

[[gnu::noinline]] int Endpoint::PollSlowly(xrcm_completion* out, int max) {
  FreeReleased();
  RunTasks();
  const int taken = TakeVerdicts(out, max);
  StartQueued();
  UpdateMailbox();
  if (device_lost_) return taken != 0 || !verdicts_.empty() ? taken : -Report(*lost_);
  return HarvestMore(out, max, taken);
}

[[gnu::always_inline]] inline int Endpoint::Poll(xrcm_completion* out, int max) {
  if (mailbox_->raised().load(std::memory_order_relaxed)) [[unlikely]]
    return PollSlowly(out, max);
  const auto [taken, more] = Harvest(out, max);
  if (more || (taken >= 0 && !closing_.empty())) [[unlikely]]
    return HarvestMore(out, more ? max : taken, taken);
  return taken;
}

}  // namespace xrcm::client

int xrcm_post(xrcm_destination* handle, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  using namespace xrcm::client;
  if (handle == nullptr) return EnterSlowPost(handle, wr, bad_wr);
  Destination& destination = *static_cast<Destination*>(handle);
  Lane& lane = *destination.lane;
  Slot* const slot = lane.ring.head;
  if (slot == lane.ring.limit || wr == nullptr || IsChainOrNews(*wr, lane)) [[unlikely]] {
    return EnterSlowPost(handle, wr, bad_wr);
  }
  lane.ring.head = slot + 1;
  Record(*slot, destination, *wr);
  const int result = ibv_post_send(lane.qp, wr, bad_wr != nullptr ? bad_wr : &lane.ignored_bad_wr);
  // Finding the slot again is cheaper than saving a second register across the call.
  Slot* const posted = reinterpret_cast<Slot*>(wr->wr_id);
  wr->wr_id = posted->wr_id;
  return result == 0 ? result : OnDeviceRefusal(posted, result);
}

int xrcm_post_receive(xrcm_queue* queue, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  using namespace xrcm::client;
  if (queue == nullptr || g_forked || wr == nullptr) [[unlikely]]
    return RefuseReceive(wr, bad_wr);
  ibv_recv_wr* ignored;
  const int result = ibv_post_srq_recv(static_cast<Queue*>(queue)->srq().get(), wr,
                                       bad_wr != nullptr ? bad_wr : &ignored);
  return result == 0 ? 0 : OnReceiveRefusal(result);
}

int xrcm_poll(xrcm_endpoint* endpoint, xrcm_completion* completions, int max) try {
  using namespace xrcm::client;
  if (endpoint == nullptr || completions == nullptr || max < 0 || g_forked) [[unlikely]] {
    return -RefuseCall("xrcm_poll");
  }
  return static_cast<Endpoint*>(endpoint)->Poll(completions, max);
} catch (const std::exception&) {
  return -xrcm::client::ReportException();
}

#include "provider/rail/xrc_rail.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "base/escape.h"
#include "provider/common/log.h"

namespace xrcm::ofi {
namespace {

constexpr int kPollBatch = 32;

Failure VersionMismatch(const Address& peer) {
  return {EPROTO, "it speaks version " + std::to_string(peer.protocol_version()) +
                      " of xrcm's wire protocol, and this process version " +
                      std::to_string(kProtocolVersion) +
                      "; give all ranks the same release of libxrcm-fi.so"};
}

// Says why a peer that was never reached is not where its address says.
Failure PeerNotFound(xrcm_domain* domain) {
  return {FI_EHOSTUNREACH,
          std::string(kPeerEnded) + ". If it still runs, it is not in domain " +
              Quote(xrcm_domain_name(domain)) +
              ": give both launches the same XRCM_DOMAIN, and a working rail in common"};
}

xrcm_destination* DestinationOf(Route route) {
  return static_cast<xrcm_destination*>(route.handle);
}

Verdict VerdictOfFailed(const xrcm_completion& completion) {
  switch (completion.verdict) {
    case XRCM_VERDICT_GONE:
      return Verdict::kPeerGone;
    case XRCM_VERDICT_REJECTED:
      return Verdict::kRejected;
    case XRCM_VERDICT_NOT_DELIVERED:
      return Verdict::kNotDelivered;
    case XRCM_VERDICT_CUT:
      return Verdict::kCut;
    default:
      return Verdict::kUnknown;
  }
}

}  // namespace

Failure XrcRail::StartReceiving(const Address& address) {
  if (Failure failure = client_.CreateQueues()) return failure;
  ArmWakeUp(WakeOn::kUrgentWork);
  return client_.PublishQueue(address);
}

// Routes. A route's handle is a libxrcm destination, whose user data is the peer's id.

RailStatus XrcRail::Connect(const Address& peer, Route& route) {
  if (!is_one_of_several()) {
    client_.ClaimSendQueue(peer.node_name());
    return FindPeer(peer, XRCM_CONNECT, route);
  }
  // The peer may lack this rail, so no QP is made before the first post.
  const RailStatus status = FindPeer(peer, 0, route);
  if (status == RailStatus::kOk) client_.ClaimSendQueue(peer.node_name());
  return status;
}

RailStatus XrcRail::Watch(const Address& peer, Route& route) {
  const RailStatus status = FindPeer(peer, 0, route);
  // The event of a death that came this early did not have the peer's id yet.
  return status == RailStatus::kOk && IsPeerGone(route) ? StatusFor(EPIPE) : status;
}

RailStatus XrcRail::LookUpService(Address& address, bool wait, Route& route) {
  uint64_t id = 0;
  const RailStatus status = ReadGreeting(address, wait ? 0 : XRCM_MUST_EXIST, route, id);
  if (status == RailStatus::kPeerGone ||
      (status == RailStatus::kLinkDown && last_failure_.code == ETIMEDOUT)) {
    last_failure_ = {FI_EHOSTUNREACH,
                     "no endpoint has that service in domain " +
                         Quote(xrcm_domain_name(client_.domain())) +
                         "; start the server as this user, with the same XRCM_DOMAIN"};
  }
  if (status != RailStatus::kOk) return status;
  if (id != 0) {
    address.id = id;
    return status;
  }
  last_failure_ = {EPROTO, "the queue with that rank is not an endpoint of this release"};
  return RailStatus::kFailed;
}

RailStatus XrcRail::FindPeer(const Address& peer, int flags, Route& route) {
  uint64_t id = 0;
  // A peer publishes before it has an address to give out, so a missing queue is a dead one.
  const RailStatus status = ReadGreeting(peer, flags | XRCM_MUST_EXIST, route, id);
  if (status != RailStatus::kOk) return status;
  if (id != peer.id) {
    last_failure_ = PeerNotFound(client_.domain());
    return RailStatus::kPeerGone;
  }
  static_assert(sizeof(void*) == sizeof(peer.id));
  xrcm_set_user_data(DestinationOf(route), reinterpret_cast<void*>(peer.id));
  return RailStatus::kOk;
}

RailStatus XrcRail::ReadGreeting(const Address& peer, int flags, Route& route, uint64_t& id) {
  if (peer.protocol_version() != kProtocolVersion) {
    last_failure_ = VersionMismatch(peer);
    return RailStatus::kPeerGone;
  }
  xrcm_destination* destination = DestinationOf(route);
  if (destination == nullptr) {
    const int code = ahead_.Resolve(peer, flags, destination);
    route.handle = destination;
    if (code != 0) return StatusFor(code);
  }
  if (xrcm_destination_data(destination, nullptr) == nullptr) {
    const int code = xrcm_destination_error(destination);
    if (code == 0) return RailStatus::kBusy;
    const RailStatus status = StatusFor(code);
    // A resolve fails for good, so the next attempt needs a new one.
    Release(route);
    return status;
  }
  ahead_.OnResolved(destination);
  id = GreetedIdOf(destination);
  return RailStatus::kOk;
}

PeerRail XrcRail::PeerRailOf(Route route) const {
  size_t size = 0;
  const void* const published = xrcm_destination_data(DestinationOf(route), &size);
  PeerRail place;
  if (size >= sizeof(Greeting) + sizeof(place)) {
    std::memcpy(&place, static_cast<const char*>(published) + sizeof(Greeting), sizeof(place));
  }
  // No key is found under generation 0.
  if (place.id.index >= kMaxRails) place.id = {.generation = 0};
  return place;
}

void XrcRail::Release(Route& route) {
  if (route.handle != nullptr) xrcm_release(DestinationOf(std::exchange(route, {})));
}

bool XrcRail::IsPeerGone(Route route) const {
  return xrcm_destination_error(DestinationOf(route)) == EPIPE;
}

RailStatus XrcRail::StatusFor(int code) {
  if (code == EAGAIN) return RailStatus::kBusy;
  if (code == EPIPE || code == ENOENT) {
    last_failure_ =
        code == EPIPE ? Failure{FI_EHOSTUNREACH, kPeerEnded} : PeerNotFound(client_.domain());
    return RailStatus::kPeerGone;
  }
  last_failure_ = FromLibrary(code);
  // A QP could not be pinned. The caches give way now, and transfers do so when they end.
  if (code == ENOMEM) PinBudget::Get().EvictAllIdle();
  // These errors are temporary. libxrcm retries them in a repair but returns them from a first
  // connect, so the channel retries. An unknown node is permanent, and so is a lost domain unless
  // there are other rails.
  const bool permanent = code == EHOSTUNREACH || (code == ESTALE && !is_one_of_several());
  return permanent ? RailStatus::kFailed : RailStatus::kLinkDown;
}

Blocking XrcRail::FindBlocking(Route route) {
  xrcm_in_flight in_flight = {.size = sizeof(in_flight)};
  if (xrcm_query_in_flight(DestinationOf(route), &in_flight) != 0 ||
      in_flight.oldest != DestinationOf(route) || in_flight.oldest_opcode != IBV_WR_SEND) {
    return Blocking::kNothing;
  }
  return in_flight.to_node > in_flight.to_destination ? Blocking::kOtherRoutes
                                                      : Blocking::kOwnRequests;
}

bool XrcRail::Cut(Route route) { return xrcm_cut_connection(DestinationOf(route)) == 0; }

// Posting.

RailStatus XrcRail::PostSend(Route route, Bytes head, const IoVector& tail, RailRequest& request) {
  if (tail.size() != 0 || head.size() > kMaxInlineSize || request.wakes_peer) {
    return BuildAndPostSend(route, head, tail, request);
  }
  plain_part_.addr = reinterpret_cast<uintptr_t>(head.data());
  plain_part_.length = static_cast<uint32_t>(head.size());
  plain_send_.wr_id = reinterpret_cast<uintptr_t>(&request);
  return Post(route, plain_send_);
}

RailStatus XrcRail::BuildAndPostSend(Route route, Bytes head, const IoVector& tail,
                                     RailRequest& request) {
  ibv_sge local = {reinterpret_cast<uintptr_t>(head.data()), static_cast<uint32_t>(head.size())};
  ibv_send_wr work = {.wr_id = reinterpret_cast<uintptr_t>(&request),
                      .sg_list = &local,
                      .num_sge = 1,
                      .opcode = IBV_WR_SEND,
                      .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE};
  if (request.wakes_peer) work.send_flags |= IBV_SEND_SOLICITED;
  if (tail.size() == 0 && head.size() <= kMaxInlineSize) return Post(route, work);

  const PacketBuffer bounce = client_.bounce_buffers().Take();
  if (bounce.bytes == nullptr) return RailStatus::kBusy;
  std::memcpy(bounce.bytes, head.data(), head.size());
  tail.CopyTo(bounce.bytes + head.size());
  local = {reinterpret_cast<uintptr_t>(bounce.bytes),
           static_cast<uint32_t>(head.size() + tail.size()), bounce.lkey};
  work.send_flags &= ~IBV_SEND_INLINE;
  const RailStatus status = Post(route, work);
  if (status == RailStatus::kOk) {
    request.bounce = bounce;
  } else {
    client_.bounce_buffers().Give(bounce);
  }
  return status;
}

RailStatus XrcRail::PostRead(Route route, const Extent& extent, RailRequest& request) {
  return PostTransfer(route, IBV_WR_RDMA_READ, extent, request);
}

RailStatus XrcRail::PostWrite(Route route, const Extent& extent, RailRequest& request) {
  return PostTransfer(route, IBV_WR_RDMA_WRITE, extent, request);
}

RailStatus XrcRail::PostTransfer(Route route, ibv_wr_opcode opcode, const Extent& extent,
                                 RailRequest& request) {
  ibv_sge local = {reinterpret_cast<uintptr_t>(extent.local), extent.size, extent.lkey.value_or(0)};
  ibv_send_wr work = {.wr_id = reinterpret_cast<uintptr_t>(&request),
                      .sg_list = &local,
                      .num_sge = 1,
                      .opcode = opcode,
                      .send_flags = IBV_SEND_SIGNALED};
  work.wr.rdma = {extent.remote_address, extent.rkey};
  const bool writes = opcode == IBV_WR_RDMA_WRITE;
  const bool is_inline = writes && extent.size <= kMaxInlineSize;
  if (is_inline) work.send_flags |= IBV_SEND_INLINE;
  if (is_inline || extent.lkey) return Post(route, work);

  const PacketBuffer bounce = client_.bounce_buffers().Take();
  if (bounce.bytes == nullptr) return RailStatus::kBusy;
  if (writes) std::memcpy(bounce.bytes, extent.local, extent.size);
  local = {reinterpret_cast<uintptr_t>(bounce.bytes), extent.size, bounce.lkey};
  const RailStatus status = Post(route, work);
  if (status != RailStatus::kOk) {
    client_.bounce_buffers().Give(bounce);
    return status;
  }
  request.bounce = bounce;
  if (!writes) request.bounced_read = {extent.local, extent.size};
  return status;
}

// The responder checks no key for a write of no bytes.
RailStatus XrcRail::PostProbe(Route route, RailRequest& request) {
  ibv_send_wr work = {.wr_id = reinterpret_cast<uintptr_t>(&request),
                      .opcode = IBV_WR_RDMA_WRITE,
                      .send_flags = IBV_SEND_SIGNALED};
  return Post(route, work);
}

RailStatus XrcRail::Post(Route route, ibv_send_wr& work) {
  if (holding_posts_) [[unlikely]]
    return RailStatus::kBusy;
  const int code = xrcm_post(DestinationOf(route), &work, nullptr);
  if (code != 0) [[unlikely]]
    return StatusOfRefusedPost(route, code);
  return RailStatus::kOk;
}

RailStatus XrcRail::StatusOfRefusedPost(Route route, int code) {
  const RailStatus status = StatusFor(code);
  // libxrcm waits out a port that is down, but another rail may work now.
  if (xrcm_in_flight in_flight = {.size = sizeof(in_flight)};
      code == EAGAIN && is_one_of_several() &&
      xrcm_destination_state(DestinationOf(route)) == XRCM_STATE_CONNECTING &&
      xrcm_query_in_flight(DestinationOf(route), &in_flight) == 0 &&
      in_flight.failed_connects != 0) {
    last_failure_ = {FI_ETIMEDOUT, "no rail connects; try `xrcctl peer ping`"};
    return RailStatus::kLinkDown;
  }
  // On a connection that is up, it is the device that refuses, and it would do so again. But EIO
  // comes from a device that has just been removed, and then another rail can take over.
  const bool by_device = status == RailStatus::kLinkDown && !(code == EIO && is_one_of_several()) &&
                         xrcm_destination_state(DestinationOf(route)) == XRCM_STATE_READY;
  return by_device ? RailStatus::kFailed : status;
}

// Completions and events.

bool XrcRail::Poll(Listener& listener) {
  xrcm_completion completions[kPollBatch];
  const int count = xrcm_poll(client_.endpoint(), completions, kPollBatch);
  if (count <= 0) {
    if (count < 0) [[unlikely]]
      ReportFailedPoll(-count, listener);
    client_.receive_buffers().PostRecycledEarly();
    // Reading the clock at every poll would add to the latency.
    if (client_.bounce_buffers().has_grown() && ++empty_polls_ % 256 == 0) [[unlikely]] {
      client_.bounce_buffers().ShrinkIfIdle(std::chrono::steady_clock::now());
    }
    return must_rearm_ && FollowUpEvents(listener);
  }
  PassOnBatch({completions, static_cast<size_t>(count)}, listener);
  return true;
}

void XrcRail::PassOnBatch(std::span<const xrcm_completion> batch, Listener& listener) {
  // libxrcm takes posts again as soon as it has handed over the last verdict of a failed QP. The
  // listener has not seen those verdicts yet, and its posts must not overtake them.
  for (const xrcm_completion& completion : batch) {
    if (completion.verdict > XRCM_VERDICT_DELIVERED) [[unlikely]]
      holding_posts_ = true;
  }
  for (const xrcm_completion& completion : batch) {
    if (completion.verdict == XRCM_VERDICT_NONE) {
      PassOnPacket(completion.wc, listener);
    } else {
      PassOnVerdict(completion, listener);
    }
  }
  holding_posts_ = false;
}

// A flushed buffer is one whose connection ended in the middle of a packet, which is sent again.
void XrcRail::PassOnPacket(const ibv_wc& wc, Listener& listener) {
  if (wc.status == IBV_WC_SUCCESS) [[likely]] {
    listener.OnPacket({client_.receive_buffers().bytes(wc.wr_id), wc.byte_len});
  } else if (wc.status != IBV_WC_WR_FLUSH_ERR) {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "dropped a packet of %u bytes: %s\n", wc.byte_len,
                   ibv_wc_status_str(wc.status));
  }
  client_.receive_buffers().Recycle(wc.wr_id);
}

void XrcRail::PassOnVerdict(const xrcm_completion& completion, Listener& listener) {
  RailRequest& request = *reinterpret_cast<RailRequest*>(completion.wc.wr_id);
  if (request.bounce.bytes != nullptr) {
    const std::span<char> into = std::exchange(request.bounced_read, {});
    if (completion.verdict == XRCM_VERDICT_DELIVERED) {
      std::copy_n(request.bounce.bytes, into.size(), into.data());
    }
    client_.bounce_buffers().Give(std::exchange(request.bounce, {}));
  }
  if (completion.verdict == XRCM_VERDICT_DELIVERED) [[likely]] {
    listener.OnDelivered(request);
  } else {
    listener.OnUndelivered(request, VerdictOfFailed(completion),
                           ibv_wc_status_str(completion.wc.status));
  }
}

void XrcRail::ReportFailedPoll(int code, Listener& listener) {
  if (code != ESTALE) return listener.OnBroken(FromLibrary(code));
  if (!loss_) ReportLoss(FromLibrary(code), listener);
}

void XrcRail::ReportLoss(Failure failure, Listener& listener) {
  if (!is_one_of_several()) return listener.OnBroken(failure);
  loss_ = std::move(failure);
}

// This runs after a poll, which brings the destinations' states up to date. It asks for one more
// poll, because a queue that ran low just before it was armed gives no event.
bool XrcRail::FollowUpEvents(Listener& listener) {
  must_rearm_ = false;
  client_.receive_buffers().ArmLowEvent();
  if (std::exchange(missed_events_, false)) listener.OnEventsMissed();
  return true;
}

// A failed completion counts as solicited. Only a failed device refuses, and that has its own
// event.
void XrcRail::ArmWakeUp(WakeOn work) {
  if (std::exchange(low_event_paused_, false)) client_.receive_buffers().ArmLowEvent();
  armed_for_ = std::max(armed_for_, work);
  ibv_req_notify_cq(client_.cq(), /*solicited_only=*/armed_for_ != WakeOn::kAnyWork);
}

void XrcRail::TakeEvents(Listener& listener) {
  ibv_cq* cq = nullptr;
  if (void* context = nullptr; ibv_get_cq_event(client_.wake_ups(), &cq, &context) == 0) {
    ibv_ack_cq_events(cq, 1);
    armed_for_ = WakeOn::kNothing;
  }
  xrcm_event event = {.size = sizeof(event)};
  while (xrcm_next_event(client_.domain(), &event) == 0) {
    FI_INFO(&provider, FI_LOG_EP_CTRL, "%s\n", event.message);
    switch (event.type) {
      case XRCM_EVENT_DESTINATION_GONE:
        if (void* const id = xrcm_user_data(event.destination)) {
          listener.OnPeerGone(reinterpret_cast<uint64_t>(id));
        }
        break;
      case XRCM_EVENT_OVERFLOW:  // The queue's event may be among those that were dropped.
        missed_events_ = must_rearm_ = true;
        break;
      case XRCM_EVENT_QUEUE_LOW:
        // Once the queue cannot grow, the event only wakes the progress thread. So it is armed with
        // the other wake-ups, which pause while the application polls.
        (client_.receive_buffers().Grow() ? must_rearm_ : low_event_paused_) = true;
        break;
      case XRCM_EVENT_DEVICE_ERROR:
        // A failed CQ gives no more verdicts, so its traffic could not move to another rail.
        if (event.verbs_event != IBV_EVENT_DEVICE_FATAL) listener.OnBroken({FI_EIO, event.message});
        ReportLoss({FI_EIO, event.message}, listener);
        break;
      case XRCM_EVENT_DOMAIN_LOST:
        ReportLoss({FI_ECONNABORTED, event.message}, listener);
        break;
      default:
        break;
    }
  }
}

}  // namespace xrcm::ofi

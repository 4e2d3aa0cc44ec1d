#include "provider/rail/xrc_rail.h"

#include <sys/random.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <thread>
#include <utility>

#include "base/escape.h"
#include "base/memlock.h"
#include "provider/common/domain_name.h"
#include "provider/common/log.h"

namespace xrcm::ofi {
namespace {

constexpr uint32_t kRequestsPerNode = 64;
// Once the send QPs take a quarter of `ulimit -l`. Its ring is one page, so 500 nodes fit in 8 MiB.
constexpr uint32_t kReducedRequestsPerNode = 8;
constexpr uint32_t kRequestsInAll = 1024;
constexpr int kPollBatch = 32;
constexpr std::chrono::milliseconds kLongestWaitForDaemon(30'000);

// What an endpoint publishes with its queue, so that a sender knows whom it has found.
struct Greeting {
  uint32_t protocol = kProtocol;
  uint32_t version = kProtocolVersion;
  uint64_t id = 0;
};

struct VerbsRegion final : RegionKeys {
  ~VerbsRegion() { Revoke(); }
  void Revoke() override {
    if (mr != nullptr) ibv_dereg_mr(std::exchange(mr, nullptr));
  }

  ibv_mr* mr = nullptr;
};

Failure FromLibrary(int code) { return code == 0 ? Failure{} : Failure{code, xrcm_last_error()}; }

Failure VersionMismatch(const Address& peer) {
  return {EPROTO, "it speaks version " + std::to_string(peer.protocol_version()) +
                      " of xrcm's wire protocol, and this process version " +
                      std::to_string(kProtocolVersion) +
                      "; give all ranks the same release of libxrcm-fi.so"};
}

// Says why a peer that was never reached is not where its address says.
Failure PeerNotFound(xrcm_domain* domain) {
  return {FI_EHOSTUNREACH, std::string(kPeerEnded) + ". If it still runs, it is not in domain " +
                               Quote(xrcm_domain_name(domain)) +
                               ": give both launches the same XRCM_DOMAIN"};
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

// Opening.

Failure XrcRail::Probe(const RailOptions& options, Address& own) {
  XrcRail rail(options);
  Failure failure = rail.OpenDomain();
  own = rail.address_;
  return failure;
}

Failure XrcRail::Open(const RailOptions& options, Rails& rails) {
  std::unique_ptr<XrcRail> rail(new XrcRail(options));
  if (Failure failure = rail->OpenDomainOnceThePortIsUp()) return failure;
  if (Failure failure = rail->CreateQueues()) return failure;
  if (Failure failure = rail->PublishQueue()) return failure;
  rails.fabric.push_back(std::move(rail));
  return {};
}

Failure XrcRail::OpenDomain() {
  const std::chrono::milliseconds timeout = std::min(options_.timeout, kLongestWaitForDaemon);
  const xrcm_options options = {.size = sizeof(options),
                                .timeout_ms = static_cast<uint32_t>(timeout.count())};
  xrcm_domain* domain = nullptr;
  const int code = xrcm_open_domain(ChooseDomainName().c_str(), O_CREAT, &options, &domain);
  if (code != 0) return FromLibrary(code);
  domain_.reset(domain);

  address_.version = kProtocolVersion;
  if (address_.SetNodeName(xrcm_node(domain))) return {};
  return {ENAMETOOLONG, std::string("the node name ") + xrcm_node(domain) +
                            " does not fit in an address; use the provider of xrcmd's release"};
}

Failure XrcRail::OpenDomainOnceThePortIsUp() {
  constexpr std::chrono::milliseconds kPause(200);
  const auto deadline = std::chrono::steady_clock::now() + options_.timeout;
  for (bool first = true;; first = false) {
    Failure failure = OpenDomain();
    if (!IsPortOutage(failure) || std::chrono::steady_clock::now() >= deadline) return failure;
    if (first) FI_WARN(&provider, FI_LOG_EP_CTRL, "waiting: %s\n", failure.message.c_str());
    std::this_thread::sleep_for(kPause);
  }
}

Failure XrcRail::CreateQueues() {
  xrcm_domain* const domain = domain_.get();
  event_fd_ = xrcm_event_fd(domain);
  if (event_fd_ < 0) return FromLibrary(EMFILE);
  wake_ups_.reset(ibv_create_comp_channel(xrcm_context(domain)));
  if (!wake_ups_ || fcntl(wake_ups_->fd, F_SETFL, O_NONBLOCK) != 0) {
    return FromErrno(errno, "cannot create a completion channel");
  }

  const auto depth = static_cast<uint32_t>(options_.receive_buffers);
  PinBudget& budget = PinBudget::Get();
  budget.SetLimit(LockedMemoryLimit().value_or(PinBudget::kNoLimit));
  // The budget does not see what the application has pinned, so the caches make all the room they
  // can. Endpoints are seldom opened.
  if (budget.limit() != PinBudget::kNoLimit) budget.EvictAllIdle();
  ring_claims_.ClaimCqAndSrq(depth + kRequestsInAll, depth);
  cq_.reset(ibv_create_cq(xrcm_context(domain), static_cast<int>(depth + kRequestsInAll), nullptr,
                          wake_ups_.get(), 0));
  if (!cq_) return FromErrno(errno, "cannot create a CQ");

  const xrcm_queue_options queue_options = {
      .size = sizeof(queue_options), .depth = depth, .cq = cq_.get()};
  xrcm_queue* queue = nullptr;
  if (const int code = xrcm_create_queue(domain, &queue_options, &queue)) return FromLibrary(code);
  queue_.reset(queue);

  const xrcm_endpoint_options endpoint_options = {.size = sizeof(endpoint_options),
                                                  .depth = kRequestsPerNode,
                                                  .max_inline = kMaxInlineSize,
                                                  .cq_entries = kRequestsInAll,
                                                  .cq = cq_.get(),
                                                  .reduced_depth = kReducedRequestsPerNode};
  xrcm_endpoint* endpoint = nullptr;
  if (const int code = xrcm_create_endpoint(domain, &endpoint_options, &endpoint)) {
    return FromLibrary(code);
  }
  endpoint_.reset(endpoint);
  work_fd_ = xrcm_endpoint_fd(endpoint);
  if (work_fd_ < 0) return FromLibrary(EMFILE);
  ArmWakeUp(WakeOn::kUrgentWork);

  if (!receive_buffers_.Stock(*this, queue, depth) || !bounce_buffers_.Grow()) {
    return FromErrno(errno, "cannot register the message buffers");
  }
  return {};
}

Failure XrcRail::PublishQueue() {
  while (address_.id == 0) {
    if (getentropy(&address_.id, sizeof(address_.id)) != 0) return FromErrno(errno, "getentropy");
  }
  const Greeting greeting = {.id = address_.id};
  xrcm_address published = {};
  const uint32_t rank = options_.service != 0 ? options_.service : XRCM_ANY_RANK;
  int code = xrcm_publish(queue_.get(), rank, 0, &greeting, sizeof(greeting));
  if (code == EEXIST) {
    return {FI_EADDRINUSE, "another endpoint of this node has service " + std::to_string(rank)};
  }
  if (code == 0) code = xrcm_queue_address(queue_.get(), &published);
  address_.rank = published.rank;
  return FromLibrary(code);
}

Region XrcRail::ExposeMemory(PageRange bytes, Access access, uint64_t remote_offset) {
  int flags = AllowsRemoteRead(access) ? IBV_ACCESS_REMOTE_READ : 0;
  if (access == Access::kLocalWrite) flags |= IBV_ACCESS_LOCAL_WRITE;
  if (AllowsRemoteWrite(access)) flags |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  auto region = std::make_shared<VerbsRegion>();
  region->remote_offset = remote_offset;
  ibv_pd* const pd = xrcm_pd(domain_.get());
  void* const start = reinterpret_cast<void*>(bytes.begin);
  region->mr = remote_offset == 0
                   ? ibv_reg_mr(pd, start, bytes.size(), flags)
                   : ibv_reg_mr_iova(pd, start, bytes.size(), bytes.begin + remote_offset, flags);
  if (region->mr == nullptr) return nullptr;
  region->lkeys.Set(rail_id(), region->mr->lkey);
  region->rkeys.Set(rail_id(), region->mr->rkey);
  return region;
}

// Routes. A route's handle is a libxrcm destination, whose user data is the peer's id.

RailStatus XrcRail::Connect(const Address& peer, Route& route) {
  ring_claims_.ClaimSendQueue(peer.node_name(), kRequestsPerNode, kReducedRequestsPerNode);
  return FindPeer(peer, XRCM_CONNECT, route);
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
                         Quote(xrcm_domain_name(domain_.get())) +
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
    last_failure_ = PeerNotFound(domain_.get());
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
    const std::string node = peer.node_name();
    const xrcm_address where = {node.c_str(), peer.rank, 0};
    const int code = xrcm_resolve(endpoint_.get(), &where, 1, XRCM_NOWAIT | flags,
                                  static_cast<uint32_t>(options_.timeout.count()), &destination);
    route.handle = destination;
    if (code != 0) return StatusFor(code);
  }
  size_t size = 0;
  const void* const published = xrcm_destination_data(destination, &size);
  if (published == nullptr) {
    const int code = xrcm_destination_error(destination);
    if (code == 0) return RailStatus::kBusy;
    const RailStatus status = StatusFor(code);
    // A resolve fails for good, so the next attempt needs a new one.
    Release(route);
    return status;
  }
  Greeting greeting;
  if (size == sizeof(greeting)) std::memcpy(&greeting, published, size);
  id = greeting.protocol == kProtocol && greeting.version == kProtocolVersion ? greeting.id : 0;
  return RailStatus::kOk;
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
        code == EPIPE ? Failure{FI_EHOSTUNREACH, kPeerEnded} : PeerNotFound(domain_.get());
    return RailStatus::kPeerGone;
  }
  last_failure_ = FromLibrary(code);
  // A QP could not be pinned. The caches give way now, and transfers do so when they end.
  if (code == ENOMEM) PinBudget::Get().EvictAllIdle();
  // These errors are temporary. libxrcm retries them in a repair but returns them from a first
  // connect, so the channel retries. An unknown node and a lost domain are permanent.
  return code == EHOSTUNREACH || code == ESTALE ? RailStatus::kFailed : RailStatus::kLinkDown;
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
  ibv_sge local = {reinterpret_cast<uintptr_t>(head.data()), static_cast<uint32_t>(head.size())};
  ibv_send_wr work = {.wr_id = reinterpret_cast<uintptr_t>(&request),
                      .sg_list = &local,
                      .num_sge = 1,
                      .opcode = IBV_WR_SEND,
                      .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE};
  if (request.wakes_peer) work.send_flags |= IBV_SEND_SOLICITED;
  if (tail.size() == 0 && head.size() <= kMaxInlineSize) return Post(route, work);

  const PacketBuffer bounce = bounce_buffers_.Take();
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
    bounce_buffers_.Give(bounce);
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

  const PacketBuffer bounce = bounce_buffers_.Take();
  if (bounce.bytes == nullptr) return RailStatus::kBusy;
  if (writes) std::memcpy(bounce.bytes, extent.local, extent.size);
  local = {reinterpret_cast<uintptr_t>(bounce.bytes), extent.size, bounce.lkey};
  const RailStatus status = Post(route, work);
  if (status != RailStatus::kOk) {
    bounce_buffers_.Give(bounce);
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
  // On a connection that is up, it is the device that refuses, and it would do so again.
  const bool by_device = status == RailStatus::kLinkDown &&
                         xrcm_destination_state(DestinationOf(route)) == XRCM_STATE_READY;
  return by_device ? RailStatus::kFailed : status;
}

// Completions and events.

bool XrcRail::Poll(Listener& listener) {
  xrcm_completion completions[kPollBatch];
  const int count = xrcm_poll(endpoint_.get(), completions, kPollBatch);
  if (count <= 0) {
    if (count < 0) [[unlikely]]
      listener.OnBroken(FromLibrary(-count));
    receive_buffers_.PostRecycledEarly();
    // Reading the clock at every poll would add to the latency.
    if (bounce_buffers_.has_grown() && ++empty_polls_ % 256 == 0) [[unlikely]] {
      bounce_buffers_.ShrinkIfIdle(std::chrono::steady_clock::now());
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
    listener.OnPacket({receive_buffers_.bytes(wc.wr_id), wc.byte_len});
  } else if (wc.status != IBV_WC_WR_FLUSH_ERR) {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "dropped a packet of %u bytes: %s\n", wc.byte_len,
                   ibv_wc_status_str(wc.status));
  }
  receive_buffers_.Recycle(wc.wr_id);
}

void XrcRail::PassOnVerdict(const xrcm_completion& completion, Listener& listener) {
  RailRequest& request = *reinterpret_cast<RailRequest*>(completion.wc.wr_id);
  if (request.bounce.bytes != nullptr) {
    const std::span<char> into = std::exchange(request.bounced_read, {});
    if (completion.verdict == XRCM_VERDICT_DELIVERED) {
      std::copy_n(request.bounce.bytes, into.size(), into.data());
    }
    bounce_buffers_.Give(std::exchange(request.bounce, {}));
  }
  if (completion.verdict == XRCM_VERDICT_DELIVERED) [[likely]] {
    listener.OnDelivered(request);
  } else {
    listener.OnUndelivered(request, VerdictOfFailed(completion),
                           ibv_wc_status_str(completion.wc.status));
  }
}

// This runs after a poll, which brings the destinations' states up to date. It asks for one more
// poll, because a queue that ran low just before it was armed gives no event.
bool XrcRail::FollowUpEvents(Listener& listener) {
  must_rearm_ = false;
  receive_buffers_.ArmLowEvent();
  if (std::exchange(missed_events_, false)) listener.OnEventsMissed();
  return true;
}

// A failed completion counts as solicited. Only a failed device refuses, and that has its own
// event.
void XrcRail::ArmWakeUp(WakeOn work) {
  armed_for_ = std::max(armed_for_, work);
  ibv_req_notify_cq(cq_.get(), /*solicited_only=*/armed_for_ != WakeOn::kAnyWork);
}

void XrcRail::TakeEvents(Listener& listener) {
  ibv_cq* cq = nullptr;
  if (void* context = nullptr; ibv_get_cq_event(wake_ups_.get(), &cq, &context) == 0) {
    ibv_ack_cq_events(cq, 1);
    armed_for_ = WakeOn::kNothing;
  }
  xrcm_event event = {.size = sizeof(event)};
  while (xrcm_next_event(domain_.get(), &event) == 0) {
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
        receive_buffers_.Grow();
        must_rearm_ = true;
        break;
      case XRCM_EVENT_DEVICE_ERROR:
        listener.OnBroken({FI_EIO, event.message});
        break;
      case XRCM_EVENT_DOMAIN_LOST:
        listener.OnBroken({FI_ECONNABORTED, event.message});
        break;
      default:
        break;
    }
  }
}

}  // namespace xrcm::ofi

#include "provider/shm/shm_rail.h"

#include <cstring>

#include "provider/common/copy_bytes.h"
#include "provider/common/log.h"

namespace xrcm::ofi::shm {
namespace {

// Bounds what a sender that never polls keeps of its requests.
constexpr size_t kMaxFinished = 4096;

LocalPeer& PeerOf(Route route) { return *static_cast<LocalPeer*>(route.handle); }

std::string ScopeOnNode(const ShmRail::Options& options) {
  return options.address.node_name() + "\n" + options.scope;
}

void CopyPacket(char* out, Bytes head, const IoVector& tail) {
  std::memcpy(out, head.data(), head.size());
  tail.CopyTo(out + head.size());
}

}  // namespace

// Opening.

Failure ShmRail::Open(const Options& options, std::unique_ptr<Rail>& out) {
  UninheritedFd file = CreateSegmentFile();
  Mapping<Segment> segment = file ? MapSegment(file.get()) : nullptr;
  Mapping<uint64_t> private_id = segment ? MapPrivateWord() : nullptr;
  if (!private_id) return FromErrno(errno, "cannot create shared memory");
  *private_id = options.address.id;
  std::unique_ptr<ShmRail> rail(
      new ShmRail(options, std::move(file), std::move(segment), std::move(private_id)));
  if (Failure failure = rail->peers_.StartListening()) return failure;
  rail->ArmWakeUp(WakeOn::kUrgentWork);
  out = std::move(rail);
  return {};
}

ShmRail::ShmRail(const Options& options, UninheritedFd file, Mapping<Segment> segment,
                 Mapping<uint64_t> private_id)
    : address_(options.address),
      single_copy_(options.single_copy),
      file_(std::move(file)),
      segment_(std::move(segment)),
      private_id_(std::move(private_id)),
      inbox_(*segment_),
      peers_(
          {address_.id, private_id_.get(), ScopeOnNode(options), file_.get(), *segment_, inbox_}) {}

std::string ShmRail::SocketName(const Options& options) {
  return PeerTable::SocketName(ScopeOnNode(options), options.address.id);
}

Region ShmRail::RegisterMemory(PageRange, Access) {
  errno = EOPNOTSUPP;
  return nullptr;
}

// Routes. A route's handle is a LocalPeer.

RailStatus ShmRail::Watch(const Address& address, Route& route) {
  // The fabric's rail explains an address of another version.
  if (address.protocol_version() != kProtocolVersion) {
    last_failure_ = {EPROTO, "it speaks another version of xrcm's wire protocol"};
    return RailStatus::kFailed;
  }
  if (route.handle == nullptr) route.handle = &peers_.Hold(address.id);
  LocalPeer& peer = PeerOf(route);
  peers_.Advance(peer);
  if (peer.state != LocalPeer::State::kUnreachable) {
    return peer.is_open() ? RailStatus::kOk : StatusOfRefusal(peer);
  }
  last_failure_ = peer.failure;
  FI_INFO(&provider, FI_LOG_EP_CTRL, "%s: %s\n", address.ToString().c_str(),
          last_failure_.message.c_str());
  return RailStatus::kFailed;
}

void ShmRail::Unwatch(Route& route) {
  if (route.handle != nullptr) peers_.Drop(PeerOf(std::exchange(route, {})));
}

// Only a sender whose route is connected here allows reads, because only Release withdraws that.
RailStatus ShmRail::Connect(const Address& address, Route& route) {
  const RailStatus status = Watch(address, route);
  if (status == RailStatus::kOk && !PeerOf(route).is_memory_withdrawn) {
    PeerOf(route).out.ring().allows_reads = true;
  }
  return status;
}

// The sends that waited for this peer are about to fail, and their buffers to be reused.
void ShmRail::Release(Route& route) {
  if (route.handle != nullptr) PeerOf(route).WithdrawMemory();
  Unwatch(route);
}

bool ShmRail::IsPeerGone(Route route) const { return PeerOf(route).has_ended(); }

// Posting.

bool ShmRail::CanPost(const LocalPeer& peer) const {
  return peer.is_open() && peer.rejection == nullptr && finished_.size() < kMaxFinished;
}

RailStatus ShmRail::StatusOfRefusal(const LocalPeer& peer) {
  if (!peer.has_ended()) return RailStatus::kBusy;
  last_failure_ = {FI_EHOSTUNREACH, kPeerEnded};
  return RailStatus::kPeerGone;
}

RailStatus ShmRail::PostSend(Route route, Bytes head, const IoVector& tail, RailRequest& request) {
  LocalPeer& peer = PeerOf(route);
  if (!CanPost(peer)) [[unlikely]]
    return StatusOfRefusal(peer);
  if (!WritePacket(peer, head, tail)) [[unlikely]] {
    AskForRoom(peer);
    return RailStatus::kBusy;
  }
  peer.Announce(/*urgent=*/request.wakes_peer);
  return Finish(peer, request, nullptr, WakeOn::kAnyWork);
}

bool ShmRail::TryDeliver(Route route, std::span<const char, kPacketHeaderSize> head, Bytes body) {
  LocalPeer& peer = PeerOf(route);
  if (!peer.is_open() || peer.rejection != nullptr) [[unlikely]]
    return false;
  const size_t size = head.size() + body.size();
  if (CellsFor(size) != 1 || !peer.out.HasRoom(1)) return DeliverAnySize(peer, head, body);
  char* const out = peer.out.next_bytes();
  // The header was stored just now, field by field, and a wider load would have to wait for that.
  for (size_t i = 0; i < head.size(); i += 4) {
    std::memcpy(out + i, head.data() + i, 4);
    std::atomic_signal_fence(std::memory_order_seq_cst);  // Keeps the compiler from merging them.
  }
  CopyBytes(out + head.size(), body);
  peer.out.Publish(1, size);
  peer.Announce(/*urgent=*/false);
  return true;
}

bool ShmRail::DeliverAnySize(LocalPeer& peer, Bytes head, Bytes body) {
  IoVector tail;
  tail.Assign(const_cast<char*>(body.data()), body.size());
  if (!WritePacket(peer, head, tail)) return false;
  peer.Announce(/*urgent=*/false);
  return true;
}

bool ShmRail::WritePacket(LocalPeer& peer, Bytes head, const IoVector& tail) {
  const size_t size = head.size() + tail.size();
  if (size > kMaxRingPacketSize) return WriteToBuffer(peer, head, tail);
  const uint32_t cells = CellsFor(size);
  if (!peer.out.HasRoom(cells)) return false;
  CopyPacket(peer.out.next_bytes(), head, tail);
  peer.out.Publish(cells, size);
  return true;
}

bool ShmRail::WriteToBuffer(LocalPeer& peer, Bytes head, const IoVector& tail) {
  const std::optional<uint16_t> buffer = peer.out.HasRoom(1) ? buffers_.Lend(peer) : std::nullopt;
  if (!buffer) return false;
  CopyPacket(segment_->buffers[*buffer], head, tail);
  peer.out.Publish(1, head.size() + tail.size(), *buffer);
  return true;
}

// The end of a read counts as urgent, because the sender is waiting for the ack.
RailStatus ShmRail::PostRead(Route route, const Extent& extent, RailRequest& request) {
  LocalPeer& peer = PeerOf(route);
  if (!CanPost(peer)) return StatusOfRefusal(peer);
  const char* const rejection =
      single_copy_ ? peer.ReadMemory(extent.local, extent.remote_address, extent.size)
                   : "reads of another process's memory are turned off";
  return Finish(peer, request, rejection, WakeOn::kUrgentWork);
}

RailStatus ShmRail::PostWrite(Route route, const Extent&, RailRequest& request) {
  LocalPeer& peer = PeerOf(route);
  if (!CanPost(peer)) return StatusOfRefusal(peer);
  return Finish(peer, request, "writes within a node travel as packets", WakeOn::kUrgentWork);
}

RailStatus ShmRail::PostProbe(Route route, RailRequest& request) {
  LocalPeer& peer = PeerOf(route);
  return CanPost(peer) ? Finish(peer, request, nullptr, WakeOn::kAnyWork) : StatusOfRefusal(peer);
}

RailStatus ShmRail::Finish(LocalPeer& peer, RailRequest& request, const char* rejection,
                           WakeOn urgency) {
  finished_.push_back({&request, rejection != nullptr ? &peer : nullptr});
  peer.rejection = rejection;
  if (armed_for_ >= urgency && !std::exchange(woke_self_, true)) [[unlikely]]
    peers_.WakeSelf();
  return RailStatus::kOk;
}

// Packets, verdicts and events.

// An empty poll calls nothing, since it is on the way of every message between nodes too.
bool ShmRail::Poll(Listener& listener) {
  if (!finished_.empty() || inbox_.is_doorbell_ringing()) [[unlikely]]
    return PassOnAll(listener);
  return inbox_.has_polled_packet() && inbox_.ReadPolledRings(listener);
}

bool ShmRail::PassOnAll(Listener& listener) {
  inbox_.ReadPolledRings(listener);
  if (inbox_.is_doorbell_ringing()) inbox_.AnswerDoorbell(listener);
  PassOnVerdicts(listener);
  return true;
}

// The listener may post. What it posts, such as the ack after a read, has its verdict next time.
void ShmRail::PassOnVerdicts(Listener& listener) {
  const size_t count = finished_.size();
  for (size_t i = 0; i < count; ++i) {
    const auto [request, rejected_by] = finished_[i];
    if (rejected_by == nullptr) [[likely]] {
      listener.OnDelivered(*request);
    } else {
      listener.OnUndelivered(*request, Verdict::kRejected,
                             std::exchange(rejected_by->rejection, nullptr));
    }
  }
  finished_.erase(finished_.begin(), finished_.begin() + static_cast<ptrdiff_t>(count));
}

void ShmRail::ArmWakeUp(WakeOn work) {
  if (work <= armed_for_) return;
  armed_for_ = work;
  woke_self_ = false;
  armings_ += kOneArming;
  PublishWakeUp();
  // Either the poll that follows sees a packet, or that packet's writer sees this.
  OrderStoresBeforeLoads();
}

void ShmRail::PublishWakeUp() {
  if (peers_.has_hung_up()) return;
  segment_->wake_up = armings_ | (armed_for_ >= WakeOn::kUrgentWork ? kWakeIfUrgent : 0) |
                      (armed_for_ >= WakeOn::kAnyWork ? kWakeAlways : 0);
}

void ShmRail::TakeEvents(Listener& listener) {
  const PeerTable::Events events = peers_.TakeEvents();
  if (events.woken) {
    armed_for_ = WakeOn::kNothing;
    PublishWakeUp();
  }
  for (LocalPeer* const peer : events.ended) {
    const uint64_t id = peer->id;
    Inbox::PassOnPackets(*peer, listener);
    buffers_.TakeBackFrom(*peer);
    peers_.Retire(*peer);
    listener.OnPeerGone(id);
  }
}

}  // namespace xrcm::ofi::shm

#include "provider/transport.h"

#include "provider/provider.h"

namespace xrcm::ofi {
namespace {

constexpr int kPollBatch = 32;
// In an all-to-all, every rank of the job can have a backlog.
constexpr int kPeersPerProgress = 64;
// Between attempts to connect while a port is down.
constexpr std::chrono::milliseconds kReconnectPause(100);
constexpr std::chrono::seconds kPauseAfterFailure(1);

Transmission* WorkOf(const xrcm_completion& completion) {
  return reinterpret_cast<Transmission*>(completion.wc.wr_id);
}

Transmission* PopBacklog(Peer& peer) {
  Transmission* const first = peer.backlog.front();
  peer.backlog.Remove(first);
  --peer.backlog_size;
  return first;
}

}  // namespace

Peer& Transport::PeerWithId(uint64_t id) {
  if (latest_peer_ == nullptr || latest_peer_->address.id != id) {
    latest_peer_ = &peers_[id];
    latest_peer_->address.id = id;
  }
  return *latest_peer_;
}

Peer& Transport::PeerAt(const Address& address) {
  Peer& peer = PeerWithId(address.id);
  if (!peer.address.valid()) peer.address = address;
  return peer;
}

// Sending.

void Transport::Submit(Transmission* transmission) {
  Peer& peer = *transmission->peer;
  if (!transmission->is_read) {
    transmission->front.header.source = address().id;
    transmission->front.header.sequence = ++peer.last_sent;
  }
  transmission->was_posted = false;
  unfinished_ += transmission->delays_close ? 1 : 0;
  if (peer.verified && !peer.listed && Post(transmission) == 0) return;
  peer.backlog.PushBack(transmission);
  ++peer.backlog_size;
  Attend(peer);
}

int Transport::Post(Transmission* transmission) {
  Transmission& work = *transmission;
  ibv_sge local = work.read_into;
  ibv_send_wr request = {.wr_id = reinterpret_cast<uintptr_t>(transmission),
                         .sg_list = &local,
                         .num_sge = 1,
                         .opcode = IBV_WR_SEND,
                         .send_flags = IBV_SEND_SIGNALED};
  if (work.is_read) {
    request.opcode = IBV_WR_RDMA_READ;
    request.wr.rdma = {work.read_from.address, static_cast<uint32_t>(work.read_from.key)};
  } else if (work.payload.size() == 0 && work.front_size <= Session::kMaxInline) {
    request.send_flags |= IBV_SEND_INLINE;
    local = {reinterpret_cast<uintptr_t>(&work.front), static_cast<uint32_t>(work.front_size)};
  } else {
    work.bounce = session_.TakeSendBuffer();
    if (work.bounce.bytes == nullptr) return EAGAIN;
    std::memcpy(work.bounce.bytes, &work.front, work.front_size);
    work.payload.CopyTo(work.bounce.bytes + work.front_size);
    local = {reinterpret_cast<uintptr_t>(work.bounce.bytes),
             static_cast<uint32_t>(work.front_size + work.payload.size()), work.bounce.key};
  }
  const int code = xrcm_post(work.peer->destination, &request, nullptr);
  if (code == 0) {
    work.was_posted = true;
    ++work.peer->in_flight;
  } else if (work.bounce.bytes != nullptr) {
    session_.GiveSendBuffer(std::exchange(work.bounce, {}));
  }
  return code;
}

int Transport::Reach(Peer& peer) {
  if (peer.destination == nullptr) {
    const std::string node = peer.address.node_name();
    const xrcm_address where = {node.c_str(), peer.address.rank, 0};
    // A peer publishes before it has an address to give out, so a missing queue is a dead one.
    const int code =
        xrcm_resolve(session_.endpoint(), &where, 1, XRCM_NOWAIT | XRCM_MUST_EXIST | XRCM_CONNECT,
                     static_cast<uint32_t>(settings().timeout_ms), &peer.destination);
    if (code != 0) return code;
  }
  size_t size = 0;
  const void* const published = xrcm_destination_data(peer.destination, &size);
  if (published == nullptr) {
    const int code = xrcm_destination_error(peer.destination);
    return code != 0 ? code : EAGAIN;
  }
  const Greeting expected = {.id = peer.address.id};
  if (size != sizeof(expected) || std::memcmp(published, &expected, size) != 0) {
    FailForGood(peer, FI_EHOSTUNREACH,
                "its rank now belongs to another endpoint, or protocol version");
    return EAGAIN;
  }
  xrcm_set_user_data(peer.destination, &peer);
  peer.verified = true;
  return 0;
}

void Transport::Attend(Peer& peer) {
  if (!std::exchange(peer.listed, true)) waiting_peers_.PushBack(&peer);
}

void Transport::AttendToWaitingPeers(bool drained) {
  Peer* const first = waiting_peers_.front();
  Peer* peer = first;
  for (int seen = 0; peer != nullptr && seen < kPeersPerProgress; ++seen) {
    // A peer that has closed may have answered first, so its failure waits for an empty CQ.
    const bool report = peer->failure && drained && peer->in_flight == 0;
    if (report) ReportFailure(*peer);
    if (!peer->failure) PostBacklog(*peer);
    Peer* const next = peer->link.next;
    if (peer->backlog.empty() && (report || !peer->failure)) {
      waiting_peers_.Remove(peer);
      peer->listed = false;
    }
    peer = next;
  }
  // The peers of a node share its QP, so they take turns at being first.
  if (peer == nullptr && first == waiting_peers_.front()) peer = first->link.next;
  while (peer != nullptr && waiting_peers_.front() != peer) {
    Peer* const served = waiting_peers_.front();
    waiting_peers_.Remove(served);
    waiting_peers_.PushBack(served);
  }
}

void Transport::PostBacklog(Peer& peer) {
  if (peer.last_returned != nullptr && peer.in_flight != 0) return;
  peer.last_returned = nullptr;
  if (peer.paused_until && Peer::Clock::now() < *peer.paused_until) return;
  peer.paused_until.reset();
  int code = peer.verified || peer.backlog.empty() ? 0 : Reach(peer);
  while (code == 0 && !peer.backlog.empty()) {
    code = Post(peer.backlog.front());
    if (code == 0) PopBacklog(peer);
  }
  if (code != 0 && code != EAGAIN) OnRefused(peer, code);
}

bool Transport::Cancel(const void* context) {
  for (Peer* peer = waiting_peers_.front(); peer != nullptr; peer = peer->link.next) {
    Transmission* const found = peer->backlog.Find(
        [=](const Transmission& work) { return work.context == context && !work.was_posted; });
    if (found == nullptr) continue;
    peer->backlog.Remove(found);
    --peer->backlog_size;
    End(found, {FI_ECANCELED});
    return true;
  }
  return false;
}

// Completions and events.

bool Transport::Progress() {
  xrcm_completion completions[kPollBatch];
  const int count = xrcm_poll(session_.endpoint(), completions, kPollBatch);
  if (count < 0) Break({-count, xrcm_last_error()});
  // After the poll, which brings the destinations up to date.
  if (std::exchange(missed_events_, false)) FindGonePeers();
  // The library takes posts again from now on, and none may overtake a request that has come back.
  for (int i = 0; i < count; ++i) {
    if (completions[i].verdict > XRCM_VERDICT_DELIVERED) Attend(*WorkOf(completions[i])->peer);
  }
  for (int i = 0; i < count; ++i) {
    if (completions[i].verdict == XRCM_VERDICT_NONE) {
      OnReceived(completions[i].wc);
    } else {
      OnCompleted(completions[i]);
    }
  }
  if (count <= 0) {
    session_.RefillAtLeisure();
    // A queue that ran dry just before it was armed gives no event, hence one more look.
    must_look_again_ = std::exchange(queue_is_low_, false);
    if (must_look_again_) session_.Arm();
  }
  if (!waiting_peers_.empty()) AttendToWaitingPeers(count <= 0);
  return count > 0 || must_look_again_;
}

// A flushed buffer is one whose connection ended in the middle of a packet, which is sent again.
void Transport::OnReceived(const ibv_wc& wc) {
  if (wc.status == IBV_WC_SUCCESS && wc.byte_len >= sizeof(Header)) {
    const Bytes packet(session_.received(wc.wr_id), wc.byte_len);
    Header header;
    std::memcpy(&header, packet.data(), sizeof(header));
    Peer& peer = PeerWithId(header.source);
    // Sends that were cancelled or failed leave gaps.
    if (static_cast<int32_t>(header.sequence - peer.last_received) > 0) {
      peer.last_received = header.sequence;
      listener_.OnPacket(peer, header, packet.subspan(sizeof(header)));
    }
  } else if (wc.status != IBV_WC_WR_FLUSH_ERR) {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "dropped a packet of %u bytes: %s\n", wc.byte_len,
                   ibv_wc_status_str(wc.status));
  }
  session_.Recycle(wc.wr_id);
}

void Transport::OnCompleted(const xrcm_completion& completion) {
  Transmission* const work = WorkOf(completion);
  Peer& peer = *work->peer;
  --peer.in_flight;
  if (work->bounce.bytes != nullptr) session_.GiveSendBuffer(std::exchange(work->bounce, {}));
  switch (completion.verdict) {
    case XRCM_VERDICT_DELIVERED:
      peer.troubled_since.reset();
      return End(work, {});
    case XRCM_VERDICT_REJECTED:
      return End(work, {FI_EIO, peer.address.ToString() + " refused a request: " +
                                    ibv_wc_status_str(completion.wc.status)});
    case XRCM_VERDICT_GONE:
      SetGone(peer);
      break;
    case XRCM_VERDICT_NOT_DELIVERED:
      break;
    default:
      if (IsOutOfPatience(peer)) {
        Fail(peer, FI_ETIMEDOUT, "the fabric does not deliver; try `xrcctl peer ping`");
      }
  }
  // Reading twice does no harm, and the receiver drops a packet that it has had.
  peer.backlog.InsertBefore(
      peer.last_returned != nullptr ? peer.last_returned->link.next : peer.backlog.front(), work);
  peer.last_returned = work;
  ++peer.backlog_size;
  Attend(peer);
}

void Transport::End(Transmission* transmission, const Failure& failure) {
  unfinished_ -= transmission->delays_close ? 1 : 0;
  transmission->OnEnded(failure);
}

void Transport::TakeEvents() {
  xrcm_event event = {.size = sizeof(event)};
  while (xrcm_next_event(session_.domain(), &event) == 0) OnEvent(event);
}

void Transport::OnEvent(const xrcm_event& event) {
  FI_INFO(&provider, FI_LOG_EP_CTRL, "%s\n", event.message);
  switch (event.type) {
    case XRCM_EVENT_DESTINATION_GONE:
      if (auto* peer = static_cast<Peer*>(xrcm_user_data(event.destination))) SetGone(*peer);
      break;
    case XRCM_EVENT_OVERFLOW:
      missed_events_ = true;
      [[fallthrough]];
    case XRCM_EVENT_QUEUE_LOW:
      queue_is_low_ = must_look_again_ = true;
      break;
    case XRCM_EVENT_DEVICE_ERROR:
      Break({FI_EIO, event.message});
      break;
    case XRCM_EVENT_DOMAIN_LOST:
      Break({FI_ECONNABORTED, event.message});
      break;
    default:
      break;
  }
}

// Failures.

void Transport::OnRefused(Peer& peer, int code) {
  if (code == EPIPE || code == ENOENT) {
    SetGone(peer);
  } else if (code == ENETDOWN && !IsOutOfPatience(peer)) {
    peer.paused_until = Peer::Clock::now() + kReconnectPause;
  } else {
    Fail(peer, code, xrcm_last_error());
  }
}

bool Transport::IsOutOfPatience(Peer& peer) {
  const Peer::Clock::time_point now = Peer::Clock::now();
  if (!peer.troubled_since) peer.troubled_since = now;
  return now - *peer.troubled_since > std::chrono::milliseconds(settings().timeout_ms);
}

void Transport::Fail(Peer& peer, int code, const std::string& reason) {
  if (peer.gone) return;
  peer.failure = {code, "cannot reach " + peer.address.ToString() + ": " + reason};
  Attend(peer);
}

void Transport::FailForGood(Peer& peer, int code, const std::string& reason) {
  Fail(peer, code, reason);
  peer.gone = true;
}

void Transport::SetGone(Peer& peer) {
  FailForGood(peer, FI_EHOSTUNREACH, "its endpoint was closed, or its process has ended");
}

void Transport::FindGonePeers() {
  for (auto& [id, peer] : peers_) {
    if (peer.verified && xrcm_destination_error(peer.destination) == EPIPE) SetGone(peer);
  }
}

void Transport::ReportFailure(Peer& peer) {
  const Failure failure = peer.failure;
  if (!peer.backlog.empty()) FI_WARN(&provider, FI_LOG_EP_DATA, "%s\n", failure.message.c_str());
  peer.verified = false;
  peer.last_returned = nullptr;
  peer.troubled_since.reset();
  // What is submitted meanwhile waits for the next attempt.
  for (size_t left = peer.backlog_size; left != 0; --left) End(PopBacklog(peer), failure);
  if (!peer.backlog.empty()) peer.paused_until = Peer::Clock::now() + kPauseAfterFailure;
  listener_.OnPeerFailed(peer, failure);
  if (peer.destination != nullptr) {
    if (xrcm_user_data(peer.destination) == &peer) xrcm_set_user_data(peer.destination, nullptr);
    xrcm_release(std::exchange(peer.destination, nullptr));
  }
  if (!peer.gone) peer.failure = {};  // A later send tries again.
}

void Transport::Break(const Failure& failure) {
  if (broken_) return;
  FI_WARN(&provider, FI_LOG_EP_CTRL, "the endpoint has failed: %s\n", failure.message.c_str());
  broken_ = failure;
  for (auto& [id, peer] : peers_) {
    FailForGood(peer, failure.code, failure.message);
  }
  listener_.OnBroken(failure);
}

}  // namespace xrcm::ofi

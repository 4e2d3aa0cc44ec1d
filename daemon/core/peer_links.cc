#include "daemon/core/peer_links.h"

#include <algorithm>

#include "daemon/core/describe.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

constexpr StreamId kOwnStream{~uint64_t{0}};
constexpr Time kWelcomeTimeout = std::chrono::seconds(10);
// The first redials come quickly, for a daemon that is only restarting. A node that stays away is
// dialled kSlowFactor times less often, until some request needs it again.
constexpr uint32_t kQuickRetries = 4;
constexpr uint32_t kRetriesBeforeSlow = 64;
constexpr int kSlowFactor = 30;

}  // namespace

std::string PeerLinks::ExplainSilence(const std::string& peer) const {
  const PeerLink& link = at(peer);
  const std::string* address = Find(env_.settings().peers, peer);
  if (link.up() || !address) {
    return StrCat("xrcmd on ", peer, " has not answered; try `xrcctl peer ping ", peer, "`");
  }
  return StrCat("xrcmd on ", peer, " (", *address, ") cannot be reached",
                link.last_error.empty() ? "" : StrCat(": ", link.last_error),
                "; check that it runs",
                // A daemon that refuses a certificate only closes the socket.
                env_.settings().tls ? " and accepts this node's certificate" : "",
                ", and try `xrcctl peer ping ", peer, "`");
}

void PeerLinks::EnsureDialled(const std::string& peer) {
  PeerLink& link = links_[peer];
  if (link.failures > kRetriesBeforeSlow) {
    link.failures = kQuickRetries;
    if (link.phase == PeerLink::kDown) Dial(peer);
  }
  if (link.phase == PeerLink::kIdle) Dial(peer);
}

void PeerLinks::DialAll() {
  for (const auto& [peer, link] : links_) EnsureDialled(peer);
}

void PeerLinks::ApplySettings() {
  for (const auto& [peer, link] : links_) {
    if (env_.settings().HasNode(peer)) {
      EnsureDialled(peer);
      continue;
    }
    CloseInbound(peer);
    if (link.outbound != StreamId{}) FailOutbound(peer, "it was removed from the configuration");
  }
}

void PeerLinks::SendRequest(const std::string& peer, v1::PeerRequest message) {
  EnsureDialled(peer);
  const PeerLink& link = at(peer);
  if (!link.up()) return;
  if (link.outbound == kOwnStream) {
    own_messages_.emplace_back(std::move(message));
  } else {
    env_.Emit(effect::SendRequest{link.outbound, std::move(message)});
  }
}

void PeerLinks::SendReply(const std::string& peer, v1::PeerReply message) {
  const StreamId stream = at(peer).inbound;
  if (stream == kOwnStream) {
    own_messages_.emplace_back(std::move(message));
  } else if (stream != StreamId{}) {
    env_.Emit(effect::SendReply{stream, std::move(message)});
  }
}

uint64_t PeerLinks::RequestSync(const std::string& peer) {
  const uint64_t sync = ++links_[peer].last_sync;
  SendSync(peer);
  return sync;
}

void PeerLinks::SendSync(const std::string& peer) {
  v1::PeerRequest message;
  message.set_sync(at(peer).last_sync);
  SendRequest(peer, std::move(message));
}

void PeerLinks::AnswerSync(const std::string& peer, uint64_t sync) {
  v1::PeerReply message;
  message.set_synced(sync);
  SendReply(peer, std::move(message));
}

void PeerLinks::RejectInbound(const std::string& peer, const char* why) {
  env_.Log(Severity::kWarning, "protocol", StrCat("closed the stream from ", peer, ": ", why));
  CloseInbound(peer);
}

// In these three, `peer` is a copy because handling the event may close the stream.

void PeerLinks::OnMessage(StreamId stream, const v1::PeerRequest& message) {
  if (peer_by_stream_.contains(stream)) {
    const std::string peer = peer_by_stream_.at(stream);
    listener_.OnPeerRequest(peer, message);
  } else if (message.has_hello()) {
    OnHello(stream, message.hello());
  }
}

void PeerLinks::OnMessage(StreamId stream, const v1::PeerReply& message) {
  if (!peer_by_stream_.contains(stream)) return;
  const std::string peer = peer_by_stream_.at(stream);
  if (message.has_welcome()) return OnWelcome(peer, message.welcome());
  if (message.kind_case() != v1::PeerReply::kSynced) return listener_.OnPeerReply(peer, message);
  PeerLink& link = links_.at(peer);
  link.synced = std::clamp(message.synced(), link.synced, link.last_sync);
  listener_.OnSynced(peer);
}

void PeerLinks::OnStreamEnded(StreamId stream, const std::string& why) {
  if (!peer_by_stream_.contains(stream)) return;
  const std::string peer = peer_by_stream_.at(stream);
  if (at(peer).inbound == stream) return CloseInbound(peer);
  FailOutbound(peer, why);
}

void PeerLinks::DeliverOwnMessages() {
  while (!own_messages_.empty()) {
    const auto message = std::move(own_messages_.front());
    own_messages_.pop_front();
    std::visit([this](const auto& kind) { OnMessage(kOwnStream, kind); }, message);
  }
}

v1::Hello PeerLinks::MakeHello() const {
  v1::Hello hello;
  hello.set_node(env_.node_name());
  hello.set_incarnation(record_.incarnation());
  hello.set_version(protocol::kRelease);
  return hello;
}

// The only place where a link changes its phase.
void PeerLinks::SetPhase(PeerLink& link, PeerLink::Phase phase) {
  // Redials leave `since` alone, so that it shows how long the peer has been unreachable.
  if (phase == PeerLink::kUp || link.up() || link.phase == PeerLink::kIdle) link.since = env_.now();
  link.phase = phase;
  env_.CancelTimer(link.timer);
}

void PeerLinks::Dial(const std::string& peer) {
  PeerLink& link = links_.at(peer);
  if (!env_.settings().HasNode(peer)) return SetPhase(link, PeerLink::kIdle);
  SetPhase(link, PeerLink::kDialling);
  if (peer == env_.node_name()) {
    link.outbound = link.inbound = kOwnStream;
    peer_by_stream_[kOwnStream] = peer;
    return SendWelcome(peer);
  }
  link.outbound = StreamId{2 * dials_++ + 1};
  peer_by_stream_[link.outbound] = peer;
  env_.Emit(effect::Dial{link.outbound, peer});
  v1::PeerRequest message;
  *message.mutable_hello() = MakeHello();
  env_.Emit(effect::SendRequest{link.outbound, std::move(message)});
  link.timer = env_.RunAfter(kWelcomeTimeout, [this, peer] {
    FailOutbound(peer, StrCat("no answer within ", Describe(kWelcomeTimeout)));
  });
}

void PeerLinks::OnHello(StreamId stream, const v1::Hello& hello) {
  const std::string& peer = hello.node();
  if (!env_.settings().peers.contains(peer)) return env_.Emit(effect::CloseStream{stream});
  PeerLink& link = links_[peer];
  CloseInbound(peer);
  link.inbound = stream;
  peer_by_stream_[stream] = peer;
  SendWelcome(peer);

  if (link.up() && link.incarnation != hello.incarnation()) {
    // The peer has rebooted, so the outbound stream is dead. TCP could take long to notice that.
    FailOutbound(peer, "it has lost its state");
  }
  if (link.phase == PeerLink::kIdle || link.phase == PeerLink::kDown) Dial(peer);
}

void PeerLinks::SendWelcome(const std::string& peer) {
  v1::PeerReply message;
  *message.mutable_welcome() = MakeHello();
  SendReply(peer, std::move(message));
}

void PeerLinks::OnWelcome(const std::string& peer, const v1::Hello& welcome) {
  PeerLink& link = links_.at(peer);
  if (link.phase != PeerLink::kDialling) return;
  if (welcome.node() != peer) {
    return FailOutbound(peer, StrCat("the daemon at its address is ", QuoteStart(welcome.node())));
  }
  if (peer != env_.node_name()) {
    const bool lost_state = link.incarnation != 0 && link.incarnation != welcome.incarnation();
    env_.Log(Severity::kInfo, "link up",
             StrCat("link to ", peer, " is up", lost_state ? "; it has lost its state" : ""));
  }
  SetPhase(link, PeerLink::kUp);
  link.failures = 0;
  link.incarnation = welcome.incarnation();
  link.version = welcome.version().substr(0, protocol::kMaxNameBytes);
  listener_.OnLinkUp(peer);
  if (link.synced < link.last_sync) SendSync(peer);
}

void PeerLinks::FailOutbound(const std::string& peer, const std::string& why) {
  PeerLink& link = links_.at(peer);
  CloseStream(link.outbound);
  if (link.up() || link.last_error != why) {
    env_.Log(Severity::kWarning, "link", StrCat("no link to ", peer, ": ", why));
  }
  env_.Emit(effect::Count{effect::Count::kPeerFailed, EHOSTUNREACH});
  SetPhase(link, PeerLink::kDown);
  link.last_error = why;
  Time delay = env_.settings().timers.reconnect;
  if (link.failures < kQuickRetries) delay /= 1 << (kQuickRetries - link.failures);
  if (++link.failures > kRetriesBeforeSlow) delay *= kSlowFactor;
  link.timer = env_.RunAfter(delay, [this, peer] { Dial(peer); });
  listener_.OnLinkDown(peer);
}

void PeerLinks::CloseInbound(const std::string& peer) {
  CloseStream(links_.at(peer).inbound);
  listener_.OnInboundClosed(peer);
}

void PeerLinks::CloseStream(StreamId& stream) {
  if (peer_by_stream_.erase(stream)) env_.Emit(effect::CloseStream{stream});
  stream = {};
}

}  // namespace xrcm::daemon

// The streams between daemons. A link that was used once is dialled again for ever, and a node that
// is dialled dials back. So a node that reboots hears from all that hold QPs for it, and sends them
// its empty snapshot.
#include <algorithm>

#include "daemon/core/rules.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

constexpr StreamId kSelfStream{~uint64_t{0}};
constexpr Time kWelcomeTimeout = std::chrono::seconds(10);
constexpr int kKeysPerSnapshot = 4096;
// One for each domain of the peer.
constexpr size_t kMaxWatchesPerPeer = 65536;
// The first retries come quickly, for a daemon that is restarting; a node that stays away is tried
// seldom, until somebody asks for it again.
constexpr uint32_t kQuickRetries = 4;
constexpr uint32_t kRetriesBeforeSlow = 64;
constexpr int kSlowFactor = 30;

v1::Hello HelloOf(const Node& node) {
  v1::Hello hello;
  hello.set_node(node.settings.node);
  hello.set_incarnation(node.incarnation);
  hello.set_version(protocol::kRelease);
  return hello;
}

void SetPhase(Node& node, Outbound& out, Outbound::Phase phase) {
  // A link that keeps failing has been down since its first failure.
  if (phase == Outbound::kUp || out.phase == Outbound::kUp || out.phase == Outbound::kIdle) {
    out.since = node.now;
  }
  out.phase = phase;
  node.Cancel(out.timer);
}

void CloseStream(Node& node, StreamId& stream) {
  if (node.node_by_stream.erase(stream)) node.Emit(effect::CloseStream{stream});
  stream = {};
}

void Dial(Node& node, const std::string& peer);

void LinkFailed(Node& node, const std::string& peer, const std::string& why) {
  Outbound& out = node.links.at(peer).out;
  CloseStream(node, out.stream);
  if (out.phase == Outbound::kUp || out.last_error != why) {
    node.Log(Severity::kWarning, "link", StrCat("no link to ", peer, ": ", why));
  }
  node.Emit(effect::Count{effect::Count::kPeerFailed, EHOSTUNREACH});
  SetPhase(node, out, Outbound::kDown);
  out.last_error = why;
  Time delay = node.settings.timers.reconnect;
  if (out.failures < kQuickRetries) delay /= 1 << (kQuickRetries - out.failures);
  if (++out.failures > kRetriesBeforeSlow) delay *= kSlowFactor;
  out.timer = node.At(node.now + delay, [peer](Node& n) { Dial(n, peer); });
  ContinuePings(node, peer);
}

void SendSync(Node& node, const std::string& peer) {
  v1::PeerRequest message;
  message.set_sync(node.links.at(peer).out.last_sync);
  Send(node, peer, std::move(message));
}

void SendSnapshot(Node& node, const std::string& peer) {
  v1::PeerRequest message;
  for (auto& [id, domain] : node.domains) {
    ForEachConnectionTo(
        domain, peer,
        [&](const Session& session, const ConnectionSlot& slot, Connection& connection) {
          v1::Snapshot& snapshot = *message.mutable_snapshot();
          *(connection.phase >= Connection::kResolvingPath ? snapshot.add_established()
                                                           : snapshot.add_pending()) =
              KeyOf(session.id, slot, connection);
          if (snapshot.established_size() + snapshot.pending_size() == kKeysPerSnapshot) {
            Send(node, peer, std::exchange(message, {}));
          }
        });
  }
  message.mutable_snapshot()->set_complete(true);
  Send(node, peer, std::move(message));
}

void Welcomed(Node& node, const std::string& peer, const v1::Hello& welcome) {
  Outbound& out = node.links.at(peer).out;
  if (out.phase != Outbound::kDialling) return;
  if (welcome.node() != peer) {
    return LinkFailed(node, peer,
                      StrCat("the daemon at its address is ", QuoteStart(welcome.node())));
  }
  if (peer != node.settings.node) {
    const bool lost_state = out.incarnation != 0 && out.incarnation != welcome.incarnation();
    node.Log(Severity::kInfo, "link up",
             StrCat("link to ", peer, " is up", lost_state ? "; it has lost its state" : ""));
  }
  SetPhase(node, out, Outbound::kUp);
  out.failures = 0;
  out.incarnation = welcome.incarnation();
  out.version = welcome.version().substr(0, protocol::kMaxNameBytes);

  SendSnapshot(node, peer);
  for (auto& [id, domain] : node.domains) {
    if (domain.directories.contains(peer)) SendWatch(node, domain, peer);
    ForEachConnectionTo(
        domain, peer,
        [&](const Session& session, const ConnectionSlot& slot, Connection& connection) {
          if (connection.phase < Connection::kResolvingPath)
            AskPeer(node, session, slot, connection);
        });
  }
  if (out.synced < out.last_sync) SendSync(node, peer);
}

void Dial(Node& node, const std::string& peer) {
  Outbound& out = node.links.at(peer).out;
  if (!node.Knows(peer)) return SetPhase(node, out, Outbound::kIdle);
  SetPhase(node, out, Outbound::kDialling);
  if (peer == node.settings.node) {
    out.stream = node.links.at(peer).in.stream = kSelfStream;
    node.node_by_stream[kSelfStream] = peer;
    v1::PeerReply welcome;
    *welcome.mutable_welcome() = HelloOf(node);
    return Send(node, peer, std::move(welcome));
  }
  out.stream = StreamId{2 * node.last_dialled_stream++ + 1};
  node.node_by_stream[out.stream] = peer;
  node.Emit(effect::Dial{out.stream, peer});
  v1::PeerRequest message;
  *message.mutable_hello() = HelloOf(node);
  node.Emit(effect::SendRequest{out.stream, std::move(message)});
  out.timer = node.At(node.now + kWelcomeTimeout, [peer](Node& n) {
    LinkFailed(n, peer, StrCat("no answer within ", Describe(kWelcomeTimeout)));
  });
}

void Unwatch(Node& node, const std::string& peer, uint64_t id) {
  const auto watch = node.links.at(peer).in.watches.extract(id);
  if (!watch) return;
  auto& watches = node.watchers.at(watch.mapped());
  watches.erase({peer, id});
  if (watches.empty()) node.watchers.erase(watch.mapped());
}

void EndInbound(Node& node, const std::string& peer) {
  Inbound& in = node.links.at(peer).in;
  CloseStream(node, in.stream);
  in.reconciled = false;
  in.in_snapshot.clear();
  while (!in.watches.empty()) Unwatch(node, peer, in.watches.begin()->first);
}

void RejectInbound(Node& node, const std::string& peer, const char* why) {
  node.Log(Severity::kWarning, "protocol", StrCat("closed the stream from ", peer, ": ", why));
  EndInbound(node, peer);
}

void Watch(Node& node, const std::string& peer, const v1::Watch& watch) {
  Inbound& in = node.links.at(peer).in;
  const DomainKey key = FromWire(watch.domain());
  if (in.watches.size() >= kMaxWatchesPerPeer) return RejectInbound(node, peer, "too many watches");
  if (std::max(key.name.size(), key.rail.size()) > protocol::kMaxNameBytes) {
    return RejectInbound(node, peer, "a name is too long");
  }
  Unwatch(node, peer, watch.id());
  in.watches[watch.id()] = key;
  node.watchers[key].emplace(peer, watch.id());
  SendTable(node, peer, watch.id(), key);
}

void Greeted(Node& node, StreamId stream, const v1::Hello& hello) {
  const std::string& peer = hello.node();
  if (!node.settings.peers.contains(peer)) return node.Emit(effect::CloseStream{stream});
  Link& link = node.links[peer];
  EndInbound(node, peer);
  link.in.stream = stream;
  node.node_by_stream[stream] = peer;
  v1::PeerReply message;
  *message.mutable_welcome() = HelloOf(node);
  Send(node, peer, std::move(message));

  if (link.out.phase == Outbound::kUp && link.out.incarnation != hello.incarnation()) {
    // TCP may take long to notice that the other end of that stream was rebooted.
    LinkFailed(node, peer, "it has lost its state");
  }
  if (link.out.phase == Outbound::kIdle || link.out.phase == Outbound::kDown) Dial(node, peer);
}

void SyncedWith(Node& node, const std::string& peer, uint64_t sync) {
  Outbound& out = node.links.at(peer).out;
  out.synced = std::clamp(sync, out.synced, out.last_sync);
  for (auto& [id, domain] : node.domains) {
    if (domain.directories.contains(peer)) RecheckLookups(node, domain, peer);
  }
  ContinuePings(node, peer);
}

}  // namespace

void WantLink(Node& node, const std::string& peer) {
  Outbound& out = node.links[peer].out;
  if (out.failures > kRetriesBeforeSlow) {
    out.failures = kQuickRetries;
    if (out.phase == Outbound::kDown) Dial(node, peer);
  }
  if (out.phase == Outbound::kIdle) Dial(node, peer);
}

void Send(Node& node, const std::string& peer, v1::PeerRequest message) {
  WantLink(node, peer);
  const Outbound& out = node.links.at(peer).out;
  if (out.phase != Outbound::kUp) return;
  if (out.stream == kSelfStream) {
    node.to_self.emplace_back(std::move(message));
  } else {
    node.Emit(effect::SendRequest{out.stream, std::move(message)});
  }
}

void Send(Node& node, const std::string& peer, v1::PeerReply message) {
  const StreamId stream = node.links.at(peer).in.stream;
  if (stream == kSelfStream) {
    node.to_self.emplace_back(std::move(message));
  } else if (stream != StreamId{}) {
    node.Emit(effect::SendReply{stream, std::move(message)});
  }
}

uint64_t Sync(Node& node, const std::string& peer) {
  const uint64_t sync = ++node.links[peer].out.last_sync;
  SendSync(node, peer);
  return sync;
}

void CloseStreams(Node& node, const std::string& peer, const std::string& why) {
  EndInbound(node, peer);
  if (node.links.at(peer).out.stream != StreamId{}) LinkFailed(node, peer, why);
}

std::string WhySilent(const Node& node, const std::string& peer) {
  const Outbound& out = node.links.at(peer).out;
  const std::string* address = Find(node.settings.peers, peer);
  if (out.phase == Outbound::kUp || !address) {
    return StrCat("xrcmd on ", peer, " has not answered; try `xrcctl peer ping ", peer, "`");
  }
  return StrCat("xrcmd on ", peer, " (", *address, ") cannot be reached",
                out.last_error.empty() ? "" : StrCat(": ", out.last_error),
                "; check that it runs, and try `xrcctl peer ping ", peer, "`");
}

void Receive(Node& node, StreamId stream, const v1::PeerRequest& message) {
  const std::string* known = Find(node.node_by_stream, stream);
  if (!known) {
    if (message.has_hello()) Greeted(node, stream, message.hello());
    return;
  }
  const std::string peer = *known;
  if (message.has_snapshot() == node.links.at(peer).in.reconciled) {
    return RejectInbound(node, peer, "a stream has one snapshot, and that comes first");
  }
  switch (message.kind_case()) {
    case v1::PeerRequest::kSnapshot:
      return Reconcile(node, peer, message.snapshot());
    case v1::PeerRequest::kConnect:
      return ServeConnect(node, peer, message.connect());
    case v1::PeerRequest::kDisconnect:
      return ServeDisconnect(node, peer, message.disconnect());
    case v1::PeerRequest::kWatch:
      return Watch(node, peer, message.watch());
    case v1::PeerRequest::kUnwatch:
      return Unwatch(node, peer, message.unwatch());
    case v1::PeerRequest::kSync: {
      v1::PeerReply reply;
      reply.set_synced(message.sync());
      return Send(node, peer, std::move(reply));
    }
    case v1::PeerRequest::kProbe:
      return ServeProbe(node, peer, message.probe());
    case v1::PeerRequest::kHello:
    case v1::PeerRequest::KIND_NOT_SET:  // From a later release.
      return;
  }
}

void Receive(Node& node, StreamId stream, const v1::PeerReply& message) {
  const std::string* known = Find(node.node_by_stream, stream);
  if (!known) return;
  const std::string peer = *known;
  switch (message.kind_case()) {
    case v1::PeerReply::kWelcome:
      return Welcomed(node, peer, message.welcome());
    case v1::PeerReply::kConnected:
      return PeerAnswered(node, peer, message.connected());
    case v1::PeerReply::kLost:
      return PeerLostConnection(node, peer, message.lost());
    case v1::PeerReply::kRenew:
      return PeerAsksToRenew(node, peer, message.renew());
    case v1::PeerReply::kQueues:
      return ApplyChanges(node, peer, message.queues());
    case v1::PeerReply::kSynced:
      return SyncedWith(node, peer, message.synced());
    case v1::PeerReply::kProbe:
      return ProbeAnswered(node, peer, message.probe());
    case v1::PeerReply::KIND_NOT_SET:  // From a later release.
      return;
  }
}

void StreamEnded(Node& node, StreamId stream, const std::string& why) {
  const std::string* known = Find(node.node_by_stream, stream);
  if (!known) return;
  const std::string peer = *known;
  if (node.links.at(peer).in.stream == stream) return EndInbound(node, peer);
  LinkFailed(node, peer, why);
}

void Reconfigure(Node& node, Settings settings) {
  node.settings = std::move(settings);
  for (auto& [peer, link] : node.links) {
    if (node.Knows(peer)) {
      WantLink(node, peer);
    } else {
      CloseStreams(node, peer, "it was removed from the configuration");
    }
  }
}

Batch TakeBatch(Node& node) {
  const auto talk_to_self = [&] {
    while (!node.to_self.empty()) {
      const auto message = std::move(node.to_self.front());
      node.to_self.pop_front();
      std::visit([&](const auto& kind) { Receive(node, kSelfStream, kind); }, message);
    }
  };
  // What is known already must not lose a race with a short deadline.
  talk_to_self();
  node.FireDueTimers();
  talk_to_self();
  return std::exchange(node.batch, {});
}

}  // namespace xrcm::daemon

// Dials other daemons and answers them, and lets the core hear only from nodes that have proved
// their names.
#include <grpcpp/create_channel.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/server_builder.h>

#include <atomic>

#include "absl/strings/str_split.h"
#include "base/escape.h"
#include "base/try.h"
#include "daemon/core/describe.h"
#include "daemon/services/peer_listener.h"
#include "daemon/services/peer_stream.h"
#include "daemon/services/peer_tls.h"
#include "daemon/services/servers.h"
#include "daemon/system/log.h"
#include "xrcm/v1/peer.grpc.pb.h"

namespace xrcm::daemon {
namespace {

// A dead stream destroys nothing, so noticing it late is harmless. Frequent keepalives from 500
// peers would take CPU time from the ranks.
constexpr int kKeepaliveMs = 30'000;
constexpr int kKeepaliveTimeoutMs = 20'000;
constexpr int kHandshakeTimeoutMs = 10'000;
constexpr int kStreamsPerConnection = 4;

// gRPC wraps a failed dial as "failed to connect ...; last error: CODE: ADDRESS: CAUSE".
std::string CauseOf(const grpc::Status& status) {
  const std::string message = Printable(status.error_message().substr(0, 512));
  const std::vector<std::string> parts = absl::StrSplit(message, absl::MaxSplits(": ", 3));
  if (parts.size() < 4 || !parts[0].ends_with("last error")) return message;
  if (!parts[3].starts_with("Tls handshake failed")) return parts[3];
  return parts[3] + " (compare the two nodes' certificates, clocks, tls.ca and peers.plaintext)";
}

class DialledStream;
class AcceptedStream;

struct PeerSwitchboard {
  Loop& loop;
  Node& node;
  Metrics& metrics;
  std::map<StreamId, DialledStream*> dialled;
  std::map<StreamId, AcceptedStream*> accepted;
  CertificateNames node_names;

  bool ProvesName(const grpc::AuthContext* peer, const std::string& name) const {
    return node_names.AnyStandsFor(DnsNamesOfPeer(peer), name);
  }
};

class DialledStream final
    : public PeerStream<grpc::ClientBidiReactor<v1::PeerRequests, v1::PeerReplies>, v1::PeerReplies,
                        v1::PeerRequests> {
 public:
  DialledStream(PeerSwitchboard& board, const effect::Dial& dial,
                const std::shared_ptr<grpc::Channel>& channel, bool tls)
      : PeerStream(board.loop, board.node, dial.stream),
        board_(board),
        peer_(dial.node),
        trusted_(!tls),
        stub_(channel) {
    board_.dialled[id_] = this;
    stub_.async()->Link(&context_, this);
    // The loop starts reads and writes from outside gRPC's callbacks, for which gRPC requires a
    // hold.
    AddHold();
    ReadNext();
    StartCall();
  }

 private:
  grpc::Status CheckBatch(const v1::PeerReplies&) override {
    trusted_ = trusted_ || board_.ProvesName(context_.auth_context().get(), peer_);
    if (trusted_) return grpc::Status::OK;
    return {grpc::PERMISSION_DENIED, "its certificate does not name " + peer_};
  }

  void OnClosed(const grpc::Status& why) override {
    why_ = why.error_message();
    // If the other end closed the stream, cancelling would discard the reason that it gives.
    if (!why.ok()) context_.TryCancel();
    RemoveHold();
  }

  void OnDone(const grpc::Status& status) override {
    loop_.Post([this, reason = CauseOf(status)] {
      node_.OnPeerStreamEnded(id_, !why_.empty() ? why_ : (reason.empty() ? "it hung up" : reason));
      board_.dialled.erase(id_);
      delete this;
    });
  }

  PeerSwitchboard& board_;
  const std::string peer_;
  bool trusted_;
  std::string why_;
  v1::Peer::Stub stub_;
  grpc::ClientContext context_;
};

class AcceptedStream final
    : public PeerStream<grpc::ServerBidiReactor<v1::PeerRequests, v1::PeerReplies>,
                        v1::PeerRequests, v1::PeerReplies> {
 public:
  // On a thread of gRPC's.
  AcceptedStream(PeerSwitchboard& board, StreamId id, grpc::CallbackServerContext& context,
                 bool tls)
      : PeerStream(board.loop, board.node, id), board_(board), context_(context), tls_(tls) {
    loop_.Post([this] {
      board_.accepted[id_] = this;
      ReadNext();
    });
  }

 private:
  grpc::Status CheckBatch(const v1::PeerRequests& batch) override {
    for (const v1::PeerRequest& message : batch.messages()) {
      const std::string refusal = FindProtocolError(message);
      if (refusal.empty()) continue;
      board_.metrics.CountFailure(Metrics::Operation::kPeer, EPERM);
      Log(Severity::kWarning, "refused peer",
          StrCat("refused a stream from ", context_.peer(), ": ", refusal));
      return {grpc::PERMISSION_DENIED,
              StrCat(node_.settings().node, " refuses this node: ", refusal)};
    }
    return grpc::Status::OK;
  }

  std::string FindProtocolError(const v1::PeerRequest& message) {
    if (message.has_hello() == greeted_) return "a stream has one Hello, and that comes first";
    if (std::exchange(greeted_, true)) return "";
    const std::string& peer = message.hello().node();
    const std::string name = QuoteStart(peer);
    if (tls_ && !board_.ProvesName(context_.auth_context().get(), peer)) {
      return "its certificate does not name " + name;
    }
    return node_.settings().peers.contains(peer) ? "" : name + " is not in peers.nodes";
  }

  void OnClosed(const grpc::Status& why) override {
    // Finish alone would wait behind a write that the peer may never read.
    if (writing()) context_.TryCancel();
    board_.accepted.erase(id_);
    node_.OnPeerStreamEnded(id_, why.error_message());
    Finish(why);
  }

  void OnDone() override {
    loop_.Post([this] { delete this; });
  }

  PeerSwitchboard& board_;
  grpc::CallbackServerContext& context_;
  const bool tls_;
  bool greeted_ = false;
};

class GrpcPeerStreams final : public PeerStreams, public v1::Peer::CallbackService {
 public:
  GrpcPeerStreams(Loop& loop, Node& node, Metrics& metrics) : board_{loop, node, metrics} {}

  Status Configure(const PeersConfig& peers,
                   const std::optional<Certificate>& certificate) override {
    if (!server_ && !peers.nodes.empty()) {
      if (Status listening = Listen(peers.listen, certificate); !listening.ok()) return listening;
    }
    addresses_ = peers.nodes;
    if (certificate) {
      credentials_->Replace(*certificate);
      dial_with_ = DiallingCredentials(*certificate);
      board_.node_names = certificate->node_names;
    } else if (peers.plaintext) {
      dial_with_ = grpc::InsecureChannelCredentials();
    }
    return {};
  }

  void TryListener(PeerListener::TrialCallback done) override {
    if (!listener_) return done(std::string("none is needed: there are no peers"));
    listener_->TryConnecting(std::move(done));
  }

  // Each attempt gets a new channel. So the core decides when to retry, not gRPC, and the peer's
  // address is resolved afresh.
  void Apply(effect::Dial dial) override {
    const Address* address = Find(addresses_, dial.node);
    if (!address)
      return board_.node.OnPeerStreamEnded(dial.stream, "it is not in the configuration");
    grpc::ChannelArguments arguments;
    if (credentials_) arguments.SetSslTargetNameOverride(dial.node);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeoutMs);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    new DialledStream(
        board_, dial,
        grpc::CreateCustomChannel("dns:///" + address->ToString(), dial_with_, arguments),
        credentials_ != nullptr);
  }

  void Apply(effect::SendRequest send) override { QueueOn(board_.dialled, std::move(send)); }
  void Apply(effect::SendReply send) override { QueueOn(board_.accepted, std::move(send)); }

  void Apply(effect::CloseStream close) override {
    const grpc::Status why(grpc::ABORTED, "it closed the stream");
    if (auto* stream = Find(board_.dialled, close.stream)) (*stream)->Close(why);
    if (auto* stream = Find(board_.accepted, close.stream)) (*stream)->Close(why);
  }

  void Flush() override {
    for (StreamId id : std::exchange(unflushed_, {})) {
      if (auto* stream = Find(board_.dialled, id)) (*stream)->Flush();
      if (auto* stream = Find(board_.accepted, id)) (*stream)->Flush();
    }
  }

 private:
  grpc::ServerBidiReactor<v1::PeerRequests, v1::PeerReplies>* Link(
      grpc::CallbackServerContext* context) override {
    return new AcceptedStream(board_, StreamId{last_accepted_ += 2}, *context,
                              credentials_ != nullptr);
  }

  template <typename Streams, typename Send>
  void QueueOn(Streams& streams, Send send) {
    if (auto* stream = Find(streams, send.stream)) {
      unflushed_.insert(send.stream);
      (*stream)->QueueMessage(std::move(send.message));
    }
  }

  Status Listen(const Address& address, const std::optional<Certificate>& certificate) {
    XRCM_ASSIGN_OR_RETURN(std::unique_ptr<PeerListener> listener,
                          PeerListener::Open(board_.loop, address, kKeepaliveTimeoutMs));
    credentials_ = certificate ? std::make_shared<ReloadableCredentials>(*certificate) : nullptr;
    grpc::ServerBuilder builder;
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        credentials_ ? credentials_ : grpc::InsecureServerCredentials());
    builder.RegisterService(this);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kStreamsPerConnection);
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeTimeoutMs);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 2 * kKeepaliveMs);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeoutMs);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kKeepaliveMs / 3);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    // Reflection takes a thread for each of its streams.
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(16));
    server_ = builder.BuildAndStart();
    if (!server_) return Error{EIO, "cannot start the gRPC server for peers"};
    listener_ = std::move(listener);
    listener_->StartAccepting([this](int listening_socket, Fd socket) {
      grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection{
          .listener_fd = listening_socket, .fd = socket.Release()};
      acceptor_->HandleNewConnection(&connection);
    });
    if (!certificate) {
      Log(Severity::kWarning, nullptr,
          StrCat("peers.plaintext is set: whoever can reach ", address.ToString(),
                 " can act as any node and any user"));
    }
    return {};
  }

  PeerSwitchboard board_;
  decltype(PeersConfig::nodes) addresses_;
  std::shared_ptr<ReloadableCredentials> credentials_;  // Null for plain TCP.
  std::shared_ptr<grpc::ChannelCredentials> dial_with_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<PeerListener> listener_;
  std::atomic<uint64_t> last_accepted_ = 0;
  std::set<StreamId> unflushed_;
};

}  // namespace

std::unique_ptr<PeerStreams> PeerStreams::Create(Loop& loop, Node& node, Metrics& metrics) {
  return std::make_unique<GrpcPeerStreams>(loop, node, metrics);
}

}  // namespace xrcm::daemon

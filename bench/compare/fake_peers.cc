#include "bench/compare/fake_peers.h"

#include "bench/compare/echo.h"
#include "bench/compare/fake_answerer.h"
#include "bench/compare/simulation.h"
#include "verbs_core/rail_spec.h"
#include "xrcm/v1/peer.grpc.pb.h"

namespace xrcm::bench {
namespace {

constexpr std::chrono::minutes kPeerPatience{10};

void SetKey(int rank, v1::ConnectionKey* key) {
  key->set_client(rank + 1);
  key->set_endpoint(1);
  key->set_generation(1);
}

void SetDomain(const std::string& name, v1::DomainKey* key) {
  key->set_uid(geteuid());
  key->set_name(name);
  key->set_rail(verbs::RailSpec().name);
}

void SetWatch(const std::string& domain, v1::Watch* watch) {
  watch->set_id(1);
  SetDomain(domain, watch->mutable_domain());
}

}  // namespace

struct FakePeers::Peer {
  void Write(const v1::PeerRequests& requests) {
    if (!stream->Write(requests)) Fail();
  }

  // Until `count` replies of one kind have come.
  void Await(v1::PeerReply::KindCase kind, int count) {
    for (v1::PeerReplies replies; count > 0;) {
      if (!stream->Read(&replies)) Fail();
      for (const v1::PeerReply& reply : replies.messages()) {
        if (reply.has_lost()) throw std::runtime_error("the daemon lost a connection of " + name);
        if (reply.connected().no_domain() || reply.connected().error().code() != 0) {
          throw std::runtime_error("the daemon refused " + name + ": " + reply.ShortDebugString());
        }
        count -= reply.kind_case() == kind;
      }
    }
  }

  [[noreturn]] void Fail() {
    throw std::runtime_error("the stream of " + name +
                             " ended: " + stream->Finish().error_message());
  }

  std::string name;
  std::unique_ptr<grpc::ClientContext> context;
  std::unique_ptr<grpc::ClientReaderWriter<v1::PeerRequests, v1::PeerReplies>> stream;
};

FakePeers::FakePeers(int count, int ranks, int port, std::string daemon_address)
    : daemon_address_(std::move(daemon_address)), ranks_(ranks), peers_(count) {
  RunInstalled({"xrcctl", "cert", "issue", "--dir", ClusterPath("tls"),
                "n[1-" + std::to_string(count) + "]"});
  answerer_ = std::make_unique<FakeAnswerer>(count, ranks, port);
}

FakePeers::~FakePeers() = default;

void FakePeers::Link() {
  for (size_t index = 0; index < peers_.size(); ++index) {
    Peer& peer = peers_[index];
    peer.name = PeerName(index);
    peer.stream.reset();
    peer.context = std::make_unique<grpc::ClientContext>();
    peer.context->set_deadline(std::chrono::system_clock::now() + kPeerPatience);
    peer.stream =
        v1::Peer::Stub(TlsChannel(daemon_address_, peer.name, "n0")).Link(peer.context.get());
    v1::PeerRequests hello, snapshot;
    Introduce(peer.name, hello.add_messages()->mutable_hello());
    peer.Write(hello);
    peer.Await(v1::PeerReply::kWelcome, 1);
    v1::Snapshot* connections = snapshot.add_messages()->mutable_snapshot();
    for (int rank = 0; rank < ranks_ && !domain_.empty(); ++rank) {
      SetKey(rank, connections->add_established());
    }
    connections->set_complete(true);
    if (!domain_.empty()) SetWatch(domain_, snapshot.add_messages()->mutable_watch());
    snapshot.add_messages()->set_sync(1);
    peer.Write(snapshot);
    peer.Await(v1::PeerReply::kSynced, 1);
  }
  answerer_->AwaitWelcomes(++links_ * peers_.size());
}

void FakePeers::Connect(const std::string& domain) {
  domain_ = domain;
  for (size_t index = 0; index < peers_.size(); ++index) {
    v1::PeerRequests requests;
    SetWatch(domain, requests.add_messages()->mutable_watch());
    for (int rank = 0; rank < ranks_; ++rank) {
      v1::PeerConnect* connect = requests.add_messages()->mutable_connect();
      SetKey(rank, connect->mutable_key());
      SetDomain(domain, connect->mutable_domain());
      connect->set_send_qpn(0x100 + rank);
      *connect->mutable_address() = PeerAddress(index);
    }
    peers_[index].Write(requests);
  }
  for (Peer& peer : peers_) peer.Await(v1::PeerReply::kConnected, ranks_);
}

void FakePeers::EndJob() {
  v1::PeerRequests sync;
  sync.add_messages()->set_sync(1);
  for (int rank = 0; rank < ranks_; ++rank) {
    answerer_->WithdrawQueue(rank);
    v1::PeerRequests requests;
    SetKey(rank, requests.add_messages()->mutable_disconnect());
    for (Peer& peer : peers_) peer.Write(requests);
  }
  answerer_->EndDomains();
  for (Peer& peer : peers_) peer.Write(sync);
  for (Peer& peer : peers_) peer.Await(v1::PeerReply::kSynced, 1);
}

}  // namespace xrcm::bench

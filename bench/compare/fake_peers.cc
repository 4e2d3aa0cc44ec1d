#include "bench/compare/fake_peers.h"

#include <infiniband/verbs.h>

#include <condition_variable>
#include <mutex>

#include "bench/compare/echo.h"
#include "bench/compare/simulation.h"
#include "verbs_core/rail_spec.h"
#include "xrcm/v1/peer.grpc.pb.h"

namespace xrcm::bench {
namespace {

constexpr std::chrono::minutes kPeerPatience{10};

std::string PeerName(size_t index) { return std::string("n").append(std::to_string(index + 1)); }

void Introduce(const std::string& node, v1::Hello* hello) {
  hello->set_node(node);
  hello->set_incarnation(1);
}

void SetKey(int rank, v1::ConnectionKey* key) {
  key->set_client(rank + 1);
  key->set_endpoint(1);
  key->set_generation(1);
}

}  // namespace

// One server for all the peers, which it tells apart by the name that the daemon asks for.
class FakePeers::Answerer : public v1::Peer::CallbackService {
 public:
  Answerer(int count, int port) {
    grpc::SslServerCredentialsOptions tls(
        GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
    tls.pem_root_certs = Pem("ca.crt");
    for (int index = 0; index < count; ++index) {
      tls.pem_key_cert_pairs.push_back(
          {Pem(PeerName(index) + ".key"), Pem(PeerName(index) + ".crt")});
    }
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:" + std::to_string(port), grpc::SslServerCredentials(tls));
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
    if (!server_) throw std::runtime_error("the simulated peers cannot listen");
  }
  ~Answerer() override { server_->Shutdown(std::chrono::system_clock::now()); }

  void AwaitWelcomes(size_t count) {
    std::unique_lock lock(mutex_);
    if (!welcomed_.wait_for(lock, std::chrono::minutes(2), [&] { return welcomes_ >= count; })) {
      throw std::runtime_error("the daemon did not dial its peers");
    }
  }

 private:
  using Reactor = grpc::ServerBidiReactor<v1::PeerRequests, v1::PeerReplies>;

  // Welcomes the daemon, and then only listens.
  class Stream : public Reactor {
   public:
    Stream(Answerer& answerer, const std::string& node) : answerer_(answerer) {
      Introduce(node, welcome_.add_messages()->mutable_welcome());
      StartRead(&requests_);
    }
    void OnReadDone(bool ok) override {
      if (!ok) return Finish(grpc::Status::OK);
      if (reads_++ == 0) StartWrite(&welcome_);
      if (reads_ == 2) {  // Its snapshot: the link is up.
        const std::lock_guard lock(answerer_.mutex_);
        ++answerer_.welcomes_;
        answerer_.welcomed_.notify_all();
      }
      StartRead(&requests_);
    }
    void OnDone() override { delete this; }

   private:
    Answerer& answerer_;
    v1::PeerRequests requests_;
    v1::PeerReplies welcome_;
    int reads_ = 0;
  };

  Reactor* Link(grpc::CallbackServerContext* context) override {
    const grpc::string_ref name = context->ExperimentalGetAuthority();
    return new Stream(*this, std::string(name.begin(), name.end()));
  }

  std::mutex mutex_;
  std::condition_variable welcomed_;
  size_t welcomes_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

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

FakePeers::FakePeers(int count, int port, std::string daemon_address)
    : daemon_address_(std::move(daemon_address)), peers_(count) {
  RunInstalled({"xrcctl", "cert", "issue", "--dir", ClusterPath("tls"),
                "n[1-" + std::to_string(count) + "]"});
  answerer_ = std::make_unique<Answerer>(count, port);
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
    for (int rank = 0; rank < ranks_; ++rank) SetKey(rank, connections->add_established());
    connections->set_complete(true);
    snapshot.add_messages()->set_sync(1);
    peer.Write(snapshot);
    peer.Await(v1::PeerReply::kSynced, 1);
  }
  answerer_->AwaitWelcomes(++links_ * peers_.size());
}

void FakePeers::Connect(const std::string& domain, int ranks) {
  ranks_ = ranks;
  for (size_t index = 0; index < peers_.size(); ++index) {
    v1::PeerRequests requests;
    for (int rank = 0; rank < ranks; ++rank) {
      v1::PeerConnect* connect = requests.add_messages()->mutable_connect();
      SetKey(rank, connect->mutable_key());
      connect->mutable_domain()->set_uid(geteuid());
      connect->mutable_domain()->set_name(domain);
      connect->mutable_domain()->set_rail(verbs::RailSpec().name);
      connect->set_send_qpn(0x100 + rank);
      v1::PortAddress* address = connect->mutable_address();
      address->set_link(v1::LINK_KIND_INFINIBAND);
      address->set_lid(0x1000 + index);
      address->set_gid(std::string("\xfe\x80\0\0\0\0\0\0", 8) + std::to_string(10'000'000 + index));
      address->set_mtu(IBV_MTU_4096);
      address->set_max_rd_atomic(16);
      address->set_max_dest_rd_atomic(16);
      address->set_pkey(0xffff);
    }
    peers_[index].Write(requests);
  }
  for (Peer& peer : peers_) peer.Await(v1::PeerReply::kConnected, ranks);
}

}  // namespace xrcm::bench

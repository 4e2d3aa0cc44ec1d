#include "bench/compare/fake_answerer.h"

#include <infiniband/verbs.h>

#include <utility>
#include <vector>

#include "bench/compare/echo.h"

namespace xrcm::bench {
namespace {

// As much as the provider publishes with a queue.
constexpr size_t kQueueDataBytes = 24;
constexpr uint64_t kFakeDomainIncarnation = 1;

}  // namespace

std::string PeerName(size_t index) { return std::string("n").append(std::to_string(index + 1)); }

v1::PortAddress PeerAddress(size_t index) {
  v1::PortAddress address;
  address.set_link(v1::LINK_KIND_INFINIBAND);
  address.set_lid(0x1000 + index);
  address.set_gid(std::string("\xfe\x80\0\0\0\0\0\0", 8) + std::to_string(10'000'000 + index));
  address.set_mtu(IBV_MTU_4096);
  address.set_max_rd_atomic(16);
  address.set_max_dest_rd_atomic(16);
  address.set_pkey(0xffff);
  return address;
}

void Introduce(const std::string& node, v1::Hello* hello) {
  hello->set_node(node);
  hello->set_incarnation(1);
}

class FakeAnswerer::Stream : public grpc::ServerBidiReactor<v1::PeerRequests, v1::PeerReplies> {
 public:
  Stream(FakeAnswerer& answerer, const std::string& node)
      : answerer_(answerer), index_(std::stoul(node.substr(1)) - 1) {
    StartRead(&requests_);
  }

  // The caller of these two holds the lock.
  void WithdrawQueue(int rank) {
    v1::QueueChanges& changes = AddChanges();
    changes.mutable_epoch()->set_withdrawals(rank + 1);
    changes.add_withdrawn()->set_rank(rank);
    Flush();
  }
  void EndDomain() {
    for (const v1::ConnectionKey& key : connections_) {
      v1::PeerConnectionLost& lost = *unsent_.add_messages()->mutable_lost();
      *lost.mutable_key() = key;
      lost.mutable_reason()->set_code(ECONNRESET);
    }
    v1::QueueChanges& changes = AddChanges();
    changes.clear_epoch();
    changes.set_reset(true);
    Flush();
  }

 private:
  void OnReadDone(bool ok) override {
    const std::lock_guard lock(answerer_.mutex_);
    if (!ok) {
      answerer_.streams_.erase(this);
      ended_ = true;
      return Flush();
    }
    for (const v1::PeerRequest& request : requests_.messages()) Answer(request);
    Flush();
    StartRead(&requests_);
  }
  void OnWriteDone(bool) override {
    const std::lock_guard lock(answerer_.mutex_);
    writing_ = false;
    Flush();
  }
  void OnDone() override { delete this; }

  void Answer(const v1::PeerRequest& request) {
    if (request.has_hello()) Introduce(PeerName(index_), unsent_.add_messages()->mutable_welcome());
    if (request.has_sync()) unsent_.add_messages()->set_synced(request.sync());
    if (request.has_watch()) ListQueues(request.watch().id());
    if (request.has_connect()) Accept(request.connect().key());
    const auto& established = request.snapshot().established();
    connections_.insert(connections_.end(), established.begin(), established.end());
    if (!request.snapshot().complete()) return;
    ++answerer_.welcomes_;
    answerer_.welcomed_.notify_all();
  }

  v1::QueueChanges& AddChanges() {
    v1::QueueChanges& changes = *unsent_.add_messages()->mutable_queues();
    changes.set_watch(watch_);
    changes.mutable_epoch()->set_domain_incarnation(kFakeDomainIncarnation);
    return changes;
  }

  void ListQueues(uint64_t watch) {
    watch_ = watch;
    v1::QueueChanges& changes = AddChanges();
    changes.set_reset(true);
    for (int rank = 0; rank < answerer_.ranks_; ++rank) {
      v1::Queue& queue = *changes.add_published();
      queue.mutable_key()->set_rank(rank);
      queue.set_srqn(0x100 + rank);
      queue.set_incarnation(1 + index_ * answerer_.ranks_ + rank);
      queue.set_data(std::string(kQueueDataBytes, 'q'));
    }
  }

  void Accept(const v1::ConnectionKey& key) {
    v1::PeerConnected& answer = *unsent_.add_messages()->mutable_connected();
    *answer.mutable_key() = connections_.emplace_back(key);
    answer.set_receive_qpn(0x100 + connections_.size());
    *answer.mutable_address() = PeerAddress(index_);
    answer.mutable_epoch()->set_domain_incarnation(kFakeDomainIncarnation);
  }

  void Flush() {
    if (writing_) return;
    if (ended_) return Finish(grpc::Status::OK);
    if (unsent_.messages().empty()) return;
    writing_ = true;
    outgoing_ = std::exchange(unsent_, {});
    StartWrite(&outgoing_);
  }

  FakeAnswerer& answerer_;
  const size_t index_;
  v1::PeerRequests requests_;
  v1::PeerReplies unsent_, outgoing_;
  bool writing_ = false;
  bool ended_ = false;
  uint64_t watch_ = 0;
  std::vector<v1::ConnectionKey> connections_;
};

FakeAnswerer::FakeAnswerer(int count, int ranks, int port) : ranks_(ranks) {
  grpc::SslServerCredentialsOptions tls(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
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

FakeAnswerer::~FakeAnswerer() { server_->Shutdown(std::chrono::system_clock::now()); }

void FakeAnswerer::AwaitWelcomes(size_t count) {
  std::unique_lock lock(mutex_);
  if (!welcomed_.wait_for(lock, std::chrono::minutes(2), [&] { return welcomes_ >= count; })) {
    throw std::runtime_error("the daemon did not dial its peers");
  }
}

void FakeAnswerer::WithdrawQueue(int rank) {
  const std::lock_guard lock(mutex_);
  for (Stream* stream : streams_) stream->WithdrawQueue(rank);
}

void FakeAnswerer::EndDomains() {
  const std::lock_guard lock(mutex_);
  for (Stream* stream : streams_) stream->EndDomain();
}

grpc::ServerBidiReactor<v1::PeerRequests, v1::PeerReplies>* FakeAnswerer::Link(
    grpc::CallbackServerContext* context) {
  const grpc::string_ref name = context->ExperimentalGetAuthority();
  auto* stream = new Stream(*this, std::string(name.begin(), name.end()));
  const std::lock_guard lock(mutex_);
  streams_.insert(stream);
  return stream;
}

}  // namespace xrcm::bench

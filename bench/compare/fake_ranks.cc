#include "bench/compare/fake_ranks.h"

#include <atomic>
#include <future>

#include "bench/compare/echo.h"
#include "bench/compare/fake_answerer.h"
#include "proto/constants.h"
#include "xrcm/v1/client.grpc.pb.h"

namespace xrcm::bench {
namespace {

constexpr int kRanksAtATime = 16;
constexpr uint32_t kRankTimeoutMs = 600'000;
// Above the numbers that the device gives to real SRQs here.
constexpr uint32_t kFirstFakeSrqn = 1 << 20;

}  // namespace

class FakeRanks::Rank {
 public:
  ~Rank() { EndStream(); }

  // Gives the number of connections that the daemon knows of.
  int Attach(const std::string& socket, const std::string& domain) {
    EndStream();
    stub_ = v1::Client::NewStub(LocalChannel(socket));
    context_ = std::make_unique<grpc::ClientContext>();
    context_->set_deadline(std::chrono::system_clock::now() + std::chrono::hours(1));
    context_->set_wait_for_ready(true);
    v1::AttachRequest request;
    request.set_domain(domain);
    request.set_client_id(id_);
    request.set_batch_gone_queues(true);
    events_ = stub_->Attach(context_.get(), request);
    v1::AttachReply reply;
    if (!events_->Read(&reply)) ThrowEndOfStream();
    id_ = reply.attached().client_id();
    return reply.attached().connections_size();
  }

  void Publish(uint32_t rank) {
    v1::ReserveQueueRequest reserve;
    reserve.set_srqn(kFirstFakeSrqn + rank);
    v1::PublishQueueRequest publish;
    publish.set_incarnation(Call(&Stub::ReserveQueue, reserve).incarnation());
    publish.mutable_key()->set_rank(rank);
    Call(&Stub::PublishQueue, publish);
  }

  void Resolve(int peers, int ranks) {
    v1::ResolveRequest request;
    request.mutable_patience()->set_timeout_ms(kRankTimeoutMs);
    for (int queue = 0; queue < peers * ranks; ++queue) {
      v1::Destination& destination = *request.add_destinations();
      destination.set_node(PeerName(queue / ranks));
      destination.mutable_key()->set_rank(queue % ranks);
      if (request.destinations_size() < protocol::kMaxBatch && queue + 1 < peers * ranks) continue;
      RequireEach(Call(&Stub::Resolve, request));
      request.clear_destinations();
    }
  }

  void Connect(int peers) {
    v1::ConnectRequest request;
    request.mutable_patience()->set_timeout_ms(kRankTimeoutMs);
    for (int peer = 0; peer < peers; ++peer) {
      v1::ConnectionRequest& wanted = *request.add_connections();
      wanted.mutable_id()->set_node(PeerName(peer));
      wanted.mutable_id()->set_generation(1);
      wanted.set_send_qpn(0x100 + peer);
      wanted.set_evictable(true);
      if (request.connections_size() < protocol::kMaxBatch && peer + 1 < peers) continue;
      RequireEach(Call(&Stub::Connect, request));
      request.clear_connections();
    }
  }

  // On a thread, as in libxrcm.
  void StartAwaitingEnds(int queues, int connections) {
    queues_left_ = queues;
    connections_left_ = connections;
    ends_ = std::async(std::launch::async, [this] {
      for (v1::AttachReply reply; queues_left_ > 0 || connections_left_ > 0;) {
        if (!events_->Read(&reply)) ThrowEndOfStream();
        for (const v1::Event& event : reply.events()) {
          connections_left_ -= event.has_connection_lost();
          for (const auto& on : event.queues_gone().nodes()) queues_left_ -= on.incarnations_size();
        }
      }
    });
  }
  void AwaitEnds() {
    if (ends_.wait_for(std::chrono::minutes(1)) == std::future_status::ready) return ends_.get();
    throw std::runtime_error("a rank has not heard of the end of " + std::to_string(queues_left_) +
                             " queues and " + std::to_string(connections_left_) + " connections");
  }

  void Detach() {
    v1::DetachRequest request;
    Call(&Stub::Detach, request);
  }

 private:
  using Stub = v1::Client::Stub;

  template <typename Request, typename Reply>
  Reply Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Reply*),
             Request& request) {
    request.set_client_id(id_);
    grpc::ClientContext context;
    Reply reply;
    const grpc::Status status = (*stub_.*method)(&context, request, &reply);
    if (!status.ok()) throw std::runtime_error("a rank's call failed: " + status.error_message());
    return reply;
  }

  template <typename Reply>
  static void RequireEach(const Reply& reply) {
    for (const auto& result : reply.results()) {
      if (result.has_error()) throw std::runtime_error(result.error().message());
    }
  }

  [[noreturn]] void ThrowEndOfStream() {
    throw std::runtime_error("a rank's stream ended: " + events_->Finish().error_message());
  }

  void EndStream() {
    if (context_) context_->TryCancel();
    ends_ = {};
    events_.reset();
  }

  uint64_t id_ = 0;
  std::unique_ptr<Stub> stub_;
  std::unique_ptr<grpc::ClientContext> context_;
  std::unique_ptr<grpc::ClientReader<v1::AttachReply>> events_;
  std::atomic<int> queues_left_ = 0, connections_left_ = 0;
  std::future<void> ends_;
};

FakeRanks::FakeRanks(std::string socket, const std::string& domain, int ranks, int peers)
    : socket_(std::move(socket)), peers_(peers) {
  for (int rank = 1; rank <= ranks; ++rank) {
    ranks_.push_back(std::make_unique<Rank>());
    ranks_.back()->Attach(socket_, domain);
    ranks_.back()->Publish(rank);
  }
}

FakeRanks::~FakeRanks() = default;

void FakeRanks::ForEachRank(const std::function<void(Rank&)>& work) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> threads(kRanksAtATime);
  for (std::future<void>& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      for (size_t rank = next++; rank < ranks_.size(); rank = next++) work(*ranks_[rank]);
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

size_t FakeRanks::ResolveAll() {
  ForEachRank([this](Rank& rank) { rank.Resolve(peers_, static_cast<int>(ranks_.size())); });
  return ranks_.size() * ranks_.size() * peers_;
}

size_t FakeRanks::ConnectAll() {
  ForEachRank([this](Rank& rank) { rank.Connect(peers_); });
  return ranks_.size() * peers_;
}

void FakeRanks::Resume() {
  ForEachRank([this](Rank& rank) {
    if (rank.Attach(socket_, "") != peers_) throw std::runtime_error("a restart lost connections");
    rank.StartAwaitingEnds(peers_ * static_cast<int>(ranks_.size()), peers_);
  });
  ResolveAll();
}

void FakeRanks::AwaitEndOfPeers() {
  for (const std::unique_ptr<Rank>& rank : ranks_) rank->AwaitEnds();
}

void FakeRanks::Detach() {
  ForEachRank([](Rank& rank) { rank.Detach(); });
}

}  // namespace xrcm::bench

// The half of FakePeers that the daemon dials: one server for all the peers, which it tells apart
// by the name that the daemon asks for. Each peer has a queue for each of its ranks, and accepts
// every connection. One thread calls it; failures are thrown.
#ifndef BENCH_COMPARE_FAKE_ANSWERER_H_
#define BENCH_COMPARE_FAKE_ANSWERER_H_

#include <grpcpp/grpcpp.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "xrcm/v1/peer.grpc.pb.h"

namespace xrcm::bench {

// Peers are numbered from 0, and named from n1.
std::string PeerName(size_t index);
v1::PortAddress PeerAddress(size_t index);
void Introduce(const std::string& node, v1::Hello* hello);

class FakeAnswerer : public v1::Peer::CallbackService {
 public:
  FakeAnswerer(int count, int ranks, int port);
  ~FakeAnswerer() override;

  // Until the daemon has brought up this many links in all.
  void AwaitWelcomes(size_t count);
  // These two happen on every peer.
  void WithdrawQueue(int rank);
  void EndDomains();

 private:
  class Stream;

  grpc::ServerBidiReactor<v1::PeerRequests, v1::PeerReplies>* Link(
      grpc::CallbackServerContext* context) override;

  const int ranks_;
  // It guards the streams' state too. gRPC may call a stream back from within a call to it.
  std::recursive_mutex mutex_;
  std::condition_variable_any welcomed_;
  size_t welcomes_ = 0;
  std::set<Stream*> streams_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace xrcm::bench

#endif  // BENCH_COMPARE_FAKE_ANSWERER_H_

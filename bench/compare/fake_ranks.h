// The ranks of n0 in a job with FakePeers, as its daemon sees them. They make libxrcm's calls over
// gRPC, but have no SRQs or send QPs, which would cost the daemon nothing. One thread calls it;
// failures are thrown.
#ifndef BENCH_COMPARE_FAKE_RANKS_H_
#define BENCH_COMPARE_FAKE_RANKS_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace xrcm::bench {

class FakeRanks {
 public:
  // Each attaches, and publishes a queue. Every peer has as many ranks.
  FakeRanks(std::string socket, const std::string& domain, int ranks, int peers);
  ~FakeRanks();

  // Each resolves every rank of every peer, or connects to every peer. They give the total.
  size_t ResolveAll();
  size_t ConnectAll();
  // After a restart, each attaches again, finds all its connections, and resolves again.
  void Resume();
  // Until each has heard of the end of all that it had resolved and connected to.
  void AwaitEndOfPeers();
  void Detach();

 private:
  class Rank;

  // Several at a time.
  void ForEachRank(const std::function<void(Rank&)>& work);

  const std::string socket_;
  const int peers_;
  std::vector<std::unique_ptr<Rank>> ranks_;
};

}  // namespace xrcm::bench

#endif  // BENCH_COMPARE_FAKE_RANKS_H_

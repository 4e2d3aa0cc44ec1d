// The other nodes of a large cluster, n1, n2, ..., as the daemon of n0 sees them: each has its own
// certificate, dials the daemon, and answers when the daemon dials it. They have no devices, so the
// QPs that they ask for carry nothing. One thread calls it; failures are thrown.
#ifndef BENCH_COMPARE_FAKE_PEERS_H_
#define BENCH_COMPARE_FAKE_PEERS_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace xrcm::bench {

class FakeAnswerer;

class FakePeers {
 public:
  // Issues their certificates, and answers for all of them at `port` on loopback.
  FakePeers(int count, int ranks, int port, std::string daemon_address);
  ~FakePeers();

  // Each opens a new stream and lists its connections. Returns once the daemon has accepted them
  // all and has dialled every peer in turn.
  void Link();
  // Every peer asks at once for the domain's queues, and for one receive QP for each of its ranks.
  void Connect(const std::string& domain);
  // On all peers at once, the ranks end one after another, and then the domain.
  void EndJob();

 private:
  struct Peer;

  const std::string daemon_address_;
  const int ranks_;
  std::unique_ptr<FakeAnswerer> answerer_;
  std::vector<Peer> peers_;
  int links_ = 0;
  std::string domain_;  // Empty before Connect.
};

}  // namespace xrcm::bench

#endif  // BENCH_COMPARE_FAKE_PEERS_H_

// What a receiver sends on behalf of a message: the RDMA reads of a rendezvous, and the kDone that
// its sender waits for. Used under the domain's lock.

#ifndef PROVIDER_FETCHER_H_
#define PROVIDER_FETCHER_H_

#include <functional>

#include "provider/registrar.h"
#include "provider/transport.h"

namespace xrcm::ofi {

class Fetcher {
 public:
  using Callback = std::function<void(const Failure&)>;

  Fetcher(Transport& transport, Registrar& registrar)
      : transport_(transport), registrar_(registrar) {}

  // Reads as much of a rendezvous as fits, answers, and calls `done`: perhaps before it returns.
  void Fetch(const Message& message, const Buffers& into, Callback done);
  void Answer(Peer& peer, uint64_t cookie, int code);

 private:
  // One read at a time, each up to where either side's segment ends.
  struct Reading final : Transmission {
    void OnEnded(const Failure& failure) override;
    bool PrepareNext();

    Fetcher* fetcher = nullptr;
    uint64_t cookie = 0;
    Callback done;
    Regions regions;
    std::array<RemoteSegment, kMaxSegments> local, remote;  // What is left of each.
  };

  struct Reply final : Transmission {
    void OnEnded(const Failure& failure) override;

    Fetcher* fetcher = nullptr;
  };

  Transport& transport_;
  Registrar& registrar_;
  Pool<Reading> readings_;
  Pool<Reply> replies_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_FETCHER_H_

// The sending half of the protocols in wire.h. Used under the domain's lock.

#ifndef PROVIDER_SENDER_H_
#define PROVIDER_SENDER_H_

#include <map>
#include <vector>

#include "provider/operation.h"
#include "provider/registrar.h"
#include "provider/reporter.h"
#include "provider/transport.h"

namespace xrcm::ofi {

class Sender {
 public:
  Sender(Transport& transport, Registrar& registrar, const Reporter& reporter)
      : transport_(transport), registrar_(registrar), reporter_(reporter) {}

  // Returns 0 or a negative errno.
  int Start(Peer& peer, const Operation& operation);

  void OnDone(const Peer& peer, const Header& header);
  void OnPeerFailed(const Peer& peer, const Failure& failure);

 private:
  struct Send final : Transmission {
    void OnEnded(const Failure& failure) override;

    Sender* sender = nullptr;
    uint64_t flags = 0;
    uint64_t cookie = 0;  // While it waits for a kDone, which may overtake its own completion.
    bool in_transport = false;
    Failure outcome;
    Regions regions;
    std::vector<char> injected;
  };

  void AskForAnswer(Send& send, PacketKind kind);
  void AddPayload(Send& send, const Buffers& buffers);
  void Answered(Send& send, const Failure& failure);
  void FinishIfOver(Send& send);

  Transport& transport_;
  Registrar& registrar_;
  const Reporter& reporter_;
  Pool<Send> sends_;
  uint64_t last_cookie_ = 0;
  std::map<uint64_t, Send*> unanswered_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_SENDER_H_

// An enabled endpoint's working parts, wired together. Used under the domain's lock, but destroyed
// without it.

#ifndef PROVIDER_MESSENGER_H_
#define PROVIDER_MESSENGER_H_

#include <memory>

#include "provider/attendant.h"
#include "provider/receiver.h"
#include "provider/sender.h"

namespace xrcm::ofi {

class Messenger final : private Transport::Listener {
 public:
  struct Setup {
    Domain& domain;
    const AddressVector& addresses;
    const Reporter& sent;
    const Reporter& received;
    uint64_t caps;
    size_t backlog_limit;
  };

  Messenger(std::unique_ptr<Session> session, const Setup& setup);
  // Gives what was sent the time to arrive, since an inject or an answer has no completion that the
  // application could have waited for.
  ~Messenger();

  const Address& address() const { return session_->address(); }

  // These return 0 or a negative errno.
  int Send(const Operation& operation);
  int Receive(const Operation& operation, size_t least_room);
  int Cancel(const void* context);
  int Progress();

 private:
  void OnPacket(Peer& peer, const Header& header, Bytes rest) override;
  void OnPeerFailed(Peer& peer, const Failure& failure) override;
  void OnBroken(const Failure& failure) override;

  // Null if the address vector has no such entry.
  Peer* PeerAt(fi_addr_t index);
  template <typename Body>
  int Run(const Body& body);
  bool Advance();
  Attendant::Next Attend();

  const Setup setup_;
  const std::unique_ptr<Session> session_;
  Registrar registrar_;
  Transport transport_;
  Sender sender_;
  Receiver receiver_;
  bool out_of_memory_ = false;
  bool closing_ = false;
  std::optional<Attendant> attendant_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_MESSENGER_H_

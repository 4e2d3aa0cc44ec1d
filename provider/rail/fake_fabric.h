// A network in memory, for tests. It keeps the promises of rail.h and no others. A test either
// moves each request by hand and injects faults, or lets requests take effect as they are posted.
// The test owns it, and it must outlive its FakeRails. Any thread may use the rails. The calls that
// move requests or inject faults are for tests with one thread.

#ifndef PROVIDER_RAIL_FAKE_FABRIC_H_
#define PROVIDER_RAIL_FAKE_FABRIC_H_

#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "base/fd.h"
#include "provider/rail/rail.h"

namespace xrcm::ofi {

class FakeFabric {
 public:
  struct Options {
    size_t rails = 1;
    size_t depth = 4;          // Requests in flight to one peer.
    size_t poll_batch = 4;     // Packets and verdicts that one poll passes on.
    int connect_attempts = 1;  // Calls of Connect before the one that succeeds.
    // A delivered packet cannot be polled until Land is called, as with separate adapters.
    bool delays_landing = false;
    bool automatic = false;  // Requests take effect as they are posted, and event_fd works.
  };

  struct Host;
  struct Port;

  // A request in flight: a packet, or a read, a write or a probe if there are no bytes.
  struct Work {
    RailRequest* request = nullptr;
    std::string packet;
    Extent extent;
    bool is_write = false;
    bool is_probe = false;
  };

  // One direction between two ports of a rail, like a QP.
  struct Wire {
    Port* from = nullptr;
    Port* to = nullptr;
    std::deque<Work> in_flight;
    size_t executed = 0;  // Those at the front of `in_flight` that have taken effect.
    size_t unpolled_verdicts = 0;
    size_t unpolled_failures = 0;          // Posts are refused while there are any.
    std::deque<std::string> late_packets;  // Their verdict was kUnknown, and they may yet arrive.
    std::string last_packet;
    size_t room_taken = 0;  // Of its depth, as by other peers that share a QP.
    int connect_attempts = 0;
    int cuts_by_sender = 0;
    bool connected = false;
    bool watched = false;
    // The generations of its two ports when it was connected, or last watched.
    std::pair<uint8_t, uint8_t> connected_in, watched_in;
    bool watch_found_nobody = false;  // The answer may be old by the time that it is read.
    bool fail_next_connect = false;
    bool must_report_death = false;
  };

  // What a poll finds: a verdict, or a packet if there is no request.
  struct Arrival {
    std::string packet;
    RailRequest* request = nullptr;
    Wire* wire = nullptr;
    Verdict verdict = Verdict::kDelivered;
  };

  // One host's end of one rail.
  struct Port {
    Host* host = nullptr;
    size_t rail = 0;
    RailId id;            // The host numbers its rails in an order of its own.
    RailRole role;        // It has no name if the host lacks this rail.
    bool present = true;  // False while its device is away, or if the host has none.
    std::deque<std::string> landing;
    std::deque<Arrival> inbox;
    size_t delivered_bytes = 0;      // Sent or written to it, or read from it.
    std::map<uint64_t, Wire> wires;  // By the peer's id.
    bool link_up = true;
    bool out_of_buffers = false;  // Packets to it wait, and block their wires.
    WakeOn armed_for = WakeOn::kUrgentWork;
    bool has_events = false;
    bool must_report_loss = false;
    bool must_report_return = false;
    bool drops_events = false;  // It reports deaths by OnEventsMissed only.
    Fd event_fd;
  };

  struct Registration {
    PageRange range;
    Access access;
    uint64_t remote_offset = 0;
    size_t rail = 0;
    uint8_t generation = 0;
  };

  // One endpoint.
  struct Host {
    Address address;
    bool alive = true;
    std::deque<Port> ports;                    // One for each rail of the fabric.
    uint8_t rail_count = 0;                    // Those that it has.
    std::map<uint32_t, Registration> regions;  // By key.
    bool refuses_to_pin = false;
    bool daemon_is_down = false;  // No watch of it gets an answer.
  };

  explicit FakeFabric(const Options& options) : options_(options) {}

  const Options& options() const { return options_; }
  // The rails hold it while they use anything here.
  std::mutex& mutex() { return mutex_; }

  Host& AddHost();
  Wire& WireBetween(Port& from, uint64_t peer_id);
  uint32_t NewKey() { return ++last_key_; }
  uint32_t registrations_made() const { return last_key_; }

  // Each of these does nothing, and gives false, if the wire has nothing to do it to.

  // The next request takes effect, or is refused by a peer that is dead or does not know its key.
  bool ExecuteNext(Wire& wire);
  // The oldest request that has taken effect gets its verdict.
  bool AcknowledgeNext(Wire& wire);
  bool DeliverLatePacket(Wire& wire);
  bool RepeatLastPacket(Wire& wire);
  // All that is in flight gets `verdict`. Of those without effect so far, the first `late` packets
  // may still arrive.
  bool CutWire(Wire& wire, size_t late, Verdict verdict = Verdict::kUnknown);
  // The next request gets this verdict, and those behind it kNotDelivered.
  bool RefuseNext(Wire& wire, Verdict verdict);

  // The oldest packet that was delivered to the port can now be polled. False if there is none.
  bool Land(Port& port);
  // The host lives on without this rail, whose keys and routes are then worthless. It must have
  // another.
  void RemoveDevice(Port& port);
  void RestoreDevice(Port& port);
  // Whether both ports are still those that a connect or a watch found.
  static bool IsIntact(const Wire& wire, std::pair<uint8_t, uint8_t> generations);

  // Its requests in flight get kUnknown, its rails break, and its peers hear that it is gone.
  void KillHost(Host& host);

 private:
  bool ExecuteTransfer(const Wire& wire, const Work& work);
  void DeliverPacket(Wire& wire, const std::string& packet);
  void GiveVerdict(Wire& wire, Verdict verdict);
  void TellPeersOfEnd(const Port& ended);
  void RaiseEvent(Port& port);
  void WakeUpIfArmed(Port& port, WakeOn work);

  const Options options_;
  std::mutex mutex_;
  std::deque<Host> hosts_;  // A host's id is its index plus 1.
  uint32_t last_key_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_FAKE_FABRIC_H_

// The control network: ordered streams that stall, break, and report a break to each end after a
// random delay.
#ifndef DAEMON_SIMULATION_NETWORK_H_
#define DAEMON_SIMULATION_NETWORK_H_

#include <deque>
#include <map>

#include "daemon/simulation/host.h"

namespace xrcm::daemon::simulation {

class Network {
 public:
  explicit Network(Agenda& agenda) : agenda_(agenda) {}

  void Add(Host& host) { hosts_[host.name()] = &host; }

  void Dial(Host& from, const effect::Dial& dial);
  void Send(Host& from, effect::SendRequest send);
  void Send(Host& from, effect::SendReply send);
  void Close(Host& from, StreamId id);
  void HostDied(Host& host);
  void BreakAStream();

 private:
  struct End {
    Host* host = nullptr;
    uint64_t life = 0;  // 0 until it has accepted the stream.
    StreamId id{};
    LanePtr inbox;
  };
  struct Stream {
    End dialler, acceptor;
    bool broken = false;
  };

  static void ReportToEnd(const End& end, const std::function<void(Node&)>& event);
  static void DeliverMessage(const End& to, const auto& message);
  void Accept(Stream& stream);
  void BreakStream(Stream& stream);

  Agenda& agenda_;
  std::map<std::string, Host*> hosts_;
  std::deque<Stream> streams_;
  std::map<std::pair<Host*, StreamId>, Stream*> by_id_;
  uint64_t accepted_ = 0;
};

}  // namespace xrcm::daemon::simulation

#endif  // DAEMON_SIMULATION_NETWORK_H_

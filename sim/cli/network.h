// The control network: loopback ports, and relays between daemons that can be cut. The supervisor
// owns it and calls it from its loop.

#ifndef SIM_CLI_NETWORK_H_
#define SIM_CLI_NETWORK_H_

#include <netinet/in.h>

#include <list>
#include <string>
#include <vector>

#include "sim/cli/event_loop.h"
#include "sim/cli/posix.h"

namespace sim {

// Each node has a loopback address of its own.
std::string NodeAddress(int node);

// Holds a free TCP port, so that no other cluster takes it while a daemon is down. A server with
// SO_REUSEADDR or SO_REUSEPORT can still listen on it.
class Port {
 public:
  explicit Port(const std::string& host);

  int fd() const { return fd_.get(); }
  const sockaddr_in& address() const { return address_; }
  int number() const { return ntohs(address_.sin_port); }
  // "host:port"
  std::string ToString() const;

 private:
  Fd fd_;
  sockaddr_in address_ = {};
};

class Network {
 public:
  enum class Reach {
    kOpen,
    // Nothing crosses, not even a close. What was sent arrives afterwards, as TCP would see to.
    kBlackHole,
    // Every stream, old or new, is reset.
    kReset,
  };

  // Without `relays`, daemons dial each other directly and cannot be cut off.
  Network(EventLoop& loop, int nodes, bool relays);

  // Where a node's daemon listens for its peers.
  const Port& listener(int node) const { return listeners_[node]; }
  // Where one node dials another.
  const Port& route(int from, int to) const;

  Reach reach(int node) const { return reach_[node]; }
  void SetReach(int node, Reach reach);
  void ResetStreams(int node);

 private:
  struct Relay {
    Port port;
    EventLoop::Subscription watch;
  };
  struct Side {
    Fd socket;
    std::string unsent;  // Read from the other side.
    EventLoop::Subscription watch;
  };
  struct Stream {
    int from;
    int to;
    Side caller;
    Side callee;
  };
  using StreamRef = std::list<Stream>::iterator;

  void RequireRelays() const;
  bool Either(const Stream& stream, Reach reach) const;
  void Accept(int from, int to);
  void Advance(StreamRef stream);
  bool Dial(StreamRef stream);
  void Watch(StreamRef stream, Side& side);
  static bool Forward(Side& source, Side& sink);
  void Reset(StreamRef stream);

  EventLoop& loop_;
  std::vector<Port> listeners_;
  std::vector<Relay> relays_;  // By from * nodes + to.
  std::vector<Reach> reach_;
  std::list<Stream> streams_;
};

}  // namespace sim

#endif  // SIM_CLI_NETWORK_H_

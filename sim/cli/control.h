// The supervisor's control socket, both ends. A connection carries one line of JSON each way.

#ifndef SIM_CLI_CONTROL_H_
#define SIM_CLI_CONTROL_H_

#include <list>
#include <memory>
#include <string>

#include "sim/cli/cluster.h"
#include "sim/cli/event_loop.h"
#include "sim/cli/layout.h"
#include "sim/cli/options.h"

namespace sim {

// The supervisor owns it, and its loop calls it.
class ControlServer {
 public:
  ControlServer(EventLoop& loop, Cluster& cluster);
  ControlServer(const ControlServer&) = delete;
  ControlServer& operator=(const ControlServer&) = delete;

 private:
  struct Caller {
    Fd socket;
    std::string request;
    EventLoop::Subscription watch;
  };

  void Accept();
  void Read(std::list<Caller>::iterator caller);
  void Serve(const std::string& request, const std::shared_ptr<Fd>& socket);

  EventLoop& loop_;
  Cluster& cluster_;
  Fd listener_;
  EventLoop::Subscription watch_;
  std::list<Caller> callers_;
};

// Requests to a cluster. Each throws the supervisor's error.
int CountNodes(const ClusterDir& dir);
void RequestFault(const ClusterDir& dir, const Fault& fault);
void PrintObjects(const ClusterDir& dir, bool all, bool json);
void PrintStatus(const ClusterDir& dir, bool json);

}  // namespace sim

#endif  // SIM_CLI_CONTROL_H_

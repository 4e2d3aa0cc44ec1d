// Works out who waits for whom in one domain, from a survey of its nodes. Each process contributes
// one edge: to the peer of its oldest operation. For one thread.
#ifndef XRCCTL_WAIT_GRAPH_H_
#define XRCCTL_WAIT_GRAPH_H_

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "xrcctl/activity.h"

namespace xrcm::ctl {

class WaitGraph {
 public:
  // `survey` must outlive the graph. Other jobs may share the domain, so only `jobs` are explained.
  WaitGraph(const Survey& survey, std::string here, std::set<uint32_t> jobs);

  // The causes first, and then the waits that lead to them. The findings have no domain.
  std::vector<v1::Finding> ListFindings() const;

 private:
  struct Process {
    bool waits() const { return IsWaiting(*client) && !IsStopped(*client); }

    std::string node;
    const v1::Activity* client = nullptr;  // Of its clients, the one that has waited longest.
    Process* awaited = nullptr;
    // The local processes whose waits lead here, this one included if it is such a one.
    std::set<uint32_t> held_up;
    uint64_t awaited_ms = 0;  // The longest of the waits for it.
    bool starts_cycle = false;
  };

  void AddProcesses(const std::string& node, const v1::NodeActivity& activity);
  void FollowWaits(Process& start);
  void AddCause(const Process& process, std::vector<v1::Finding>& findings) const;
  v1::Finding ExplainMissingPeer(const Process& waiter) const;
  static v1::Finding ExplainCycle(const Process& start);
  static v1::Finding ExplainWait(const Process& waiter);
  static v1::Finding StartFinding(const char* kind, const Process& process, uint64_t age_ms);
  static std::string NameProcess(const Process& process);

  using Key = std::pair<std::string, uint32_t>;  // A node, and a pid or a queue's rank there.

  const Survey& survey_;
  const std::string here_;
  const std::set<uint32_t> jobs_;
  std::map<Key, Process> processes_;
  std::map<Key, Process*> by_queue_rank_;
};

}  // namespace xrcm::ctl

#endif  // XRCCTL_WAIT_GRAPH_H_

// Gathers what processes are doing, on this node and on others, for `domain why` and `top`.
#ifndef XRCCTL_ACTIVITY_H_
#define XRCCTL_ACTIVITY_H_

#include <chrono>
#include <map>
#include <set>
#include <string>

#include "xrcctl/daemon.h"
#include "xrcctl/selection.h"

namespace xrcm::ctl {

// By a signal, or in a debugger.
bool IsStopped(const v1::Activity& client);
// Whether its oldest operation has waited for a second. Shorter waits are part of any healthy job.
bool IsWaiting(const v1::Activity& client);

// The selected clients of this node.
Result<v1::ListActivityReply> ReadLocalActivity(const Daemon& daemon, const Selection& selection);

// One domain's clients, by node.
using Survey = std::map<std::string, v1::NodeActivity>;

// Starts from `local`, and asks the nodes that its clients wait for, those that their clients wait
// for, and so on. It also asks `neighbours`. A node that is not asked by `deadline` gets an error.
Survey SurveyDomain(const Daemon& daemon, const v1::DomainKey& domain,
                    const v1::NodeActivity& local, std::set<std::string> neighbours,
                    std::chrono::steady_clock::time_point deadline);

}  // namespace xrcm::ctl

#endif  // XRCCTL_ACTIVITY_H_

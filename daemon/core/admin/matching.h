// Which things within a domain an Admin call's filter selects. DomainTable::VisibleTo selects the
// domains themselves. Loop thread only.
#ifndef DAEMON_CORE_ADMIN_MATCHING_H_
#define DAEMON_CORE_ADMIN_MATCHING_H_

#include "daemon/core/tables/domain.h"
#include "xrcm/v1/admin.pb.h"

namespace xrcm::daemon {

bool JobMatches(const v1::Filter& filter, const JobLabel& label);
bool ClientMatches(const v1::Filter& filter, const Client& client);
bool QueueMatches(const v1::Filter& filter, const Domain& domain, const Queue& queue);
// Only a live QP matches, and it does if one of its registrations does.
bool QpMatches(const v1::Filter& filter, const Domain& domain, const ReceiveQp& qp);

struct DomainCounts {
  size_t clients = 0;
  size_t queues = 0;
  size_t receive_qps = 0;
  size_t connections = 0;
  size_t waiting_requests = 0;
};

// All that is in the domain or, if the filter has a job, what belongs to that job.
DomainCounts CountContents(const Domain& domain, const v1::Filter& filter);

// Only the filter's job. For a call that waits, and must not hold on to a caller's long names.
v1::Filter KeepOnlyJob(const v1::Filter& filter);

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ADMIN_MATCHING_H_

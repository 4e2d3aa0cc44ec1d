#include "daemon/core/admin/matching.h"

#include <algorithm>

#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

bool LabelMatches(const v1::Filter& filter, const JobLabel& label) {
  return JobMatches(filter, label) &&
         (!filter.has_mpi_rank() || label.mpi_rank == filter.mpi_rank());
}

bool PidMatches(const v1::Filter& filter, const Client& client) {
  return !filter.has_pid() || filter.pid() == client.process.pid;
}

}  // namespace

bool JobMatches(const v1::Filter& filter, const JobLabel& label) {
  return !filter.has_job() || filter.job() == label.job;
}

bool ClientMatches(const v1::Filter& filter, const Client& client) {
  return PidMatches(filter, client) && LabelMatches(filter, client.label);
}

bool QueueMatches(const v1::Filter& filter, const Domain& domain, const Queue& queue) {
  const Client& owner = domain.clients.at(queue.client);
  if (!PidMatches(filter, owner) || !JobMatches(filter, owner.label)) return false;
  if (!filter.has_rank()) return true;
  const uint32_t rank = queue.entry.key().rank();
  const bool assigned = rank >= protocol::kFirstAssignedRank;
  return queue.published() &&
         (rank == filter.rank() || (assigned && owner.label.mpi_rank == filter.rank()));
}

bool QpMatches(const v1::Filter& filter, const Domain& domain, const ReceiveQp& qp) {
  if (!qp.live() || (filter.has_qpn() && filter.qpn() != qp.qpn)) return false;
  if (filter.has_node() && !(qp.sender && qp.sender->node == filter.node())) return false;
  if (qp.sender && !filter.has_pid() && LabelMatches(filter, qp.sender->label)) return true;
  return std::ranges::any_of(
      qp.clients, [&](ClientId id) { return ClientMatches(filter, domain.clients.at(id)); });
}

DomainCounts CountContents(const Domain& domain, const v1::Filter& filter) {
  if (!filter.has_job()) {
    return {domain.clients.size(), domain.queues.size(), domain.qps.live_count(),
            domain.connections.size(), domain.lookups.size() + domain.connect_calls.size()};
  }
  const v1::Filter job = KeepOnlyJob(filter);
  const auto in_job = [&](ClientId id) { return JobMatches(job, domain.clients.at(id).label); };
  DomainCounts counts;
  for (const auto& [id, client] : domain.clients.all()) {
    if (!in_job(id)) continue;
    ++counts.clients;
    counts.queues += domain.queues.OwnedBy(id).size();
  }
  for (const auto& [id, qp] : domain.qps.all()) counts.receive_qps += QpMatches(job, domain, qp);
  for (const auto& [slot, connection] : domain.connections.all()) {
    counts.connections += in_job(slot.client);
  }
  for (const auto& [call, lookup] : domain.lookups.all()) {
    counts.waiting_requests += in_job(lookup.client);
  }
  counts.waiting_requests += domain.connect_calls.CountCallsOf(in_job);
  return counts;
}

v1::Filter KeepOnlyJob(const v1::Filter& filter) {
  v1::Filter job;
  if (filter.has_job()) job.set_job(filter.job());
  return job;
}

}  // namespace xrcm::daemon

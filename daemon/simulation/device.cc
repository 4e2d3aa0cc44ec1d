#include "daemon/simulation/device.h"

#include "daemon/simulation/agenda.h"

namespace xrcm::daemon::simulation {
namespace {

uint32_t LowestFree(const auto& by_number) {
  uint32_t number = 1;
  while (by_number.contains(number)) ++number;
  return number;
}

}  // namespace

Result<v1::Port> Device::RunJob(DomainId domain, const job::OpenDomain&) {
  domains.insert(domain);
  opened.insert(domain);
  return port();
}

Status Device::RunInDomain(DomainId domain, const job::CloseDomain&) {
  domains.erase(domain);
  spare_qps.erase(domain);
  std::erase_if(qps, [&](auto& at) { return at.second.domain == domain; });
  return {};
}

Result<uint32_t> Device::RunInDomain(DomainId domain, const job::CreateQp& work) {
  const bool took_spare = work.take_spare && spare_qps[domain] != 0;
  if (took_spare) --spare_qps[domain];
  if (abandoned_.contains({domain, work.qp})) return Error{ECANCELED, "abandoned"};
  if (!took_spare && IsFull()) return Error{ENOMEM, "out of QPs"};
  const uint32_t qpn = LowestFree(qps);
  qps[qpn] = {domain, work.qp, ++last_serial_, work.peer ? work.peer->qpn : 0,
              work.peer ? work.peer->psn : 0};
  return qpn;
}

Status Device::RunInDomain(DomainId domain, const job::CreateSpareQp&) {
  if (IsFull()) return Error{ENOMEM, "out of QPs"};
  ++spare_qps[domain];
  return {};
}

Status Device::RunInDomain(DomainId domain, const job::DestroySpareQps&) {
  spare_qps.erase(domain);
  return {};
}

bool Device::IsFull() const {
  size_t held = qps.size();
  for (const auto& [domain, count] : spare_qps) held += domains.contains(domain) ? count : 0;
  return out_of_qps || held >= most_qps;
}

Status Device::RunInDomain(DomainId domain, const job::AbandonQp& work) {
  abandoned_.emplace(domain, work.qp);
  return {};
}

Status Device::RunInDomain(DomainId domain, const job::DestroyQp& work) {
  if (refuses_to_stop_qps) return Error{EBUSY, "cannot move the QP to ERR"};
  const auto qp = std::ranges::find_if(qps, [&](auto& at) {
    return at.second.domain == domain && at.second.id == work.qp && !at.second.released;
  });
  Require(qp != qps.end(), "a QP was destroyed twice, or before it was made");
  qp->second.released = true;
  if (!qp->second.adopted) qps.erase(qp);
  return {};
}

Result<std::vector<QpId>> Device::RunInDomain(DomainId domain, const job::FindFailedQps& work) {
  std::vector<QpId> failed;
  for (const auto& [qpn, qp] : qps) {
    if (qp.domain == domain && qp.failed && std::ranges::count(work.qps, qp.id) != 0) {
      failed.push_back(qp.id);
    }
  }
  return failed;
}

Status Device::RunInDomain(DomainId domain, const job::Rotate&) {
  std::erase_if(qps, [&](auto& at) { return at.second.domain == domain && at.second.released; });
  return {};
}

JobResult<job::ResolvePath> Device::RunInDomain(DomainId, const job::ResolvePath&) {
  return std::make_shared<const v1::Path>();
}

Adoptions Device::AdoptAll(const std::vector<StoredDomain>& stored) {
  std::erase_if(
      domains, [&](DomainId id) { return std::ranges::count(stored, id, &StoredDomain::id) == 0; });
  Adoptions adoptions;
  std::map<uint32_t, DeviceQp> kept;
  for (const StoredDomain& domain : stored) {
    if (!domains.contains(domain.id)) {
      adoptions.emplace(domain.id, Error{ENOENT, "not in the store"});
      continue;
    }
    Adoption adoption{port()};
    for (const StoredQp& row : domain.qps) {
      const DeviceQp* qp = Find(qps, row.qpn);
      if (qp && qp->domain == domain.id && qp->id == row.id && !qp->released) {
        (kept[row.qpn] = *qp).adopted = true;
      } else {
        Require(row.released, "7: a row names a QP that is gone");
        adoption.missing.push_back(row.id);
      }
    }
    adoptions.emplace(domain.id, std::move(adoption));
  }
  qps = std::move(kept);
  abandoned_.clear();
  spare_qps.clear();
  return adoptions;
}

uint32_t Device::CreateSrq(DomainId domain) {
  const uint32_t srqn = LowestFree(srqs);
  srqs[srqn] = {domain};
  return srqn;
}

v1::Port Device::port() const {
  v1::Port port;
  port.set_active(true);
  port.mutable_address()->set_lid(lid);
  return port;
}

}  // namespace xrcm::daemon::simulation

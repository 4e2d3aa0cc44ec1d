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

JobResult Device::Run(DomainId domain, const JobWork& work) {
  if (std::holds_alternative<job::OpenDomain>(work)) {
    domains.insert(domain);
    opened.insert(domain);
    return JobValue(port());
  }
  if (!domains.contains(domain)) return Error{ECANCELED, "the domain has ended"};
  if (const auto* create = std::get_if<job::CreateQp>(&work)) return CreateQp(domain, *create);
  if (const auto* abandon = std::get_if<job::AbandonQp>(&work)) {
    abandoned_.emplace(domain, abandon->qp);
    return JobValue();
  }
  if (std::holds_alternative<job::ResolvePath>(work)) return JobValue(v1::Path());
  if (const auto* find = std::get_if<job::FindFailedQps>(&work)) {
    return JobValue(FailedQps(domain, find->qps));
  }
  if (const auto* destroy = std::get_if<job::DestroyQp>(&work)) {
    if (refuses_to_stop_qps) return Error{EBUSY, "cannot move the QP to ERR"};
    DestroyQp(domain, destroy->qp);
  } else if (std::holds_alternative<job::Rotate>(work)) {
    std::erase_if(qps, [&](auto& at) { return at.second.domain == domain && at.second.released; });
  } else {
    Require(std::holds_alternative<job::CloseDomain>(work), "the device was given an unknown job");
    domains.erase(domain);
    std::erase_if(qps, [&](auto& at) { return at.second.domain == domain; });
  }
  return JobValue();
}

JobResult Device::CreateQp(DomainId domain, const job::CreateQp& work) {
  if (abandoned_.contains({domain, work.qp})) return Error{ECANCELED, "abandoned"};
  if (out_of_qps) return Error{ENOMEM, "out of QPs"};
  const uint32_t qpn = LowestFree(qps);
  qps[qpn] = {domain, work.qp, ++last_serial_, work.sender ? work.sender->qpn : 0,
              work.sender ? work.sender->psn : 0};
  return JobValue(qpn);
}

void Device::DestroyQp(DomainId domain, QpId id) {
  const auto qp = std::ranges::find_if(qps, [&](auto& at) {
    return at.second.domain == domain && at.second.id == id && !at.second.released;
  });
  Require(qp != qps.end(), "a QP was destroyed twice, or before it was made");
  qp->second.released = true;
  if (!qp->second.adopted) qps.erase(qp);
}

std::vector<QpId> Device::FailedQps(DomainId domain, const std::vector<QpId>& among) const {
  std::vector<QpId> failed;
  for (const auto& [qpn, qp] : qps) {
    if (qp.domain == domain && qp.failed && std::ranges::count(among, qp.id) != 0) {
      failed.push_back(qp.id);
    }
  }
  return failed;
}

std::map<DomainId, Result<Adoption>> Device::Adopt(const Node& node) {
  std::erase_if(domains, [&](DomainId id) { return !node.domains.contains(id); });
  std::map<DomainId, Result<Adoption>> adoptions;
  std::map<uint32_t, DeviceQp> kept;
  for (const auto& [id, domain] : node.domains) {
    if (!domains.contains(id)) {
      adoptions.emplace(id, Error{ENOENT, "not in the store"});
      continue;
    }
    Adoption adoption{port()};
    for (const auto& [qp_id, row] : domain.qps) {
      const DeviceQp* qp = Find(qps, row.qpn);
      if (row.phase == Qp::kDestroying) {
        if (qp && qp->domain == id && qp->id == qp_id && !qp->released) {
          (kept[row.qpn] = *qp).adopted = true;
        } else {
          adoption.missing.push_back(qp_id);
        }
        continue;
      }
      Require(qp && qp->domain == id && qp->id == qp_id && !qp->released,
              "7: a row names a QP that is gone");
      (kept[row.qpn] = *qp).adopted = true;
    }
    adoptions.emplace(id, std::move(adoption));
  }
  qps = std::move(kept);
  abandoned_.clear();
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

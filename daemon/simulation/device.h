// One node's adapter, reduced to what exists on it. It reuses numbers at once, and outlasts the
// daemon. The invariants are judged by this, never by a daemon's tables.
#ifndef DAEMON_SIMULATION_DEVICE_H_
#define DAEMON_SIMULATION_DEVICE_H_

#include <map>
#include <set>
#include <stdexcept>
#include <vector>

#include "daemon/core/adoption.h"
#include "daemon/core/jobs.h"
#include "daemon/core/maps.h"

namespace xrcm::daemon::simulation {

struct DeviceQp {
  DomainId domain{};
  QpId id{};
  uint64_t serial = 0;    // Never reused.
  uint32_t send_qpn = 0;  // 0 unless it serves a connection.
  uint32_t psn = 0;
  bool adopted = false;
  bool failed = false;
  bool released = false;  // Adopted, and waiting for a rotation.
};

struct DeviceSrq {
  DomainId domain{};
  uint64_t incarnation = 0;  // 0 while no receive is posted to it.
};

class Device {
 public:
  Result<v1::Port> RunJob(DomainId domain, const job::OpenDomain& work);
  template <typename Work>
  JobResult<Work> RunJob(DomainId domain, const Work& work) {
    if (!domains.contains(domain)) return Error{ECANCELED, "the domain has ended"};
    return RunInDomain(domain, work);
  }
  // Keeps the QPs that the node has rows for, as a starting daemon does.
  Adoptions AdoptAll(const std::vector<StoredDomain>& stored);
  uint32_t CreateSrq(DomainId domain);
  v1::Port port() const;

  std::set<DomainId> domains;
  std::set<DomainId> opened;   // Since the driver was loaded, with those that have ended.
  std::set<DomainId> removed;  // Opened before the last reload. Their ranks' contexts are dead.
  std::map<uint32_t, DeviceQp> qps;
  std::map<uint32_t, DeviceSrq> srqs;
  uint32_t lid = 1;
  std::map<DomainId, size_t> spare_qps;
  size_t most_qps = SIZE_MAX;  // Receive QPs, spare or not.
  bool out_of_qps = false;
  bool refuses_to_stop_qps = false;

 private:
  bool IsFull() const;
  Status RunInDomain(DomainId domain, const job::CloseDomain& work);
  Result<uint32_t> RunInDomain(DomainId domain, const job::CreateQp& work);
  Status RunInDomain(DomainId domain, const job::CreateSpareQp& work);
  Status RunInDomain(DomainId domain, const job::DestroySpareQps& work);
  Status RunInDomain(DomainId domain, const job::AbandonQp& work);
  Status RunInDomain(DomainId domain, const job::DestroyQp& work);
  Result<std::vector<QpId>> RunInDomain(DomainId domain, const job::FindFailedQps& work);
  Status RunInDomain(DomainId domain, const job::Rotate& work);
  JobResult<job::ResolvePath> RunInDomain(DomainId domain, const job::ResolvePath& work);
  template <typename Work>
  JobResult<Work> RunInDomain(DomainId, const Work&) {
    throw std::logic_error("the device was given a job that the simulation does not model");
  }

  uint64_t last_serial_ = 0;
  std::set<std::pair<DomainId, QpId>> abandoned_;
};

}  // namespace xrcm::daemon::simulation

#endif  // DAEMON_SIMULATION_DEVICE_H_

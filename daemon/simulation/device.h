// One node's adapter, reduced to what exists on it. It reuses numbers at once, and outlasts the
// daemon. The invariants are judged by this, never by a daemon's tables.
#ifndef DAEMON_SIMULATION_DEVICE_H_
#define DAEMON_SIMULATION_DEVICE_H_

#include <map>
#include <set>

#include "daemon/core/restore.h"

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
  JobResult Run(DomainId domain, const JobWork& work);
  // Keeps the QPs that the node has rows for, as a starting daemon does.
  std::map<DomainId, Result<Adoption>> Adopt(const Node& node);
  uint32_t CreateSrq(DomainId domain);
  v1::Port port() const;

  std::set<DomainId> domains;
  std::set<DomainId> opened;   // Since the driver was loaded, with those that have ended.
  std::set<DomainId> removed;  // Before that. The contexts of their ranks are dead.
  std::map<uint32_t, DeviceQp> qps;
  std::map<uint32_t, DeviceSrq> srqs;
  uint32_t lid = 1;
  bool out_of_qps = false;
  bool refuses_to_stop_qps = false;

 private:
  JobResult CreateQp(DomainId domain, const job::CreateQp& work);
  void DestroyQp(DomainId domain, QpId id);
  std::vector<QpId> FailedQps(DomainId domain, const std::vector<QpId>& among) const;

  uint64_t last_serial_ = 0;
  std::set<std::pair<DomainId, QpId>> abandoned_;
};

}  // namespace xrcm::daemon::simulation

#endif  // DAEMON_SIMULATION_DEVICE_H_

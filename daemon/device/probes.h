// The probes of the pings that are under way. A probe is this node's end of a short-lived RC
// connection. The Executor owns this. Any thread that may block.
#ifndef DAEMON_DEVICE_PROBES_H_
#define DAEMON_DEVICE_PROBES_H_

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "daemon/core/jobs.h"
#include "verbs_core/rail_spec.h"

namespace xrcm::daemon {

class Probes {
 public:
  Result<v1::ProbeEnd> OpenProbe(const job::OpenProbe& job, const verbs::RailSpec& rail);
  Status ServeProbe(const job::ServeProbe& job);
  Result<std::string> RunProbe(const job::RunProbe& job);
  void CloseProbe(const job::CloseProbe& job);

 private:
  struct LocalEnd;
  struct Pairing;

  Result<Pairing> PairWith(uint64_t probe, const v1::ProbeEnd& remote);

  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<LocalEnd>> ends_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_PROBES_H_

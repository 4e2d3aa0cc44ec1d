// The RC pairs of the pings that are under way. Any thread that may block.
#ifndef DAEMON_DEVICE_PROBES_H_
#define DAEMON_DEVICE_PROBES_H_

#include <map>
#include <memory>
#include <mutex>

#include "daemon/core/effects.h"
#include "verbs_core/rail_spec.h"

namespace xrcm::daemon {

class Probes {
 public:
  JobResult Open(const job::OpenProbe& job, const verbs::RailSpec& rail);
  JobResult Connect(const job::ConnectProbe& job);
  JobResult Close(const job::CloseProbe& job);

 private:
  struct End;

  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<End>> ends_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_PROBES_H_

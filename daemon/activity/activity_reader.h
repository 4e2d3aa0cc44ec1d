// Carries out effect::ReadActivity: reads clients' counters and the states of their processes. That
// is thousands of system calls for a large job, so it happens on a worker thread. The Daemon owns
// it. Loop thread only.
#ifndef DAEMON_ACTIVITY_ACTIVITY_READER_H_
#define DAEMON_ACTIVITY_ACTIVITY_READER_H_

#include <functional>
#include <utility>

#include "daemon/core/effects.h"
#include "daemon/system/loop.h"
#include "daemon/system/worker_pool.h"

namespace xrcm::daemon {

class ActivityReader {
 public:
  // `file_of` gives the descriptor of a domain's file, or -1.
  ActivityReader(Loop& loop, std::function<int(DomainId)> file_of)
      : loop_(loop), file_of_(std::move(file_of)) {}

  void StartReading(effect::ReadActivity request);

 private:
  Loop& loop_;
  std::function<int(DomainId)> file_of_;
  // A read of /proc can block, so one user gets only one of the threads.
  WorkerPool workers_{/*max_threads=*/2, /*max_per_user=*/1};
};

}  // namespace xrcm::daemon

#endif  // DAEMON_ACTIVITY_ACTIVITY_READER_H_

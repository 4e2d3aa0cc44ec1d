// The Slurm job and the MPI rank that a process says it has. Plain values; any thread.
//
// A label is a user's claim. It selects among that user's objects, and grants nothing.
#ifndef DAEMON_CORE_JOB_LABEL_H_
#define DAEMON_CORE_JOB_LABEL_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "xrcm/v1/types.pb.h"

namespace xrcm::daemon {

// It leaves out the job's name, since every receive QP has one of these.
struct JobLabel {
  bool empty() const { return job == 0 && !mpi_rank; }

  uint32_t job = 0;  // 0 for none.
  std::optional<uint32_t> mpi_rank;
};

// If `labels` has no job, as with everything from release 0.1.0, a domain named "4711.0.0" or
// "slurm.pmix.4711.0" gives it.
JobLabel ReadLabel(const v1::JobLabels& labels, std::string_view domain_name);
v1::JobLabels ToProto(const JobLabel& label);

// The start of a job's name, as valid UTF-8. It may still hold control characters.
std::string ShortenJobName(std::string_view name);

// For any message with the fields `job` and `mpi_rank`.
template <typename Message>
void WriteLabel(const JobLabel& label, Message& message) {
  message.set_job(label.job);
  if (label.mpi_rank) message.set_mpi_rank(*label.mpi_rank);
}

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_JOB_LABEL_H_

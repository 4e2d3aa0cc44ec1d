#include "xrcctl/cells.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <set>
#include <vector>

#include "proto/constants.h"

namespace xrcm::ctl {

Row InDomain(const v1::DomainKey& domain, Row rest) {
  rest.insert(rest.begin(), {Word(domain.name()), std::to_string(domain.uid()), domain.rail()});
  return rest;
}

std::string UnlessZero(uint32_t number) { return number != 0 ? std::to_string(number) : ""; }

std::string FormatQueueRank(uint32_t rank) {
  return rank >= protocol::kFirstAssignedRank ? absl::StrFormat("%#x", rank) : std::to_string(rank);
}

Labels CollectLabels(const google::protobuf::RepeatedPtrField<v1::JobInfo>& jobs) {
  std::vector<std::string> numbers, names;
  std::set<uint32_t> ranks;
  for (const v1::JobInfo& job : jobs) {
    if (job.job() != 0) numbers.push_back(std::to_string(job.job()));
    if (!job.job_name().empty()) names.push_back(Word(job.job_name()));
    ranks.insert(job.mpi_ranks().begin(), job.mpi_ranks().end());
  }
  return {Abridge(numbers), FormatRanges(ranks), Abridge(names)};
}

Labels CollectLabels(const google::protobuf::RepeatedPtrField<v1::Registration>& registrations) {
  std::set<uint32_t> jobs, ranks;
  for (const v1::Registration& registration : registrations) {
    if (registration.job() != 0) jobs.insert(registration.job());
    if (registration.has_mpi_rank()) ranks.insert(registration.mpi_rank());
  }
  return {.jobs = absl::StrJoin(jobs, ","), .mpi_ranks = FormatRanges(ranks)};
}

}  // namespace xrcm::ctl

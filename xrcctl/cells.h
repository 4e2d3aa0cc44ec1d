// How the daemon's domains, jobs and ranks read in the cells of xrcctl's tables.
#ifndef XRCCTL_CELLS_H_
#define XRCCTL_CELLS_H_

#include <string>

#include "xrcctl/output.h"
#include "xrcm/v1/admin.pb.h"

namespace xrcm::ctl {

// Puts the cells DOMAIN, UID and RAIL before the others.
Row InDomain(const v1::DomainKey& domain, Row rest);

// For numbers of which 0 means "none".
std::string UnlessZero(uint32_t number);

// A rank that the daemon assigned is in hexadecimal, so that nobody takes it for an MPI rank.
std::string FormatQueueRank(uint32_t rank);

template <typename Item>
std::string MpiRankOf(const Item& item) {
  return item.has_mpi_rank() ? std::to_string(item.mpi_rank()) : "";
}

// The cells of an object that several processes share.
struct Labels {
  std::string jobs;
  std::string mpi_ranks;
  std::string names;
};
Labels CollectLabels(const google::protobuf::RepeatedPtrField<v1::JobInfo>& jobs);
Labels CollectLabels(const google::protobuf::RepeatedPtrField<v1::Registration>& registrations);

}  // namespace xrcm::ctl

#endif  // XRCCTL_CELLS_H_

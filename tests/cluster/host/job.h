// A whole small job in one process, through the C interface, written as a careful host would: it
// cleans up after any error. It allocates nothing itself.
#ifndef TESTS_CLUSTER_HOST_JOB_H_
#define TESTS_CLUSTER_HOST_JOB_H_

#include "xrcm/xrcm.h"

namespace xrcm::probe {

// Ends the process with the library's sentence, unless `code` is 0.
void Require(int code, const char* what);

// Connects to the queue and sends it an empty write. Gives 0 once that is delivered, or the first
// error. If it must not block, the library's threads do the work.
int WriteTo(xrcm_endpoint* endpoint, const xrcm_address& address, bool may_block);

// Opens `domain`, publishes a queue, writes to it, and closes all. Gives 0 or the first error.
int RunJob(const char* domain, bool may_block);

}  // namespace xrcm::probe

#endif  // TESTS_CLUSTER_HOST_JOB_H_

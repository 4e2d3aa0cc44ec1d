// Makes the library run short of memory or threads, and nothing else in the process.
#ifndef TESTS_CLUSTER_HOST_SHORTAGE_H_
#define TESTS_CLUSTER_HOST_SHORTAGE_H_

namespace xrcm::probe {

// Of the library's next allocations on any thread, `allowed` succeed, and then `refused` fail.
void LimitAllocations(int allowed, int refused);
// Ends that, and says whether one failed.
bool LiftAllocationLimit();

// The library may start this many more threads. A negative number lifts the limit.
void LimitThreads(int allowed);

}  // namespace xrcm::probe

#endif  // TESTS_CLUSTER_HOST_SHORTAGE_H_

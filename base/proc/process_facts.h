// What /proc tells any user about another user's process. Where it is mounted with `hidepid`, it
// tells nothing. Any thread may call these, and a read may block while the process calls exec.
#ifndef BASE_PROC_PROCESS_FACTS_H_
#define BASE_PROC_PROCESS_FACTS_H_

#include <cstdint>
#include <string>
#include <string_view>

namespace xrcm {

// "running", "sleeping", "uninterruptible", "stopped", "traced" or "exiting". Empty if the process
// is hidden or gone.
std::string ReadProcessState(uint32_t pid);

// The number of the Slurm job whose cgroup holds the process, or 0.
uint32_t ReadSlurmJob(uint32_t pid);
// The same, from the text of /proc/PID/cgroup.
uint32_t FindSlurmJobInCgroups(std::string_view cgroups);

// The inode of this process's PID namespace, or 0. A pid names the same process for all who get the
// same number here.
uint64_t ReadOwnPidNamespace();

}  // namespace xrcm

#endif  // BASE_PROC_PROCESS_FACTS_H_

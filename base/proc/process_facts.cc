#include "base/proc/process_facts.h"

#include <sys/stat.h>

#include <charconv>
#include <fstream>
#include <sstream>

namespace xrcm {
namespace {

std::string ReadProcFile(uint32_t pid, const char* name) {
  std::string text;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/" + name), text, '\0');
  return text;
}

}  // namespace

std::string ReadProcessState(uint32_t pid) {
  // The state follows the command's name, which is in parentheses and may hold any character.
  const std::string stat = ReadProcFile(pid, "stat");
  const size_t name_end = stat.rfind(") ");
  if (name_end == std::string::npos) return "";
  switch (stat[name_end + 2]) {
    case 'R':
      return "running";
    case 'D':
      return "uninterruptible";
    case 'T':
      return "stopped";
    case 't':
      return "traced";
    case 'Z':
    case 'X':
      return "exiting";
    default:
      return "sleeping";
  }
}

uint32_t ReadSlurmJob(uint32_t pid) { return FindSlurmJobInCgroups(ReadProcFile(pid, "cgroup")); }

// Slurm's paths are /slurm/uid_1000/job_4711/... with cgroup v1, and
// /system.slice/slurmstepd.scope/job_4711/... with v2.
uint32_t FindSlurmJobInCgroups(std::string_view cgroups) {
  constexpr std::string_view kJob = "/job_";
  std::istringstream lines{std::string(cgroups)};
  for (std::string line; std::getline(lines, line);) {
    const size_t start = line.find(kJob, line.find("slurm"));
    if (start == std::string::npos) continue;
    uint32_t job = 0;
    const auto parsed =
        std::from_chars(line.data() + start + kJob.size(), line.data() + line.size(), job);
    if (job != 0 && (*parsed.ptr == '/' || *parsed.ptr == '\0')) return job;
  }
  return 0;
}

uint64_t ReadOwnPidNamespace() {
  struct stat facts{};
  return stat("/proc/self/ns/pid", &facts) == 0 ? facts.st_ino : 0;
}

}  // namespace xrcm

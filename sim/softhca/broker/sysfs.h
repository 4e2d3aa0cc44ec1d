// The files that stand in for a device's directory in /sys/class/infiniband: the CPUs near it, and
// its port's rate and error counters, named and sized as on mlx5. The Kernel owns one for each
// device. The broker's thread only.

#ifndef SIM_SOFTHCA_BROKER_SYSFS_H_
#define SIM_SOFTHCA_BROKER_SYSFS_H_

#include <infiniband/verbs.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace softhca {

class SysfsEntry {
 public:
  // `local_cpus` may be empty.
  SysfsEntry(std::filesystem::path directory, std::string local_cpus)
      : directory_(std::move(directory)), local_cpus_(std::move(local_cpus)) {}

  // Writes the files, unless it has. Most devices of a large fabric are never opened, so this waits
  // for the first open.
  void Create();
  // With the device. Its counters start from 0 if it comes back.
  void Remove();

  void CountLinkDown() { Count("counters/link_downed", 1, UINT8_MAX); }
  // A request of a QP with these attributes has ended with that status.
  void CountFailedRequest(ibv_wc_status status, const ibv_qp_attr& attr);

 private:
  void Count(const std::string& file, uint64_t events, uint64_t largest = UINT32_MAX);
  void WriteCounter(const std::string& file, int flags);

  std::filesystem::path directory_;
  std::string local_cpus_;
  std::map<std::string, uint64_t> counts_;  // By the file's path below the port's directory.
  bool created_ = false;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_BROKER_SYSFS_H_

#include "sim/softhca/broker/sysfs.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "sim/softhca/common/wire.h"

namespace softhca {
namespace {

constexpr char kPortDirectory[] = "ports/1";

constexpr const char* kCounterFiles[] = {
    "counters/VL15_dropped",
    "counters/excessive_buffer_overrun_errors",
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/local_link_integrity_errors",
    "counters/port_rcv_constraint_errors",
    "counters/port_rcv_errors",
    "counters/port_rcv_remote_physical_errors",
    "counters/port_rcv_switch_relay_errors",
    "counters/port_xmit_constraint_errors",
    "counters/port_xmit_discards",
    "counters/symbol_error",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/req_cqe_error",
    "hw_counters/req_remote_access_errors",
    "hw_counters/req_remote_invalid_request",
    "hw_counters/rnr_nak_retry_err",
};

// A text never gets shorter, so it is written over the old one, and no reader finds the file empty.
// After a failure the device merely lacks that file.
void WriteLine(const std::filesystem::path& path, const std::string& text, int flags) {
  const Fd file(open(path.c_str(), O_WRONLY | O_CLOEXEC | flags, 0644));
  const std::string line = text + '\n';
  if (file) std::ignore = write(file.get(), line.data(), line.size());
}

}  // namespace

void SysfsEntry::Create() {
  if (std::exchange(created_, true)) return;
  // Every user can read sysfs.
  const mode_t old_mask = umask(022);
  const std::filesystem::path port = directory_ / kPortDirectory;
  for (const auto& folder : {port / "counters", port / "hw_counters", directory_ / "device"}) {
    std::error_code ignored;
    std::filesystem::create_directories(folder, ignored);
  }
  if (!local_cpus_.empty()) WriteLine(directory_ / "device/local_cpulist", local_cpus_, O_CREAT);
  WriteLine(port / "rate", "100 Gb/sec (4X EDR)", O_CREAT);
  for (const char* file : kCounterFiles) WriteCounter(file, O_CREAT | O_TRUNC);
  umask(old_mask);
}

void SysfsEntry::Remove() {
  std::error_code ignored;
  std::filesystem::remove_all(directory_, ignored);
  counts_.clear();
  created_ = false;
}

// An adapter counts each timeout and each RNR NAK, also of requests that succeed in the end. The
// broker hears only of those that fail.
void SysfsEntry::CountFailedRequest(ibv_wc_status status, const ibv_qp_attr& attr) {
  Count("hw_counters/req_cqe_error", 1);
  if (status == IBV_WC_RETRY_EXC_ERR)
    Count("hw_counters/local_ack_timeout_err", attr.retry_cnt + 1);
  if (status == IBV_WC_RNR_RETRY_EXC_ERR)
    Count("hw_counters/rnr_nak_retry_err", attr.rnr_retry + 1);
  if (status == IBV_WC_REM_ACCESS_ERR) Count("hw_counters/req_remote_access_errors", 1);
  if (status == IBV_WC_REM_INV_REQ_ERR) Count("hw_counters/req_remote_invalid_request", 1);
}

void SysfsEntry::Count(const std::string& file, uint64_t events, uint64_t largest) {
  counts_[file] = std::min(counts_[file] + events, largest);
  if (created_) WriteCounter(file, 0);
}

void SysfsEntry::WriteCounter(const std::string& file, int flags) {
  WriteLine(directory_ / kPortDirectory / file, std::to_string(counts_[file]), flags);
}

}  // namespace softhca

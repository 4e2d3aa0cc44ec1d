#include "daemon/system/fault_point.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/escape.h"
#include "daemon/system/log.h"

namespace xrcm::daemon {
namespace {

std::string armed_point;
std::atomic<int> passes_left;

}  // namespace

std::vector<std::string> ListFaultPoints() {
  std::vector<std::string> names = {
      "open.opened",     "open.parked",     "handover",      "create.created",
      "modify.modified", "release.stopped", "release.freed", "close.emptied",
      "close.unparked",  "adopt.opened",    "adopt.parked",  "adopt.unparked",
      "adopt.done",      "rotate.opened",   "rotate.parked", "rotate.unparked"};
  for (const char* row :
       {"domain", "client", "queue", "quarantine", "qp", "connection", "release"}) {
    for (const char* change : {"save-", "erase-"}) {
      for (const char* side : {".before", ".after"})
        names.push_back(absl::StrCat(change, row, side));
    }
  }
  return names;
}

Status ArmFaultPoint(const std::string& setting) {
  const size_t colon = setting.find(':');
  const std::string name = setting.substr(0, colon);
  int passes = 1;
  if (std::ranges::count(ListFaultPoints(), name) == 0 ||
      (colon != std::string::npos && !absl::SimpleAtoi(setting.substr(colon + 1), &passes)) ||
      passes < 1) {
    return Error{EINVAL, "XRCMD_FAULT_POINT is " + Quote(setting) +
                             ", and not NAME or NAME:N; --list-fault-points has the names"};
  }
  armed_point = name;
  passes_left = passes;
  return {};
}

bool FaultPointArmed() { return !armed_point.empty(); }

void FaultPoint(std::string_view name) {
  if (name != armed_point || --passes_left > 0) return;
  Log(Severity::kError, nullptr, "dying at fault point " + armed_point);
  raise(SIGKILL);
}

}  // namespace xrcm::daemon

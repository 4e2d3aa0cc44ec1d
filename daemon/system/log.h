// The daemon's log, on standard error. Any thread.
#ifndef DAEMON_SYSTEM_LOG_H_
#define DAEMON_SYSTEM_LOG_H_

#include <string>

#include "daemon/core/types.h"
#include "xrcm/result.h"

namespace xrcm::daemon {

void SetLogThreshold(Severity least);

// Writes one printable line. Lines of one topic are rate-limited; lines with a null topic always
// appear.
void Log(Severity severity, const char* topic, const std::string& text);

// Says how many lines were left out, for the topics whose flood is over.
void ReportSuppressedLines();

// Logs and exits at once. Nothing on the device is destroyed, so the next daemon can adopt it.
[[noreturn]] void Fatal(const Error& error);

}  // namespace xrcm::daemon

#endif  // DAEMON_SYSTEM_LOG_H_

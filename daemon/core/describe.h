// How the core's values read in messages for people, and the errors that several parts give. Any
// thread.
#ifndef DAEMON_CORE_DESCRIBE_H_
#define DAEMON_CORE_DESCRIBE_H_

#include <string>

#include "absl/strings/str_cat.h"
#include "daemon/core/types.h"
#include "xrcm/result.h"
#include "xrcm/v1/types.pb.h"

namespace xrcm::daemon {

using absl::StrCat;

// Quotes the start of a name. A caller can send a name of megabytes, and an error message has to
// fit in gRPC's metadata.
std::string QuoteStart(const std::string& name);
std::string User(uint32_t uid);
std::string Describe(const DomainKey& key);
std::string Describe(QueueKey key);
std::string Describe(Time span);
std::string Describe(const v1::Port& port);

// EDQUOT, naming the limit by its key in the configuration.
Error OverLimit(const std::string& who, const char* what, const char* key, uint64_t limit,
                const std::string& node);
Error UnknownNode(const std::string& node, const std::string& here);
Error UnknownRail(const std::string& rail, const std::string& here);
Error PortDown(const v1::Port& port, const std::string& node);
Error BatchTooLarge(int items);
Error ClientEnded();

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_DESCRIBE_H_

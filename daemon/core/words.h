// How the core's values read in a sentence, and how they look on the wire.
#ifndef DAEMON_CORE_WORDS_H_
#define DAEMON_CORE_WORDS_H_

#include <string>

#include "absl/strings/str_cat.h"
#include "daemon/core/types.h"
#include "xrcm/result.h"
#include "xrcm/v1/types.pb.h"

namespace xrcm::daemon {

using absl::StrCat;

// The name may be as long as a request, and a message has to fit gRPC's metadata.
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

v1::Error ToWire(const Error& error);
// For the items of one reply, whose sentences share a budget so that it fits gRPC's 4 MiB.
v1::Error ToWireWithin(const Error& error, size_t& bytes_so_far);
v1::DomainKey ToWire(const DomainKey& key);
v1::QueueKey ToWire(QueueKey key);
// For another daemon's error, whose text is cut short and made safe to print.
Error FromWire(const v1::Error& error);
DomainKey FromWire(const v1::DomainKey& key);
QueueKey FromWire(const v1::QueueKey& key);

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_WORDS_H_

#include "client/lib/boundary.h"

#include <cstdio>
#include <string>

#include "client/lib/endpoint/endpoint.h"

namespace xrcm::client {
namespace {

// Not a string: this must work with no memory left, in a forked child, and while the thread exits.
thread_local char last_report[1024];

// Far more than any struct will have, and far less than most uninitialised values.
constexpr size_t kLargestStruct = 4096;

}  // namespace

int Report(int code, const char* message) noexcept {
  std::snprintf(last_report, sizeof last_report, "%s", message);
  return code;
}

const char* LastReport() noexcept { return last_report; }

bool IsInherited(const xrcm_destination* destination) {
  return destination != nullptr &&
         static_cast<const Destination*>(destination)->connection->endpoint().inherited.set();
}

int RefuseCall(const char* function, bool inherited) noexcept {
  std::snprintf(last_report, sizeof last_report, "%s: %s", function,
                inherited ? "the handle belongs to the parent of this forked process, which must "
                            "open a domain of its own"
                          : "an argument is null or out of range");
  return inherited ? ECHILD : EINVAL;
}

int ReportException() noexcept {
  try {
    throw;
  } catch (const EndpointOutOfMemory&) {
    return Report(ENOMEM, "the endpoint ran out of memory: destroy it, and create another");
  } catch (const std::bad_alloc&) {
    return Report(ENOMEM, "libxrcm is out of memory");
  } catch (const std::exception& exception) {
    return Report(EIO, exception.what());
  }
}

Status CheckStructSize(size_t stated) {
  if (stated >= sizeof(size_t) && stated <= kLargestStruct) return {};
  return Error{EINVAL, "a struct's `size` is " + std::to_string(stated) + ": set it to its sizeof"};
}

}  // namespace xrcm::client

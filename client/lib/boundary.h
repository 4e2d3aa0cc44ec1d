// What every C function does at the library's edge: it refuses a handle that a forked child has
// inherited, lets no exception out, and leaves a sentence for xrcm_last_error. Any thread.
#ifndef CLIENT_LIB_BOUNDARY_H_
#define CLIENT_LIB_BOUNDARY_H_

#include <algorithm>
#include <cstring>
#include <exception>
#include <new>
#include <type_traits>

#include "client/lib/host/fork.h"
#include "xrcm/result.h"
#include "xrcm/xrcm.h"

// The public handles. Domain, Queue and Endpoint derive from these.
struct xrcm_domain {
  xrcm::client::ForkFlag inherited;
};
struct xrcm_queue {
  xrcm::client::ForkFlag inherited;
};
struct xrcm_endpoint {
  xrcm::client::ForkFlag inherited;
};

namespace xrcm::client {

// Each keeps the sentence for this thread, and returns the errno.
int Report(int code, const char* message) noexcept;
inline int Report(const Error& error) noexcept { return Report(error.code, error.message.c_str()); }
const char* LastReport() noexcept;

// Whether an argument is a handle that this process got from its parent.
template <typename T>
bool IsInherited(const T* argument) {
  if constexpr (requires { argument->inherited; }) {
    return argument != nullptr && argument->inherited.set();
  }
  return false;
}
bool IsInherited(const xrcm_destination* destination);

// Memory ran out while an endpoint was changing its state, now or in an earlier call.
struct EndpointOutOfMemory : std::exception {};

// The errno for an inherited handle, or else for a null argument of `function`.
int RefuseCall(const char* function, bool inherited) noexcept;
// In a catch block.
int ReportException() noexcept;

// Runs `body`, which gives a Status, unless one of the `required` pointers is null.
template <typename Body, typename... Pointers>
int Enter(const char* function, Body body, const Pointers*... required) noexcept {
  const bool inherited = (IsInherited(required) || ...);
  if (inherited || ((required == nullptr) || ...)) return RefuseCall(function, inherited);
  try {
    const Status status = body();
    return status ? 0 : Report(status.error());
  } catch (const std::exception&) {
    return ReportException();
  }
}

// A caller's struct may be from an earlier release, and shorter, or from a later one.
Status CheckStructSize(size_t stated);

// Fields past the caller's size are 0. Fields past ours must be.
template <typename T>
Result<T> ReadStruct(const T* in) {
  static_assert(std::has_unique_object_representations_v<T>, "padding could never become a field");
  T out{};
  if (in != nullptr) {
    if (Status size = CheckStructSize(in->size); !size) return size.error();
    const char* bytes = reinterpret_cast<const char*>(in);
    const size_t shared = std::min(in->size, sizeof out);
    if (std::any_of(bytes + shared, bytes + in->size, [](char byte) { return byte != 0; })) {
      return Error{E2BIG, "the options set a field that this release of libxrcm does not have"};
    }
    std::memcpy(&out, in, shared);
  }
  out.size = sizeof out;
  return out;
}

template <typename T>
Status WriteStruct(T value, T* out) {
  static_assert(std::has_unique_object_representations_v<T>, "padding could never become a field");
  value.size = out->size;
  if (Status size = CheckStructSize(value.size); !size) return size;
  std::memset(out, 0, value.size);
  std::memcpy(out, &value, std::min(value.size, sizeof value));
  return {};
}

}  // namespace xrcm::client

#endif  // CLIENT_LIB_BOUNDARY_H_

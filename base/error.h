// Builds an Error from the errno of a failed call. Any thread.
#ifndef BASE_ERROR_H_
#define BASE_ERROR_H_

#include <cerrno>
#include <string>
#include <system_error>

#include "xrcm/result.h"

namespace xrcm {

// "what: strerror(code)", then ". advice" if there is any.
inline Error SystemError(int code, const std::string& what, const std::string& advice = "") {
  // Some providers fail without setting errno, and 0 would read as success.
  if (code <= 0) code = EIO;
  return {code, what + ": " + std::generic_category().message(code) +
                    (advice.empty() ? "" : ". " + advice)};
}

// The errno behind a verb's non-zero result. Most verbs return it; a few return -1 and set errno.
inline int ErrnoOf(int result) { return result > 0 ? result : errno; }

}  // namespace xrcm

#endif  // BASE_ERROR_H_

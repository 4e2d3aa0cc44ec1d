// How every C++ call of xrcm reports failure: an errno and a sentence that names the cause.
#ifndef XRCM_RESULT_H_
#define XRCM_RESULT_H_

#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>

namespace xrcm {

struct Error {
  int code = 0;  // A positive errno.
  std::string message;

  friend bool operator==(const Error&, const Error&) = default;
};

// Thrown only when the caller takes the value of a failed Result.
class BadResult : public std::runtime_error {
 public:
  explicit BadResult(const Error& error) : std::runtime_error(error.message), code_(error.code) {}
  int code() const { return code_; }

 private:
  int code_;
};

// A value, or the Error that prevented it.
template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : state_(std::move(value)) {}      // NOLINT(google-explicit-constructor)
  Result(Error error) : state_(std::move(error)) {}  // NOLINT(google-explicit-constructor)

  bool ok() const { return state_.index() == 0; }
  explicit operator bool() const { return ok(); }
  // 0, or the errno.
  int code() const { return ok() ? 0 : error().code; }
  const Error& error() const { return std::get<1>(state_); }

  T& value() & {
    if (!ok()) throw BadResult(error());
    return std::get<0>(state_);
  }
  const T& value() const& {
    if (!ok()) throw BadResult(error());
    return std::get<0>(state_);
  }
  T value() && { return std::move(value()); }
  T& operator*() & { return value(); }
  const T& operator*() const& { return value(); }
  T operator*() && { return std::move(value()); }
  T* operator->() { return &value(); }
  const T* operator->() const { return &value(); }

 private:
  std::variant<T, Error> state_;
};

template <>
class [[nodiscard]] Result<void> {
 public:
  Result() = default;
  Result(Error error) : error_(std::move(error)) {}  // NOLINT(google-explicit-constructor)

  bool ok() const { return !error_.has_value(); }
  explicit operator bool() const { return ok(); }
  int code() const { return ok() ? 0 : error_->code; }
  const Error& error() const { return error_.value(); }
  void value() const {
    if (!ok()) throw BadResult(*error_);
  }

 private:
  std::optional<Error> error_;
};

// Success (`return {};`) or an Error.
using Status = Result<void>;

}  // namespace xrcm

#endif  // XRCM_RESULT_H_

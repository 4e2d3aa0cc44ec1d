// The 24-bit numbers of the transport, as types that cannot be mixed up. No verbs calls.
#ifndef VERBS_CORE_NUMBERS_H_
#define VERBS_CORE_NUMBERS_H_

#include <cstdint>
#include <string>

namespace xrcm::verbs {

// Enumerations, so that they compare, hash and copy as integers do: Qpn{7}, Value(qpn).
enum class Qpn : uint32_t {};
enum class Srqn : uint32_t {};
enum class Psn : uint32_t {};

inline constexpr uint32_t kMaxNumber = 0xffffff;

constexpr uint32_t Value(Qpn number) { return static_cast<uint32_t>(number); }
constexpr uint32_t Value(Srqn number) { return static_cast<uint32_t>(number); }
constexpr uint32_t Value(Psn number) { return static_cast<uint32_t>(number); }

// Decimal, as `rdma resource show` prints them.
inline std::string ToString(Qpn number) { return std::to_string(Value(number)); }
inline std::string ToString(Srqn number) { return std::to_string(Value(number)); }

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_NUMBERS_H_

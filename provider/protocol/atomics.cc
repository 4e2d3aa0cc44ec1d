#include "provider/protocol/atomics.h"

#include <atomic>
#include <bit>
#include <complex>
#include <cstring>
#include <mutex>
#include <tuple>
#include <type_traits>

#include "provider/common/process.h"

namespace xrcm::ofi {
namespace {

template <typename T>
constexpr bool kIsOrdered = requires(T value) { value < value; };
template <typename T>
constexpr bool kHasBits = requires(T value) { value | value; };

// Calls `visit` with a value of the datatype. Gives 0 for an unknown one.
template <typename Visit>
size_t VisitDatatype(uint32_t datatype, const Visit& visit) {
  // clang-format off
  switch (datatype) {
    case FI_INT8: return visit(int8_t{});
    case FI_UINT8: return visit(uint8_t{});
    case FI_INT16: return visit(int16_t{});
    case FI_UINT16: return visit(uint16_t{});
    case FI_INT32: return visit(int32_t{});
    case FI_UINT32: return visit(uint32_t{});
    case FI_INT64: return visit(int64_t{});
    case FI_UINT64: return visit(uint64_t{});
    case FI_INT128: return visit(__int128_t{});
    case FI_UINT128: return visit(__uint128_t{});
    case FI_FLOAT: return visit(0.0F);
    case FI_DOUBLE: return visit(0.0);
    case FI_LONG_DOUBLE: return visit(0.0L);
    case FI_FLOAT_COMPLEX: return visit(std::complex<float>());
    case FI_DOUBLE_COMPLEX: return visit(std::complex<double>());
    case FI_LONG_DOUBLE_COMPLEX: return visit(std::complex<long double>());
    default: return 0;
  }
  // clang-format on
}

// Integers wrap, as in a network adapter. C++ promises that only for unsigned ones.
template <typename T>
using Wrapping = std::conditional_t<kHasBits<T>, __uint128_t, T>;

template <typename T>
T NewValue(uint32_t op, T old, T operand, T compare) {
  const auto is_true = [](T value) { return value != T(); };
  // clang-format off
  switch (op) {
    case FI_SUM: return static_cast<T>(Wrapping<T>(old) + Wrapping<T>(operand));
    case FI_PROD: return static_cast<T>(Wrapping<T>(old) * Wrapping<T>(operand));
    case FI_LOR: return T(is_true(old) || is_true(operand));
    case FI_LAND: return T(is_true(old) && is_true(operand));
    case FI_LXOR: return T(is_true(old) != is_true(operand));
    case FI_ATOMIC_WRITE: return operand;
    case FI_CSWAP: return compare == old ? operand : old;
    case FI_CSWAP_NE: return compare != old ? operand : old;
    default: break;
  }
  if constexpr (kIsOrdered<T>) {
    switch (op) {
      case FI_MIN: return operand < old ? operand : old;
      case FI_MAX: return operand > old ? operand : old;
      case FI_CSWAP_LE: return compare <= old ? operand : old;
      case FI_CSWAP_LT: return compare < old ? operand : old;
      case FI_CSWAP_GE: return compare >= old ? operand : old;
      case FI_CSWAP_GT: return compare > old ? operand : old;
      default: break;
    }
  }
  if constexpr (kHasBits<T>) {
    switch (op) {
      case FI_BOR: return old | operand;
      case FI_BAND: return old & operand;
      case FI_BXOR: return old ^ operand;
      case FI_MSWAP: return (operand & compare) | (old & ~compare);
      default: break;
    }
  }
  // clang-format on
  return old;
}

template <typename T>
T LoadElement(const char* bytes, size_t offset) {
  T value{};
  if (bytes != nullptr) std::memcpy(&value, bytes + offset, sizeof(value));
  return value;
}

template <size_t kSize>
using UnsignedOfSize = std::tuple_element_t<std::countr_zero(kSize),
                                            std::tuple<uint8_t, uint16_t, uint32_t, uint64_t>>;

// Gives the old value. An element that keeps its value is not written, since a region that peers
// may only read can be read-only memory.
template <typename T>
T UpdateWithoutLock(uint32_t op, char* target, T operand, T compare) {
  using Bits = UnsignedOfSize<sizeof(T)>;
  const std::atomic_ref element(*reinterpret_cast<Bits*>(target));
  for (Bits old = element.load();;) {
    const auto next = std::bit_cast<Bits>(NewValue(op, std::bit_cast<T>(old), operand, compare));
    if (next == old || element.compare_exchange_weak(old, next)) return std::bit_cast<T>(old);
  }
}

struct WideElementLock : std::mutex {};

template <typename T>
T UpdateElement(uint32_t op, char* target, T operand, T compare) {
  if constexpr (sizeof(T) <= sizeof(uint64_t)) {
    if (reinterpret_cast<uintptr_t>(target) % sizeof(T) == 0) {
      return UpdateWithoutLock(op, target, operand, compare);
    }
  }
  const std::lock_guard<std::mutex> lock(InstanceForProcess<WideElementLock>());
  const T old = LoadElement<T>(target, 0);
  const T next = NewValue(op, old, operand, compare);
  if (op != FI_ATOMIC_READ) std::memcpy(target, &next, sizeof(next));
  return old;
}

}  // namespace

size_t Atomic::ElementSize() const {
  const bool needs_bits = op == FI_BOR || op == FI_BAND || op == FI_BXOR || op == FI_MSWAP;
  const bool needs_order = op == FI_MIN || op == FI_MAX || (op >= FI_CSWAP_LE && op <= FI_CSWAP_GT);
  return VisitDatatype(datatype, [&]<typename T>(T) -> size_t {
    const bool fits = (kHasBits<T> || !needs_bits) && (kIsOrdered<T> || !needs_order);
    return fits && op <= FI_MSWAP ? sizeof(T) : 0;
  });
}

void ApplyAtomic(Atomic atomic, char* target, size_t size, const char* operands,
                 const char* compares, char* old_values) {
  VisitDatatype(atomic.datatype, [&]<typename T>(T) {
    for (size_t offset = 0; offset < size; offset += sizeof(T)) {
      const T old = UpdateElement(atomic.op, target + offset, LoadElement<T>(operands, offset),
                                  LoadElement<T>(compares, offset));
      if (old_values != nullptr) std::memcpy(old_values + offset, &old, sizeof(old));
    }
    return size;
  });
}

}  // namespace xrcm::ofi

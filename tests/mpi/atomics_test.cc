// fi_atomic(3).
#include <atomic>
#include <complex>
#include <cstring>
#include <thread>

#include "tests/mpi/rma_pair.h"

namespace ofi_test {
namespace {

// Three elements of 6 meet the operands 3, 0 and 9, and the compares 6, 5 and 7.
constexpr int kOld = 6;
constexpr int kOperands[] = {3, 0, 9};
constexpr int kCompares[] = {6, 5, 7};
enum Needs { kNothing, kOrder, kBits };
constexpr struct {
  fi_op op;
  Needs needs;
  int expected[3];
} kOperations[] = {{FI_MIN, kOrder, {3, 0, 6}},           {FI_MAX, kOrder, {6, 6, 9}},
                   {FI_SUM, kNothing, {9, 6, 15}},        {FI_PROD, kNothing, {18, 0, 54}},
                   {FI_LOR, kNothing, {1, 1, 1}},         {FI_LAND, kNothing, {1, 0, 1}},
                   {FI_BOR, kBits, {7, 6, 15}},           {FI_BAND, kBits, {2, 0, 0}},
                   {FI_LXOR, kNothing, {0, 1, 0}},        {FI_BXOR, kBits, {5, 6, 15}},
                   {FI_ATOMIC_READ, kNothing, {6, 6, 6}}, {FI_ATOMIC_WRITE, kNothing, {3, 0, 9}},
                   {FI_CSWAP, kNothing, {3, 6, 6}},       {FI_CSWAP_NE, kNothing, {6, 0, 9}},
                   {FI_CSWAP_LE, kOrder, {3, 0, 6}},      {FI_CSWAP_LT, kOrder, {6, 0, 6}},
                   {FI_CSWAP_GE, kOrder, {3, 6, 9}},      {FI_CSWAP_GT, kOrder, {6, 6, 9}},
                   {FI_MSWAP, kBits, {2, 2, 1}}};

struct Datatype {
  template <typename T>
  static Datatype Of(fi_datatype id, Needs offers) {
    return {id, offers, sizeof(T),
            [](char* at, int number) {
              const T value(number);
              std::memcpy(at, &value, sizeof(value));
            },
            [](const char* at, int number) {
              T value;
              std::memcpy(&value, at, sizeof(value));
              return value == T(number);
            }};
  }

  fi_datatype id;
  Needs offers;
  size_t size;
  void (*store)(char*, int);
  bool (*holds)(const char*, int);
};

const Datatype kDatatypes[] = {
    Datatype::Of<int8_t>(FI_INT8, kBits),
    Datatype::Of<uint8_t>(FI_UINT8, kBits),
    Datatype::Of<int16_t>(FI_INT16, kBits),
    Datatype::Of<uint16_t>(FI_UINT16, kBits),
    Datatype::Of<int32_t>(FI_INT32, kBits),
    Datatype::Of<uint32_t>(FI_UINT32, kBits),
    Datatype::Of<int64_t>(FI_INT64, kBits),
    Datatype::Of<uint64_t>(FI_UINT64, kBits),
    Datatype::Of<__int128_t>(FI_INT128, kBits),
    Datatype::Of<__uint128_t>(FI_UINT128, kBits),
    Datatype::Of<float>(FI_FLOAT, kOrder),
    Datatype::Of<double>(FI_DOUBLE, kOrder),
    Datatype::Of<long double>(FI_LONG_DOUBLE, kOrder),
    Datatype::Of<std::complex<float>>(FI_FLOAT_COMPLEX, kNothing),
    Datatype::Of<std::complex<double>>(FI_DOUBLE_COMPLEX, kNothing),
    Datatype::Of<std::complex<long double>>(FI_LONG_DOUBLE_COMPLEX, kNothing)};

class Atomics : public RmaPair {
 protected:
  template <typename T>
  T& At(size_t offset) {
    return *reinterpret_cast<T*>(window.data() + offset);
  }
};
INSTANTIATE_TEST_SUITE_P(OneSided, Atomics, testing::Values(kDirectModes, 0));

TEST_P(Atomics, EveryOperationWorksOnEveryDatatypeThatItMakesSenseFor) {
  fid_ep* const ep = sender->ep;
  for (const Datatype& type : kDatatypes) {
    for (const auto& [op, needs, expected] : kOperations) {
      SCOPED_TRACE(testing::Message() << "datatype " << type.id << ", operation " << op);
      const bool compares = op >= FI_CSWAP, valid = needs <= type.offers;
      size_t most = 0;
      EXPECT_EQ(fi_atomicvalid(ep, type.id, op, &most) == 0,
                valid && !compares && op != FI_ATOMIC_READ);
      EXPECT_EQ(fi_fetch_atomicvalid(ep, type.id, op, &most) == 0, valid && !compares);
      EXPECT_EQ(fi_compare_atomicvalid(ep, type.id, op, &most) == 0, valid && compares);
      // Aligned, and not.
      for (const size_t offset : {0, 1}) {
        char operands[96], compare[96], result[96];
        for (size_t i = 0; i < 3; ++i) {
          type.store(&window[offset + i * type.size], kOld);
          type.store(operands + i * type.size, kOperands[i]);
          type.store(compare + i * type.size, kCompares[i]);
        }
        const uint64_t address = base + offset;
        const ssize_t posted =
            compares
                ? fi_compare_atomic(ep, operands, 3, nullptr, compare, nullptr, result, nullptr,
                                    to_receiver, address, key, type.id, op, result)
                : fi_fetch_atomic(ep, op == FI_ATOMIC_READ ? nullptr : operands, 3, nullptr, result,
                                  nullptr, to_receiver, address, key, type.id, op, result);
        ASSERT_EQ(posted, valid ? 0 : -FI_EOPNOTSUPP);
        if (!valid) continue;
        EXPECT_EQ(Success(sender, result).flags, FI_ATOMIC | FI_READ);
        for (size_t i = 0; i < 3; ++i) {
          EXPECT_TRUE(type.holds(result + i * type.size, kOld));
          EXPECT_TRUE(type.holds(&window[offset + i * type.size], expected[i])) << i;
        }
      }
    }
  }
}

TEST_P(Atomics, KnowSignsAndWrap) {
  At<int8_t>(0) = At<int8_t>(1) = 1;
  At<int32_t>(4) = INT32_MAX;
  const int8_t all_ones = -1;
  const int32_t one = 1;
  ASSERT_EQ(fi_inject_atomic(sender->ep, &all_ones, 1, to_receiver, base, key, FI_INT8, FI_MIN), 0);
  ASSERT_EQ(
      fi_inject_atomic(sender->ep, &all_ones, 1, to_receiver, base + 1, key, FI_UINT8, FI_MIN), 0);
  ASSERT_EQ(fi_inject_atomic(sender->ep, &one, 1, to_receiver, base + 4, key, FI_INT32, FI_SUM), 0);
  AwaitCount(sender->sent, 3);
  EXPECT_EQ(At<int8_t>(0), -1);
  EXPECT_EQ(At<int8_t>(1), 1);
  EXPECT_EQ(At<int32_t>(4), INT32_MIN);
  EXPECT_FALSE(sender->Poll());
}

TEST_P(Atomics, EveryCallFormWorksAndKeepsItsOrder) {
  fid_ep* const ep = sender->ep;
  std::memset(window.data(), 0, 12);
  int32_t operands[] = {1, 2, 3}, compares[] = {0, 10, 15}, results[4][3] = {};
  const fi_ioc in[] = {{operands, 1}, {operands + 1, 2}};
  const fi_ioc against[] = {{compares, 2}, {compares + 2, 1}};
  fi_ioc out[4][2];
  for (int i = 0; i < 4; ++i) out[i][0] = {results[i], 2}, out[i][1] = {results[i] + 2, 1};
  const fi_rma_ioc remote = {base, 3, key};
  fi_msg_atomic message = {in, nullptr, 2, to_receiver, &remote, 1, FI_INT32, FI_SUM, ep, 42};

  ASSERT_EQ(fi_atomic(ep, operands, 3, nullptr, to_receiver, base, key, FI_INT32, FI_SUM, ep), 0);
  ASSERT_EQ(fi_atomicv(ep, in, nullptr, 2, to_receiver, base, key, FI_INT32, FI_SUM, ep), 0);
  ASSERT_EQ(fi_atomicmsg(ep, &message, FI_REMOTE_CQ_DATA), 0);
  ASSERT_EQ(fi_fetch_atomicv(ep, in, nullptr, 2, out[0], nullptr, 2, to_receiver, base, key,
                             FI_INT32, FI_SUM, ep),
            0);
  ASSERT_EQ(fi_fetch_atomicmsg(ep, &message, out[1], nullptr, 2, FI_FENCE), 0);
  ASSERT_EQ(fi_compare_atomicv(ep, in, nullptr, 2, against, nullptr, 2, out[2], nullptr, 2,
                               to_receiver, base, key, FI_INT32, FI_CSWAP, ep),
            0);
  message.op = FI_CSWAP_NE;
  ASSERT_EQ(fi_compare_atomicmsg(ep, &message, against, nullptr, 2, out[3], nullptr, 2, FI_INJECT),
            0);
  for (int i = 0; i < 7; ++i) Success(sender, ep);

  const int32_t expected[4][3] = {{3, 6, 9}, {4, 8, 12}, {5, 10, 15}, {5, 2, 3}};
  EXPECT_EQ(std::memcmp(results, expected, sizeof(expected)), 0);
  EXPECT_EQ(std::memcmp(window.data(), operands, sizeof(operands)), 0);
  EXPECT_EQ(std::pair(fi_cntr_read(sender->sent), fi_cntr_read(sender->received)),
            std::pair(3UL, 4UL));
  const Outcome notice = Success(receiver, nullptr);
  EXPECT_EQ(notice.flags, FI_ATOMIC | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
  EXPECT_EQ(notice.data, 42U);
}

TEST_P(Atomics, TakeAsManyElementsAsTheySay) {
  fi_atomic_attr attr = {};
  ASSERT_EQ(fi_query_atomic(sender->domain, FI_UINT16, FI_CSWAP, &attr, FI_COMPARE_ATOMIC), 0);
  EXPECT_EQ(std::pair(attr.count, attr.size), std::pair(4096UL, 2UL));
  EXPECT_EQ(fi_query_atomic(sender->domain, FI_UINT16, FI_CSWAP, &attr, 0), -FI_EOPNOTSUPP);
  EXPECT_EQ(fi_query_atomic(sender->domain, FI_VOID, FI_SUM, &attr, 0), -FI_EOPNOTSUPP);
  const std::string operands = Pattern(8194), compares(8194, '.');
  std::string result(8194, '\0');
  const auto swap = [&](size_t count) {
    return fi_compare_atomic(sender->ep, operands.data(), count, nullptr, compares.data(), nullptr,
                             result.data(), nullptr, to_receiver, base, key, FI_UINT16, FI_CSWAP,
                             &result);
  };
  EXPECT_EQ(swap(4097), -FI_EMSGSIZE);
  ASSERT_EQ(swap(4096), 0);
  Success(sender, &result);
  EXPECT_TRUE(window.starts_with(operands.substr(0, 8192) + ".."));
  EXPECT_TRUE(result == std::string(8192, '.') + std::string(2, '\0'));
}

TEST_P(Atomics, AFetchNeedsBothRights) {
  std::string bytes(8, '\0');
  uint64_t value = 1;
  for (const uint64_t right : {FI_REMOTE_READ, FI_REMOTE_WRITE}) {
    const Mr limited = Register(bytes, right, 2);
    ASSERT_EQ(fi_fetch_atomic(sender->ep, &value, 1, nullptr, &value, nullptr, to_receiver,
                              BaseOf(bytes), fi_mr_key(limited.get()), FI_UINT64, FI_SUM, &value),
              0);
    Failure(sender, &value, FI_EACCES);
  }
  EXPECT_EQ(bytes, std::string(8, '\0'));
}

TEST_P(Atomics, AreAtomicAgainstTheTargetsOwnThreads) {
  // Many elements to a call, so that the two threads really meet.
  constexpr size_t kElements = 2048, kCalls = 300;
  std::ranges::fill(window, '\0');
  const std::vector<uint64_t> ones(kElements, 1);
  uint64_t rounds = 0;
  {
    const std::jthread neighbour([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++rounds) {
        for (size_t i = 0; i < kElements; ++i) ++std::atomic_ref(At<uint64_t>(i * 8));
      }
    });
    for (size_t call = 0; call < kCalls; ++call) {
      ASSERT_EQ(fi_atomic(sender->ep, ones.data(), kElements, nullptr, to_receiver, base, key,
                          FI_UINT64, FI_SUM, nullptr),
                0);
    }
    AwaitCount(sender->sent, kCalls);
  }
  for (size_t i = 0; i < kElements; ++i) ASSERT_EQ(At<uint64_t>(i * 8), rounds + kCalls) << i;
}

}  // namespace
}  // namespace ofi_test

// An intrusive hash table that keeps items of equal keys in the order of their insertion. It owns
// no item, and allocates only its buckets. One thread at a time.

#ifndef PROVIDER_COMMON_HASH_INDEX_H_
#define PROVIDER_COMMON_HASH_INDEX_H_

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>
#include <vector>

#include "provider/common/list.h"

namespace xrcm::ofi {

// Every bit of the input affects every bit of the result.
inline uint64_t MixBits(uint64_t bits) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 32) * kGoldenRatio;
  bits = (bits ^ bits >> 32) * kGoldenRatio;
  return bits ^ bits >> 32;
}

// `Keying` has `Link<T>& LinkOf(T&) const` and `uint64_t HashOf(const T&) const`.
template <typename T, typename Keying>
class HashIndex {
 public:
  explicit HashIndex(Keying keying = {}) : keying_(std::move(keying)) {}

  const Keying& keying() const { return keying_; }
  // Only Start can fail, and Insert and Remove do nothing before it.
  bool started() const { return !buckets_.empty(); }
  void Start(size_t items) {
    Resize(std::bit_ceil(std::max(kBucketsPerItem * items, kFewestBuckets)));
  }
  void Stop() {
    buckets_ = std::vector<T*>();
    size_ = 0;
  }

  void Insert(T* item) {
    if (!started()) return;
    if (kBucketsPerItem * ++size_ > buckets_.size()) Grow();
    Append(item);
  }

  void Remove(T* item) {
    if (!started()) return;
    --size_;
    T*& first = BucketOf(keying_.HashOf(*item));
    const auto [previous, next] = keying_.LinkOf(*item);
    keying_.LinkOf(next != nullptr ? *next : *first).previous = previous;
    (item == first ? first : keying_.LinkOf(*previous).next) = next;
  }

  // The earliest item that satisfies `wanted`, all of which must have this hash. Null if none does.
  template <typename Predicate>
  T* Find(uint64_t hash, const Predicate& wanted) {
    T* item = BucketOf(hash);
    while (item != nullptr && !wanted(*item)) item = keying_.LinkOf(*item).next;
    return item;
  }

 private:
  static constexpr size_t kFewestBuckets = 64;
  // Each other item in a chain is a cache miss.
  static constexpr size_t kBucketsPerItem = 2;

  T*& BucketOf(uint64_t hash) { return buckets_[hash & (buckets_.size() - 1)]; }

  // A bucket points to its first item, whose `previous` is the last.
  void Append(T* item) {
    T*& first = BucketOf(keying_.HashOf(*item));
    if (first == nullptr) {
      keying_.LinkOf(*item) = {item, nullptr};
      first = item;
      return;
    }
    T* const last = std::exchange(keying_.LinkOf(*first).previous, item);
    keying_.LinkOf(*item) = {last, nullptr};
    keying_.LinkOf(*last).next = item;
  }

  [[gnu::noinline]] void Grow() try { Resize(4 * buckets_.size()); } catch (const std::bad_alloc&) {
    // It still works, with longer chains.
  }

  void Resize(size_t count) {
    const std::vector<T*> old = std::exchange(buckets_, std::vector<T*>(count));
    for (T* item : old) {
      while (item != nullptr) Append(std::exchange(item, keying_.LinkOf(*item).next));
    }
  }

  std::vector<T*> buckets_;
  size_t size_ = 0;
  Keying keying_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_HASH_INDEX_H_

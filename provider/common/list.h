// Containers that do not allocate once they are warm. One thread at a time.

#ifndef PROVIDER_COMMON_LIST_H_
#define PROVIDER_COMMON_LIST_H_

#include <cstddef>
#include <deque>
#include <utility>

namespace xrcm::ofi {

template <typename T>
struct Link {
  T* previous = nullptr;
  T* next = nullptr;
};

// Links items that it does not own, through their member kLink.
template <typename T, Link<T> T::* kLink>
class List {
 public:
  bool empty() const { return first_ == nullptr; }
  T* front() const { return first_; }

  // At the end if `position` is null.
  void InsertBefore(T* position, T* item) {
    T*& previous = position != nullptr ? (position->*kLink).previous : last_;
    item->*kLink = {previous, position};
    (previous != nullptr ? (previous->*kLink).next : first_) = item;
    previous = item;
  }
  void PushBack(T* item) { InsertBefore(nullptr, item); }

  void Remove(T* item) {
    const auto [previous, next] = item->*kLink;
    (previous != nullptr ? (previous->*kLink).next : first_) = next;
    (next != nullptr ? (next->*kLink).previous : last_) = previous;
  }
  // Null if the list is empty.
  T* PopFront() {
    T* const item = first_;
    if (item != nullptr) Remove(item);
    return item;
  }

  // The first item that satisfies `wanted`, or null.
  template <typename Predicate>
  T* Find(const Predicate& wanted) const {
    T* item = first_;
    while (item != nullptr && !wanted(*item)) item = (item->*kLink).next;
    return item;
  }

 private:
  T* first_ = nullptr;
  T* last_ = nullptr;
};

// The base of an item of a Pool<T>.
template <typename T>
struct Pooled {
  T* next_idle = nullptr;
};

// Owns items and lends them out. It does not reset them: an item that is taken again has the values
// with which it was given back.
template <typename T>
class Pool {
 public:
  T* Take() {
    if (idle_ == nullptr) [[unlikely]]
      return Grow();
    ++lent_;
    return std::exchange(idle_, idle_->next_idle);
  }
  void Give(T* item) {
    item->next_idle = std::exchange(idle_, item);
    --lent_;
  }
  // Frees the items that a burst has left, unless one is lent out.
  void ReleaseIfIdle() {
    constexpr size_t kWorthKeeping = 2048;
    if (owned_ <= kWorthKeeping || lent_ != 0) return;
    items_.clear();
    idle_ = nullptr;
    owned_ = 0;
  }

 private:
  T* Grow() {
    T* const item = &items_.emplace_back();
    ++owned_;
    ++lent_;
    return item;
  }

  std::deque<T> items_;
  T* idle_ = nullptr;
  size_t owned_ = 0;
  size_t lent_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_LIST_H_

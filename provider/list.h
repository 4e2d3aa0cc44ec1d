// Containers that do not allocate once they are warm. One thread at a time.

#ifndef PROVIDER_LIST_H_
#define PROVIDER_LIST_H_

#include <deque>
#include <vector>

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

// Owns items and lends them out. One that is taken again is as it was given back.
template <typename T>
class Pool {
 public:
  T* Take() {
    if (idle_.empty()) return &items_.emplace_back();
    T* item = idle_.back();
    idle_.pop_back();
    return item;
  }
  void Give(T* item) { idle_.push_back(item); }

 private:
  std::deque<T> items_;
  std::vector<T*> idle_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_LIST_H_

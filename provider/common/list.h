// An intrusive list, and a pool that allocates only to grow past its largest size so far. One
// thread at a time.

#ifndef PROVIDER_COMMON_LIST_H_
#define PROVIDER_COMMON_LIST_H_

#include <cstddef>
#include <memory>
#include <utility>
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
  T* back() const { return last_; }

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

  // As Find, but it gives up after `limit` items. It then sets `gave_up`, and gives null.
  template <typename Predicate>
  T* FindAmongFirst(size_t limit, const Predicate& wanted, bool& gave_up) const {
    for (T* item = first_; item != nullptr; item = (item->*kLink).next) {
      if (wanted(*item)) return item;
      if (--limit == 0) {
        gave_up = true;
        break;
      }
    }
    return nullptr;
  }

 private:
  T* first_ = nullptr;
  T* last_ = nullptr;
};

// The base of an item of a Pool<T>.
template <typename T>
struct Pooled {
  T* next_idle = nullptr;
  bool to_be_freed = false;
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
  // Calls `visit` with every item that is lent out, and perhaps with idle ones. Gives their number.
  template <typename Visit>
  size_t VisitItems(const Visit& visit) {
    if (lent_ == 0) return 0;
    for (const std::unique_ptr<T>& item : items_) visit(*item);
    return items_.size();
  }
  // Frees the idle items if a burst has left very many, and says whether it did. An endpoint asks
  // each of its pools after each message, so a small pool answers with one test.
  bool ReleaseIdleItems() { return is_large_ && ReleaseIfMostlyIdle(); }

 private:
  static constexpr size_t kWorthKeeping = 2048;

  [[gnu::cold, gnu::noinline]] bool ReleaseIfMostlyIdle() {
    if (items_.size() <= kWorthKeeping + 4 * lent_) return false;
    for (; idle_ != nullptr; idle_ = idle_->next_idle) idle_->to_be_freed = true;
    std::erase_if(items_, [](const std::unique_ptr<T>& item) { return item->to_be_freed; });
    items_.shrink_to_fit();
    is_large_ = items_.size() > kWorthKeeping;
    return true;
  }

  T* Grow() {
    items_.push_back(std::make_unique<T>());
    is_large_ = items_.size() > kWorthKeeping;
    ++lent_;
    return items_.back().get();
  }

  std::vector<std::unique_ptr<T>> items_;
  T* idle_ = nullptr;
  size_t lent_ = 0;
  bool is_large_ = false;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_LIST_H_

// What all of the provider's libfabric objects share. Each is a class that derives from its
// `fid_*` struct, and each entry point returns 0, a count, or a negative FI_* errno.

#ifndef PROVIDER_API_OBJECT_H_
#define PROVIDER_API_OBJECT_H_

#include <rdma/fabric.h>

#include <atomic>
#include <new>

namespace xrcm::ofi {

// Stands for any operation that the provider lacks; libfabric calls without checking for null.
template <typename Result, typename... Arguments>
Result NotOffered(Arguments...) {
  return -FI_ENOSYS;
}

// T names its base as `T::Fid`.
template <typename T>
T* ObjectOf(fid* handle) {
  return static_cast<T*>(reinterpret_cast<typename T::Fid*>(handle));
}

// Turns running out of memory into an error, since an exception must not reach the C caller.
template <typename Body>
auto Guarded(const Body& body) -> decltype(body()) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return -FI_ENOMEM;
  }
}

// Counts the objects that depend on this one.
class Parent {
 public:
  Parent() = default;
  Parent(const Parent&) = delete;
  Parent& operator=(const Parent&) = delete;

  bool in_use() const { return users_ != 0; }

 private:
  template <typename T>
  friend class Use;

  std::atomic<int> users_ = 0;
};

// A pointer that keeps a Parent from being closed.
template <typename T>
class Use {
 public:
  Use() = default;
  explicit Use(T* parent) { Set(parent); }
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;
  ~Use() {
    if (parent_ != nullptr) --parent_->users_;
  }

  // At most once.
  void Set(T* parent) {
    parent_ = parent;
    ++parent_->users_;
  }

  T* get() const { return parent_; }
  T* operator->() const { return parent_; }
  T& operator*() const { return *parent_; }
  explicit operator bool() const { return parent_ != nullptr; }

 private:
  T* parent_ = nullptr;
};

// The operations of an object that cannot be closed while it is in use. fi_bind and fi_control go
// to its `Bind` and `Control`, if it has them.
template <typename T>
inline fi_ops closing_ops = {
    .size = sizeof(fi_ops),
    .close =
        [](fid* handle) {
          if (ObjectOf<T>(handle)->in_use()) return -FI_EBUSY;
          delete ObjectOf<T>(handle);
          return 0;
        },
    .bind =
        [](fid* handle, [[maybe_unused]] fid* other, [[maybe_unused]] uint64_t flags) {
          [[maybe_unused]] T* const self = ObjectOf<T>(handle);
          if constexpr (requires { self->Bind(other, flags); }) return self->Bind(other, flags);
          return -FI_ENOSYS;
        },
    .control =
        [](fid* handle, [[maybe_unused]] int command, [[maybe_unused]] void* argument) {
          [[maybe_unused]] T* const self = ObjectOf<T>(handle);
          if constexpr (requires { self->Control(command, argument); }) {
            return self->Control(command, argument);
          }
          return -FI_ENOSYS;
        },
    .ops_open = NotOffered,
};

// Whether a handle is one of this provider's T, which has closing_ops.
template <typename T>
bool Is(const fid& handle) {
  return handle.ops == &closing_ops<T>;
}

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_OBJECT_H_

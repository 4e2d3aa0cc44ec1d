// The ownership that all verbs objects share. A handle is moved, never copied, and must go before
// the objects that it was made from. Its const calls are safe from any thread.
#ifndef VERBS_CORE_HANDLE_H_
#define VERBS_CORE_HANDLE_H_

#include <infiniband/verbs.h>

#include <string>
#include <utility>

#include "base/error.h"
#include "xrcm/result.h"

namespace xrcm::verbs {

// Each returns the verb's result, and leaves the object as it was when that is not 0.
inline int DestroyObject(ibv_context* object) { return ibv_close_device(object); }
inline int DestroyObject(ibv_pd* object) { return ibv_dealloc_pd(object); }
inline int DestroyObject(ibv_mr* object) { return ibv_dereg_mr(object); }
inline int DestroyObject(ibv_comp_channel* object) { return ibv_destroy_comp_channel(object); }
inline int DestroyObject(ibv_cq* object) { return ibv_destroy_cq(object); }
inline int DestroyObject(ibv_xrcd* object) { return ibv_close_xrcd(object); }
inline int DestroyObject(ibv_srq* object) { return ibv_destroy_srq(object); }
inline int DestroyObject(ibv_qp* object) { return ibv_destroy_qp(object); }

// For messages, such as "receive QP 72 on mlx5_0".
std::string Describe(ibv_context* object);
std::string Describe(ibv_pd* object);
std::string Describe(ibv_mr* object);
std::string Describe(ibv_comp_channel* object);
std::string Describe(ibv_cq* object);
std::string Describe(ibv_xrcd* object);
std::string Describe(ibv_srq* object);
std::string Describe(ibv_qp* object);

// Whether the kernel has taken the device from under this context, as when its driver is unloaded.
// All objects of the context are gone then, for good: a device that returns needs a new context.
bool DeviceRemoved(ibv_context* context);
template <typename T>
bool DeviceRemovedUnder(T* object) {
  return DeviceRemoved(object->context);
}
// ibv_close_device frees the context whatever it returns.
inline bool DeviceRemovedUnder(ibv_context*) { return false; }

template <typename T>
class Handle {
 public:
  Handle() = default;
  Handle(Handle&& other) noexcept
      : object_(std::exchange(other.object_, nullptr)), owned_(other.owned_) {}
  Handle& operator=(Handle&& other) noexcept {
    Handle taken(std::move(other));
    std::swap(object_, taken.object_);
    std::swap(owned_, taken.owned_);
    return *this;
  }
  // An object that refuses to go stays until its context is closed. Destroy() tells why.
  ~Handle() {
    if (object_ != nullptr && owned_) DestroyObject(object_);
  }

  T* get() const { return object_; }
  explicit operator bool() const { return object_ != nullptr; }
  // False for an object that was borrowed from the application, and is never destroyed here.
  bool owned() const { return owned_; }

  // Empties the handle. After a failure, such as EBUSY, it is as usable as before. An object that
  // went with its device counts as destroyed, though the verb may give EIO for it.
  Status Destroy() {
    if (object_ != nullptr && owned_) {
      if (const int result = DestroyObject(object_); result != 0) {
        const int code = ErrnoOf(result);
        if (code != EIO || !DeviceRemovedUnder(object_)) {
          return SystemError(code, "destroy " + Describe(object_));
        }
      }
    }
    object_ = nullptr;
    return {};
  }

  // Empties the handle and leaves the kernel's object alone, to go with the last copy of its
  // context's cmd_fd. For a daemon that has handed that descriptor to systemd, to survive a
  // restart, and for a forked child.
  void Abandon() { object_ = nullptr; }

 protected:
  enum class Ownership { kOwned, kBorrowed };

  explicit Handle(T* object, Ownership ownership = Ownership::kOwned)
      : object_(object), owned_(ownership == Ownership::kOwned) {}

 private:
  T* object_ = nullptr;
  bool owned_ = false;
};

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_HANDLE_H_

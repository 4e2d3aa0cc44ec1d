// An open device and its asynchronous events. Every other object belongs to one context, and in
// the kernel to its cmd_fd: closing the context frees them only if no copy of that is left.
#ifndef VERBS_CORE_CONTEXT_H_
#define VERBS_CORE_CONTEXT_H_

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "verbs_core/handle.h"
#include "verbs_core/numbers.h"
#include "xrcm/result.h"

namespace xrcm::verbs {

// An event, already acknowledged. Its object may be gone by now, so compare the pointers and do
// not follow them. The fields that do not concern the event's type are empty.
struct AsyncEvent {
  ibv_event_type type{};
  std::optional<Qpn> qpn;
  bool receive_qp = false;
  const ibv_qp* qp = nullptr;
  const ibv_srq* srq = nullptr;
  const ibv_cq* cq = nullptr;
  uint8_t port = 0;

  // Whether the port's facts, and the paths made from them, must be read again.
  bool changes_port() const { return port != 0; }
};

const char* ToString(ibv_event_type type);

// The names of this node's devices. ENODEV, with the remedy, if there is none.
Result<std::vector<std::string>> ListDevices();

class Context : public Handle<ibv_context> {
 public:
  Context() = default;
  // ENODEV, naming the devices that exist, if there is no such device.
  static Result<Context> Open(const std::string& device);
  // Uses the application's context, and neither closes it nor takes its events.
  static Result<Context> Borrow(ibv_context* context);

  std::string name() const { return Describe(get()); }
  const ibv_device_attr& limits() const { return limits_; }
  int cmd_fd() const { return get()->cmd_fd; }
  // Readable when NextEvent has something.
  int async_fd() const { return get()->async_fd; }

  // ENOSYS, naming the device, if it has no XRC or one that a daemon cannot serve.
  Status CheckXrc() const;
  // Whether the device has ibv_open_qp, so that a restarted daemon can take over receive QPs.
  Result<bool> CanAdopt() const;

  // See DeviceRemoved.
  bool Removed() const { return DeviceRemoved(get()); }

  // Never blocks. A borrowed context has no events. IBV_EVENT_DEVICE_FATAL or an error is the end
  // of the context: stop watching async_fd then, since it may stay readable for ever.
  Result<std::optional<AsyncEvent>> NextEvent() const;

 private:
  using Handle::Handle;
  static Result<Context> WithLimits(Context context);

  ibv_device_attr limits_{};
};

}  // namespace xrcm::verbs

#endif  // VERBS_CORE_CONTEXT_H_

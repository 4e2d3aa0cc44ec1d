#include "verbs_core/context.h"

#include <fcntl.h>

#include <cerrno>
#include <memory>
#include <span>

#include "base/try.h"
#include "verbs_core/qp.h"
#include "verbs_core/xrc.h"

namespace xrcm::verbs {
namespace {

// The PCI vendor of the devices that the hns driver serves. udev renames devices, so the name
// would not tell.
constexpr uint32_t kHnsVendor = 0x19e5;

struct DeviceList {
  std::unique_ptr<ibv_device*, void (*)(ibv_device**)> owner;
  std::span<ibv_device*> devices;
};

// `wanted` is for the error, and may be empty.
Result<DeviceList> GetDevices(const std::string& wanted = "") {
  int count = 0;
  DeviceList list{{ibv_get_device_list(&count), ibv_free_device_list}};
  // ENOSYS is how libibverbs says that the kernel has no uverbs.
  if (const int code = errno; !list.owner && code != ENOSYS) {
    return SystemError(code, "list RDMA devices");
  }
  if (!list.owner || count == 0) {
    return Error{ENODEV, "no RDMA device found" + (wanted.empty() ? "" : ", so no " + wanted) +
                             ". Check that the adapter's driver and ib_uverbs are loaded, that "
                             "ibverbs-providers is installed and that /dev/infiniband is visible "
                             "(`ibv_devices` should list it)"};
  }
  list.devices = {list.owner.get(), static_cast<size_t>(count)};
  return list;
}

AsyncEvent Copy(const ibv_async_event& raw) {
  AsyncEvent event{.type = raw.event_type};
  switch (raw.event_type) {
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_PATH_MIG:
    case IBV_EVENT_PATH_MIG_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      event.qp = raw.element.qp;
      event.qpn = Qpn{event.qp->qp_num};
      event.receive_qp = event.qp->qp_type == IBV_QPT_XRC_RECV;
      break;
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_SRQ_LIMIT_REACHED:
      event.srq = raw.element.srq;
      break;
    case IBV_EVENT_CQ_ERR:
      event.cq = raw.element.cq;
      break;
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_SM_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
    case IBV_EVENT_GID_CHANGE:
      event.port = raw.element.port_num;
      break;
    default:
      break;
  }
  return event;
}

}  // namespace

const char* ToString(ibv_event_type type) { return ibv_event_type_str(type); }

Result<std::vector<std::string>> ListDevices() {
  XRCM_ASSIGN_OR_RETURN(const DeviceList list, GetDevices());
  std::vector<std::string> names;
  for (ibv_device* device : list.devices) names.emplace_back(ibv_get_device_name(device));
  return names;
}

Result<Context> Context::Open(const std::string& device) {
  XRCM_ASSIGN_OR_RETURN(const DeviceList list, GetDevices(device));
  std::string others;
  for (ibv_device* candidate : list.devices) {
    const std::string name = ibv_get_device_name(candidate);
    if (name != device) {
      others += (others.empty() ? "" : ", ") + name;
      continue;
    }
    Context context(ibv_open_device(candidate));
    if (const int code = errno; !context) {
      const bool denied = code == EACCES || code == EPERM || code == ENOENT;
      return SystemError(code, "open " + device,
                         denied ? "Check that this user may open /dev/infiniband/uverbs*" : "");
    }
    if (fcntl(context.async_fd(), F_SETFL, O_NONBLOCK) != 0) {
      const int code = errno;
      return SystemError(code, "make the events of " + device + " non-blocking");
    }
    return WithLimits(std::move(context));
  }
  return Error{ENODEV, "no RDMA device is named " + device + "; this node has " + others};
}

Result<Context> Context::Borrow(ibv_context* context) {
  return WithLimits(Context(context, Ownership::kBorrowed));
}

Result<Context> Context::WithLimits(Context context) {
  if (const int result = ibv_query_device(context.get(), &context.limits_); result != 0) {
    const int code = ErrnoOf(result);
    return SystemError(code, "query " + context.name());
  }
  return context;
}

Status Context::CheckXrc() const {
  if ((limits_.device_cap_flags & IBV_DEVICE_XRC) == 0) {
    return Error{ENOSYS, name() + " has no XRC. Use an adapter that has it (mlx4, mlx5 or qedr)"};
  }
  if (limits_.vendor_id == kHnsVendor) {
    return Error{ENOSYS, name() +
                             " is an hns device, where a process can poll only the receive QPs "
                             "that it holds itself, so a daemon cannot hold them for it. Use an "
                             "mlx4, mlx5 or qedr adapter"};
  }
  return {};
}

Result<bool> Context::CanAdopt() const {
  // libibverbs fills the verbs that a provider lacks with stubs, so only a call can tell. An empty
  // domain has no QP to open: the kernel says EINVAL, and a stub EOPNOTSUPP.
  XRCM_ASSIGN_OR_RETURN(const XrcDomain empty, XrcDomain::CreatePrivate(*this));
  const Result<OpenedReceiveQp> opened = OpenedReceiveQp::Open(empty, Qpn{kMaxNumber});
  if (opened.code() == EOPNOTSUPP) return false;
  if (opened.ok() || opened.code() == EINVAL) return true;
  return opened.error();
}

Result<std::optional<AsyncEvent>> Context::NextEvent() const {
  if (!owned()) return std::optional<AsyncEvent>();
  ibv_async_event raw;
  // At the end of the file the call fails without setting errno, and an old EAGAIN must not show.
  errno = 0;
  if (ibv_get_async_event(get(), &raw) != 0) {
    const int code = errno;
    if (code == EAGAIN) return std::optional<AsyncEvent>();
    return SystemError(code, "read an event of " + name());
  }
  // A destroy waits for the acknowledgement, so the object is alive only until then.
  const AsyncEvent event = Copy(raw);
  ibv_ack_async_event(&raw);
  return std::optional(event);
}

}  // namespace xrcm::verbs

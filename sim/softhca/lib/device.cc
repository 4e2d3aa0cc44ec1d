// The verbs that list, open and query devices, and that read their asynchronous events.

#include <endian.h>

#include <algorithm>
#include <cstring>

#include "sim/softhca/common/address.h"
#include "sim/softhca/lib/cq.h"
#include "sim/softhca/lib/qp.h"

#undef ibv_query_port

namespace softhca {
namespace {

// Copies to a caller that may have been built with an older or a newer struct.
template <typename T>
void CopyOut(const T& from, void* to, size_t size) {
  std::memset(to, 0, size);
  std::memcpy(to, &from, std::min(size, sizeof(from)));
}

int QueryDevice(ibv_context* verbs, const ibv_query_device_ex_input* /*input*/,
                ibv_device_attr_ex* out, size_t size) {
  const Context& context = Context::Of(verbs);
  if (context.record().destroyed) return Result(EIO);
  const NodeRecord& node = context.node();
  const unsigned flags = IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID |
                         IBV_DEVICE_RC_RNR_NAK_GEN | (node.xrc ? IBV_DEVICE_XRC : 0);
  // An id that is no vendor's, so that no program takes a vendor's private path.
  constexpr uint32_t kNoVendor = 0xffffff;
  const ibv_device_attr_ex attr = {
      .orig_attr = {.fw_ver = "1.0.0",
                    .node_guid = Guid(context.device()),
                    .sys_image_guid = Guid(node.devices[0]),
                    .max_mr_size = UINT64_MAX,
                    .page_size_cap = ~uint64_t{kPageBytes - 1},
                    .vendor_id = kNoVendor,
                    .max_qp = kMaxQps,
                    .max_qp_wr = kMaxWrs,
                    .device_cap_flags = flags,
                    .max_sge = kMaxSges,
                    .max_sge_rd = kMaxSges,
                    .max_cq = 1 << 20,
                    .max_cqe = kMaxCqes,
                    .max_mr = kMaxMrs - kMrsPerBlock,
                    .max_pd = 1 << 23,
                    .max_qp_rd_atom = node.read_depth,
                    .max_res_rd_atom = static_cast<int>(node.read_depth * kMaxQps),
                    .max_qp_init_rd_atom = node.read_depth,
                    .atomic_cap = IBV_ATOMIC_HCA,
                    .max_srq = kMaxSrqs,
                    .max_srq_wr = kMaxWrs - 1,
                    .max_srq_sge = kMaxSrqSges,
                    .max_pkeys = static_cast<uint16_t>(Pkeys(context.arena().fabric()).size()),
                    .local_ca_ack_delay = 16,
                    .phys_port_cnt = 1},
      .device_cap_flags_ex = flags,
      .phys_port_cnt_ex = 1};
  CopyOut(attr, out, size);
  return 0;
}

int QueryPort(ibv_context* verbs, uint8_t port, ibv_port_attr* out, size_t size) {
  constexpr uint8_t kFourLanes = 2, kEdr = 32, kPolling = 2, kLinkUp = 5;
  const Context& context = Context::Of(verbs);
  if (context.record().destroyed) return Result(EIO);
  if (port != kPort) return Result(EINVAL);
  const FabricRecord& fabric = context.arena().fabric();
  const bool roce = fabric.link == Link::kRoce, up = context.device().up;
  const ibv_port_attr attr = {.state = up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
                              .max_mtu = IBV_MTU_4096,
                              .active_mtu = context.node().mtu,
                              .gid_tbl_len = kGidTableLength,
                              .port_cap_flags = roce ? uint32_t{IBV_PORT_IP_BASED_GIDS} : 0,
                              .max_msg_sz = kMaxMessage,
                              .pkey_tbl_len = static_cast<uint16_t>(Pkeys(fabric).size()),
                              .lid = context.device().lid,
                              .sm_lid = !roce,
                              .max_vl_num = 1,
                              .active_width = kFourLanes,
                              .active_speed = kEdr,
                              .phys_state = up ? kLinkUp : kPolling,
                              .link_layer = static_cast<uint8_t>(roce ? IBV_LINK_LAYER_ETHERNET
                                                                      : IBV_LINK_LAYER_INFINIBAND),
                              .flags = static_cast<uint8_t>(roce ? IBV_QPF_GRH_REQUIRED : 0)};
  CopyOut(attr, out, size);
  return 0;
}

// Gives ENODATA for an empty entry.
int QueryGid(ibv_context* verbs, uint32_t port, uint32_t index, ibv_gid_entry& entry) {
  entry = {.gid_index = index, .port_num = port};
  if (port != kPort || index >= kGidTableLength) return EINVAL;
  const Context& context = Context::Of(verbs);
  if (context.record().destroyed) return EIO;
  const std::optional<Gid> gid =
      GidAt(context.arena().fabric(), context.device(), static_cast<int>(index));
  if (!gid) return ENODATA;
  entry.gid = gid->value;
  entry.gid_type = gid->type;
  return 0;
}

}  // namespace

void InstallDeviceOps(verbs_context& verbs) {
  verbs.query_device_ex = QueryDevice;
  verbs.query_port = QueryPort;
}

extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  if (count != nullptr) *count = 0;
  std::string problem;
  Node* node = Node::Current(&problem);
  if (!problem.empty()) {
    Warn("%s", problem.c_str());
    return nullptr;
  }
  auto* list = new ibv_device*[kMaxRails + 1]();
  if (node == nullptr) return list;
  const std::vector<Device*> present = node->PresentDevices();
  std::ranges::copy(present, list);
  if (count != nullptr) *count = static_cast<int>(present.size());
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

__be64 ibv_get_device_guid(ibv_device* device) {
  return Guid(*static_cast<Device*>(device)->record);
}

// Linux gives a device that comes back a new index.
int ibv_get_device_index(ibv_device* device) {
  const DeviceRecord& record = *static_cast<Device*>(device)->record;
  return static_cast<int>(record.generation * kMaxRails + record.rail);
}

ibv_context* ibv_open_device(ibv_device* device) {
  Context* context = Context::Open(*static_cast<Device*>(device));
  return context != nullptr ? &context->verbs().context : nullptr;
}

int ibv_close_device(ibv_context* context) {
  Context::Close(&Context::Of(context));
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* attr) {
  return QueryDevice(context, nullptr, reinterpret_cast<ibv_device_attr_ex*>(attr), sizeof(*attr));
}

int ibv_query_port(ibv_context* context, uint8_t port, _compat_ibv_port_attr* attr) {
  return QueryPort(context, port, reinterpret_cast<ibv_port_attr*>(attr),
                   offsetof(ibv_port_attr, port_cap_flags2));
}

int ibv_query_gid(ibv_context* context, uint8_t port, int index, ibv_gid* gid) {
  ibv_gid_entry entry;
  const int error = QueryGid(context, port, index, entry);
  if (error != 0 && error != ENODATA) return MinusOneIf(error);
  *gid = entry.gid;
  return 0;
}

// Private to rdma-core, but ibv_devinfo and pyverbs call it. `type` is 1 for RoCE v2, else 0.
int ibv_query_gid_type(ibv_context* context, uint8_t port, unsigned index, int* type) {
  ibv_gid_entry entry;
  const int error = QueryGid(context, port, index, entry);
  if (error != 0 && error != ENODATA) return MinusOneIf(error);
  *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
  return 0;
}

int _ibv_query_gid_ex(ibv_context* context, uint32_t port, uint32_t index, ibv_gid_entry* out,
                      uint32_t flags, size_t size) {
  ibv_gid_entry entry;
  const int error =
      flags != 0 || size < sizeof(entry) ? EINVAL : QueryGid(context, port, index, entry);
  if (error == 0) CopyOut(entry, out, size);
  return Result(error);
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* out, size_t room, uint32_t flags,
                             size_t size) {
  if (flags != 0 || size < sizeof(*out)) return -EINVAL;
  if (Context::Of(context).record().destroyed) return -EIO;
  size_t count = 0;
  for (ibv_gid_entry entry; QueryGid(context, kPort, count, entry) == 0; ++count) {
    if (count == room) return -EINVAL;
    CopyOut(entry, reinterpret_cast<char*>(out) + count * size, size);
  }
  return static_cast<ssize_t>(count);
}

int ibv_query_pkey(ibv_context* context, uint8_t port, int index, __be16* pkey) {
  const std::span<const uint16_t> table = Pkeys(Context::Of(context).arena().fabric());
  if (port != kPort || static_cast<size_t>(index) >= table.size()) return MinusOneIf(EINVAL);
  if (!Context::Of(context).device().present) return MinusOneIf(ENOENT);  // It comes from sysfs.
  *pkey = htobe16(table[index]);
  return 0;
}

int ibv_get_pkey_index(ibv_context* context, uint8_t port, __be16 pkey) {
  __be16 entry;
  for (int index = 0; ibv_query_pkey(context, port, index, &entry) == 0; ++index) {
    if (entry == pkey) return index;
  }
  return -1;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  uint32_t type;
  Object* object;
  if (const int error = Context::Of(context).ReadEvent(context->async_fd, &type, &object)) {
    return MinusOneIf(error);
  }
  *event = {.event_type = static_cast<ibv_event_type>(type)};
  if (object != nullptr) {
    object->Fill(*event);
  } else if (type != IBV_EVENT_DEVICE_FATAL) {
    event->element.port_num = kPort;
  }
  return 0;
}

void ibv_ack_async_event(ibv_async_event* event) {
  const auto& element = event->element;
  switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
      ibv_ack_cq_events(element.cq, 1);
      break;
    case IBV_EVENT_SRQ_LIMIT_REACHED:
      Context::Of(element.srq->context).Acknowledge(*static_cast<Srq*>(element.srq), 1);
      break;
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      Context::Of(element.qp->context).Acknowledge(ObjectOf(element.qp), 1);
      break;
    default:
      break;
  }
}

// Since Linux 5.12, a fork leaves pinned pages with the parent.
int ibv_fork_init() { return 0; }
ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }

int ibv_query_qp_data_in_order(ibv_qp*, ibv_wr_opcode, uint32_t) { return 0; }

}  // extern "C"
}  // namespace softhca

// librdmacm's socket-like calls: rdma_getaddrinfo, and the endpoints that are made from its
// answers. They are built on the other calls.

#include <netdb.h>

#include <cstdlib>
#include <cstring>
#include <memory>

#include "sim/softhca/lib/cm.h"

namespace softhca {
namespace {

// With malloc, because libfabric puts addresses of its own in an rdma_addrinfo before it frees it.
void CopyAddress(const sockaddr* from, socklen_t length, sockaddr*& to, socklen_t& to_length) {
  if (length == 0) return;
  to = static_cast<sockaddr*>(std::malloc(length));
  if (to == nullptr) return;
  std::memcpy(to, from, length);
  to_length = length;
}

// Gives 0 or one of getaddrinfo's codes.
int LookUp(const char* node, const char* service, const rdma_addrinfo& hints, rdma_addrinfo& info) {
  const bool passive = (hints.ai_flags & RAI_PASSIVE) != 0;
  const bool datagrams = hints.ai_qp_type == IBV_QPT_UD || hints.ai_port_space == RDMA_PS_UDP ||
                         hints.ai_port_space == RDMA_PS_IPOIB;
  const addrinfo wish = {.ai_flags = (passive ? AI_PASSIVE : 0) |
                                     ((hints.ai_flags & RAI_NUMERICHOST) != 0 ? AI_NUMERICHOST : 0),
                         .ai_family = hints.ai_family,
                         .ai_socktype = datagrams ? SOCK_DGRAM : SOCK_STREAM};
  addrinfo* found;
  if (const int code = getaddrinfo(node, service, &wish, &found)) return code;
  info.ai_flags = passive ? RAI_PASSIVE : 0;
  info.ai_family = found->ai_family;
  if (info.ai_qp_type == 0) info.ai_qp_type = datagrams ? IBV_QPT_UD : IBV_QPT_RC;
  if (info.ai_port_space == 0) info.ai_port_space = datagrams ? RDMA_PS_UDP : RDMA_PS_TCP;
  CopyAddress(found->ai_addr, found->ai_addrlen, passive ? info.ai_src_addr : info.ai_dst_addr,
              passive ? info.ai_src_len : info.ai_dst_len);
  freeaddrinfo(found);
  return 0;
}

// False with errno on failure.
bool PrepareEndpoint(CmId& id, const rdma_addrinfo& info, ibv_pd* pd, ibv_qp_init_attr* qp) {
  constexpr int kTimeoutMs = 2000;
  if ((info.ai_flags & RAI_PASSIVE) != 0) {
    if (rdma_bind_addr(&id, info.ai_src_addr) != 0) return false;
    if (pd != nullptr) id.pd = pd;
    if (qp != nullptr) id.request_qp.emplace(*qp).qp_type = id.qp_type;
    return true;
  }
  if (rdma_resolve_addr(&id, info.ai_src_addr, info.ai_dst_addr, kTimeoutMs) != 0 ||
      rdma_resolve_route(&id, kTimeoutMs) != 0) {
    return false;
  }
  if (qp == nullptr) return true;
  qp->qp_type = id.qp_type;
  return rdma_create_qp(&id, pd, qp) == 0;
}

}  // namespace

extern "C" {

int rdma_getaddrinfo(const char* node, const char* service, const rdma_addrinfo* given,
                     rdma_addrinfo** result) {
  if (node == nullptr && service == nullptr && given == nullptr) return MinusOneIf(EINVAL);
  // libfabric calls this for each connection, and looking for the node takes the broker.
  static std::atomic<bool> has_device;
  if (!has_device && !(has_device = NodeWithDevice() != nullptr)) return -1;
  const rdma_addrinfo hints = given != nullptr ? *given : rdma_addrinfo{};
  std::unique_ptr<rdma_addrinfo, void (*)(rdma_addrinfo*)> info(
      static_cast<rdma_addrinfo*>(std::malloc(sizeof(rdma_addrinfo))), rdma_freeaddrinfo);
  if (!info) return MinusOneIf(ENOMEM);
  *info = {hints.ai_flags, hints.ai_family, hints.ai_qp_type, hints.ai_port_space};
  if (node == nullptr && service == nullptr) {
    CopyAddress(hints.ai_dst_addr, hints.ai_dst_len, info->ai_dst_addr, info->ai_dst_len);
  } else if (const int code = LookUp(node, service, hints, *info)) {
    return code;
  }
  if (info->ai_src_len == 0) {
    CopyAddress(hints.ai_src_addr, hints.ai_src_len, info->ai_src_addr, info->ai_src_len);
  }
  *result = info.release();
  return 0;
}

// A program may have built the list itself, with malloc.
void rdma_freeaddrinfo(rdma_addrinfo* list) {
  while (list != nullptr) {
    rdma_addrinfo* info = std::exchange(list, list->ai_next);
    for (void* part : std::initializer_list<void*>{info->ai_src_addr, info->ai_dst_addr,
                                                   info->ai_src_canonname, info->ai_dst_canonname,
                                                   info->ai_route, info->ai_connect, info}) {
      std::free(part);
    }
  }
}

int rdma_create_ep(rdma_cm_id** result, rdma_addrinfo* info, ibv_pd* pd, ibv_qp_init_attr* qp) {
  CmId* id = CreateId(nullptr, nullptr, static_cast<rdma_port_space>(info->ai_port_space),
                      static_cast<ibv_qp_type>(info->ai_qp_type));
  if (id == nullptr) return -1;
  if (!PrepareEndpoint(*id, *info, pd, qp)) {
    const int error = errno;
    rdma_destroy_ep(id);
    return MinusOneIf(error);
  }
  *result = id;
  return 0;
}

void rdma_destroy_ep(rdma_cm_id* id) {
  if (id->qp != nullptr) rdma_destroy_qp(id);
  if (id->srq != nullptr) rdma_destroy_srq(id);
  rdma_destroy_id(id);
}

int rdma_get_request(rdma_cm_id* verbs, rdma_cm_id** result) {
  CmId& listener = CmId::Of(verbs);
  if (!listener.synchronous) return MinusOneIf(EINVAL);
  if (const int error = listener.Complete()) return MinusOneIf(error);
  if (listener.event->event != RDMA_CM_EVENT_CONNECT_REQUEST) return MinusOneIf(EINVAL);
  rdma_cm_id* id = listener.event->id;
  if (std::optional<ibv_qp_init_attr> qp = listener.request_qp) {
    if (rdma_create_qp(id, listener.pd, &*qp) != 0) return -1;
  }
  id->event = std::exchange(listener.event, nullptr);
  *result = id;
  return 0;
}

}  // extern "C"
}  // namespace softhca

#include "verbs_core/handle.h"

namespace xrcm::verbs {
namespace {

std::string On(const std::string& what, ibv_context* context) {
  return what + " on " + Describe(context);
}

}  // namespace

bool DeviceRemoved(ibv_context* context) {
  ibv_device_attr ignored;
  const int result = ibv_query_device(context, &ignored);
  return result != 0 && ErrnoOf(result) == EIO;
}

std::string Describe(ibv_context* object) { return ibv_get_device_name(object->device); }
std::string Describe(ibv_pd* object) { return On("protection domain", object->context); }
std::string Describe(ibv_mr* object) { return On("memory region", object->context); }
std::string Describe(ibv_comp_channel* object) { return On("completion channel", object->context); }
std::string Describe(ibv_cq* object) { return On("CQ", object->context); }
std::string Describe(ibv_xrcd* object) { return On("XRC domain", object->context); }
std::string Describe(ibv_srq* object) { return On("SRQ", object->context); }

std::string Describe(ibv_qp* object) {
  const char* kind = object->qp_type == IBV_QPT_XRC_RECV   ? "receive QP "
                     : object->qp_type == IBV_QPT_XRC_SEND ? "send QP "
                                                           : "RC QP ";
  return On(kind + std::to_string(object->qp_num), object->context);
}

}  // namespace xrcm::verbs

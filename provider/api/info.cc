#include "provider/api/info.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <memory>

#include "provider/api/error_data.h"
#include "provider/api/memory_region.h"
#include "provider/api/node_and_service.h"
#include "provider/api/provider.h"
#include "provider/api/selection.h"
#include "provider/common/address.h"
#include "provider/common/notice.h"
#include "provider/protocol/packets.h"

namespace xrcm::ofi {
namespace {

constexpr uint64_t kMessageCaps = FI_MSG | FI_TAGGED;
constexpr uint64_t kDomainCaps = FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr uint64_t kOneSidedCaps = FI_RMA | FI_ATOMIC;
constexpr uint64_t kInitiatorCaps = FI_READ | FI_WRITE;
constexpr uint64_t kTargetCaps = FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr uint64_t kSendCaps = kMessageCaps | FI_SEND | kOneSidedCaps | kInitiatorCaps | FI_FENCE;
constexpr uint64_t kReceiveCaps = kMessageCaps | FI_RECV | FI_DIRECTED_RECV | FI_MULTI_RECV |
                                  FI_SOURCE | FI_SOURCE_ERR | kOneSidedCaps | kTargetCaps |
                                  FI_RMA_EVENT;
constexpr uint64_t kAllCaps = kSendCaps | kReceiveCaps | kDomainCaps;

constexpr size_t kMaxMessageSize = std::numeric_limits<ssize_t>::max();
// The count to report for objects that only memory limits.
constexpr size_t kPlenty = 65536;
constexpr uint64_t kUnstructuredTag = 0xaaaa'aaaa'aaaa'aaaa;

// Notes the first demand that the provider cannot meet.
class Demands {
 public:
  void Require(bool met, const char* field) {
    if (!met && unmet_ == nullptr) unmet_ = field;
  }
  void RequireSubset(uint64_t wanted, uint64_t offered, const char* field) {
    Require((wanted & ~offered) == 0, field);
  }
  void RequireOurName(const char* wanted, const char* field) {
    Require(wanted == nullptr || std::strcmp(wanted, kProviderName) == 0, field);
  }

  void Check(const fi_tx_attr& tx) {
    RequireSubset(tx.caps, kAllCaps, "tx_attr.caps");
    RequireSubset(tx.op_flags, kSendOpFlags, "tx_attr.op_flags");
    RequireSubset(tx.msg_order, kFreeOrders | kCostlyOrders, "tx_attr.msg_order");
    Require(tx.comp_order == 0, "tx_attr.comp_order");
    Require(tx.inject_size <= kInjectSize, "tx_attr.inject_size");
    Require(tx.iov_limit <= kMaxSegments, "tx_attr.iov_limit");
    Require(tx.rma_iov_limit <= 1, "tx_attr.rma_iov_limit");
  }

  void Check(const fi_rx_attr& rx) {
    RequireSubset(rx.caps, kAllCaps, "rx_attr.caps");
    RequireSubset(rx.op_flags, kReceiveOpFlags, "rx_attr.op_flags");
    RequireSubset(rx.msg_order, kFreeOrders | kCostlyOrders, "rx_attr.msg_order");
    Require(rx.comp_order == 0, "rx_attr.comp_order");
    Require(rx.iov_limit <= kMaxSegments, "rx_attr.iov_limit");
  }

  void Check(const fi_ep_attr& ep, uint32_t version) {
    Require(ep.type == FI_EP_UNSPEC || ep.type == FI_EP_RDM, "ep_attr.type");
    Require(ep.protocol == FI_PROTO_UNSPEC || ep.protocol == kProtocol, "ep_attr.protocol");
    Require(ep.protocol_version <= kProtocolVersion, "ep_attr.protocol_version");
    Require(ep.max_msg_size <= kMaxMessageSize, "ep_attr.max_msg_size");
    Require(ep.tx_ctx_cnt <= 1 && ep.rx_ctx_cnt <= 1, "ep_attr.tx_ctx_cnt or rx_ctx_cnt");
    Require(ep.auth_key_size == 0, "ep_attr.auth_key");
    // From 2.0, small values name special ways to match, such as FI_TAG_MPI.
    Require(version < FI_VERSION(2, 0) || ep.mem_tag_format == 0 || ep.mem_tag_format >= 1 << 16,
            "ep_attr.mem_tag_format");
  }

  void Check(const fi_domain_attr& domain) {
    RequireOurName(domain.name, "domain_attr.name");
    RequireSubset(domain.caps, kDomainCaps, "domain_attr.caps");
    Require(domain.max_err_data <= ErrorData::kMaxSize, "domain_attr.max_err_data");
    Require(domain.av_type <= FI_AV_TABLE, "domain_attr.av_type");
    Require(domain.mr_key_size <= sizeof(uint64_t), "domain_attr.mr_key_size");
    Require(domain.cq_data_size <= sizeof(Header::data), "domain_attr.cq_data_size");
    Require(domain.max_ep_tx_ctx <= 1 && domain.max_ep_rx_ctx <= 1, "domain_attr.max_ep_*x_ctx");
    Require(domain.max_ep_stx_ctx == 0 && domain.max_ep_srx_ctx == 0, "domain_attr.max_ep_s*x_ctx");
    Require(domain.mr_iov_limit <= 1, "domain_attr.mr_iov_limit");
    Require(domain.auth_key_size == 0, "domain_attr.auth_key");
  }

  const char* unmet() const { return unmet_; }

 private:
  const char* unmet_ = nullptr;
};

template <typename Attr>
Attr OrBlank(const Attr* attr) {
  return attr != nullptr ? *attr : Attr{};
}

template <typename T>
T OrElse(T wanted, T otherwise) {
  return wanted != T{} ? wanted : otherwise;
}

// fi_freeinfo will free it.
template <typename T>
T* Duplicate(const T* bytes, size_t size) {
  void* copy = std::malloc(size);
  if (copy == nullptr) throw std::bad_alloc();
  return static_cast<T*>(std::memcpy(copy, bytes, size));
}

// The provider matches on all 64 bits of a tag. So it sets the format's unused leading bits, which
// widens the caller's first field.
uint64_t TagFormat(uint64_t wanted) {
  return wanted == 0 ? kUnstructuredTag : wanted | ~(std::bit_floor(wanted) - 1);
}

int MrModeFor(uint64_t caps, int allowed) {
  if (allowed == FI_MR_BASIC || allowed == FI_MR_SCALABLE) return allowed;
  const bool is_direct = (caps & kOneSidedCaps) != 0 && (allowed & kDirectMrMode) == kDirectMrMode;
  return is_direct ? kDirectMrMode : 0;
}

fi_domain_attr DomainAttributes(uint64_t caps, const fi_domain_attr& wanted) {
  return {.name = Duplicate(kProviderName, sizeof(kProviderName)),
          .threading = OrElse(wanted.threading, FI_THREAD_SAFE),
          .control_progress = OrElse(wanted.control_progress, FI_PROGRESS_AUTO),
          .data_progress = OrElse(wanted.data_progress, FI_PROGRESS_MANUAL),
          .resource_mgmt = FI_RM_ENABLED,
          .av_type = wanted.av_type,
          .mr_mode = MrModeFor(caps, wanted.mr_mode),
          .mr_key_size = sizeof(uint64_t),
          .cq_data_size = sizeof(Header::data),
          .cq_cnt = std::max(wanted.cq_cnt, kPlenty),
          .ep_cnt = std::max<size_t>(wanted.ep_cnt, 128),
          .tx_ctx_cnt = std::max<size_t>(wanted.tx_ctx_cnt, 128),
          .rx_ctx_cnt = std::max<size_t>(wanted.rx_ctx_cnt, 128),
          .max_ep_tx_ctx = 1,
          .max_ep_rx_ctx = 1,
          .cntr_cnt = std::max(wanted.cntr_cnt, kPlenty),
          .mr_iov_limit = 1,
          .caps = kDomainCaps,
          .max_err_data = ErrorData::kMaxSize,
          .mr_cnt = std::max(wanted.mr_cnt, kPlenty)};
}

fi_info* Offer(const fi_info& hints) {
  // The library allocates the structs, since its own may be longer than those of our headers.
  std::unique_ptr<fi_info, void (*)(fi_info*)> info(fi_allocinfo(), fi_freeinfo);
  if (!info) throw std::bad_alloc();
  const fi_tx_attr tx = OrBlank(hints.tx_attr);
  const fi_rx_attr rx = OrBlank(hints.rx_attr);
  info->caps = GrantedCaps(hints.caps | tx.caps | rx.caps);
  const bool is_one_sided = (info->caps & kOneSidedCaps) != 0;
  const uint64_t orders = (is_one_sided ? kFreeOrders : FI_ORDER_SAS) | OrdersWantedBy(hints);
  const size_t ordered_size = is_one_sided ? SIZE_MAX : 0;
  *info->tx_attr = {.caps = info->caps & kSendCaps,
                    .op_flags = tx.op_flags,
                    .msg_order = orders,
                    .inject_size = kInjectSize,
                    .size = std::max(tx.size, kDefaultBacklog),
                    .iov_limit = kMaxSegments,
                    .rma_iov_limit = is_one_sided ? 1U : 0U};
  *info->rx_attr = {.caps = info->caps & kReceiveCaps,
                    .op_flags = rx.op_flags,
                    .msg_order = orders,
                    .size = std::max(rx.size, kPlenty),
                    .iov_limit = kMaxSegments};
  *info->ep_attr = {.type = FI_EP_RDM,
                    .protocol = kProtocol,
                    .protocol_version = kProtocolVersion,
                    .max_msg_size = kMaxMessageSize,
                    .max_order_raw_size = ordered_size,
                    .max_order_war_size = ordered_size,
                    .max_order_waw_size = ordered_size,
                    .mem_tag_format = TagFormat(OrBlank(hints.ep_attr).mem_tag_format),
                    .tx_ctx_cnt = 1,
                    .rx_ctx_cnt = 1};
  *info->domain_attr = DomainAttributes(info->caps, hints.domain_attr != nullptr
                                                        ? *hints.domain_attr
                                                        : fi_domain_attr{.mr_mode = kDirectMrMode});
  info->fabric_attr->name = Duplicate(kProviderName, sizeof(kProviderName));
  if (hints.src_addr != nullptr) {
    info->src_addr = Duplicate(hints.src_addr, sizeof(Address));
    info->src_addrlen = sizeof(Address);
  }
  if (hints.dest_addr != nullptr) {
    info->dest_addr = Duplicate(hints.dest_addr, sizeof(Address));
    info->dest_addrlen = sizeof(Address);
  }
  return info.release();
}

}  // namespace

uint64_t GrantedCaps(uint64_t wanted) {
  // MPICH copies the capabilities of this answer into its hints, so two are left out unless asked
  // for. FI_RMA_EVENT costs the target a packet for each read and write, and FI_SOURCE_ERR turns
  // successes into errors.
  if (wanted == 0) return kAllCaps & ~(FI_RMA_EVENT | FI_SOURCE_ERR);
  if ((wanted & FI_SOURCE_ERR) != 0) wanted |= FI_SOURCE;
  if ((wanted & (kInitiatorCaps | kTargetCaps | FI_RMA_EVENT)) != 0 &&
      (wanted & kOneSidedCaps) == 0) {
    wanted |= kOneSidedCaps;
  }
  if ((wanted & kOneSidedCaps) != 0 && (wanted & (kInitiatorCaps | kTargetCaps)) == 0) {
    wanted |= kInitiatorCaps | kTargetCaps;
  }
  if ((wanted & (kMessageCaps | kOneSidedCaps)) == 0) wanted |= kMessageCaps;
  if ((wanted & kMessageCaps) != 0 && (wanted & (FI_SEND | FI_RECV)) == 0)
    wanted |= FI_SEND | FI_RECV;
  if ((wanted & FI_RECV) != 0 && (wanted & FI_MSG) != 0) wanted |= FI_MULTI_RECV;
  return wanted | kDomainCaps;
}

uint64_t OrdersWantedBy(const fi_info& info) {
  return OrBlank(info.tx_attr).msg_order | OrBlank(info.rx_attr).msg_order;
}

bool CanSatisfy(uint32_t version, const fi_info& wanted) {
  Demands demands;
  demands.Require(version >= FI_VERSION(1, 5), "an API version before 1.5");
  demands.RequireSubset(wanted.caps, kAllCaps, "caps");
  demands.Require(wanted.addr_format == FI_FORMAT_UNSPEC, "addr_format");
  demands.Require(wanted.src_addr == nullptr || wanted.src_addrlen == sizeof(Address), "src_addr");
  demands.Require(wanted.dest_addr == nullptr || wanted.dest_addrlen == sizeof(Address),
                  "dest_addr");
  demands.RequireOurName(OrBlank(wanted.fabric_attr).name, "fabric_attr.name");
  // MPICH tries this mode first, and takes the provider's own if it is refused. It would otherwise
  // have every read and write served by the target's CPU.
  demands.Require(
      (wanted.caps & FI_RMA) == 0 || OrBlank(wanted.domain_attr).mr_mode != FI_MR_ENDPOINT,
      "FI_RMA with no mr_mode but FI_MR_ENDPOINT");
  demands.Check(OrBlank(wanted.tx_attr));
  demands.Check(OrBlank(wanted.rx_attr));
  demands.Check(OrBlank(wanted.ep_attr), version);
  demands.Check(OrBlank(wanted.domain_attr));
  if (demands.unmet() == nullptr) return true;
  FI_INFO(&provider, FI_LOG_CORE, "cannot offer what was asked for: %s\n", demands.unmet());
  return false;
}

int GetInfo(uint32_t version, const char* node, const char* service, uint64_t flags,
            const fi_info* hints, fi_info** out) {
  // Intel MPI lists the providers with version 0 and no hints, and then asks again with 1.5.
  if (version == 0 && hints == nullptr) version = FI_VERSION(1, 5);
  return Guarded([&] {
    fi_info wanted = OrBlank(hints);
    // The node and the service take the place of one of the hints' addresses.
    const bool has_names = node != nullptr || service != nullptr;
    Address named;
    if (has_names && (flags & FI_SOURCE) != 0) {
      wanted.src_addr = &named;
      wanted.src_addrlen = sizeof(named);
    } else if (has_names) {
      wanted.dest_addr = &named;
      wanted.dest_addrlen = sizeof(named);
    }
    if (!CanSatisfy(version, wanted)) return -FI_ENODATA;

    const bool has_addresses = has_names || wanted.src_addr != nullptr;
    Address own;
    Failure failure = ProbeRail(own);
    // Whoever asked for xrcm would not take another provider. fi_enable then waits for the port.
    if (IsPortOutage(failure) && WasAskedFor(wanted) && !has_addresses) failure = {};
    if (!failure && has_names) failure = NodeAndService(node, service).Resolve(own, named);
    if (!failure && wanted.src_addr != nullptr) {
      failure = CheckSource(Address::At(wanted.src_addr), own);
    }
    if (failure) {
      FI_WARN(&provider, FI_LOG_CORE, "stepping aside: %s\n", failure.message.c_str());
      if (WasAskedFor(wanted)) TellUser({failure.code, "cannot start: " + failure.message});
      return -FI_ENODATA;
    }
    *out = Offer(wanted);
    return 0;
  });
}

}  // namespace xrcm::ofi

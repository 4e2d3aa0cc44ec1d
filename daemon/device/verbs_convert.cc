#include "daemon/device/verbs_convert.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cerrno>
#include <limits>

#include "absl/strings/str_cat.h"

namespace xrcm::daemon {
namespace {

// Copies numbers into narrower fields, and remembers the first that does not fit.
class FieldReader {
 public:
  template <typename T>
  void Read(const char* name, uint32_t value, T& field, T most = std::numeric_limits<T>::max()) {
    if (value <= static_cast<uint32_t>(most)) {
      field = static_cast<T>(value);
    } else {
      Refuse(
          absl::StrCat(name, " is ", value, ", and can be at most ", static_cast<uint32_t>(most)));
    }
  }

  void ReadGid(const std::string& bytes, uint8_t* gid) {
    if (bytes.empty() || bytes.size() == sizeof(ibv_gid)) {
      std::ranges::copy(bytes, gid);
    } else {
      Refuse(absl::StrCat("a GID has 16 bytes, not ", bytes.size()));
    }
  }

  void Refuse(std::string why) {
    if (complaint_.empty()) complaint_ = std::move(why);
  }

  template <typename T>
  Result<T> Finish(T value) const {
    if (complaint_.empty()) return value;
    return Error{EINVAL, complaint_};
  }

 private:
  std::string complaint_;
};

v1::AddressVector VectorToProto(const ibv_ah_attr& from) {
  v1::AddressVector to;
  to.set_dgid(from.grh.dgid.raw, sizeof(ibv_gid));
  to.set_flow_label(from.grh.flow_label);
  to.set_sgid_index(from.grh.sgid_index);
  to.set_hop_limit(from.grh.hop_limit);
  to.set_traffic_class(from.grh.traffic_class);
  to.set_dlid(from.dlid);
  to.set_sl(from.sl);
  to.set_src_path_bits(from.src_path_bits);
  to.set_static_rate(from.static_rate);
  to.set_is_global(from.is_global);
  to.set_port_num(from.port_num);
  return to;
}

void ReadVector(FieldReader& reader, const v1::AddressVector& from, ibv_ah_attr& to) {
  reader.ReadGid(from.dgid(), to.grh.dgid.raw);
  reader.Read("flow_label", from.flow_label(), to.grh.flow_label);
  reader.Read("sgid_index", from.sgid_index(), to.grh.sgid_index);
  reader.Read("hop_limit", from.hop_limit(), to.grh.hop_limit);
  reader.Read("traffic_class", from.traffic_class(), to.grh.traffic_class);
  reader.Read("dlid", from.dlid(), to.dlid);
  reader.Read("sl", from.sl(), to.sl);
  reader.Read("src_path_bits", from.src_path_bits(), to.src_path_bits);
  reader.Read("static_rate", from.static_rate(), to.static_rate);
  reader.Read("is_global", from.is_global(), to.is_global);
  reader.Read("port_num", from.port_num(), to.port_num);
}

}  // namespace

v1::PortAddress ToProto(const verbs::PortAddress& address) {
  v1::PortAddress message;
  message.set_link(address.link == verbs::LinkKind::kRoce ? v1::LINK_KIND_ROCE
                                                          : v1::LINK_KIND_INFINIBAND);
  message.set_lid(address.lid);
  message.set_gid(address.gid.data(), address.gid.size());
  if (address.ip) message.set_ip(verbs::ToString(*address.ip));
  message.set_mtu(address.mtu);
  message.set_max_rd_atomic(address.max_rd_atomic);
  message.set_max_dest_rd_atomic(address.max_dest_rd_atomic);
  message.set_pkey(address.pkey);
  message.set_needs_grh(address.needs_grh);
  return message;
}

v1::Port ToProto(const std::string& rail, const verbs::Port& port) {
  v1::Port message;
  message.set_rail(rail);
  message.set_device(port.device);
  message.set_port_num(port.number);
  message.set_pkey_index(port.pkey_index);
  message.set_gid_index(port.gid_index);
  message.set_active(port.active());
  *message.mutable_address() = ToProto(port.address);
  return message;
}

v1::Path ToProto(const verbs::Path& path, const std::string& description) {
  v1::Path message;
  *message.mutable_ah_attr() = VectorToProto(path.ah_attr);
  message.set_mtu(path.mtu);
  message.set_pkey_index(path.pkey_index);
  message.set_max_rd_atomic(path.max_rd_atomic);
  message.set_max_dest_rd_atomic(path.max_dest_rd_atomic);
  message.set_description(description);
  return message;
}

v1::QpAttributes ToProto(const ibv_qp_attr& attributes) {
  v1::QpAttributes message;
  message.set_qp_state(attributes.qp_state);
  message.set_cur_qp_state(attributes.cur_qp_state);
  message.set_path_mtu(attributes.path_mtu);
  message.set_path_mig_state(attributes.path_mig_state);
  message.set_qkey(attributes.qkey);
  message.set_rq_psn(attributes.rq_psn);
  message.set_sq_psn(attributes.sq_psn);
  message.set_dest_qp_num(attributes.dest_qp_num);
  message.set_qp_access_flags(attributes.qp_access_flags);
  message.set_pkey_index(attributes.pkey_index);
  message.set_alt_pkey_index(attributes.alt_pkey_index);
  message.set_en_sqd_async_notify(attributes.en_sqd_async_notify);
  message.set_sq_draining(attributes.sq_draining);
  message.set_max_rd_atomic(attributes.max_rd_atomic);
  message.set_max_dest_rd_atomic(attributes.max_dest_rd_atomic);
  message.set_min_rnr_timer(attributes.min_rnr_timer);
  message.set_port_num(attributes.port_num);
  message.set_timeout(attributes.timeout);
  message.set_retry_cnt(attributes.retry_cnt);
  message.set_rnr_retry(attributes.rnr_retry);
  message.set_alt_port_num(attributes.alt_port_num);
  message.set_alt_timeout(attributes.alt_timeout);
  message.set_rate_limit(attributes.rate_limit);
  *message.mutable_ah_attr() = VectorToProto(attributes.ah_attr);
  *message.mutable_alt_ah_attr() = VectorToProto(attributes.alt_ah_attr);
  message.mutable_cap()->set_max_send_wr(attributes.cap.max_send_wr);
  message.mutable_cap()->set_max_recv_wr(attributes.cap.max_recv_wr);
  message.mutable_cap()->set_max_send_sge(attributes.cap.max_send_sge);
  message.mutable_cap()->set_max_recv_sge(attributes.cap.max_recv_sge);
  message.mutable_cap()->set_max_inline_data(attributes.cap.max_inline_data);
  return message;
}

Result<verbs::PortAddress> FromProto(const v1::PortAddress& address) {
  FieldReader reader;
  verbs::PortAddress to{.link = address.link() == v1::LINK_KIND_ROCE ? verbs::LinkKind::kRoce
                                                                     : verbs::LinkKind::kInfiniBand,
                        .needs_grh = address.needs_grh()};
  reader.ReadGid(address.gid(), to.gid.data());
  reader.Read("lid", address.lid(), to.lid);
  reader.Read("mtu", address.mtu(), to.mtu, IBV_MTU_4096);
  reader.Read("max_rd_atomic", address.max_rd_atomic(), to.max_rd_atomic);
  reader.Read("max_dest_rd_atomic", address.max_dest_rd_atomic(), to.max_dest_rd_atomic);
  if (address.pkey() != 0) reader.Read("pkey", address.pkey(), to.pkey);
  if (in_addr v4{}; inet_pton(AF_INET, address.ip().c_str(), &v4) == 1) {
    to.ip = verbs::MapIpv4(&v4);
  } else if (!address.ip().empty() &&
             inet_pton(AF_INET6, address.ip().c_str(), to.ip.emplace().data()) != 1) {
    reader.Refuse("a port's ip is not an IP address");
  }
  return reader.Finish(to);
}

Result<ibv_qp_attr> FromProto(const v1::QpAttributes& attributes) {
  FieldReader reader;
  ibv_qp_attr to{};
  reader.Read("qp_state", attributes.qp_state(), to.qp_state, IBV_QPS_UNKNOWN);
  reader.Read("cur_qp_state", attributes.cur_qp_state(), to.cur_qp_state, IBV_QPS_UNKNOWN);
  reader.Read("path_mtu", attributes.path_mtu(), to.path_mtu, IBV_MTU_4096);
  reader.Read("path_mig_state", attributes.path_mig_state(), to.path_mig_state, IBV_MIG_ARMED);
  reader.Read("qkey", attributes.qkey(), to.qkey);
  reader.Read("rq_psn", attributes.rq_psn(), to.rq_psn);
  reader.Read("sq_psn", attributes.sq_psn(), to.sq_psn);
  reader.Read("dest_qp_num", attributes.dest_qp_num(), to.dest_qp_num);
  reader.Read("qp_access_flags", attributes.qp_access_flags(), to.qp_access_flags);
  reader.Read("pkey_index", attributes.pkey_index(), to.pkey_index);
  reader.Read("alt_pkey_index", attributes.alt_pkey_index(), to.alt_pkey_index);
  reader.Read("en_sqd_async_notify", attributes.en_sqd_async_notify(), to.en_sqd_async_notify);
  reader.Read("sq_draining", attributes.sq_draining(), to.sq_draining);
  reader.Read("max_rd_atomic", attributes.max_rd_atomic(), to.max_rd_atomic);
  reader.Read("max_dest_rd_atomic", attributes.max_dest_rd_atomic(), to.max_dest_rd_atomic);
  reader.Read("min_rnr_timer", attributes.min_rnr_timer(), to.min_rnr_timer);
  reader.Read("port_num", attributes.port_num(), to.port_num);
  reader.Read("timeout", attributes.timeout(), to.timeout);
  reader.Read("retry_cnt", attributes.retry_cnt(), to.retry_cnt);
  reader.Read("rnr_retry", attributes.rnr_retry(), to.rnr_retry);
  reader.Read("alt_port_num", attributes.alt_port_num(), to.alt_port_num);
  reader.Read("alt_timeout", attributes.alt_timeout(), to.alt_timeout);
  reader.Read("rate_limit", attributes.rate_limit(), to.rate_limit);
  ReadVector(reader, attributes.ah_attr(), to.ah_attr);
  ReadVector(reader, attributes.alt_ah_attr(), to.alt_ah_attr);
  const v1::QpCapacities& cap = attributes.cap();
  to.cap = {cap.max_send_wr(), cap.max_recv_wr(), cap.max_send_sge(), cap.max_recv_sge(),
            cap.max_inline_data()};
  return reader.Finish(to);
}

}  // namespace xrcm::daemon

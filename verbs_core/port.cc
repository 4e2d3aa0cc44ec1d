#include "verbs_core/port.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <optional>

#include "base/try.h"
#include "verbs_core/port_choice.h"

namespace xrcm::verbs {
namespace {

// An address vector holds the GID index in one byte.
constexpr int kMaxGids = 256;

// The attributes hold read depths in one byte too, and devices round them up to a power of two.
uint8_t ReadDepth(int stated) { return std::clamp(stated, 0, 128); }

// Fills in all that does not depend on the rail.
Result<ibv_port_attr> ReadLink(const Context& context, uint8_t number, Port& port) {
  const ibv_device_attr& limits = context.limits();
  if (number < 1 || number > limits.phys_port_cnt) {
    return Error{ENODEV, context.name() + " has no port " + std::to_string(number) +
                             "; its last is " + std::to_string(limits.phys_port_cnt)};
  }
  port = {.device = context.name(), .number = number};
  ibv_port_attr attr{};
  if (const int result = ibv_query_port(context.get(), number, &attr); result != 0) {
    const int code = ErrnoOf(result);
    return SystemError(code, "query " + port.name());
  }
  const bool roce = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
  port.state = attr.state;
  port.address = {.link = roce ? LinkKind::kRoce : LinkKind::kInfiniBand,
                  .lid = attr.lid,
                  .mtu = attr.active_mtu,
                  .max_rd_atomic = ReadDepth(limits.max_qp_init_rd_atom),
                  .max_dest_rd_atomic = ReadDepth(limits.max_qp_rd_atom),
                  .needs_grh = (attr.flags & IBV_QPF_GRH_REQUIRED) != 0};
  port.max_qp = limits.max_qp;
  port.xrc = context.CheckXrc().ok();
  port.atomics = limits.atomic_cap != IBV_ATOMIC_NONE;
  return attr;
}

Status ReadPkey(const Context& context, int entries, const RailSpec& rail, Port& port) {
  std::vector<uint16_t> table(rail.pkey ? entries : 1);
  for (size_t index = 0; index < table.size(); ++index) {
    __be16 pkey = 0;
    if (const int result = ibv_query_pkey(context.get(), port.number, index, &pkey); result != 0) {
      const int code = ErrnoOf(result);
      return SystemError(code, "read the pkey table of " + port.name());
    }
    table[index] = ntohs(pkey);
  }
  const std::optional<uint16_t> index = rail.pkey ? ChoosePkeyIndex(table, *rail.pkey) : 0;
  if (!index) {
    char wanted[sizeof("0xffff")];
    std::snprintf(wanted, sizeof(wanted), "0x%04x", *rail.pkey);
    return Error{EADDRNOTAVAIL, port.name() + " is not in partition " + wanted +
                                    ". Check the rail's pkey and the subnet manager's partitions"};
  }
  port.pkey_index = *index;
  port.address.pkey = table[*index];
  return {};
}

Result<std::vector<GidEntry>> ReadGids(const Context& context, int entries, const Port& port) {
  std::vector<GidEntry> table;
  for (int index = 0; index < std::min(entries, kMaxGids); ++index) {
    ibv_gid_entry raw{};
    const int result = ibv_query_gid_ex(context.get(), port.number, index, &raw, 0);
    if (result == ENODATA) continue;  // An empty slot, or one of another network namespace.
    if (result != 0) {
      const int code = ErrnoOf(result);
      return SystemError(code, "read the GID table of " + port.name());
    }
    GidEntry& entry = table.emplace_back(
        GidEntry{static_cast<uint8_t>(index), static_cast<ibv_gid_type>(raw.gid_type)});
    std::copy_n(raw.gid.raw, entry.gid.size(), entry.gid.begin());
  }
  return table;
}

Status ReadAddress(const Context& context, int entries, const RailSpec& rail, Port& port) {
  const Result<Subnet> subnet = rail.gid_subnet.empty() ? Subnet{} : ParseSubnet(rail.gid_subnet);
  if (!subnet.ok()) return Error{EINVAL, "gid_subnet: " + subnet.error().message};
  const std::string within = rail.gid_subnet.empty() ? "" : " in " + rail.gid_subnet;
  PortAddress& address = port.address;

  if (address.link == LinkKind::kRoce) {
    XRCM_ASSIGN_OR_RETURN(const std::vector<GidEntry> table, ReadGids(context, entries, port));
    const std::optional<GidEntry> chosen = ChooseRoceGid(table, *subnet);
    if (!chosen) {
      return Error{EADDRNOTAVAIL, port.name() + " has no RoCE v2 GID" + within +
                                      ". Check the IP address of its interface (`rdma link` names "
                                      "it) and the rail's gid_subnet"};
    }
    port.gid_index = chosen->index;
    address.gid = chosen->gid;
    // A link-local address means nothing without its interface, so it is not resolved.
    if (!IsLinkLocal(chosen->gid)) address.ip = chosen->gid;
    return {};
  }

  // The first GID of an InfiniBand port is its own; the others are aliases.
  XRCM_ASSIGN_OR_RETURN(const std::vector<GidEntry> table, ReadGids(context, 1, port));
  if (table.empty()) {
    return Error{EADDRNOTAVAIL, port.name() + " has no GID. Check the subnet manager"};
  }
  address.gid = table.front().gid;
  const bool by_gid = subnet->Contains(address.gid);
  XRCM_ASSIGN_OR_RETURN(const std::vector<IpoibAddress> ipoib, ListIpoibAddresses());
  address.ip = ChooseIpoibAddress(ipoib, address.gid, address.pkey, by_gid ? Subnet{} : *subnet);
  if (!by_gid && !address.ip) {
    return Error{EADDRNOTAVAIL, port.name() + " has no GID or IPoIB address" + within +
                                    " (its GID is " + ToString(address.gid) +
                                    "). Check the rail's gid_subnet"};
  }
  return {};
}

// Keeps the failure of the candidate that passed the most checks.
class ClosestMiss {
 public:
  void Add(const Error& error) {
    if (!error_ || Progress(error.code) > Progress(error_->code)) error_ = error;
  }
  Error Of(const RailSpec& rail) const {
    const Error error = error_.value_or(Error{ENODEV, "no RDMA device has a port"});
    return {error.code, "rail " + rail.name + ": " + error.message};
  }

 private:
  static int Progress(int code) {
    return code == ENOSYS          ? 0
           : code == ENODEV        ? 1
           : code == ENETDOWN      ? 3
           : code == EADDRNOTAVAIL ? 4
                                   : 2;
  }

  std::optional<Error> error_;
};

Result<Port> ActivePort(const Context& context, uint8_t number, const RailSpec& rail) {
  XRCM_ASSIGN_OR_RETURN(Port port, ReadPort(context, number, rail));
  XRCM_RETURN_IF_ERROR(CheckActive(port));
  return port;
}

Result<Context> OpenFor(Transport transport, const std::string& device) {
  XRCM_ASSIGN_OR_RETURN(Context context, Context::Open(device));
  if (transport == Transport::kXrc) XRCM_RETURN_IF_ERROR(context.CheckXrc());
  return context;
}

}  // namespace

Result<Port> ReadPort(const Context& context, uint8_t number, const RailSpec& rail) {
  Port port;
  XRCM_ASSIGN_OR_RETURN(const ibv_port_attr attr, ReadLink(context, number, port));
  if (!port.active()) return port;
  XRCM_RETURN_IF_ERROR(ReadPkey(context, attr.pkey_tbl_len, rail, port));
  XRCM_RETURN_IF_ERROR(ReadAddress(context, attr.gid_tbl_len, rail, port));
  return port;
}

Status CheckActive(const Port& port) {
  if (port.active()) return {};
  const bool linked = port.state == IBV_PORT_INIT || port.state == IBV_PORT_ARMED;
  const char* why = port.address.link == LinkKind::kRoce
                        ? " is down. Check its cable, and that its interface is up (`rdma link`)"
                    : linked ? " has a link but is not active. Check that a subnet manager runs"
                             : " is down. Check its cable and switch port (`ibv_devinfo`)";
  return Error{ENETDOWN, "port " + port.name() + why};
}

Result<Port> ChoosePort(const RailSpec& rail, Transport transport) {
  ClosestMiss miss;
  const Result<std::vector<std::string>> devices =
      rail.device.empty() ? ListDevices() : std::vector{rail.device};
  if (!devices.ok()) {
    miss.Add(devices.error());
    return miss.Of(rail);
  }
  for (const std::string& device : *devices) {
    const Result<Context> context = OpenFor(transport, device);
    if (!context.ok()) {
      miss.Add(context.error());
      continue;
    }
    const int first = rail.port != 0 ? rail.port : 1;
    const int last = rail.port != 0 ? rail.port : context->limits().phys_port_cnt;
    for (int number = first; number <= last; ++number) {
      Result<Port> port = ActivePort(*context, number, rail);
      if (port.ok()) return port;
      miss.Add(port.error());
    }
  }
  return miss.Of(rail);
}

Result<std::vector<Port>> ListPorts() {
  XRCM_ASSIGN_OR_RETURN(const std::vector<std::string> devices, ListDevices());
  std::vector<Port> ports;
  for (const std::string& device : devices) {
    // A cgroup may hide some devices from this process; the rest are still worth showing.
    const Result<Context> context = Context::Open(device);
    if (!context.ok()) continue;
    for (int number = 1; number <= context->limits().phys_port_cnt; ++number) {
      if (Result<Port> port = ReadPort(*context, number, {}); port.ok()) {
        ports.push_back(*std::move(port));
      } else {
        XRCM_RETURN_IF_ERROR(ReadLink(*context, number, ports.emplace_back()));
      }
    }
  }
  return ports;
}

}  // namespace xrcm::verbs

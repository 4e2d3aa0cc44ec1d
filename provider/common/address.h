// An endpoint's name, as fi_getname gives it and as packets carry it. A plain value.
//
// A *service* is a number like a TCP port. An endpoint that has one publishes its queue under that
// rank. A *service name* is an address made of only a node and a service. It stands for whichever
// endpoint has them at the time, and is what the application sees of such an endpoint.

#ifndef PROVIDER_COMMON_ADDRESS_H_
#define PROVIDER_COMMON_ADDRESS_H_

#include <rdma/fabric.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace xrcm::ofi {

struct Address {
  static constexpr uint32_t kLastService = 65535;  // The daemon picks its own ranks far above.

  // Random, and never 0. It tells this endpoint from a later one with the same node and rank, which
  // can exist once the domain has ended on that node. In a service name, a hash of those two.
  uint64_t id = 0;
  uint32_t rank = 0;
  char node[51] = {};   // Use node_name and SetNodeName: a long name is packed.
  uint8_t version = 0;  // Of the wire protocol. Read it with protocol_version.

  // Applications keep addresses in byte arrays, with any alignment.
  static Address At(const void* bytes) {
    Address address;
    std::memcpy(&address, bytes, sizeof(address));
    return address;
  }

  bool valid() const { return id != 0 && node[0] != '\0'; }
  bool has_service() const { return rank != 0 && rank <= kLastService; }
  // The address must have a service.
  Address ServiceName() const;
  bool is_service_name() const { return has_service() && id == ServiceName().id; }
  // The form that the application sees.
  Address PublicName() const { return has_service() ? ServiceName() : *this; }
  uint32_t protocol_version() const;
  std::string node_name() const;
  // Every name that the daemon accepts fits. False for one that does not.
  [[nodiscard]] bool SetNodeName(std::string_view name);

  // xrcm://NODE:RANK, in printable ASCII whatever the address holds.
  std::string ToString() const;

  // As libfabric returns names: truncated to `*size`, which becomes the full size.
  void CopyTo(void* buffer, size_t* size) const {
    if (*size != 0) std::memcpy(buffer, this, std::min(*size, sizeof(*this)));
    *size = sizeof(*this);
  }
};

// Open MPI and MPICH give fi_getname a buffer of this size.
static_assert(sizeof(Address) == FI_NAME_MAX);

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_ADDRESS_H_

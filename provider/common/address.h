// An endpoint's name, as fi_getname gives it and as packets carry it. A plain value.

#ifndef PROVIDER_COMMON_ADDRESS_H_
#define PROVIDER_COMMON_ADDRESS_H_

#include <rdma/fabric.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>

namespace xrcm::ofi {

struct Address {
  // Random, and never 0. It tells this endpoint from a later one with the same node and rank, which
  // can exist once the domain has ended on that node.
  uint64_t id = 0;
  uint32_t rank = 0;
  char node[52] = {};  // Padded with zeros, if there is room.

  // Applications keep addresses in byte arrays, with any alignment.
  static Address At(const void* bytes) {
    Address address;
    std::memcpy(&address, bytes, sizeof(address));
    return address;
  }

  bool valid() const { return id != 0 && node[0] != '\0'; }
  std::string node_name() const { return {node, strnlen(node, sizeof(node))}; }

  // xrcm://NODE:RANK. The bytes may be anything, and the text goes to logs.
  std::string ToString() const {
    std::string name = node_name();
    std::ranges::replace_if(name, [](char c) { return c <= ' ' || c > '~'; }, '?');
    return "xrcm://" + name + ":" + std::to_string(rank);
  }

  // As libfabric returns names: truncated to `*size`, which becomes the full size.
  void CopyTo(void* buffer, size_t* size) const {
    if (*size != 0) std::memcpy(buffer, this, std::min(*size, sizeof(*this)));
    *size = sizeof(*this);
  }
};

// Open MPI and MPICH have room for no more.
static_assert(sizeof(Address) == FI_NAME_MAX);

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_ADDRESS_H_

#include "sim/softhca/common/layout.h"

#include <cinttypes>
#include <cstdio>

namespace softhca {

bool MrRecord::HasLost(uint64_t start, uint64_t bytes) {
  if (start >= lost_end || start + bytes <= lost_begin) return false;
  if (!loss_reported.exchange(true)) {
    std::fprintf(stderr,
                 "softhca: key 0x%x was used for address 0x%" PRIx64
                 ", which its process has unmapped or freed since it was registered. An adapter "
                 "would silently use the old pages; here the request fails\n",
                 key.load(), start);
  }
  return true;
}

}  // namespace softhca

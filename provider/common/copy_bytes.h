// A memcpy for payloads, which are often a word or two. Those it copies without a call.

#ifndef PROVIDER_COMMON_COPY_BYTES_H_
#define PROVIDER_COMMON_COPY_BYTES_H_

#include <cstring>

#include "provider/common/io_vector.h"

namespace xrcm::ofi {

// With no bytes, either address may be null.
inline void CopyBytes(char* out, Bytes bytes) {
  constexpr size_t kWord = 8;
  const size_t size = bytes.size();
  if (kWord <= size && size <= 2 * kWord) {
    std::memcpy(out, bytes.data(), kWord);
    std::memcpy(out + size - kWord, bytes.data() + size - kWord, kWord);
  } else if (size != 0) {
    std::memcpy(out, bytes.data(), size);
  }
}

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_COPY_BYTES_H_

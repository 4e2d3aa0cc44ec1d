// The application's memory for one message: a copy of its I/O vector. A plain value.

#ifndef PROVIDER_COMMON_IO_VECTOR_H_
#define PROVIDER_COMMON_IO_VECTOR_H_

#include <sys/uio.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

namespace xrcm::ofi {

inline constexpr size_t kMaxSegments = 4;

using Bytes = std::span<const char>;

// Copies the segments to `out`, one after the other.
inline void Gather(std::span<const iovec> segments, char* out) {
  for (const iovec& segment : segments) {
    if (segment.iov_len == 0) continue;  // Its address may be null.
    std::memcpy(out, segment.iov_base, segment.iov_len);
    out += segment.iov_len;
  }
}

class IoVector {
 public:
  // At most kMaxSegments. Empty ones are left out.
  void Assign(std::span<const iovec> segments) {
    size_t count = 0, size = 0;
    for (const iovec& segment : segments) {
      if (segment.iov_len == 0) continue;
      segments_[count++] = segment;
      size += segment.iov_len;
    }
    count_ = count;
    size_ = size;
  }
  void Clear() { count_ = size_ = 0; }
  void Assign(void* start, size_t size) {
    const iovec segment = {start, size};
    Assign({&segment, 1});
  }

  std::span<const iovec> segments() const { return {segments_, count_}; }
  size_t size() const { return size_; }
  char* start() const { return count_ != 0 ? static_cast<char*>(segments_[0].iov_base) : nullptr; }

  // The bytes from `offset` on, and at most `size` of them.
  IoVector Slice(size_t offset, size_t size = SIZE_MAX) const {
    IoVector slice;
    for (const iovec& segment : segments()) {
      const size_t skipped = std::min(offset, segment.iov_len);
      const size_t taken = std::min(size - slice.size_, segment.iov_len - skipped);
      offset -= skipped;
      if (taken == 0) continue;
      slice.segments_[slice.count_++] = {static_cast<char*>(segment.iov_base) + skipped, taken};
      slice.size_ += taken;
    }
    return slice;
  }

  void CopyTo(char* out) const { Gather(segments(), out); }

  // Copies as many of the bytes as fit into the segments.
  void Fill(Bytes bytes) const {
    for (const iovec& segment : segments()) {
      if (bytes.empty()) break;
      const size_t size = std::min(bytes.size(), segment.iov_len);
      std::memcpy(segment.iov_base, bytes.data(), size);
      bytes = bytes.subspan(size);
    }
  }

 private:
  iovec segments_[kMaxSegments];
  size_t count_ = 0;
  size_t size_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_COMMON_IO_VECTOR_H_

// The application's memory for one message: a copy of its I/O vector. A plain value.

#ifndef PROVIDER_BUFFERS_H_
#define PROVIDER_BUFFERS_H_

#include <sys/uio.h>

#include <algorithm>
#include <cstring>
#include <span>

namespace xrcm::ofi {

inline constexpr size_t kMaxSegments = 4;

using Bytes = std::span<const char>;

class Buffers {
 public:
  // At most kMaxSegments. Empty ones are left out.
  void Assign(std::span<const iovec> segments) {
    count_ = size_ = 0;
    for (const iovec& segment : segments) {
      if (segment.iov_len == 0) continue;
      segments_[count_++] = segment;
      size_ += segment.iov_len;
    }
  }
  void Assign(void* start, size_t size) {
    const iovec segment = {start, size};
    Assign({&segment, 1});
  }

  std::span<const iovec> segments() const { return {segments_, count_}; }
  size_t size() const { return size_; }
  char* start() const { return count_ != 0 ? static_cast<char*>(segments_[0].iov_base) : nullptr; }

  // At most that many bytes.
  Buffers First(size_t size) const {
    iovec cut[kMaxSegments];
    for (size_t i = 0; i < count_; ++i) {
      cut[i] = {segments_[i].iov_base, std::min(size, segments_[i].iov_len)};
      size -= cut[i].iov_len;
    }
    Buffers first;
    first.Assign({cut, count_});
    return first;
  }

  void CopyTo(char* out) const {
    for (const iovec& segment : segments()) {
      std::memcpy(out, segment.iov_base, segment.iov_len);
      out += segment.iov_len;
    }
  }

  // Takes as much as fits.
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

#endif  // PROVIDER_BUFFERS_H_

// The size of one CQ or send queue. Their rings are pinned, and Debian's default `ulimit -l` of
// 8 MiB holds only 60 send QPs of the default depth. So where that limit applies, a size that the
// caller left to the library shrinks as the process's rings fill it. Any thread may make one.
#ifndef CLIENT_LIB_ENDPOINT_RING_SIZE_H_
#define CLIENT_LIB_ENDPOINT_RING_SIZE_H_

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace xrcm::client {

// Counts against the process's limit for as long as it lives.
class RingSize {
 public:
  // In entries: while the rings take up to a quarter of the limit, up to half, and beyond.
  struct Choices {
    static Choices Exactly(uint32_t entries) { return {entries, entries, entries}; }

    uint32_t full;
    uint32_t reduced;
    uint32_t least;
  };

  RingSize() = default;
  RingSize(const Choices& choices, size_t entry_bytes);
  RingSize(RingSize&& other) noexcept { *this = std::move(other); }
  RingSize& operator=(RingSize&& other) noexcept;
  ~RingSize();

  uint32_t entries() const { return entries_; }
  size_t bytes() const { return BytesOf(entries_); }
  bool shrunk() const { return entries_ < full_; }
  // Whether its full size would have taken the process's rings past a quarter of the limit.
  bool crowded() const { return crowded_; }

  // Gives `create(entries())`. The count misses what the application has registered, so after
  // ENOMEM it tries once more, with the least size.
  template <typename Create>
  auto Make(const Create& create) {
    auto made = create(entries_);
    if (made.code() == ENOMEM && ShrinkToLeast()) made = create(entries_);
    return made;
  }

 private:
  size_t BytesOf(uint32_t entries) const;
  bool ShrinkToLeast();
  // Gives the bytes of all rings of the process.
  size_t Set(uint32_t entries);

  uint32_t entries_ = 0;
  uint32_t full_ = 0;
  uint32_t least_ = 0;
  size_t entry_bytes_ = 0;
  bool crowded_ = false;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_RING_SIZE_H_

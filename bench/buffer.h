// Registered memory, in slots of one size. One thread at a time.
#ifndef BENCH_BUFFER_H_
#define BENCH_BUFFER_H_

#include <infiniband/verbs.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "bench/system.h"

namespace xrcm::bench {

class Buffer {
 public:
  Buffer(ibv_pd* pd, size_t slots, size_t slot_bytes, int access = IBV_ACCESS_LOCAL_WRITE)
      : slot_bytes_(slot_bytes),
        bytes_(slots * slot_bytes),
        region_(ibv_reg_mr(pd, bytes_.data(), bytes_.size(), access), ibv_dereg_mr) {
    if (!region_) {
      CheckSystem(-1, "register " + std::to_string(bytes_.size()) + " bytes (see `ulimit -l`)");
    }
  }

  size_t slots() const { return bytes_.size() / slot_bytes_; }
  uint32_t rkey() const { return region_->rkey; }

  std::span<std::byte> operator[](size_t slot) {
    return {bytes_.data() + slot * slot_bytes_, slot_bytes_};
  }
  template <typename T>
  T& As(size_t slot) {
    return *reinterpret_cast<T*>((*this)[slot].data());
  }

  // For any part of this buffer.
  ibv_sge Element(std::span<const std::byte> part) const {
    return {.addr = reinterpret_cast<uintptr_t>(part.data()),
            .length = static_cast<uint32_t>(part.size()),
            .lkey = region_->lkey};
  }
  ibv_sge Element(size_t slot) { return Element((*this)[slot]); }

 private:
  size_t slot_bytes_;
  std::vector<std::byte> bytes_;
  std::unique_ptr<ibv_mr, int (*)(ibv_mr*)> region_;
};

}  // namespace xrcm::bench

#endif  // BENCH_BUFFER_H_

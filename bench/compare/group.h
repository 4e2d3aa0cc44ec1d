// The launcher's side channel: ranks exchange data through a hub over loopback TCP, as they would
// through PMIx. Waiting blocks, so a rank that has nothing to do takes no CPU from the others.
// One thread uses each object. Failures are thrown.
#ifndef BENCH_COMPARE_GROUP_H_
#define BENCH_COMPARE_GROUP_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/fd.h"
#include "bench/job/layout.h"

namespace xrcm::bench {

class Hub {
 public:
  Hub();

  uint16_t port() const { return port_; }
  // Serves exchanges until a rank leaves. While ranks join, it gives up if `abandon` hangs up.
  void Serve(uint32_t size, int abandon);

 private:
  Fd listener_;
  uint16_t port_ = 0;
};

class Group {
 public:
  Group(Layout layout, uint16_t hub_port);

  const Layout& layout() const { return layout_; }
  uint32_t rank() const { return layout_.rank; }
  uint32_t size() const { return layout_.size(); }

  // One item for each rank goes out, and one from each comes back.
  template <typename T>
  std::vector<T> Exchange(std::vector<T> items) {
    Send(std::as_bytes(std::span(items)));
    Receive(std::as_writable_bytes(std::span(items)));
    return items;
  }
  template <typename T>
  std::vector<T> Gather(const T& item) {
    return Exchange(std::vector<T>(size(), item));
  }

  // The halves of a barrier, between which a rank can do other work.
  void Arrive() { Send({}); }
  void AwaitOthers() { Receive({}); }
  void Barrier() {
    Arrive();
    AwaitOthers();
  }

 private:
  void Send(std::span<const std::byte> items);
  void Receive(std::span<std::byte> items);

  Layout layout_;
  Fd hub_;
};

}  // namespace xrcm::bench

#endif  // BENCH_COMPARE_GROUP_H_

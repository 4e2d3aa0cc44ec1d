// The memory behind a `struct xrcm_counters`. It is private at first. While it is shared, the
// client's slot of the domain's file is mapped at the same address, so the runtime's pointers stay
// valid. The runtime owns it, and a Domain that shares it keeps a weak pointer. Any thread.
#ifndef CLIENT_LIB_COUNTERS_H_
#define CLIENT_LIB_COUNTERS_H_

#include <memory>
#include <mutex>
#include <string_view>

#include "client/lib/host/fork.h"
#include "xrcm/counters.h"
#include "xrcm/result.h"

namespace xrcm::client {

class Counters {
 public:
  // The two ends of the runtime's ownership.
  static Result<xrcm_counters*> Create();
  static void Destroy(xrcm_counters* values);
  static const std::shared_ptr<Counters>& Of(xrcm_counters* values);

  Counters() = default;
  Counters(const Counters&) = delete;
  ~Counters();

  bool inherited() const { return inherited_.set(); }

  Status Share(int domain_file, uint32_t slot, uint64_t client_id);
  // Leaves the slot untouched, since the daemon may have given it to another client. What the
  // runtime counts during this call may be lost.
  void StopSharing();

  xrcm_traffic& FindOrAddNode(std::string_view node);

 private:
  // Copies the values to a new mapping, and moves that to their address. False if it could not.
  bool MoveInto(void* mapping);

  ForkFlag inherited_;
  std::mutex mutex_;
  xrcm_counters* values_ = nullptr;
  // Other processes can write to the slot, so the library relies only on these copies.
  size_t node_count_ = 1;
  bool shared_ = false;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_COUNTERS_H_

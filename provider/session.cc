#include "provider/session.h"

#include <sys/random.h>

#include <atomic>
#include <cstdlib>

#include "provider/provider.h"

namespace xrcm::ofi {
namespace {

// For programs that no launcher has named. Jobs can share it, since the daemon picks their ranks.
constexpr char kSharedDomain[] = "libfabric";

constexpr uint32_t kRequestsPerNode = 64;
constexpr uint32_t kRequestsInAll = 1024;
constexpr size_t kSendBuffersPerSlab = 32;
constexpr size_t kMaxRefillBatch = 16;
constexpr size_t kLongestWaitForDaemonMs = 30'000;

Failure FromLibrary(int code) { return code == 0 ? Failure{} : Failure{code, xrcm_last_error()}; }

Failure CheckRange(const char* variable, size_t value, size_t least, size_t most) {
  if (least <= value && value <= most) return {};
  return {FI_EINVAL, std::string(variable) + " is " + std::to_string(value) + "; set it to " +
                         std::to_string(least) + " to " + std::to_string(most)};
}

}  // namespace

// MPIs call fi_getinfo several times, so a yes is remembered.
bool Session::Available() {
  static std::atomic<bool> available = false;
  if (available) return true;
  if (const Failure failure = Session().Attach()) {
    FI_WARN(&provider, FI_LOG_CORE, "stepping aside: %s\n", failure.message.c_str());
    return false;
  }
  return available = true;
}

Failure Session::Open() {
  if (Failure failure = Attach()) return failure;
  if (Failure failure = CreateObjects()) return failure;
  for (uint64_t id = 0; id < receive_depth_; ++id) Recycle(id);
  Refill();
  Arm();
  return Publish();
}

Failure Session::Attach() {
  const Settings& wanted = settings();
  if (Failure bad = CheckRange("FI_XRCM_RX_BUFFERS", wanted.receive_buffers, 16, 16384)) return bad;
  if (Failure bad = CheckRange("FI_XRCM_TIMEOUT_MS", wanted.timeout_ms, 1, 600000)) return bad;

  char name[XRCM_NAME_MAX + 1];
  const int naming = xrcm_default_domain(name, sizeof(name));
  if (naming != 0 && naming != ENOENT) return FromLibrary(naming);
  const xrcm_options options = {
      .size = sizeof(options),
      .timeout_ms = static_cast<uint32_t>(std::min(wanted.timeout_ms, kLongestWaitForDaemonMs))};
  xrcm_domain* domain = nullptr;
  const int code = xrcm_open_domain(naming == 0 ? name : kSharedDomain, O_CREAT, &options, &domain);
  if (code != 0) return FromLibrary(code);
  domain_.reset(domain);

  const std::string node = xrcm_node(domain);
  if (node.size() > sizeof(address_.node)) {
    return {ENAMETOOLONG, "the node name " + node + " does not fit in an address; give it one of " +
                              std::to_string(sizeof(address_.node)) + " bytes or fewer"};
  }
  node.copy(address_.node, node.size());
  return {};
}

Failure Session::CreateObjects() {
  receive_depth_ = static_cast<uint32_t>(settings().receive_buffers);
  refill_batch_ = std::min<size_t>(receive_depth_ / 8, kMaxRefillBatch);
  recycled_.reserve(refill_batch_);
  cq_.reset(ibv_create_cq(xrcm_context(domain()), static_cast<int>(receive_depth_ + kRequestsInAll),
                          nullptr, nullptr, 0));
  if (!cq_) return FromErrno(errno, "cannot create a CQ");

  const xrcm_queue_options queue_options = {
      .size = sizeof(queue_options), .depth = receive_depth_, .cq = cq_.get()};
  xrcm_queue* queue = nullptr;
  if (const int code = xrcm_create_queue(domain(), &queue_options, &queue))
    return FromLibrary(code);
  queue_.reset(queue);

  const xrcm_endpoint_options endpoint_options = {.size = sizeof(endpoint_options),
                                                  .depth = kRequestsPerNode,
                                                  .max_inline = kMaxInline,
                                                  .cq_entries = kRequestsInAll,
                                                  .cq = cq_.get()};
  xrcm_endpoint* endpoint = nullptr;
  if (const int code = xrcm_create_endpoint(domain(), &endpoint_options, &endpoint)) {
    return FromLibrary(code);
  }
  endpoint_.reset(endpoint);

  if (!receive_slab_.Allocate(xrcm_pd(domain()), receive_depth_, IBV_ACCESS_LOCAL_WRITE) ||
      !AddSendBuffers()) {
    return FromErrno(errno, "cannot register the message buffers");
  }
  return {};
}

Failure Session::Publish() {
  while (address_.id == 0) {
    if (getentropy(&address_.id, sizeof(address_.id)) != 0) return FromErrno(errno, "getentropy");
  }
  const Greeting greeting = {.id = address_.id};
  xrcm_address published = {};
  int code = xrcm_publish(queue_.get(), XRCM_ANY_RANK, 0, &greeting, sizeof(greeting));
  if (code == 0) code = xrcm_queue_address(queue_.get(), &published);
  address_.rank = published.rank;
  return FromLibrary(code);
}

void Session::Refill() {
  if (recycled_.empty()) return;
  ibv_sge parts[kMaxRefillBatch];
  ibv_recv_wr requests[kMaxRefillBatch];
  for (size_t i = 0; i < recycled_.size(); ++i) {
    const PacketBuffer buffer = receive_slab_.buffer(recycled_[i]);
    parts[i] = {reinterpret_cast<uintptr_t>(buffer.bytes), kPacketSize, buffer.key};
    requests[i] = {recycled_[i], &requests[i + 1], &parts[i], 1};
  }
  requests[recycled_.size() - 1].next = nullptr;
  recycled_.clear();
  // There is always room, so only a broken SRQ refuses, and that has an event of its own.
  if (xrcm_post_receive(queue_.get(), requests, nullptr) != 0) {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "%s\n", xrcm_last_error());
  }
}

// Early, since the event takes a while to reach a thread that sleeps.
void Session::Arm() {
  if (xrcm_arm_queue(queue_.get(), receive_depth_ / 4 * 3) != 0) {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "%s\n", xrcm_last_error());
  }
}

// Only requests in flight hold one, so kRequestsInAll bounds their number.
PacketBuffer Session::TakeSendBuffer() {
  if (idle_send_buffers_.empty() && !AddSendBuffers()) return {};
  const PacketBuffer buffer = idle_send_buffers_.back();
  idle_send_buffers_.pop_back();
  return buffer;
}

bool Session::AddSendBuffers() {
  Slab slab;
  if (!slab.Allocate(xrcm_pd(domain()), kSendBuffersPerSlab, 0)) return false;
  const Slab& added = send_slabs_.emplace_back(std::move(slab));
  for (size_t i = 0; i < kSendBuffersPerSlab; ++i) GiveSendBuffer(added.buffer(i));
  return true;
}

bool Session::Slab::Allocate(ibv_pd* pd, size_t buffers, int access) {
  constexpr size_t kCacheLine = 64;
  memory.reset(static_cast<char*>(std::aligned_alloc(kCacheLine, buffers * kPacketSize)));
  if (memory) mr.reset(ibv_reg_mr(pd, memory.get(), buffers * kPacketSize, access));
  return mr != nullptr;
}

}  // namespace xrcm::ofi

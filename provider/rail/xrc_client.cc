#include "provider/rail/xrc_client.h"

#include <sys/random.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/memlock.h"
#include "provider/common/domain_name.h"

namespace xrcm::ofi {
namespace {

constexpr uint32_t kRequestsPerNode = 64;
// Once the send QPs take a quarter of `ulimit -l`. Its ring is one page, so 500 nodes fit in 8 MiB.
constexpr uint32_t kReducedRequestsPerNode = 8;
constexpr uint32_t kRequestsInAll = 1024;
constexpr size_t kBounceBuffersPerSlab = 16;
// Several rails divide kRequestsInAll and the bounce buffers, but each gets at least 1 in this
// many.
constexpr uint32_t kSmallestShare = 4;
constexpr std::chrono::milliseconds kLongestWaitForDaemon(30'000);

uint32_t SharesOf(const XrcClient::Options& options) {
  return std::min<uint32_t>(options.place.rail_count, kSmallestShare);
}

struct VerbsRegion final : RegionKeys {
  ~VerbsRegion() { Revoke(); }
  void Revoke() override {
    if (mr != nullptr) ibv_dereg_mr(std::exchange(mr, nullptr));
  }

  std::shared_ptr<xrcm_domain> domain;
  ibv_mr* mr = nullptr;
};

}  // namespace

uint64_t GreetedIdOf(xrcm_destination* destination) {
  size_t size = 0;
  const void* const published = xrcm_destination_data(destination, &size);
  Greeting greeting;
  if (size >= sizeof(greeting)) std::memcpy(&greeting, published, sizeof(greeting));
  return greeting.protocol == kProtocol && greeting.version == kProtocolVersion ? greeting.id : 0;
}

xrcm_options LibraryOptionsFor(const RailOptions& options) {
  const std::chrono::milliseconds timeout = std::min(options.timeout, kLongestWaitForDaemon);
  return {.size = sizeof(xrcm_options), .timeout_ms = static_cast<uint32_t>(timeout.count())};
}

XrcClient::XrcClient(Options options)
    : options_(std::move(options)),
      bounce_buffers_(*this, kMaxPacketSize, kBounceBuffersPerSlab / SharesOf(options_)) {}

Failure XrcClient::OpenDomain() {
  xrcm_options options = LibraryOptionsFor(options_.common);
  options.rail = options_.rail_name.c_str();
  xrcm_domain* domain = nullptr;
  const int code = xrcm_open_domain(ChooseDomainName().c_str(), O_CREAT, &options, &domain);
  if (code != 0) return FromLibrary(code);
  domain_.reset(domain, CloseDomain);

  address_.version = kProtocolVersion;
  if (address_.SetNodeName(xrcm_node(domain))) return {};
  return {ENAMETOOLONG, std::string("the node name ") + xrcm_node(domain) +
                            " does not fit in an address; use the provider of xrcmd's release"};
}

Failure XrcClient::CreateQueues() {
  xrcm_domain* const domain = domain_.get();
  event_fd_ = xrcm_event_fd(domain);
  if (event_fd_ < 0) return FromLibrary(EMFILE);
  wake_ups_.reset(ibv_create_comp_channel(xrcm_context(domain)));
  if (!wake_ups_ || fcntl(wake_ups_->fd, F_SETFL, O_NONBLOCK) != 0) {
    return FromErrno(errno, "cannot create a completion channel");
  }

  PinBudget& budget = PinBudget::Get();
  budget.SetLimit(LockedMemoryLimit().value_or(PinBudget::kNoLimit));
  const bool limited = budget.limit() != PinBudget::kNoLimit;
  // The budget does not see what the application has pinned, so the caches make all the room they
  // can. Endpoints are seldom opened.
  if (limited) budget.EvictAllIdle();
  const auto depth = static_cast<uint32_t>(options_.common.receive_buffers);
  const uint32_t requests = limited ? kRequestsInAll / SharesOf(options_) : kRequestsInAll;
  ring_claims_.ClaimCqAndSrq(depth + requests, depth);
  cq_.reset(ibv_create_cq(xrcm_context(domain), static_cast<int>(depth + requests), nullptr,
                          wake_ups_.get(), 0));
  if (!cq_) return FromErrno(errno, "cannot create a CQ");

  const xrcm_queue_options queue_options = {
      .size = sizeof(queue_options), .depth = depth, .cq = cq_.get()};
  xrcm_queue* queue = nullptr;
  if (const int code = xrcm_create_queue(domain, &queue_options, &queue)) return FromLibrary(code);
  queue_.reset(queue);

  const xrcm_endpoint_options endpoint_options = {.size = sizeof(endpoint_options),
                                                  .depth = kRequestsPerNode,
                                                  .max_inline = kMaxInlineSize,
                                                  .cq_entries = requests,
                                                  .cq = cq_.get(),
                                                  .reduced_depth = kReducedRequestsPerNode};
  xrcm_endpoint* endpoint = nullptr;
  if (const int code = xrcm_create_endpoint(domain, &endpoint_options, &endpoint)) {
    return FromLibrary(code);
  }
  endpoint_.reset(endpoint);
  work_fd_ = xrcm_endpoint_fd(endpoint);
  if (work_fd_ < 0) return FromLibrary(EMFILE);

  if (!receive_buffers_.Stock(*this, queue, depth, options_.place.rail_count) ||
      !bounce_buffers_.Grow()) {
    return FromErrno(errno, "cannot register the message buffers");
  }
  return {};
}

Failure XrcClient::PublishQueue(Address address) {
  const uint32_t service = options_.common.service;
  const uint32_t rank = address.id != 0 ? address.rank : service != 0 ? service : XRCM_ANY_RANK;
  while (address.id == 0) {
    if (getentropy(&address.id, sizeof(address.id)) != 0) return FromErrno(errno, "getentropy");
  }
  address_.id = address.id;
  const struct {
    Greeting greeting;
    PeerRail place;
  } data = {{.id = address.id}, options_.place};
  const size_t size = sizeof(Greeting) + (options_.place.rail_count > 1 ? sizeof(PeerRail) : 0);
  xrcm_address published = {};
  int code = xrcm_publish(queue_.get(), rank, 0, &data, size);
  if (code == EEXIST && service != 0) {
    return {FI_EADDRINUSE, "another endpoint of this node has service " + std::to_string(rank)};
  }
  if (code == 0) code = xrcm_queue_address(queue_.get(), &published);
  address_.rank = published.rank;
  return FromLibrary(code);
}

Region XrcClient::ExposeMemory(PageRange bytes, Access access, uint64_t remote_offset) {
  int flags = AllowsRemoteRead(access) ? IBV_ACCESS_REMOTE_READ : 0;
  if (access == Access::kLocalWrite) flags |= IBV_ACCESS_LOCAL_WRITE;
  if (AllowsRemoteWrite(access)) flags |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  auto region = std::make_shared<VerbsRegion>();
  region->domain = domain_;
  region->remote_offset = remote_offset;
  ibv_pd* const pd = xrcm_pd(domain());
  void* const start = reinterpret_cast<void*>(bytes.begin);
  region->mr = remote_offset == 0
                   ? ibv_reg_mr(pd, start, bytes.size(), flags)
                   : ibv_reg_mr_iova(pd, start, bytes.size(), bytes.begin + remote_offset, flags);
  if (region->mr == nullptr) return nullptr;
  region->lkeys.Set(rail_id(), region->mr->lkey);
  region->rkeys.Set(rail_id(), region->mr->rkey);
  return region;
}

void XrcClient::ClaimSendQueue(const std::string& node) {
  ring_claims_.ClaimSendQueue(node, kRequestsPerNode, kReducedRequestsPerNode);
}

}  // namespace xrcm::ofi

#include "bench/job/member.h"

#include <stdexcept>

namespace xrcm::bench {

Member::Member(const Layout& layout, const MemberOptions& options)
    : layout(layout),
      domain(Domain::Open(options.domain).value()),
      inbox(domain.pd(), std::min<size_t>(options.receives, options.most_buffers),
            options.message_bytes),
      queue(domain.CreateQueue({.depth = options.receives}).value()),
      endpoint(domain.CreateEndpoint(options.endpoint).value()) {
  if (domain.node() != layout.NodeOf(layout.rank)) {
    throw std::runtime_error("this rank belongs on " + layout.NodeOf(layout.rank) +
                             ", but its daemon is that of " + std::string(domain.node()) +
                             ". Ranks must fill the nodes in blocks (srun --distribution=block)");
  }
  for (size_t slot = 0; slot < options.receives; ++slot) PostReceive(slot);
}

std::vector<Destination> Member::ConnectToAll() {
  std::vector<Address> addresses;
  addresses.reserve(layout.size());
  for (uint32_t rank = 0; rank < layout.size(); ++rank) addresses.push_back(AddressOf(rank));
  return endpoint.Resolve(addresses).value();
}

void Member::CheckSent(const Completion& completion) const {
  if (completion.verdict == XRCM_VERDICT_DELIVERED) return;
  throw std::runtime_error("a request to " +
                           layout.Describe(Destination(completion.destination).address().rank) +
                           " failed: " + ibv_wc_status_str(completion.wc.status) +
                           " (verdict: " + xrcm_verdict_str(completion.verdict) + ")");
}

bool Member::HasMessage(const ibv_wc& completion) {
  if (completion.status == IBV_WC_SUCCESS) return true;
  if (completion.status == IBV_WC_WR_FLUSH_ERR) return false;
  throw std::runtime_error(std::string("a receive failed: ") +
                           ibv_wc_status_str(completion.status));
}

}  // namespace xrcm::bench

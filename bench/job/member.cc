#include "bench/job/member.h"

#include <cstring>
#include <stdexcept>

namespace xrcm::bench {
namespace {

// Nameplates are published under a rank that no job has, with the local rank as their index.
constexpr uint32_t kNameplateRank = kMaxRanks;

}  // namespace

Member::Member(Layout launched, const MemberOptions& options)
    : layout(std::move(launched)),
      domain(Domain::Open(options.domain).value()),
      inbox(domain.pd(), std::min<size_t>(options.receives, options.most_buffers),
            options.message_bytes),
      queue(domain.CreateQueue({.depth = options.receives}).value()),
      endpoint(domain.CreateEndpoint(options.endpoint).value()) {
  if (domain.node() != layout.NodeOf(layout.rank)) {
    throw std::runtime_error("this rank belongs on " + layout.NodeOf(layout.rank) +
                             ", but its daemon is that of " + std::string(domain.node()) +
                             ". xrcmd and the launcher must have the same name for a node");
  }
  for (size_t slot = 0; slot < options.receives; ++slot) PostReceive(slot);
  if (!layout.scattered) return;
  nameplate_ = domain.CreateQueue({.depth = 1}).value();
  nameplate_.Publish(kNameplateRank, layout.local_rank, std::as_bytes(std::span(&layout.rank, 1)))
      .value();
}

Address Member::AddressOf(uint32_t rank) {
  if (layout.node_index[rank] == Layout::kUnknownNode) LocateRanks();
  return {layout.NodeOf(rank), rank};
}

void Member::LocateRanks() {
  const uint32_t own_node = layout.node_index[layout.rank];
  // Each node starts with itself, so that they do not all ask the same daemon at once.
  for (size_t step = 0; step < layout.nodes.size(); ++step) {
    const uint32_t node = (own_node + step) % layout.nodes.size();
    std::vector<Address> addresses;
    for (uint32_t local_rank = 0; local_rank < layout.ranks_per_node[node]; ++local_rank) {
      if (node == own_node && local_rank == layout.local_rank) continue;
      addresses.push_back({layout.nodes[node], kNameplateRank, local_rank});
    }
    if (addresses.empty()) continue;
    const Result<std::vector<Destination>> nameplates = endpoint.Resolve(addresses, {.flags = 0});
    if (!nameplates) {
      throw std::runtime_error("cannot learn which ranks are on " + layout.nodes[node] + ": " +
                               nameplates.error().message);
    }
    for (const Destination nameplate : *nameplates) {
      uint32_t rank = 0;
      if (nameplate.data().size() != sizeof rank) {
        throw std::runtime_error("the ranks run different programs");
      }
      std::memcpy(&rank, nameplate.data().data(), sizeof rank);
      layout.Place(rank, node);
      endpoint.Release(nameplate).value();
    }
  }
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

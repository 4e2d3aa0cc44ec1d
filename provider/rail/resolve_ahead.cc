#include "provider/rail/resolve_ahead.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace xrcm::ofi {
namespace {

// A node's ranks are resolved ahead only once about one in this many has been asked for. That
// bounds the memory of a rank that has a few peers on each of many nodes.
constexpr size_t kMostHeldPerPeer = 8;

}  // namespace

int ResolveAhead::Resolve(const Address& peer, int flags, xrcm_destination*& out) {
  const std::string name = peer.node_name();
  Node& node = nodes_[name];
  xrcm_destination* held = nullptr;
  if (const auto entry = node.held.extract(peer.rank)) held = entry.mapped();
  // It may belong to an earlier endpoint, since a daemon of release 0.1.0 gives a new domain the
  // ranks of the last one. While it is held, xrcm_resolve would return it in place of the peer's.
  if (held != nullptr && GreetedIdOf(held) != peer.id) xrcm_release(std::exchange(held, nullptr));

  if (!node.batched && node.peers_asked_for >= node.list_after) flags |= XRCM_LIST_NEIGHBOURS;
  const xrcm_address where = {name.c_str(), peer.rank, 0};
  const int code = Start({&where, 1}, flags, &out);
  if (held != nullptr) xrcm_release(held);
  if (code == 0 && xrcm_destination_data(out, nullptr) == nullptr) ++node.peers_asked_for;
  return code;
}

void ResolveAhead::OnResolved(xrcm_destination* destination) {
  size_t count = 0;
  const uint32_t* const ranks = xrcm_destination_neighbours(destination, &count);
  xrcm_address found = {};
  if (count == 0 || xrcm_destination_address(destination, &found) != 0) return;
  Node& node = nodes_[found.node];
  node.list_after = std::max(node.list_after, count / kMostHeldPerPeer);
  if (node.peers_asked_for <= node.list_after || std::exchange(node.batched, true)) return;

  std::vector<xrcm_address> addresses;
  for (const uint32_t rank : std::span(ranks, count)) {
    if (rank > Address::kLastService) addresses.push_back({found.node, rank, 0});
  }
  std::vector<xrcm_destination*> destinations(addresses.size());
  // The result is ignored: if a peer is needed later, its own resolve reports any error.
  Start(addresses, XRCM_MUST_EXIST, destinations.data());
  for (size_t i = 0; i < addresses.size(); ++i) {
    if (destinations[i] == nullptr) continue;
    if (xrcm_destination_data(destinations[i], nullptr) != nullptr) {
      xrcm_release(destinations[i]);  // A route has it already.
    } else {
      node.held.emplace(addresses[i].rank, destinations[i]);
    }
  }
}

int ResolveAhead::Start(std::span<const xrcm_address> addresses, int flags,
                        xrcm_destination** out) {
  return xrcm_resolve(client_.endpoint(), addresses.data(), addresses.size(), XRCM_NOWAIT | flags,
                      static_cast<uint32_t>(client_.options().common.timeout.count()), out);
}

}  // namespace xrcm::ofi

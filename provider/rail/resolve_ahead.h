// Spares a rank that talks to many peers of one node a call to the daemon for each. Once it has met
// a share of that node's endpoints, it resolves all the others in one batch, and holds their
// destinations until they are asked for. The address vector cannot name them, because Open MPI
// inserts each address on first use. The XrcRail owns it, and uses it under the domain's lock.

#ifndef PROVIDER_RAIL_RESOLVE_AHEAD_H_
#define PROVIDER_RAIL_RESOLVE_AHEAD_H_

#include <span>
#include <string>
#include <unordered_map>

#include "provider/rail/xrc_client.h"

namespace xrcm::ofi {

class ResolveAhead {
 public:
  explicit ResolveAhead(XrcClient& client) : client_(client) {}

  // As xrcm_resolve with XRCM_NOWAIT.
  int Resolve(const Address& peer, int flags, xrcm_destination*& out);
  // For a destination from Resolve, once it is known.
  void OnResolved(xrcm_destination* destination);

 private:
  struct Node {
    size_t peers_asked_for = 0;
    // After this many peers, a resolve also asks for the node's other ranks. Collectives that use
    // trees or rings seldom meet more on one node.
    size_t list_after = 2;
    bool batched = false;
    // The destinations that were resolved ahead, by rank. Any that no peer needs are freed with the
    // endpoint.
    std::unordered_map<uint32_t, xrcm_destination*> held;
  };

  int Start(std::span<const xrcm_address> addresses, int flags, xrcm_destination** out);

  XrcClient& client_;
  std::unordered_map<std::string, Node> nodes_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_RAIL_RESOLVE_AHEAD_H_

// Lets an operator spell a node's name in any of the usual ways, while the core knows only the
// configuration's spelling. For the loop thread.
#ifndef DAEMON_SERVICES_RESPELLER_H_
#define DAEMON_SERVICES_RESPELLER_H_

#include <string>
#include <vector>

#include "base/node_names.h"
#include "daemon/core/node.h"
#include "xrcm/v1/admin.pb.h"

namespace xrcm::daemon {

class Respeller {
 public:
  explicit Respeller(Node& node) : node_(node) {}

  // After the node's settings have changed.
  void Reconfigure() {
    std::vector<std::string> names = {node_.settings().node};
    for (const auto& [peer, address] : node_.settings().peers) names.push_back(peer);
    names_ = NodeNames(std::move(names));
  }

  v1::ListRequest Respell(v1::ListRequest request) const {
    if (request.filter().has_node()) RespellNode(*request.mutable_filter());
    return request;
  }
  v1::PingPeerRequest Respell(v1::PingPeerRequest request) const {
    RespellNode(request);
    return request;
  }
  // A name with a domain may be that of a node which has left the configuration. Dropping the
  // domain could evict another node.
  v1::EvictPeerRequest Respell(v1::EvictPeerRequest request) const {
    if (names_.Respell(request.node()).size() >= request.node().size()) RespellNode(request);
    return request;
  }

 private:
  template <typename Message>
  void RespellNode(Message& message) const {
    // A node that has left the configuration keeps its link, and must not be taken for another.
    if (node_.links().all().contains(message.node())) return;
    message.set_node(names_.Respell(message.node()));
  }

  Node& node_;
  NodeNames names_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_RESPELLER_H_

// Finds the endpoints that service names stand for (see common/address.h). The ChannelTable owns
// it. Used under the domain's lock.
//
// A channel is always to one endpoint, so a server that restarts gets a new channel. While no live
// endpoint is known for a name, requests wait in a *placeholder*: a channel whose address is the
// name, and which never connects. It becomes the channel of the next endpoint that turns up,
// whether by a look-up or by introducing itself.

#ifndef PROVIDER_CHANNEL_SERVICE_TABLE_H_
#define PROVIDER_CHANNEL_SERVICE_TABLE_H_

#include <optional>
#include <unordered_map>
#include <vector>

#include "provider/channel/channel.h"

namespace xrcm::ofi {

class ServiceTable {
 public:
  explicit ServiceTable(const std::vector<Rail*>& rails) : rails_(rails) {}

  // These two ignore a channel unless it is to an endpoint that has a service.
  void Add(Channel& channel);
  void Remove(Channel& channel);

  // The channel of the latest endpoint with this name that is not known to be gone, or null.
  Channel* FindLive(const Address& name) const;

  // Call it in place of PostBacklog. It gives the endpoint's address once it is found, and fails
  // the placeholder's backlog if it cannot be.
  std::optional<Address> LookUp(Channel& placeholder);

 private:
  struct Service {
    std::vector<Channel*> channels;  // Oldest first.
    // The server may have only some of the rails, so all are asked.
    Route look_ups[kMaxRails];
    RailSet failed_look_ups = 0;
    // Only the first endpoint is waited for. Otherwise a client would learn of its server's end
    // only at the timeout.
    bool had_endpoint = false;
  };

  // kBusy until a rail has found it, or all have failed. Then `failure` has the last one's cause.
  RailStatus AskRails(Service& service, Address& address, Failure& failure);
  void EndLookUp(Service& service);

  const std::vector<Rail*>& rails_;
  std::unordered_map<uint64_t, Service> services_;  // By the name's id.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_SERVICE_TABLE_H_

#include "provider/channel/service_table.h"

#include <algorithm>

namespace xrcm::ofi {
namespace {

bool IsToServer(const Channel& channel) {
  return channel.address().has_service() && !channel.address().is_service_name();
}

}  // namespace

void ServiceTable::Add(Channel& channel) {
  if (!IsToServer(channel)) return;
  Service& service = services_[channel.address().ServiceName().id];
  service.channels.push_back(&channel);
  service.had_endpoint = true;
  rail_.Unwatch(service.look_up);
}

void ServiceTable::Remove(Channel& channel) {
  if (!IsToServer(channel)) return;
  std::erase(services_.at(channel.address().ServiceName().id).channels, &channel);
}

Channel* ServiceTable::FindLive(const Address& name) const {
  const auto service = services_.find(name.id);
  if (service == services_.end()) return nullptr;
  const std::vector<Channel*>& channels = service->second.channels;
  const auto live =
      std::find_if_not(channels.rbegin(), channels.rend(), std::mem_fn(&Channel::gone));
  return live != channels.rend() ? *live : nullptr;
}

std::optional<Address> ServiceTable::LookUp(Channel& placeholder) {
  Address found = placeholder.address();
  Service& service = services_[found.id];
  const bool wanted = placeholder.has_backlog() && !placeholder.has_failure_to_report();
  const RailStatus status =
      wanted ? rail_.LookUpService(found, /*wait=*/!service.had_endpoint, service.look_up)
             : RailStatus::kBusy;
  if (!wanted || status != RailStatus::kBusy) rail_.Unwatch(service.look_up);
  if (status == RailStatus::kBusy) return std::nullopt;
  // The daemon may hear of an endpoint's end later than its channel did.
  const auto is_found = [&](const Channel* channel) { return channel->address().id == found.id; };
  if (status != RailStatus::kOk) {
    placeholder.MarkFailed(rail_.last_failure().code, rail_.last_failure().message);
  } else if (std::ranges::any_of(service.channels, is_found)) {
    placeholder.MarkFailed(FI_EHOSTUNREACH, kPeerEnded);
  } else {
    return found;
  }
  return std::nullopt;
}

}  // namespace xrcm::ofi

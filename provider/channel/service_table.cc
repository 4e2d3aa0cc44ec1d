#include "provider/channel/service_table.h"

#include <algorithm>
#include <bit>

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
  EndLookUp(service);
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

RailStatus ServiceTable::AskRails(Service& service, Address& address, Failure& failure) {
  for (size_t i = 0; i < rails_.size(); ++i) {
    if ((service.failed_look_ups >> i & 1) != 0) continue;
    const RailStatus status =
        rails_[i]->LookUpService(address, /*wait=*/!service.had_endpoint, service.look_ups[i]);
    if (status == RailStatus::kOk) return status;
    if (status == RailStatus::kBusy) continue;
    service.failed_look_ups |= 1U << i;
    failure = rails_[i]->last_failure();
  }
  return std::popcount(service.failed_look_ups) == std::ssize(rails_) ? RailStatus::kFailed
                                                                      : RailStatus::kBusy;
}

void ServiceTable::EndLookUp(Service& service) {
  for (size_t i = 0; i < rails_.size(); ++i) rails_[i]->Unwatch(service.look_ups[i]);
  service.failed_look_ups = 0;
}

std::optional<Address> ServiceTable::LookUp(Channel& placeholder) {
  Address found = placeholder.address();
  Service& service = services_[found.id];
  const bool wanted = placeholder.has_backlog() && !placeholder.has_failure_to_report();
  Failure failure;
  const RailStatus status = wanted ? AskRails(service, found, failure) : RailStatus::kBusy;
  if (!wanted || status != RailStatus::kBusy) EndLookUp(service);
  if (status == RailStatus::kBusy) return std::nullopt;
  // The daemon may hear of an endpoint's end later than its channel did.
  const auto is_found = [&](const Channel* channel) { return channel->address().id == found.id; };
  if (status != RailStatus::kOk) {
    placeholder.MarkFailed(failure.code, failure.message);
  } else if (std::ranges::any_of(service.channels, is_found)) {
    placeholder.MarkFailed(FI_EHOSTUNREACH, kPeerEnded);
  } else {
    return found;
  }
  return std::nullopt;
}

}  // namespace xrcm::ofi

#include "daemon/core/handlers/spare_qps.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "proto/constants.h"

namespace xrcm::daemon {

void SpareQps::Expect(Domain& domain, ClientId client, uint32_t connections) {
  if (connections == 0) return;
  domain.spare_qps.clients.push_back(client);
  domain.spare_qps.expected += std::min(connections, protocol::kMaxExpectedNodes);
  PostponeExpiry(domain);
  CreateMore(domain);
}

bool SpareQps::Take(Domain& domain) {
  if (domain.spare_qps.count == 0) return false;
  --domain.spare_qps.count;
  PostponeExpiry(domain);
  return true;
}

bool SpareQps::DestroyAllOn(const std::string& rail) {
  bool any = false;
  domains_.ForEach([&](Domain& domain) {
    if (domain.key().rail != rail || domain.spare_qps.expected == 0) return;
    DestroyAllIn(domain);
    any = true;
  });
  return any;
}

void SpareQps::CreateMore(Domain& domain) {
  // Few, so that a connection which is asked for never waits behind many spares.
  constexpr size_t kMostAtATime = 8;
  auto& spares = domain.spare_qps;
  while (spares.creating < kMostAtATime &&
         domain.qps.all().size() + spares.count < spares.expected && HasRoomForOneMore(domain)) {
    ++spares.creating;
    ++spares.count;
    domain.RunJob(job::CreateSpareQp{},
                  [this, id = domain.id()](const Status& created) { OnCreated(id, created); });
  }
}

void SpareQps::OnCreated(DomainId id, const Status& created) {
  Domain* domain = domains_.FindById(id);
  if (!domain) return;
  --domain->spare_qps.creating;
  // If the spares were destroyed meanwhile, this one may have come too late for that.
  if (!created.ok() || domain->spare_qps.expected == 0) return DestroyAllIn(*domain);
  PostponeExpiry(*domain);
  CreateMore(*domain);
}

// Spares fill the user's quota only by half, so that a wrong hint does not lock other domains out.
bool SpareQps::HasRoomForOneMore(const Domain& domain) const {
  const auto held = [](const Domain& each) { return each.qps.all().size() + each.spare_qps.count; };
  return held(domain) < env_.limits().qps_per_domain &&
         domains_.SumForUser(domain.key().uid, held) < env_.limits().qps_per_user / 2;
}

void SpareQps::PostponeExpiry(Domain& domain) {
  env_.CancelTimer(domain.spare_qps.expiry);
  domain.spare_qps.expiry = env_.RunAfter(protocol::kLifeOfSpareQps, [this, id = domain.id()] {
    if (Domain* same = domains_.FindById(id)) DestroyAllIn(*same);
  });
}

void SpareQps::DestroyAllIn(Domain& domain) {
  domain.spare_qps.expected = 0;
  domain.spare_qps.count = 0;
  env_.CancelTimer(domain.spare_qps.expiry);
  domain.RunJob(job::DestroySpareQps{});

  std::vector<ClientId> clients = std::exchange(domain.spare_qps.clients, {});
  std::erase_if(clients, [&](ClientId client) { return !domain.clients.all().contains(client); });
  v1::Event event;
  event.mutable_spares_ended();
  domain.clients.Notify(clients, std::move(event));
}

}  // namespace xrcm::daemon

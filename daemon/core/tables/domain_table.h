// All the node's domains, and the indexes that span them. Node owns it. Loop thread only.
#ifndef DAEMON_CORE_TABLES_DOMAIN_TABLE_H_
#define DAEMON_CORE_TABLES_DOMAIN_TABLE_H_

#include <functional>
#include <map>
#include <vector>

#include "daemon/core/tables/domain.h"

namespace xrcm::daemon {

class DomainTable {
 public:
  explicit DomainTable(Environment& env) : env_(env) {}

  const std::map<DomainId, Domain>& all() const { return domains_; }
  // For changing what is in the domains. `visit` must not add or remove a domain.
  void ForEach(const std::function<void(Domain&)>& visit);
  Domain& at(DomainId id) { return domains_.at(id); }
  const Domain& at(DomainId id) const { return domains_.at(id); }
  const ClientIndex& client_index() const { return client_index_; }
  const SenderIndex& sender_index() const { return sender_index_; }

  // These return null for what does not exist, or no longer does.
  Domain* FindById(DomainId id) { return Find(domains_, id); }
  Domain* FindByKey(const DomainKey& key);
  Domain* FindByClient(ClientId client);
  const ReceiveQp* FindQp(QpRef ref) const;
  // Fails with ESTALE unless the client belongs to the calling process.
  Result<Domain*> Authenticate(const Caller& caller, ClientId client);

  // The open domains that match the filter and that the caller may see, in the order of their keys.
  std::vector<const Domain*> VisibleTo(const Caller& caller, const v1::Filter& filter = {}) const;
  size_t SumForUser(uint32_t uid, const std::function<size_t(const Domain&)>& count) const;
  // Fails with EDQUOT if one more of `what` would pass limits.qps_per_domain or qps_per_user.
  Status CheckQpQuota(const Domain& domain, const char* what,
                      const std::function<size_t(const Domain&)>& count) const;
  // Whether the indexes are empty too.
  bool empty() const;

  // The new domain is not open yet.
  Domain& Add(const DomainKey& key);
  // Erases all its rows. It must have no clients left.
  void Remove(DomainId id);

  // Takes every row but the node's, in the order of their keys. Returns false for one that is
  // damaged or contradicts earlier ones.
  bool Restore(const Row& row);

 private:
  Domain& Emplace(DomainId id, const DomainKey& key);

  Environment& env_;
  // The domains' tables refer to these two, so they are declared first.
  ClientIndex client_index_;
  SenderIndex sender_index_;
  std::map<DomainId, Domain> domains_;
  std::map<DomainKey, DomainId> by_key_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_DOMAIN_TABLE_H_

#include "daemon/core/tables/domain_table.h"

#include "daemon/core/describe.h"

namespace xrcm::daemon {

void DomainTable::ForEach(const std::function<void(Domain&)>& visit) {
  for (auto& [id, domain] : domains_) visit(domain);
}

Domain* DomainTable::FindByKey(const DomainKey& key) {
  const DomainId* id = Find(by_key_, key);
  return id ? FindById(*id) : nullptr;
}

Domain* DomainTable::FindByClient(ClientId client) {
  const DomainId* id = client_index_.FindDomainOf(client);
  return id ? FindById(*id) : nullptr;
}

const ReceiveQp* DomainTable::FindQp(QpRef ref) const {
  const Domain* domain = Find(domains_, ref.domain);
  return domain ? Find(domain->qps.all(), ref.qp) : nullptr;
}

Result<Domain*> DomainTable::Authenticate(const Caller& caller, ClientId client) {
  Domain* domain = FindByClient(client);
  if (domain && domain->key().uid == caller.uid &&
      domain->clients.at(client).process == caller.process) {
    return domain;
  }
  // Another process's client gives the same error as an unknown one, so that the caller cannot
  // learn which clients exist.
  return Error{ESTALE, StrCat("xrcmd on ", env_.node_name(),
                              " has no such client of this process: it was closed, an operator "
                              "destroyed its domain, its device went away, or the daemon lost "
                              "its state")};
}

std::vector<const Domain*> DomainTable::VisibleTo(const Caller& caller,
                                                  const v1::Filter& filter) const {
  std::vector<const Domain*> visible;
  for (const auto& [key, id] : by_key_) {
    const Domain& domain = at(id);
    if (domain.open() && (caller.privileged || caller.uid == key.uid) &&
        (!filter.has_uid() || filter.uid() == key.uid) &&
        (!filter.has_domain() || filter.domain() == key.name) &&
        (!filter.has_rail() || filter.rail() == key.rail) &&
        (!filter.has_job() || !domain.clients.FindByJob(filter.job()).empty())) {
      visible.push_back(&domain);
    }
  }
  return visible;
}

size_t DomainTable::SumForUser(uint32_t uid,
                               const std::function<size_t(const Domain&)>& count) const {
  size_t sum = 0;
  for (auto entry = by_key_.lower_bound({.uid = uid});
       entry != by_key_.end() && entry->first.uid == uid; ++entry) {
    sum += count(at(entry->second));
  }
  return sum;
}

Status DomainTable::CheckQpQuota(const Domain& domain, const char* what,
                                 const std::function<size_t(const Domain&)>& count) const {
  const Limits& limits = env_.limits();
  if (count(domain) >= limits.qps_per_domain) {
    return OverLimit(Describe(domain.key()), what, "qps_per_domain", limits.qps_per_domain,
                     env_.node_name());
  }
  const uint32_t uid = domain.key().uid;
  if (SumForUser(uid, count) >= limits.qps_per_user) {
    return OverLimit(User(uid), what, "qps_per_user", limits.qps_per_user, env_.node_name());
  }
  return {};
}

bool DomainTable::empty() const {
  return domains_.empty() && by_key_.empty() && client_index_.empty() &&
         sender_index_.by_node().empty();
}

Domain& DomainTable::Add(const DomainKey& key) {
  const DomainId id{env_.NewId()};
  by_key_[key] = id;
  return Emplace(id, key);
}

Domain& DomainTable::Emplace(DomainId id, const DomainKey& key) {
  return domains_.try_emplace(id, env_, id, key, client_index_, sender_index_).first->second;
}

void DomainTable::Remove(DomainId id) {
  if (at(id).open()) env_.EraseRow({id, RowKind::kDomain, 0});
  by_key_.erase(at(id).key());
  domains_.erase(id);
}

bool DomainTable::Restore(const Row& row) {
  if (row.key.kind == RowKind::kDomain) {
    Domain& domain = Emplace(row.key.domain, {});
    return domain.Restore(row) && by_key_.emplace(domain.key(), domain.id()).second;
  }
  Domain* domain = FindById(row.key.domain);
  return domain && domain->Restore(row);
}

}  // namespace xrcm::daemon

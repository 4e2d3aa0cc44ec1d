#include "provider/api/address_vector.h"

#include <climits>
#include <cstdio>

#include "provider/api/node_and_service.h"
#include "provider/api/provider.h"

namespace xrcm::ofi {
namespace {

const char* PrintAddress(fid_av*, const void* address, char* buffer, size_t* size) {
  const int length = Guarded(
      [&] { return std::snprintf(buffer, *size, "%s", Address::At(address).ToString().c_str()); });
  if (length < 0) return nullptr;
  *size = static_cast<size_t>(length) + 1;
  return buffer;
}

}  // namespace

int AddressVector::Open(fid_domain* domain, fi_av_attr* attr, fid_av** out, void* context) {
  if (attr == nullptr || attr->type > FI_AV_TABLE) return -FI_EINVAL;
  if (attr->name != nullptr || (attr->flags & ~(FI_SYMMETRIC | FI_EVENT)) != 0) {
    FI_WARN(&provider, FI_LOG_AV, "shared address vectors are not offered\n");
    return -FI_ENOSYS;
  }
  if (attr->type == FI_AV_UNSPEC) attr->type = FI_AV_TABLE;
  return Guarded([&] {
    *out = new AddressVector(static_cast<Domain*>(domain), (attr->flags & FI_EVENT) != 0, context);
    return 0;
  });
}

AddressVector::AddressVector(Domain* domain, bool asynchronous, void* context)
    : domain_(domain), asynchronous_(asynchronous) {
  static fi_ops_av operations = {
      .size = sizeof(fi_ops_av),
      .insert = Insert,
      .insertsvc =
          [](fid_av* av, const char* node, const char* service, fi_addr_t* index, uint64_t flags,
             void* user) { return InsertRange(av, node, 1, service, 1, index, flags, user); },
      .insertsym = InsertRange,
      .remove = Remove,
      .lookup = Lookup,
      .straddr = PrintAddress,
      .av_set = NotOffered,
  };
  fid = {FI_CLASS_AV, context, &closing_ops<AddressVector>};
  ops = &operations;
}

fi_addr_t AddressVector::IndexOf(uint64_t id) const {
  const auto found = index_of_.find(id);
  return found == index_of_.end() ? FI_ADDR_NOTAVAIL : found->second;
}

fi_addr_t AddressVector::Add(const Address& address) {
  fi_addr_t index = table_.size();
  if (unused_.empty()) {
    table_.push_back(address);
  } else {
    index = unused_.extract(unused_.begin()).value();
    table_[index] = address;
  }
  index_of_.emplace(address.id, index);
  return index;
}

int AddressVector::Bind(struct fid* other, uint64_t flags) {
  if (flags != 0) return -FI_EBADFLAGS;
  if (other == nullptr || !Is<EventQueue>(*other) || events_) return -FI_EINVAL;
  events_.Set(ObjectOf<EventQueue>(other));
  return 0;
}

template <typename CandidateAt>
int AddressVector::InsertEach(size_t count, const CandidateAt& candidate_at, fi_addr_t* indices,
                              uint64_t flags, void* context) {
  if ((flags & ~(FI_MORE | (asynchronous_ ? 0 : FI_SYNC_ERR))) != 0) return -FI_EBADFLAGS;
  const bool report_each = (flags & FI_SYNC_ERR) != 0;
  if (count > INT_MAX || (count != 0 && report_each && context == nullptr)) return -FI_EINVAL;
  if (asynchronous_ && !events_) return -FI_ENOEQ;
  if (domain_->inherited()) return -ECHILD;
  return Guarded([&] {
    std::vector<Candidate> candidates;
    candidates.reserve(count);
    for (size_t i = 0; i < count; ++i) candidates.push_back(candidate_at(i));

    const std::lock_guard lock(*domain_);
    uint64_t inserted = 0;
    for (size_t i = 0; i < count; ++i) {
      const auto& [address, failure] = candidates[i];
      const fi_addr_t index = failure ? FI_ADDR_NOTAVAIL : Add(address);
      if (indices != nullptr) indices[i] = index;
      if (report_each) static_cast<int*>(context)[i] = failure.code;
      if (!failure) {
        ++inserted;
        continue;
      }
      FI_WARN(&provider, FI_LOG_AV, "cannot insert address %zu: %s\n", i, failure.message.c_str());
      if (asynchronous_) events_->PushError({&fid, context, i}, failure);
    }
    if (!asynchronous_) return static_cast<int>(inserted);
    const fi_eq_entry completion = {&fid, context, inserted};
    events_->Push(FI_AV_COMPLETE, &completion, sizeof(completion));
    return 0;
  });
}

int AddressVector::Insert(fid_av* av, const void* addresses, size_t count, fi_addr_t* indices,
                          uint64_t flags, void* context) {
  if (count != 0 && addresses == nullptr) return -FI_EINVAL;
  const auto candidate_at = [addresses](size_t i) -> Candidate {
    const auto address = Address::At(static_cast<const char*>(addresses) + i * sizeof(Address));
    if (address.valid()) return {address};
    return {{}, {FI_EINVAL, "it came neither from fi_getname, nor from fi_getinfo with a service"}};
  };
  return static_cast<AddressVector*>(av)->InsertEach(count, candidate_at, indices, flags, context);
}

int AddressVector::InsertRange(fid_av* av, const char* node, size_t nodes, const char* service,
                               size_t services, fi_addr_t* indices, uint64_t flags, void* context) {
  if (nodes > INT_MAX || services > INT_MAX) return -FI_EINVAL;
  const auto candidate_at = [=](size_t i) -> Candidate {
    const std::optional<NodeAndService> names =
        NodeAndService(node, service).Advance(i / services, i % services);
    if (!names) return {{}, {FI_EINVAL, "a range of nodes needs a name that ends in a number"}};
    Candidate candidate;
    Address own;
    candidate.failure = ProbeRail(own);
    if (!candidate.failure) candidate.failure = names->Resolve(own, candidate.address);
    if (candidate.failure || candidate.address.valid()) return candidate;
    return {{}, {FI_EINVAL, "it needs a service, from 1 to 65535"}};
  };
  return static_cast<AddressVector*>(av)->InsertEach(nodes * services, candidate_at, indices, flags,
                                                     context);
}

int AddressVector::Remove(fid_av* av, fi_addr_t* indices, size_t count, uint64_t flags) {
  if (flags != 0) return -FI_EBADFLAGS;
  auto& self = *static_cast<AddressVector*>(av);
  if (self.domain_->inherited()) return -ECHILD;
  return Guarded([&] {
    const std::lock_guard lock(*self.domain_);
    int result = 0;
    for (size_t i = 0; i < count; ++i) {
      const Address* address = self.Find(indices[i]);
      if (address == nullptr) {
        result = -FI_EINVAL;
        continue;
      }
      self.unused_.insert(indices[i]);
      auto [entry, end] = self.index_of_.equal_range(address->id);
      while (entry != end && entry->second != indices[i]) ++entry;
      if (entry != end) self.index_of_.erase(entry);
      self.table_[indices[i]] = {};
    }
    return result;
  });
}

int AddressVector::Lookup(fid_av* av, fi_addr_t index, void* address, size_t* size) {
  auto& self = *static_cast<AddressVector*>(av);
  if (self.domain_->inherited()) return -ECHILD;
  const std::lock_guard lock(*self.domain_);
  const Address* found = self.Find(index);
  if (found == nullptr) return -FI_EINVAL;
  found->CopyTo(address, size);
  return 0;
}

}  // namespace xrcm::ofi

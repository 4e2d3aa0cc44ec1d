#include "provider/api/address_vector.h"

#include <cstdio>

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
  if (attr->name != nullptr || (attr->flags & ~FI_SYMMETRIC) != 0) {
    FI_WARN(&provider, FI_LOG_AV, "shared and asynchronous address vectors are not offered\n");
    return -FI_ENOSYS;
  }
  if (attr->type == FI_AV_UNSPEC) attr->type = FI_AV_TABLE;
  return Guarded([&] {
    *out = new AddressVector(static_cast<Domain*>(domain), context);
    return 0;
  });
}

AddressVector::AddressVector(Domain* domain, void* context) : domain_(domain) {
  static fi_ops_av operations = {
      .size = sizeof(fi_ops_av),
      .insert = Insert,
      .insertsvc = NotOffered,
      .insertsym = NotOffered,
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
  index_of_[address.id] = index;
  return index;
}

int AddressVector::Insert(fid_av* av, const void* addresses, size_t count, fi_addr_t* indices,
                          uint64_t flags, void* context) {
  if ((flags & ~(FI_MORE | FI_SYNC_ERR)) != 0) return -FI_EBADFLAGS;
  const bool report_each = (flags & FI_SYNC_ERR) != 0;
  if (count != 0 && (addresses == nullptr || (report_each && context == nullptr))) {
    return -FI_EINVAL;
  }
  auto& self = *static_cast<AddressVector*>(av);
  if (self.domain_->inherited()) return -ECHILD;
  return Guarded([&] {
    const std::lock_guard lock(*self.domain_);
    int inserted = 0;
    for (size_t i = 0; i < count; ++i) {
      const auto address = Address::At(static_cast<const char*>(addresses) + i * sizeof(Address));
      fi_addr_t index = FI_ADDR_NOTAVAIL;
      if (address.valid()) {
        index = self.Add(address);
        ++inserted;
      } else {
        FI_WARN(&provider, FI_LOG_AV, "address %zu did not come from fi_getname\n", i);
      }
      if (indices != nullptr) indices[i] = index;
      if (report_each) static_cast<int*>(context)[i] = address.valid() ? 0 : FI_EINVAL;
    }
    return inserted;
  });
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
      if (self.IndexOf(address->id) == indices[i]) self.index_of_.erase(address->id);
      self.unused_.insert(indices[i]);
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

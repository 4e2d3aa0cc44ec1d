// An address vector. FI_AV_MAP and FI_AV_TABLE are the same table, and inserting asks nothing of
// the daemon or the device. So even with FI_EVENT, an insert is over when its call returns. Its
// entry points take the domain's lock; the look-ups need it held.

#ifndef PROVIDER_API_ADDRESS_VECTOR_H_
#define PROVIDER_API_ADDRESS_VECTOR_H_

#include <set>
#include <unordered_map>
#include <vector>

#include "provider/api/domain.h"
#include "provider/api/event_queue.h"
#include "provider/common/address.h"

namespace xrcm::ofi {

class AddressVector : public fid_av, public Parent {
 public:
  using Fid = fid_av;

  static int Open(fid_domain* domain, fi_av_attr* attr, fid_av** out, void* context);

  const Domain* domain() const { return domain_.get(); }

  int Bind(struct fid* other, uint64_t flags);

  // Null if that entry is not in use.
  const Address* Find(fi_addr_t index) const {
    return index < table_.size() && table_[index].id != 0 ? &table_[index] : nullptr;
  }
  // FI_ADDR_NOTAVAIL if no entry has that Address::id.
  fi_addr_t IndexOf(uint64_t id) const;

 private:
  // An address to insert, or why there is none.
  struct Candidate {
    Address address;
    Failure failure;
  };

  AddressVector(Domain* domain, bool asynchronous, void* context);

  static int Insert(fid_av* av, const void* addresses, size_t count, fi_addr_t* indices,
                    uint64_t flags, void* context);
  static int InsertRange(fid_av* av, const char* node, size_t nodes, const char* service,
                         size_t services, fi_addr_t* indices, uint64_t flags, void* context);
  static int Remove(fid_av* av, fi_addr_t* indices, size_t count, uint64_t flags);
  static int Lookup(fid_av* av, fi_addr_t index, void* address, size_t* size);

  // What every form of insert shares. It calls `candidate_at(i)` without the lock.
  template <typename CandidateAt>
  int InsertEach(size_t count, const CandidateAt& candidate_at, fi_addr_t* indices, uint64_t flags,
                 void* context);
  fi_addr_t Add(const Address& address);

  const Use<Domain> domain_;
  const bool asynchronous_;
  Use<EventQueue> events_;
  std::vector<Address> table_;
  std::set<fi_addr_t> unused_;
  std::unordered_multimap<uint64_t, fi_addr_t> index_of_;  // An address can be inserted twice.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_ADDRESS_VECTOR_H_

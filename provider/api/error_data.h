// The err_data of the error entries of a completion queue or an event queue, which owns it. Used
// under that queue's lock.

#ifndef PROVIDER_API_ERROR_DATA_H_
#define PROVIDER_API_ERROR_DATA_H_

#include <cstddef>
#include <string_view>

#include "provider/common/address.h"

namespace xrcm::ofi {

class ErrorData {
 public:
  static constexpr size_t kMaxSize = 512;
  // The prov_errno of an entry whose err_data is an address. Otherwise it is `err`, with a
  // sentence.
  static constexpr int kHoldsAddress = 0x10000;

  // `data` and `size` are the entry's two fields. These fill the caller's buffer if it gave one,
  // and else lend their own until the next call.
  void GiveSentence(std::string_view sentence, void*& data, size_t& size);
  void GiveAddress(const Address& address, void*& data, size_t& size);

  // fi_cq_strerror and fi_eq_strerror.
  template <typename Queue>
  static const char* Describe(Queue*, int code, const void* data, char* buffer, size_t size) {
    return CopyDescription(code, data, buffer, size);
  }

 private:
  static const char* CopyDescription(int code, const void* data, char* buffer, size_t size);

  // A caller that reuses its entry passes back the buffer that it was lent.
  bool IsCallersBuffer(const void* data, size_t size) const {
    return size != 0 && data != nullptr && data != lent_;
  }

  alignas(Address) char lent_[kMaxSize] = {};
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_ERROR_DATA_H_

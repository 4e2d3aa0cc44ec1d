#include "provider/api/error_data.h"

#include <rdma/fi_errno.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

namespace xrcm::ofi {

void ErrorData::GiveSentence(std::string_view sentence, void*& data, size_t& size) {
  const bool callers = IsCallersBuffer(data, size);
  char* const text = callers ? static_cast<char*>(data) : lent_;
  const size_t length = sentence.copy(text, (callers ? std::min(size, kMaxSize) : kMaxSize) - 1);
  text[length] = '\0';
  data = text;
  // With a size, another queue would take our buffer for the caller's if the entry is reused.
  size = callers ? length + 1 : 0;
}

void ErrorData::GiveAddress(const Address& address, void*& data, size_t& size) {
  if (!IsCallersBuffer(data, size)) {
    data = lent_;
    size = sizeof(address);
  }
  size = std::min(size, sizeof(address));
  std::memcpy(data, &address, size);
}

const char* ErrorData::CopyDescription(int code, const void* data, char* buffer, size_t size) {
  const char* sentence = code == kHoldsAddress ? "the sender is not in the address vector"
                                               : static_cast<const char*>(data);
  if (sentence == nullptr || *sentence == '\0') sentence = fi_strerror(code);
  if (buffer == nullptr || size == 0) return sentence;
  std::snprintf(buffer, size, "%s", sentence);
  return buffer;
}

}  // namespace xrcm::ofi

#include "daemon/core/admin/page.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace xrcm::daemon {
namespace {

constexpr uint32_t kMaxPageSize = 1000;

}  // namespace

Page::Position::Position(const DomainKey& key)
    : Position(Position().With(key.uid).With(key.name).With(key.rail)) {}

Page::Position Page::Position::With(uint64_t number) const {
  Position next = *this;
  absl::StrAppend(&next.text_, absl::Hex(number, absl::kZeroPad16));
  return next;
}

Page::Position Page::Position::With(const std::string& text) const {
  Position next = *this;
  // The dot sorts before every hexadecimal digit, so a string sorts before any longer one that
  // starts with it.
  absl::StrAppend(&next.text_, absl::BytesToHexString(text), ".");
  return next;
}

Page::Page(const v1::ListRequest& request)
    : last_(request.page_token()),
      room_(request.page_size() ? std::min(request.page_size(), kMaxPageSize) : kMaxPageSize) {}

bool Page::TryAdd(const Position& position) {
  if (position.text_ <= last_) return false;
  more_ = room_ == 0;
  if (more_) return false;
  --room_;
  last_ = position.text_;
  return true;
}

}  // namespace xrcm::daemon

// One page of an Admin list. A page token is the position of the page's last item, so items that
// come or go between pages cause no other item to be repeated or skipped. One thread.
#ifndef DAEMON_CORE_ADMIN_PAGE_H_
#define DAEMON_CORE_ADMIN_PAGE_H_

#include <string>

#include "daemon/core/types.h"
#include "xrcm/v1/admin.pb.h"

namespace xrcm::daemon {

class Page {
 public:
  // An item's sort key. Positions compare field by field, in the order of the With calls.
  class Position {
   public:
    Position() = default;
    explicit Position(const DomainKey& key);
    Position With(uint64_t number) const;
    Position With(const std::string& text) const;

   private:
    friend Page;
    std::string text_;
  };

  explicit Page(const v1::ListRequest& request);

  // Call it for each matching item, in order. Returns whether the item belongs on this page.
  bool TryAdd(const Position& position);
  bool full() const { return more_; }
  std::string next_token() const { return more_ ? last_ : ""; }

 private:
  std::string last_;
  uint32_t room_;
  bool more_ = false;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_ADMIN_PAGE_H_

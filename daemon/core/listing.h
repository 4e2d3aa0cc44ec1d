// What the Admin service's lists share: who sees what, and paging.
#ifndef DAEMON_CORE_LISTING_H_
#define DAEMON_CORE_LISTING_H_

#include <string>
#include <vector>

#include "daemon/core/node.h"

namespace xrcm::daemon {

// In the order of their keys.
std::vector<const Domain*> VisibleDomains(const Node& node, const Caller& caller,
                                          const v1::Filter& filter);

uint64_t AgeMs(const Node& node, Time since);

// A page token is the position of the page's last item, so that items which come or go between
// pages make no other appear twice or not at all.
class Page {
 public:
  // Compares as the values that were appended do, one after another.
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

  // Offer the matching items in order, and list those for which this gives true.
  bool Takes(const Position& position);
  bool full() const { return more_; }
  std::string next_token() const { return more_ ? last_ : ""; }

 private:
  std::string last_;
  uint32_t room_;
  bool more_ = false;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_LISTING_H_

// Pairs messages with receives, each with the earliest that fits. An endpoint has one matcher for
// tagged messages and one for the rest. It owns neither, and is used under the domain's lock.

#ifndef PROVIDER_MATCHER_H_
#define PROVIDER_MATCHER_H_

#include <cstdint>
#include <vector>

#include "provider/buffers.h"
#include "provider/list.h"
#include "provider/wire.h"

namespace xrcm::ofi {

struct Peer;
struct Mailbox;

// Which messages a receive takes.
struct Filter {
  Mailbox* source = nullptr;  // Null for any.
  uint64_t tag = 0;
  uint64_t ignore = 0;

  bool AllowsTag(uint64_t other) const { return ((tag ^ other) & ~ignore) == 0; }
};

struct Receive {
  Link<Receive> in_source, in_all;
  uint64_t order = 0;
  Filter filter;
  Buffers buffers;
  void* context = nullptr;
  uint64_t flags = 0;  // FI_MSG or FI_TAGGED, FI_COMPLETION, FI_MULTI_RECV.

  // With FI_MULTI_RECV.
  size_t used = 0;
  size_t least_room = 0;
  int landing = 0;       // Messages that are matched and not yet complete.
  bool retired = false;  // It takes no more, and is released when those have landed.
  int cut_short = 0;     // The errno that its release reports.
};

// A message that has arrived, or for a rendezvous its description.
struct Message {
  Peer* peer = nullptr;
  Header header = {};
  uint64_t cookie = 0;
  size_t size = 0;
  Bytes body;  // The payload, or the RemoteSegments.
};

struct Unexpected {
  Link<Unexpected> in_source, in_all;
  Mailbox* source = nullptr;
  Message message;
  std::vector<char> storage;  // Of the body.
};

// One source's share of a matcher, so that no search for it passes what other sources have queued.
struct Mailbox {
  List<Receive, &Receive::in_source> receives;
  List<Unexpected, &Unexpected::in_source> messages;
};

class Matcher {
 public:
  void Add(Receive* receive) {
    receive->order = ++posted_;
    ListOf(*receive).PushBack(receive);
    receives_.PushBack(receive);
  }
  void Remove(Receive* receive) {
    ListOf(*receive).Remove(receive);
    receives_.Remove(receive);
  }
  void Add(Unexpected* message) {
    message->source->messages.PushBack(message);
    messages_.PushBack(message);
  }
  void Remove(Unexpected* message) {
    message->source->messages.Remove(message);
    messages_.Remove(message);
  }

  // Each of these gives null if there is none.

  Receive* FindReceive(const Mailbox& source, uint64_t tag) const {
    const auto allows = [tag](const Receive& receive) { return receive.filter.AllowsTag(tag); };
    Receive* const directed = source.receives.Find(allows);
    Receive* const wild = any_source_.Find([&](const Receive& receive) {
      return allows(receive) || (directed != nullptr && directed->order < receive.order);
    });
    return wild == nullptr || (directed != nullptr && directed->order < wild->order) ? directed
                                                                                     : wild;
  }

  Unexpected* FindMessage(const Filter& filter) const {
    const auto allowed = [&](const Unexpected& unexpected) {
      return filter.AllowsTag(unexpected.message.header.tag);
    };
    return filter.source != nullptr ? filter.source->messages.Find(allowed)
                                    : messages_.Find(allowed);
  }

  Receive* FindByContext(const void* context) const {
    return receives_.Find([=](const Receive& receive) { return receive.context == context; });
  }

  Receive* oldest_receive() const { return receives_.front(); }

 private:
  List<Receive, &Receive::in_source>& ListOf(const Receive& receive) {
    return receive.filter.source != nullptr ? receive.filter.source->receives : any_source_;
  }

  uint64_t posted_ = 0;
  List<Receive, &Receive::in_source> any_source_;
  List<Receive, &Receive::in_all> receives_;
  List<Unexpected, &Unexpected::in_all> messages_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_MATCHER_H_

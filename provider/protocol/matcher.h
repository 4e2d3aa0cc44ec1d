// Pairs messages with receives, each with the earliest that fits. An endpoint has one matcher for
// tagged messages and one for the rest. It owns neither, and is used under the domain's lock.

#ifndef PROVIDER_PROTOCOL_MATCHER_H_
#define PROVIDER_PROTOCOL_MATCHER_H_

#include <cstdint>
#include <vector>

#include "provider/common/io_vector.h"
#include "provider/common/list.h"
#include "provider/protocol/packets.h"
#include "provider/protocol/wait_list.h"

namespace xrcm::ofi {

struct Peer;
struct SourceQueues;

// Which messages a receive takes.
struct Filter {
  SourceQueues* source = nullptr;  // Null for any.
  uint64_t tag = 0;
  uint64_t ignore = 0;

  bool AllowsTag(uint64_t other) const { return ((tag ^ other) & ~ignore) == 0; }
};

// A receive that the application has posted.
struct Receive : Pooled<Receive> {
  Link<Receive> in_source, in_all;
  uint64_t order = 0;  // Rises with each post.
  Filter filter;
  IoVector buffers;
  void* context = nullptr;
  uint64_t flags = 0;  // FI_MSG or FI_TAGGED, FI_COMPLETION, FI_MULTI_RECV.

  int deliveries = 0;   // Messages that it has matched, and that are not yet complete.
  bool closed = false;  // It takes no more messages, and ends when those are complete.

  // With FI_MULTI_RECV.
  size_t used = 0;
  size_t min_room = 0;
  int release_error = 0;  // The errno with which its buffer is given back, if it was cut short.

  WaitEntry wait;  // While it is in its matcher.
};

// A message that has arrived, or for a rendezvous its description.
struct Message {
  Peer* peer = nullptr;
  Header header = {};
  uint64_t cookie = 0;
  size_t size = 0;
  Bytes body;  // The payload, or the Envelope.
};

// A message that arrived before any receive that it fits.
struct Unexpected : Pooled<Unexpected> {
  Link<Unexpected> in_source, in_all;
  SourceQueues* source = nullptr;
  Message message;
  std::vector<char> storage;  // Of the body.
};

// The receives that name one source, and that source's unexpected messages. With these, a search
// for one source need not walk past what all the others have queued.
struct SourceQueues {
  List<Receive, &Receive::in_source> receives;
  List<Unexpected, &Unexpected::in_source> messages;
  PeerName name;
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
    receive->wait.End();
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

  Receive* FindReceive(const SourceQueues& source, uint64_t tag) const {
    const auto allows = [tag](const Receive& receive) { return receive.filter.AllowsTag(tag); };
    Receive* const directed = source.receives.Find(allows);
    // This search stops at the first receive that fits, or that is younger than `directed`.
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

  // Lists the receives that were posted since the last survey. A multi-receive is a standing
  // buffer, for which nobody waits.
  void SurveyWaits(WaitList& waits) {
    Receive* first_new = nullptr;
    for (Receive* each = receives_.back(); each != nullptr && !each->wait.listed();
         each = each->in_all.previous) {
      first_new = each;
    }
    for (Receive* each = first_new; each != nullptr; each = each->in_all.next) {
      if ((each->flags & FI_MULTI_RECV) != 0) continue;
      const SourceQueues* const source = each->filter.source;
      waits.Add(each->wait, XRCM_OPERATION_RECEIVE, source != nullptr ? source->name : PeerName{},
                each->buffers.size());
    }
  }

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

#endif  // PROVIDER_PROTOCOL_MATCHER_H_

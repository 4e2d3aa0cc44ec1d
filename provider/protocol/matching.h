// What is matched: receives, messages, and the filters that say which fit each other. Plain values,
// used under the domain's lock.

#ifndef PROVIDER_PROTOCOL_MATCHING_H_
#define PROVIDER_PROTOCOL_MATCHING_H_

#include <array>
#include <cstdint>
#include <vector>

#include "provider/common/hash_index.h"
#include "provider/common/io_vector.h"
#include "provider/common/list.h"
#include "provider/protocol/packets.h"
#include "provider/protocol/wait_list.h"

namespace xrcm::ofi {

struct Peer;
struct SourceQueues;

// A search walks this many items of a queue, which is quicker than an index for most programs. If
// that does not end it, the queue is indexed until it is empty again.
inline constexpr size_t kLongestWalk = 16;

// What a filter looks at. An MPI has only a few of these: with and without a source, and with and
// without a tag.
struct Pattern {
  bool any_source = false;
  uint64_t ignore = 0;

  friend bool operator==(const Pattern&, const Pattern&) = default;
};

// Which messages a receive takes.
struct Filter {
  SourceQueues* source = nullptr;  // Null for any.
  uint64_t tag = 0;
  uint64_t ignore = 0;

  // The one filter of that pattern which takes such a message.
  static Filter Taking(const Pattern& pattern, SourceQueues* source, uint64_t tag) {
    return {pattern.any_source ? nullptr : source, tag, pattern.ignore};
  }

  Pattern pattern() const { return {source == nullptr, ignore}; }
  bool AllowsTag(uint64_t other) const { return ((tag ^ other) & ~ignore) == 0; }
  // Filters that take the same messages are equal, and have the same hash.
  bool operator==(const Filter& other) const {
    return source == other.source && ignore == other.ignore && AllowsTag(other.tag);
  }
  // Neighbouring tags get neighbouring buckets, so a program that counts its tags stays in the
  // cache.
  uint64_t Hash() const {
    constexpr uint64_t kRun = 512;
    const uint64_t bits = tag & ~ignore;
    return MixBits(MixBits(bits / kRun) + reinterpret_cast<uintptr_t>(source) + ignore) +
           bits % kRun;
  }
};

// A receive that the application has posted.
struct Receive : Pooled<Receive> {
  // A lookup reads only these three, so they come together.
  Link<Receive> by_filter;
  Filter filter;
  uint64_t order = 0;  // Rises with each post.

  Link<Receive> in_source, in_all, by_context;
  void* context = nullptr;
  IoVector buffers;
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
  // The most patterns by which the messages are indexed at a time.
  static constexpr size_t kIndexes = 6;

  Link<Unexpected> in_source, in_all;
  SourceQueues* source = nullptr;
  Message message;
  std::vector<char> storage;  // Of the body.
  std::array<Link<Unexpected>, kIndexes> by_pattern;
};

// The receives that name one source, and that source's unexpected messages. With these, a search
// for one source need not walk past what all the others have queued.
struct SourceQueues {
  List<Receive, &Receive::in_source> receives;
  List<Unexpected, &Unexpected::in_source> messages;
  PeerName name;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_PROTOCOL_MATCHING_H_

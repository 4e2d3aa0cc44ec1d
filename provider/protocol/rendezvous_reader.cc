#include "provider/protocol/rendezvous_reader.h"

#include <algorithm>

namespace xrcm::ofi {
namespace {

// Far below any adapter's largest message, and short enough not to hold up the other ranks that
// share the QP for long.
constexpr uint64_t kLargestRead = 8 << 20;

}  // namespace

void RendezvousReader::ReadMessage(const Message& message, const IoVector& into, Callback done) {
  Transfer& transfer = *transfers_.Take();
  transfer.owner = this;
  transfer.peer = message.peer;
  transfer.cookie = message.cookie;
  transfer.done = std::move(done);
  transfer.local = transfer.remote = {};
  std::memcpy(transfer.remote.data(), message.body.data(), message.body.size());

  const IoVector used = into.First(message.size);
  const Failure failure = mr_cache_.Register(used, Access::kLocalWrite, transfer.regions);
  for (size_t i = 0; !failure && i < used.segments().size(); ++i) {
    const auto& [start, size] = used.segments()[i];
    transfer.local[i] = {reinterpret_cast<uintptr_t>(start), size, transfer.regions[i]->lkey};
  }
  transfer.OnEnded(failure);  // Submits the first read, or ends the transfer.
}

bool RendezvousReader::Transfer::PrepareNextRead() {
  const auto unfinished = [](const RemoteSegment& segment) { return segment.size != 0; };
  const auto to = std::ranges::find_if(local, unfinished);
  const auto from = std::ranges::find_if(remote, unfinished);
  if (to == local.end() || from == remote.end()) return false;
  const uint64_t size = std::min({to->size, from->size, kLargestRead});
  extent = {.local_address = to->address,
            .remote_address = from->address,
            .size = static_cast<uint32_t>(size),
            .lkey = static_cast<uint32_t>(to->key),
            .rkey = static_cast<uint32_t>(from->key)};
  for (RemoteSegment* segment : {to, from}) {
    segment->address += size;
    segment->size -= size;
  }
  return true;
}

void RendezvousReader::Transfer::OnEnded(const Failure& failure) {
  if (!failure && PrepareNextRead()) return peer->Submit(*this);
  owner->acks_.SendAck(*peer, cookie, failure.code);
  regions = {};
  done(failure);
  owner->transfers_.Give(this);
}

}  // namespace xrcm::ofi

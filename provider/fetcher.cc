#include "provider/fetcher.h"

namespace xrcm::ofi {
namespace {

// Far below any adapter's largest message, and short enough not to hold up the other ranks that
// share the QP for long.
constexpr uint64_t kLargestRead = 8 << 20;

}  // namespace

void Fetcher::Fetch(const Message& message, const Buffers& into, Callback done) {
  Reading& reading = *readings_.Take();
  reading.fetcher = this;
  reading.peer = message.peer;
  reading.is_read = true;
  reading.cookie = message.cookie;
  reading.done = std::move(done);
  reading.local = reading.remote = {};
  std::memcpy(reading.remote.data(), message.body.data(), message.body.size());

  const Buffers used = into.First(message.size);
  const Failure failure = registrar_.Register(used, IBV_ACCESS_LOCAL_WRITE, reading.regions);
  for (size_t i = 0; !failure && i < used.segments().size(); ++i) {
    const auto& [start, size] = used.segments()[i];
    reading.local[i] = {reinterpret_cast<uintptr_t>(start), size, reading.regions[i]->lkey};
  }
  reading.OnEnded(failure);
}

bool Fetcher::Reading::PrepareNext() {
  const auto unfinished = [](const RemoteSegment& segment) { return segment.size != 0; };
  const auto to = std::ranges::find_if(local, unfinished);
  const auto from = std::ranges::find_if(remote, unfinished);
  if (to == local.end() || from == remote.end()) return false;
  const uint64_t size = std::min({to->size, from->size, kLargestRead});
  read_into = {to->address, static_cast<uint32_t>(size), static_cast<uint32_t>(to->key)};
  read_from = *from;
  for (RemoteSegment* segment : {to, from}) {
    segment->address += size;
    segment->size -= size;
  }
  return true;
}

void Fetcher::Reading::OnEnded(const Failure& failure) {
  if (!failure && PrepareNext()) return fetcher->transport_.Submit(this);
  fetcher->Answer(*peer, cookie, failure.code);
  regions = {};
  done(failure);
  fetcher->readings_.Give(this);
}

// The sender has no deadline for its answer, so only the sender's end excuses it.
void Fetcher::Reply::OnEnded(const Failure& failure) {
  delays_close = false;
  if (failure && !peer->gone) return fetcher->transport_.Submit(this);
  fetcher->replies_.Give(this);
}

void Fetcher::Answer(Peer& peer, uint64_t cookie, int code) {
  if (peer.gone) return;
  Reply& reply = *replies_.Take();
  reply.fetcher = this;
  reply.peer = &peer;
  // A close gives the sender an error too, and need not wait for a peer that has already failed.
  reply.delays_close = code == 0;
  reply.SetPacket({.tag = cookie, .data = static_cast<uint64_t>(code), .kind = PacketKind::kDone});
  transport_.Submit(&reply);
}

}  // namespace xrcm::ofi

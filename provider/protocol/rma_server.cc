#include "provider/protocol/rma_server.h"

#include <algorithm>

#include "provider/protocol/atomics.h"

namespace xrcm::ofi {
namespace {

Atomic AtomicOf(const RmaRequest& request) { return {request.datatype, request.op}; }

bool Modifies(const RmaRequest& request) {
  return request.is_atomic != 0 ? AtomicOf(request).has_operands() : request.wants_result == 0;
}

bool IsWellFormed(const RmaRequest& request, Bytes inputs) {
  if (request.size > kMaxServedSize || request.offset > request.total_size ||
      request.size > request.total_size - request.offset) {
    return false;
  }
  size_t input_count = Modifies(request) ? 1 : 0;
  if (request.is_atomic != 0) {
    const size_t element = AtomicOf(request).ElementSize();
    if (element == 0 || request.size % element != 0) return false;
    input_count += AtomicOf(request).compares() ? 1 : 0;
  }
  return inputs.size() == input_count * request.size;
}

// `result` is null unless the request wants one.
void Execute(const RmaRequest& request, char* target, Bytes inputs, char* result) {
  if (request.is_atomic != 0) {
    const Atomic atomic = AtomicOf(request);
    ApplyAtomic(atomic, target, request.size, atomic.has_operands() ? inputs.data() : nullptr,
                atomic.compares() ? inputs.data() + request.size : nullptr, result);
  } else if (result != nullptr) {
    std::copy_n(target, request.size, result);
  } else {
    std::ranges::copy(inputs, target);
  }
}

}  // namespace

// Pinning.

Region RmaServer::Pin(const ExposedRegion& region) {
  const uint64_t rights = region.access & options_.access;
  if (!may_pin_ || rights == 0 || region.size == 0 || !options_.regions->has_provider_keys()) {
    return nullptr;
  }
  Access access = Access::kRemoteReadAndWrite;
  if (rights == FI_REMOTE_READ) access = Access::kRemoteRead;
  if (rights == FI_REMOTE_WRITE) access = Access::kRemoteWrite;
  return mr_cache_.TryExpose({region.start, region.start + region.size}, access,
                             RegionKey::Of(region.key).remote_offset());
}

bool RmaServer::PinAndCompleteKey(ExposedRegion& region) {
  Region pinned = Pin(region);
  if (!pinned) return false;
  RegionKey key = RegionKey::Of(region.key);
  key.SetRkey(address_, pinned->rkeys);
  pins_.emplace(key.value(), std::move(pinned));
  region.key = key.value();
  return true;
}

RemoteKeys RmaServer::KeysOf(const ExposedRegion& region) {
  const auto [pin, is_new] = pins_.try_emplace(region.key);
  if (is_new) pin->second = Pin(region);
  return pin->second ? pin->second->rkeys : RemoteKeys();
}

void RmaServer::StopPinning() {
  may_pin_ = false;
  pins_.clear();
}

// Requests.

void RmaServer::OnRequest(Peer& peer, const Header& header, Bytes body) {
  Reply& reply = *replies_.Take();
  reply.owner = this;
  reply.delays_close = true;
  reply.SetHeader({.tag = header.tag, .kind = PacketKind::kRmaReply});
  reply.header().data = static_cast<uint64_t>(Serve(peer, header, body, reply));
  peer.Submit(reply);
}

RmaOutcome RmaServer::Serve(const Peer& peer, const Header& header, Bytes body, Reply& reply) {
  RmaRequest request{};
  if (!TakePart(body, request) || !IsWellFormed(request, body)) return RmaOutcome::kMalformed;
  if (options_.access == 0) return RmaOutcome::kNoRight;
  const ExposedRegion* const region = options_.regions->Find(request.key);
  // Like an adapter, it checks no key for an operation of no bytes.
  if (request.total_size != 0) {
    const RmaOutcome outcome = CheckAccess(request, region);
    if (outcome != RmaOutcome::kDone) return outcome;
    if ((header.flags & kAsksForKeys) != 0) {
      reply.header().flags = kAsksForKeys;
      reply.AppendToHead(KeysOf(*region));
    }
    const uint64_t offset = request.address - options_.regions->BaseOf(*region) + request.offset;
    Execute(request, reinterpret_cast<char*>(region->start + offset), body,
            request.wants_result != 0 ? reply.AppendBytes(request.size) : nullptr);
  }
  if ((header.flags & kEndsBatch) != 0) Report(peer, header, request, region);
  return RmaOutcome::kDone;
}

RmaOutcome RmaServer::CheckAccess(const RmaRequest& request, const ExposedRegion* region) const {
  if (region == nullptr) return RmaOutcome::kUnknownKey;
  const uint64_t base = options_.regions->BaseOf(*region);
  if (request.address < base || request.address - base > region->size ||
      request.total_size > region->size - (request.address - base)) {
    return RmaOutcome::kOutOfRange;
  }
  const uint64_t needed =
      (request.wants_result != 0 ? FI_REMOTE_READ : 0) | (Modifies(request) ? FI_REMOTE_WRITE : 0);
  return (needed & ~(region->access & options_.access)) == 0 ? RmaOutcome::kDone
                                                             : RmaOutcome::kNoRight;
}

void RmaServer::Report(const Peer& peer, const Header& header, const RmaRequest& request,
                       const ExposedRegion* region) {
  if (region != nullptr && region->count_write && Modifies(request)) region->count_write();
  const bool has_data = (header.flags & kHasData) != 0;
  const uint64_t flags = (request.is_atomic != 0 ? FI_ATOMIC : FI_RMA) |
                         (request.wants_result != 0 ? FI_REMOTE_READ : FI_REMOTE_WRITE) |
                         (has_data ? FI_REMOTE_CQ_DATA : 0);
  options_.sink->ReportTransfer({.flags = flags, .len = request.total_size, .data = header.data},
                                peer.address().id, {}, has_data);
}

char* RmaServer::Reply::AppendBytes(size_t size) {
  if (head().size() + size <= kMaxInlineSize) return ExtendHead(size);
  result.resize(size);
  tail.Assign(result.data(), size);
  return result.data();
}

void RmaServer::Reply::OnEnded(const Failure& failure) {
  if (failure && !channel->gone()) {
    delays_close = false;
    return channel->Submit(*this);
  }
  result = std::vector<char>();
  owner->replies_.Give(this);
}

}  // namespace xrcm::ofi

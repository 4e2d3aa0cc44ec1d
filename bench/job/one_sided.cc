#include "bench/job/one_sided.h"

#include "bench/job/message.h"

namespace xrcm::bench {
namespace {

constexpr size_t kChecksInFlight = 32;

bool HasAtomics(const Domain& domain) {
  ibv_device_attr device;
  CheckCode(ibv_query_device(domain.context(), &device), "query the device");
  return device.atomic_cap != IBV_ATOMIC_NONE;
}

}  // namespace

OneSided::OneSided(const Domain& domain, uint32_t rank, uint32_t size)
    : rank_(rank),
      size_(size),
      places_(domain.pd(), size + 1, sizeof(Place),
              IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                  (HasAtomics(domain) ? IBV_ACCESS_REMOTE_ATOMIC : 0)),
      checks_(domain.pd(), kChecksInFlight, sizeof(Check)),
      window_{places_.Element(0).addr, places_.rkey(), HasAtomics(domain)},
      targets_(size, Target{.done = {.last_read = Checksum(Block{})}}) {
  for (uint64_t slot = 0; slot < checks_.slots(); ++slot) free_.push_back(slot);
}

ibv_send_wr* OneSided::Start(uint32_t target, const Window& theirs) {
  const uint64_t slot = free_.back();
  free_.pop_back();
  const uint64_t number = targets_[target].started++;
  Check& check = checks_.As<Check>(slot);
  check = {
      .before_swap = UINT64_MAX, .target = target, .atomics = window_.atomics && theirs.atomics};
  FillPattern((number * size_ + rank_) * size_ + target, check.written);

  elements_ = {checks_.Element(check.written), checks_.Element(check.read),
               checks_.Element(std::as_bytes(std::span(&check.before_add, 1))),
               checks_.Element(std::as_bytes(std::span(&check.before_swap, 1)))};
  const auto word_of = [&](uint32_t place) {
    return theirs.address + place * sizeof(Place) + offsetof(Place, word);
  };
  // Without the fence, this write could overtake the previous check's read.
  chain_[0] = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_FENCE};
  chain_[1] = {.opcode = IBV_WR_RDMA_READ};
  chain_[0].wr.rdma = chain_[1].wr.rdma = {theirs.address + rank_ * sizeof(Place), theirs.rkey};
  chain_[2] = {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD};
  chain_[2].wr.atomic = {word_of(size_), 1, 0, theirs.rkey};
  chain_[3] = {.opcode = IBV_WR_ATOMIC_CMP_AND_SWP};
  chain_[3].wr.atomic = {word_of(rank_), number, number + 1, theirs.rkey};

  const size_t length = check.atomics ? 4 : 2;
  for (size_t i = 0; i < length; ++i) {
    chain_[i].wr_id = kTag | slot;
    chain_[i].sg_list = &elements_[i];
    chain_[i].num_sge = 1;
    chain_[i].next = i + 1 < length ? &chain_[i + 1] : nullptr;
  }
  chain_[length - 1].send_flags |= IBV_SEND_SIGNALED;
  return chain_.data();
}

bool OneSided::Finish(uint64_t wr_id, Counts& counts) {
  free_.push_back(wr_id & ~kTag);
  const Check& check = checks_.As<Check>(free_.back());
  Target& target = targets_[check.target];
  target.done.last_read = Checksum(check.read);
  ++counts.rdma_checks;
  bool right = check.read == check.written;
  if (check.atomics) {
    ++counts.atomic_checks;
    right &= check.before_swap == target.done.atomic_checks++;
    right &= check.before_add >= target.counter_at_least;
    target.counter_at_least = check.before_add + 1;
  }
  return right;
}

bool OneSided::Agrees(uint32_t source, const Farewell& farewell) {
  announced_adds_ += farewell.atomic_checks;
  const Place& place = places_.As<Place>(source);
  return place.word == farewell.atomic_checks && Checksum(place.block) == farewell.last_read;
}

}  // namespace xrcm::bench

#include "provider/simulation/rma_model.h"

#include <algorithm>
#include <cstring>
#include <iostream>
#include <stdexcept>
#include <utility>

namespace xrcm::ofi::simulation {
namespace {

void Require(bool holds, const RmaModel::Access& access, const char* otherwise) {
  if (!holds) throw std::runtime_error("access " + std::to_string(access.number) + otherwise);
}

IoVector SplitInto(std::vector<char>& buffer, size_t count) {
  iovec segments[kMaxSegments];
  for (size_t i = 0; i < count; ++i) {
    const size_t begin = buffer.size() * i / count, end = buffer.size() * (i + 1) / count;
    segments[i] = {buffer.data() + begin, end - begin};
  }
  IoVector parts;
  parts.Assign({segments, count});
  return parts;
}

}  // namespace

RmaModel::RmaModel(int ranks, bool orders_rma, bool verbose)
    : orders_rma_(orders_rma), verbose_(verbose), windows_(ranks) {}

RmaOperation RmaModel::Post(Access wanted, size_t segments) {
  static uint64_t one = 1;
  Access& access = accesses_.emplace_back(std::move(wanted));
  access.number = accesses_.size() - 1;
  RmaOperation operation = {.flags = access.flags | FI_COMPLETION,
                            .context = &access,
                            .data = access.number,
                            .size = access.size};
  if (verbose_) {
    std::cout << "access " << access.number << " of kind " << static_cast<int>(access.kind) << ", "
              << access.size << " bytes, " << access.from << " to " << access.to << "\n";
  }
  if (access.kind == Kind::kFetchAdd) {
    operation.flags |= FI_ATOMIC | FI_READ;
    operation.size = sizeof(one);
    operation.atomic = {FI_UINT64, FI_SUM};
    operation.source.Assign(&one, sizeof(one));
    operation.result.Assign(&access.fetched, sizeof(one));
    return operation;
  }
  Slot& slot = SlotOf(access);
  if (slot.open_accesses++ != 0 && !orders_rma_) operation.flags |= FI_FENCE;
  operation.flags |= FI_RMA | (access.kind == Kind::kWrite ? FI_WRITE : FI_READ);
  operation.address =
      windows_[0].slots[access.from][access.slot] - reinterpret_cast<char*>(&windows_[0]);
  access.buffer.resize(access.size);
  if (access.kind == Kind::kWrite) {
    // The period is a prime, so that a piece at the wrong offset shows.
    for (size_t i = 0; i < access.size; ++i) {
      access.buffer[i] = static_cast<char>(i % 251 + access.number);
    }
    if (access.expected_error == 0) std::ranges::copy(access.buffer, slot.bytes.begin());
  }
  access.expected.assign(slot.bytes.data(), slot.bytes.data() + access.size);
  (access.kind == Kind::kWrite ? operation.source : operation.result) =
      SplitInto(access.buffer, segments);
  return operation;
}

void RmaModel::OnPosted(int result) {
  Access& access = accesses_.back();
  if ((access.flags & FI_INJECT) != 0) std::ranges::fill(access.buffer, 0);
  if (result != 0) End(access, -result);
}

void RmaModel::ReportTransfer(const fi_cq_tagged_entry& entry, uint64_t source_id,
                              const Failure& failure, bool wanted) {
  if ((entry.flags & (FI_REMOTE_READ | FI_REMOTE_WRITE)) == 0) {
    return End(*static_cast<Access*>(entry.op_context), failure.code);
  }
  Access& access = accesses_.at(entry.data);
  Require(++access.notices == 1, access, " was announced twice");
  Require(source_id == static_cast<uint64_t>(access.from) + 1, access, " has the wrong source");
  Require(wanted == ((access.flags & FI_REMOTE_CQ_DATA) != 0), access, " lost or gained CQ data");
  if (access.kind == Kind::kWrite) CheckWriteHasLanded(access);
}

void RmaModel::ReportNotice(const fi_cq_tagged_entry&, uint64_t, const Failure&) {
  throw std::runtime_error("an entry stands for no operation");
}

void RmaModel::CheckWriteHasLanded(const Access& access) {
  const char* const bytes = windows_[access.to].slots[access.from][access.slot];
  Require(SlotOf(access).is_uncertain ||
              std::ranges::equal(access.expected, std::span(bytes, access.size)),
          access, " was reported before its bytes had landed");
}

void RmaModel::End(Access& access, int code) {
  if (verbose_) std::cout << "access " << access.number << " ends with " << code << "\n";
  Require(!std::exchange(access.ended, true), access, " ended twice");
  access.failed = code != 0;
  const bool may_fail = timeouts_allowed_ || is_dead(access.to) || is_dead(access.from);
  Require(code == access.expected_error || (code != 0 && may_fail), access, " has the wrong end");
  if (access.kind == Kind::kFetchAdd) return;
  Slot& slot = SlotOf(access);
  --slot.open_accesses;
  if (access.kind == Kind::kWrite && code != access.expected_error) slot.is_uncertain = true;
  // It was posted behind a fence before this timeout or death, so it must not start now.
  if (code != access.expected_error) slot.doomed_below = accesses_.size();
  Require(code != 0 || access.number >= slot.doomed_below, access, " passed a failed fence");
  if (access.kind == Kind::kWrite && code == 0) CheckWriteHasLanded(access);
  if (access.kind == Kind::kRead && code == 0 && !slot.is_uncertain) {
    Require(access.buffer == access.expected, access, " read the wrong bytes");
  }
  // As an application may. A later use of it then shows, under ASan or as wrong bytes.
  std::ranges::fill(access.buffer, 0);
  access.buffer = std::vector<char>();
}

void RmaModel::CheckCounter(int rank) const {
  std::set<uint64_t> fetched;
  uint64_t posted = 0;
  uint64_t next_least[kMostRanks] = {};
  for (const Access& access : accesses_) {
    if (access.kind != Kind::kFetchAdd || access.to != rank || access.expected_error != 0) continue;
    ++posted;
    if (!access.ended || access.failed) continue;
    Require(fetched.insert(access.fetched).second, access, " fetched what another did");
    Require(access.fetched >= next_least[access.from], access, " overtook an earlier atomic");
    Require(access.fetched < windows_[rank].counter, access, " was not applied");
    next_least[access.from] = access.fetched + 1;
  }
  if (windows_[rank].counter > posted) throw std::runtime_error("an atomic was applied twice");
}

void RmaModel::CheckAtRest(bool counted) const {
  for (const Access& access : accesses_) {
    Require(access.ended || is_dead(access.from), access, " never ended");
    const bool must_be_announced = counted || (access.flags & FI_REMOTE_CQ_DATA) != 0;
    Require(!access.ended || access.failed || !must_be_announced || access.notices == 1, access,
            " was not announced");
    Require(access.expected_error == 0 || access.notices == 0, access, " was refused but counted");
  }
  for (int to = 0; to < static_cast<int>(windows_.size()); ++to) {
    CheckCounter(to);
    for (int from = 0; from < kMostRanks; ++from) {
      for (int index = 0; index < kSlotsPerRank; ++index) {
        const Slot& slot = slots_[to][from][index];
        if (slot.is_uncertain || is_dead(from) ||
            std::memcmp(slot.bytes.data(), windows_[to].slots[from][index], kSlotSize) == 0) {
          continue;
        }
        throw std::runtime_error("a slot does not hold what was last written to it");
      }
    }
  }
}

}  // namespace xrcm::ofi::simulation

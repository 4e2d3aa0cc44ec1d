#include "provider/simulation/ledger.h"

#include <rdma/fabric.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <random>
#include <stdexcept>

#include "provider/protocol/packets.h"

namespace xrcm::ofi::simulation {
namespace {

constexpr char kUntouched = 0x55;

// Each message is a different stretch of one table of random bytes.
const char* PayloadOf(const SendRecord& send) {
  constexpr size_t kOffsets = 4096;
  static const std::vector<char> table = [] {
    std::vector<char> bytes(kLargestMessage + kOffsets);
    std::ranges::generate(bytes, [random = std::mt19937()]() mutable { return random(); });
    return bytes;
  }();
  return table.data() + send.number * 7 % kOffsets;
}

std::string Describe(int value) { return value == kAny ? "any" : std::to_string(value); }

std::string Describe(const SendRecord& send) {
  return "send " + std::to_string(send.number) + " (" + Describe(send.from) + " to " +
         Describe(send.to) + ", " + (send.tagged ? "tag " + Describe(send.tag) : "untagged") +
         ", " + std::to_string(send.size) + " bytes)";
}

std::string Describe(const ReceiveRecord& receive) {
  return "receive " + std::to_string(receive.number) + " (at " + Describe(receive.rank) + " from " +
         Describe(receive.source) + ", " +
         (receive.tagged ? "tag " + Describe(receive.tag) : "untagged") + ", " +
         std::to_string(receive.size) + " bytes)";
}

template <typename... Records>
void Require(bool holds, const char* complaint, const Records&... records) {
  if (!holds) throw std::runtime_error((complaint + ... + ("\n  " + Describe(records))));
}

bool Fits(const SendRecord& send, const ReceiveRecord& receive) {
  return send.to == receive.rank && send.tagged == receive.tagged &&
         (receive.source == kAny || receive.source == send.from) &&
         (receive.tag == kAny || receive.tag == send.tag);
}

bool HasSucceeded(const SendRecord& send) { return send.ended_at != 0 && send.code == 0; }

void OverwriteAndFree(std::vector<char>& buffer) {
  std::ranges::fill(buffer, 0);
  buffer = std::vector<char>();
}

}  // namespace

SendRecord& Ledger::AddSend(const SendRecord& description) {
  SendRecord& send = sends_.emplace_back(description);
  send.number = sends_.size() - 1;
  send.posted_at = ++now_;
  send.buffer.assign(PayloadOf(send), PayloadOf(send) + send.size);
  if (verbose_) std::cout << "post " << Describe(send) << "\n";
  return send;
}

ReceiveRecord& Ledger::AddReceive(const ReceiveRecord& description) {
  ReceiveRecord& receive = receives_.emplace_back(description);
  receive.number = receives_.size() - 1;
  receive.posted_at = ++now_;
  receive.buffer.resize(receive.size);
  std::ranges::fill(receive.buffer, kUntouched);
  if (verbose_) std::cout << "post " << Describe(receive) << "\n";
  return receive;
}

bool Ledger::MayFail(const SendRecord& send) const {
  return failures_allowed_ || states_[send.from] != RankState::kAlive ||
         states_[send.to] != RankState::kAlive;
}

void Ledger::EndSend(SendRecord& send, int code) {
  if (verbose_) std::cout << "end " << Describe(send) << ": " << fi_strerror(code) << "\n";
  Require(send.ended_at == 0, "a send ended twice", send);
  send.ended_at = ++now_;
  send.code = code;
  if (code == FI_ECANCELED) {
    Require(send.cancel_requested, "a send was cancelled unasked", send);
  } else if (code != FI_EAGAIN) {
    Require(code == 0 || MayFail(send), "a send failed with no cause", send);
  }
  const bool acked =
      send.size > kEagerLimit || (send.flags & (FI_MATCH_COMPLETE | FI_DELIVERY_COMPLETE)) != 0;
  if (acked && send.receive != nullptr && send.receive->code == 0 && !failures_allowed_ &&
      states_[send.from] == RankState::kAlive && states_[send.to] == RankState::kClosed) {
    Require(code == 0, "a send failed, although its receiver acked it before closing", send);
  }
  if (code == 0 && (send.size > kEagerLimit || (send.flags & FI_MATCH_COMPLETE) != 0)) {
    Require(send.receive != nullptr, "a send succeeded before its match", send);
    Require(send.receive->code == 0 || send.receive->code == FI_ETRUNC,
            "a send succeeded, and its receive failed", send, *send.receive);
  }
  OverwriteAndFree(send.buffer);
}

void Ledger::EndReceive(ReceiveRecord& receive, const fi_cq_tagged_entry& entry, int source,
                        const Failure& failure) {
  if (verbose_)
    std::cout << "end " << Describe(receive) << ": " << fi_strerror(failure.code) << "\n";
  Require(receive.ended_at == 0, "a receive ended twice", receive);
  receive.ended_at = ++now_;
  receive.code = failure.code;
  if ((entry.flags & FI_REMOTE_CQ_DATA) == 0) {
    Require((failure.code == FI_ECANCELED && receive.cancel_requested) ||
                failure.code == FI_ENOMSG ||
                (failure && states_[receive.rank] != RankState::kAlive),
            "a receive ended with no message and no cause", receive);
  } else {
    SendRecord& send = sends_.at(entry.data);
    if (verbose_) std::cout << "  it matched " << Describe(send) << "\n";
    Require(send.receive == nullptr, "a message was delivered twice", send, receive);
    Require(Fits(send, receive), "a receive took a message that does not fit it", send, receive);
    Require(source == send.from && entry.tag == static_cast<uint64_t>(send.tag),
            "a completion has the wrong source or tag", send, receive);
    send.receive = &receive;
    receive.message = &send;
    if (failure && failure.code != FI_ETRUNC) {
      Require((send.size > kEagerLimit || throttling_allowed_) && MayFail(send),
              "a receive failed with no cause", receive);
    } else if (!receive.discards) {
      CheckPayload(receive, entry, failure);
    }
  }
  OverwriteAndFree(receive.buffer);
}

void Ledger::CheckPayload(const ReceiveRecord& receive, const fi_cq_tagged_entry& entry,
                          const Failure& failure) const {
  const SendRecord& send = *receive.message;
  const size_t size = std::min(send.size, receive.size);
  Require(entry.len == size && failure.overflow == send.size - size &&
              (failure.code == FI_ETRUNC) == (size < send.size),
          "a completion has the wrong length", send, receive);
  Require(size == 0 || std::memcmp(receive.buffer.data(), PayloadOf(send), size) == 0,
          "a message arrived with the wrong bytes", send, receive);
  Require(size == receive.size || receive.buffer[size] == kUntouched,
          "a receive's buffer was written past the message", send, receive);
}

void Ledger::CheckNothingIsLeftToMatch() const {
  for (const ReceiveRecord& receive : receives_) {
    if (receive.ended_at != 0 || states_[receive.rank] != RankState::kAlive) continue;
    for (const SendRecord& send : sends_) {
      const bool under_way = send.ended_at == 0 && states_[send.from] == RankState::kAlive;
      Require(send.receive != nullptr || !Fits(send, receive) || !(under_way || HasSucceeded(send)),
              "a message and a receive that fit each other both wait", send, receive);
    }
  }
}

void Ledger::CheckEveryOperationEnded() const {
  for (const SendRecord& send : sends_) {
    Require(send.ended_at != 0 || HasLeft(send.from), "a send never ended", send);
    Require(!HasSucceeded(send) || send.receive != nullptr || states_[send.to] != RankState::kAlive,
            "a send succeeded, and its message was lost", send);
    Require((send.code != FI_ECANCELED && send.code != FI_EAGAIN) || send.receive == nullptr,
            "a send that was cancelled or refused arrived", send);
  }
  for (const ReceiveRecord& receive : receives_) {
    Require(receive.ended_at != 0 || HasLeft(receive.rank), "a receive never ended", receive);
  }
}

// MPI's two rules of order. It leaves open how the messages of different senders interleave.
void Ledger::CheckMatchingOrder() const {
  for (const ReceiveRecord& receive : receives_) {
    if (receive.message == nullptr || HasLeft(receive.rank)) continue;
    const SendRecord& send = *receive.message;

    // Of two messages of one sender that fit a receive, the earlier goes first.
    for (size_t i = 0; i < send.number; ++i) {
      const SendRecord& earlier = sends_[i];
      if (earlier.from != send.from || !Fits(earlier, receive)) continue;
      Require(earlier.receive != nullptr ? earlier.receive->number < receive.number
                                         : !HasSucceeded(earlier),
              "a message overtook an earlier one", earlier, send, receive);
    }
    // Of two receives that a message fits, the earlier takes it, unless it is already used up.
    for (size_t i = 0; i < receive.number; ++i) {
      const ReceiveRecord& earlier = receives_[i];
      if (!Fits(send, earlier)) continue;
      const uint64_t used_up_after =
          earlier.message != nullptr ? earlier.message->posted_at : earlier.ended_at;
      Require(used_up_after < receive.ended_at, "a receive overtook an earlier one", earlier,
              receive, send);
    }
  }
}

}  // namespace xrcm::ofi::simulation

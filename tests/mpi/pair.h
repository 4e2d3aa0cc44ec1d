// The fixture of the provider's conformance tests: two endpoints in this process, each in a
// libfabric domain of its own, and the expectations that the tests share.

#ifndef TESTS_MPI_PAIR_H_
#define TESTS_MPI_PAIR_H_

#include <gtest/gtest.h>

#include <deque>

#include "tests/mpi/party.h"

namespace ofi_test {

inline constexpr size_t kSmall = 24;
inline constexpr size_t kLargestEager = 16384;
inline constexpr size_t kLarge = 100'000;
inline constexpr uint64_t kAnyTag = ~uint64_t{0};
// No test sends it but Settle.
inline constexpr uint64_t kMarkerTag = 0x5e771e;

class Pair : public testing::Test {
 protected:
  void SetUp() override { Start({}); }

  void Start(const PartyOptions& options) {
    parties_.clear();
    sender = &Add(options);
    receiver = &Add(options);
    to_receiver = sender->Insert(receiver->Name());
    from_sender = receiver->Insert(sender->Name());
  }

  Party& Add(const PartyOptions& options = {}) {
    Party& party = parties_.emplace_back(options);
    party.meanwhile = [this] { ProgressAll(); };
    return party;
  }

  void ProgressAll() const {
    for (const Party& party : parties_) party.Progress();
  }

  // Both use the string's address as the context.
  void Send(const std::string& bytes, uint64_t tag, uint64_t flags = FI_COMPLETION) const {
    const iovec iov = {const_cast<char*>(bytes.data()), bytes.size()};
    const fi_msg_tagged message = {&iov, nullptr, 1, to_receiver, tag, 0, ContextOf(bytes)};
    ssize_t result = 0;
    Await(
        [&] {
          result = fi_tsendmsg(sender->ep, &message, flags);
          if (result == -FI_EAGAIN) ProgressAll();
          return result != -FI_EAGAIN;
        },
        "room to send");
    Check(result, "fi_tsendmsg");
  }
  void Receive(std::string& bytes, uint64_t tag, uint64_t ignore = 0,
               fi_addr_t source = FI_ADDR_UNSPEC) const {
    Check(fi_trecv(receiver->ep, bytes.data(), bytes.size(), nullptr, source, tag, ignore, &bytes),
          "fi_trecv");
  }

  // Returns once the receiver has seen all that `from` has sent it, and adds no completion.
  void Settle(const Party& from, fi_addr_t to) const {
    Check(fi_tinject(from.ep, nullptr, 0, to, kMarkerTag), "fi_tinject");
    fid_ep* const ep = receiver->ep;
    const fi_msg_tagged marker = {.addr = FI_ADDR_UNSPEC, .tag = kMarkerTag, .context = ep};
    Await(
        [&] {
          Check(fi_trecvmsg(ep, &marker, FI_PEEK | FI_DISCARD), "fi_trecvmsg");
          const Outcome outcome = receiver->Next();
          EXPECT_EQ(outcome.op_context, ep) << "the receiver had another completion";
          return outcome.err == 0;
        },
        "the marker");
  }
  void Settle() const { Settle(*sender, to_receiver); }

  static void* ContextOf(const std::string& bytes) { return const_cast<std::string*>(&bytes); }

  // The party's next completion, which must be the success of that operation.
  static Outcome Success(const Party* party, const void* context) {
    const Outcome outcome = party->Next();
    EXPECT_EQ(outcome.err, 0) << outcome.message;
    EXPECT_EQ(outcome.op_context, context);
    return outcome;
  }
  static Outcome Failure(const Party* party, const void* context, int code) {
    const Outcome outcome = party->Next();
    EXPECT_EQ(outcome.err, code) << outcome.message;
    EXPECT_EQ(outcome.op_context, context);
    return outcome;
  }

  Party* sender = nullptr;
  Party* receiver = nullptr;
  fi_addr_t to_receiver = FI_ADDR_NOTAVAIL;
  fi_addr_t from_sender = FI_ADDR_NOTAVAIL;

 private:
  std::deque<Party> parties_;
};

}  // namespace ofi_test

#endif  // TESTS_MPI_PAIR_H_

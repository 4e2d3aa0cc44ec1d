// What the failure of an endpoint, or of a send that nobody waits for, does to queues and counters.
// Some of these destroy a domain, so they need a daemon of their own.

#include <cstdlib>
#include <thread>

#include "tests/mpi/pair.h"

namespace ofi_test {
namespace {

// Another endpoint in a party's fi_domain, with a queue of its own and a null context.
class Sibling {
 public:
  explicit Sibling(const Party& party, uint64_t bind_flags = 0) {
    fi_cq_attr attr = {.format = FI_CQ_FORMAT_TAGGED};
    Check(fi_cq_open(party.domain, &attr, &cq, nullptr), "fi_cq_open");
    Check(fi_endpoint(party.domain, party.info.get(), &ep, nullptr), "fi_endpoint");
    Check(fi_ep_bind(ep, &party.av->fid, 0), "fi_ep_bind");
    Check(fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV | bind_flags), "fi_ep_bind");
    Check(fi_enable(ep), "fi_enable");
  }
  Sibling(const Sibling&) = delete;
  ~Sibling() {
    fi_close(&ep->fid);
    fi_close(&cq->fid);
  }

  ssize_t Read() const {
    fi_cq_tagged_entry entry;
    return fi_cq_read(cq, &entry, 1);
  }
  // The first result of a read that is not -FI_EAGAIN.
  ssize_t ReadNext() const {
    ssize_t result = 0;
    Await([&] { return (result = Read()) != -FI_EAGAIN; }, "an entry or an error");
    return result;
  }

  fid_cq* cq = nullptr;
  fid_ep* ep = nullptr;
};

using Failures = Pair;

TEST_F(Failures, OfOneEndpointReachOnlyItsOwnQueueAndComeAfterItsEntries) {
  constexpr int kEach = 200;
  setenv("XRCM_DOMAIN", "doomed", 1);
  const Sibling doomed(*sender);
  const Party& silent = Add();
  unsetenv("XRCM_DOMAIN");
  const fi_addr_t to_silent = sender->Insert(silent.Name());
  std::string bytes = Pattern(kSmall);
  const iovec iov = {bytes.data(), bytes.size()};
  // No receive ever matches these sends, so they stay pending.
  const fi_msg_tagged message = {&iov, nullptr, 1, to_silent, 1, 0, &bytes};
  for (int i = 0; i < kEach; ++i) {
    ASSERT_EQ(fi_trecv(doomed.ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, 2, 0, &bytes), 0);
    ASSERT_EQ(fi_tsendmsg(doomed.ep, &message, FI_MATCH_COMPLETE), 0);
  }
  ASSERT_EQ(std::system("xrcctl domain destroy doomed"), 0);

  for (int i = 0; i < 2 * kEach; ++i) {
    ASSERT_EQ(doomed.ReadNext(), -FI_EAVAIL) << "after " << i << " entries";
    fi_cq_err_entry error = {};
    ASSERT_EQ(fi_cq_readerr(doomed.cq, &error, 0), 1);
  }
  EXPECT_EQ(doomed.ReadNext(), -FI_ECONNABORTED);

  EXPECT_FALSE(sender->Poll());
  EXPECT_EQ(fi_cntr_wait(sender->sent, 1, 10), -FI_ETIMEDOUT);
  std::string in(kSmall, '\0');
  Receive(in, 3);
  Send(bytes, 3);
  Success(sender, &bytes);
  Success(receiver, &in);
  EXPECT_EQ(doomed.Read(), -FI_ECONNABORTED);
}

using ALostDomain = Pair;

TEST_F(ALostDomain, WakesTheSleepersAndReachesTheEventQueue) {
  fid_eq* eq = nullptr;
  fi_eq_attr attr = {.wait_obj = FI_WAIT_UNSPEC};
  ASSERT_EQ(fi_eq_open(sender->fabric, &attr, &eq, nullptr), 0);
  {
    setenv("XRCM_DOMAIN", "doomed", 1);
    const Party doomed;
    unsetenv("XRCM_DOMAIN");
    ASSERT_EQ(fi_domain_bind(doomed.domain, &eq->fid, 0), 0);
    const std::jthread on_queue([&] {
      fi_cq_tagged_entry entry;
      EXPECT_EQ(fi_cq_sread(doomed.cq, &entry, 1, nullptr, -1), -FI_ECONNABORTED);
    });
    const std::jthread on_counter(
        [&] { EXPECT_EQ(fi_cntr_wait(doomed.sent, 1, -1), -FI_ECONNABORTED); });
    EXPECT_EQ(std::system("xrcctl domain destroy doomed"), 0);
    uint32_t event = 0;
    fi_eq_err_entry error = {};
    EXPECT_EQ(fi_eq_sread(eq, &event, nullptr, 0, -1, 0), -FI_EAVAIL);
    EXPECT_EQ(fi_eq_readerr(eq, &error, 0), ssize_t{sizeof(error)});
    EXPECT_EQ(std::pair(error.fid, error.err), std::pair(&doomed.ep->fid, FI_ECONNABORTED));
  }
  EXPECT_EQ(fi_close(&eq->fid), 0);
}

TEST_F(Failures, OfASendWithNoContextAndNoCompletionFailOneRead) {
  receiver->CloseEndpoint();
  const fi_msg_tagged message = {.addr = to_receiver};
  for (const bool inject : {true, false}) {
    const Sibling from(*sender, FI_SELECTIVE_COMPLETION);
    ASSERT_EQ(
        inject ? fi_tinject(from.ep, "x", 1, to_receiver, 0) : fi_tsendmsg(from.ep, &message, 0),
        0);
    EXPECT_EQ(from.ReadNext(), -FI_EHOSTUNREACH);
    EXPECT_EQ(from.Read(), -FI_EAGAIN);
  }
  EXPECT_FALSE(sender->Poll());
}

TEST_F(Failures, OfAnInjectHaveAnEntryIfTheEndpointHasAContext) {
  const std::string gone = receiver->Name();
  receiver->CloseEndpoint();
  ASSERT_EQ(fi_tinject(sender->ep, "x", 1, to_receiver, 0), 0);
  Failure(sender, sender, FI_EHOSTUNREACH);

  const Party& selective = Add({.bind_flags = FI_SELECTIVE_COMPLETION});
  ASSERT_EQ(fi_send(selective.ep, "x", 1, nullptr, selective.Insert(gone), nullptr), 0);
  Failure(&selective, &selective, FI_EHOSTUNREACH);
}

}  // namespace
}  // namespace ofi_test

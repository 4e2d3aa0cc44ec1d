// The fixture of the one-sided tests: an initiator, and a target with a window, in this process.

#ifndef TESTS_MPI_RMA_PAIR_H_
#define TESTS_MPI_RMA_PAIR_H_

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>

#include "tests/mpi/pair.h"

namespace ofi_test {

inline constexpr int kDirectModes = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
inline constexpr uint64_t kRemoteAccess = FI_REMOTE_READ | FI_REMOTE_WRITE;

// The parameter is the mr_mode. `sender` initiates: its `sent` counts writes, and its `received`
// reads. The counters of `receiver` count the same as their target, if it has FI_RMA_EVENT.
class RmaPair : public Pair, public testing::WithParamInterface<int> {
 protected:
  static constexpr size_t kWindowSize = 300'000;

  struct Closer {
    void operator()(fid_mr* region) const { EXPECT_EQ(fi_close(&region->fid), 0); }
  };
  using Mr = std::unique_ptr<fid_mr, Closer>;

  void SetUp() override { Open(); }

  void Open(uint64_t more_caps = 0, uint64_t orders = 0, uint64_t bind_flags = 0) {
    region.reset();
    const auto adjust = [orders](fi_info& hints) {
      hints.domain_attr->mr_mode = GetParam();
      hints.tx_attr->msg_order = orders;
    };
    const PartyOptions options = {.caps = FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SOURCE | more_caps,
                                  .enable = false,
                                  .adjust_hints = adjust};
    sender = &Add(options);
    receiver = &Add(options);
    Enable(*sender, FI_WRITE, FI_READ, bind_flags);
    const bool counts = (more_caps & FI_RMA_EVENT) != 0;
    Enable(*receiver, counts ? FI_REMOTE_WRITE : 0, counts ? FI_REMOTE_READ : 0, 0);
    to_receiver = sender->Insert(receiver->Name());
    from_sender = receiver->Insert(sender->Name());
    region = Register(window, kRemoteAccess, 1);
    key = fi_mr_key(region.get());
    base = BaseOf(window);
  }

  Mr Register(std::string& bytes, uint64_t access, uint64_t wanted_key) const {
    fid_mr* made = nullptr;
    Check(fi_mr_reg(receiver->domain, bytes.data(), bytes.size(), access, 0, wanted_key, 0, &made,
                    nullptr),
          "fi_mr_reg");
    return Mr(made);
  }
  static uint64_t BaseOf(const std::string& bytes) {
    return GetParam() != 0 ? reinterpret_cast<uintptr_t>(bytes.data()) : 0;
  }

  // The string's address is the context.
  void Write(std::string& bytes, size_t offset, uint64_t flags, uint64_t data = 0) const {
    const iovec local = {bytes.data(), bytes.size()};
    const fi_rma_iov remote = {base + offset, bytes.size(), key};
    const fi_msg_rma message = {&local, nullptr, 1, to_receiver, &remote, 1, &bytes, data};
    Check(fi_writemsg(sender->ep, &message, flags), "fi_writemsg");
  }
  void Read(std::string& bytes, size_t offset, uint64_t flags) const {
    const iovec local = {bytes.data(), bytes.size()};
    const fi_rma_iov remote = {base + offset, bytes.size(), key};
    const fi_msg_rma message = {&local, nullptr, 1, to_receiver, &remote, 1, &bytes};
    Check(fi_readmsg(sender->ep, &message, flags), "fi_readmsg");
  }
  void AwaitEnvelope(uint64_t tag) const {
    const fi_msg_tagged peek = {.addr = FI_ADDR_UNSPEC, .tag = tag, .context = receiver};
    Await([&] { return fi_trecvmsg(receiver->ep, &peek, FI_PEEK), receiver->Next().err == 0; },
          "an envelope");
  }
  void AwaitCount(fid_cntr* counter, uint64_t count) const {
    Await([&] { return ProgressAll(), fi_cntr_read(counter) >= count; }, "a counter");
    EXPECT_EQ(fi_cntr_read(counter), count);
  }

  std::string window = std::string(kWindowSize, '.');
  Mr region;
  uint64_t key = 0;
  uint64_t base = 0;

 private:
  static void Enable(const Party& party, uint64_t writes, uint64_t reads, uint64_t bind_flags) {
    Check(fi_ep_bind(party.ep, &party.av->fid, 0), "fi_ep_bind");
    Check(fi_ep_bind(party.ep, &party.cq->fid, FI_TRANSMIT | FI_RECV | bind_flags), "fi_ep_bind");
    Check(fi_ep_bind(party.ep, &party.sent->fid, writes), "fi_ep_bind");
    Check(fi_ep_bind(party.ep, &party.received->fid, reads), "fi_ep_bind");
    Check(fi_enable(party.ep), "fi_enable");
  }
};

}  // namespace ofi_test

#endif  // TESTS_MPI_RMA_PAIR_H_

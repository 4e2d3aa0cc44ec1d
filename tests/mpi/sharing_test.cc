// Several endpoints on one completion queue, counter and address vector, and the event queues that
// are bound to these objects.

#include <map>
#include <span>

#include "tests/mpi/pair.h"

namespace ofi_test {
namespace {

// The receiver's own endpoint, and two more on its queue, its vector and its counter of receives.
class Sharing : public Pair {
 protected:
  void SetUp() override {
    Pair::SetUp();
    endpoints = {receiver->ep, nullptr, nullptr};
    for (fid_ep*& ep : std::span(endpoints).subspan(1)) {
      Check(fi_endpoint(receiver->domain, receiver->info.get(), &ep, nullptr), "fi_endpoint");
      Check(fi_ep_bind(ep, &receiver->received->fid, FI_RECV), "fi_ep_bind");
      Check(receiver->BindAndEnable(ep), "fi_enable");
    }
  }
  void TearDown() override {
    for (fid_ep* ep : std::span(endpoints).subspan(1)) EXPECT_EQ(fi_close(&ep->fid), 0);
  }

  std::vector<fid_ep*> endpoints;
};

TEST_F(Sharing, EachEndpointReachesEachOtherAndItself) {
  struct Transfer {
    fi_addr_t from;
    std::string out, in;
  };
  std::map<fid_ep*, fi_addr_t> index;
  for (fid_ep* ep : endpoints) index[ep] = receiver->Insert(NameOf(ep));
  std::deque<Transfer> transfers;
  for (fid_ep* from : endpoints) {
    for (fid_ep* to : endpoints) {
      const size_t size = transfers.size() % 2 == 0 ? kSmall : kLarge;
      Transfer& transfer = transfers.emplace_back(index[from], Pattern(size, transfers.size()),
                                                  std::string(size, '\0'));
      ASSERT_EQ(fi_recv(to, transfer.in.data(), size, nullptr, index[from], &transfer), 0);
      ASSERT_EQ(fi_send(from, transfer.out.data(), size, nullptr, index[to], nullptr), 0);
    }
  }
  for (size_t i = 0; i < 2 * transfers.size(); ++i) {
    const Outcome outcome = receiver->Next();
    ASSERT_EQ(outcome.err, 0) << outcome.message;
    if (const auto* transfer = static_cast<Transfer*>(outcome.op_context)) {
      EXPECT_EQ(outcome.source, transfer->from);
      EXPECT_TRUE(transfer->in == transfer->out);
    }
  }
  EXPECT_EQ(fi_cntr_read(receiver->received), transfers.size());
  EXPECT_EQ(fi_cntr_read(receiver->sent), endpoints.size()) << "it is bound to the first only";
}

TEST_F(Sharing, OneBlockingReadHearsOfEveryEndpointEvenAfterAnotherHasClosed) {
  ASSERT_EQ(fi_recv(receiver->ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr), 0);
  receiver->CloseEndpoint();
  EXPECT_EQ(fi_close(&receiver->cq->fid), -FI_EBUSY);
  EXPECT_EQ(fi_close(&receiver->av->fid), -FI_EBUSY);
  for (fid_ep* ep : std::span(endpoints).subspan(1)) {
    ASSERT_EQ(fi_recv(ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, ep), 0);
    // The sender connects first, and the read is asleep by then.
    ASSERT_EQ(fi_inject(sender->ep, nullptr, 0, sender->Insert(NameOf(ep))), 0);
    fi_cq_tagged_entry entry = {};
    ASSERT_EQ(fi_cq_sread(receiver->cq, &entry, 1, nullptr, 100'000), 1);
    EXPECT_EQ(entry.op_context, ep);
  }
}

TEST_F(Sharing, AnAsynchronousVectorReportsItsFailuresAndThenItsCount) {
  fid_av* av = nullptr;
  fid_eq* eq = nullptr;
  fi_av_attr av_attr = {.flags = FI_EVENT};
  fi_eq_attr eq_attr = {.wait_obj = FI_WAIT_UNSPEC};
  ASSERT_EQ(fi_av_open(sender->domain, &av_attr, &av, nullptr), 0);
  ASSERT_EQ(fi_eq_open(sender->fabric, &eq_attr, &eq, nullptr), 0);
  const std::string names = sender->Name() + std::string(FI_NAME_MAX, '\0') + receiver->Name();
  fi_addr_t indices[3];
  EXPECT_EQ(fi_av_insert(av, names.data(), 3, indices, 0, this), -FI_ENOEQ);
  ASSERT_EQ(fi_av_bind(av, &eq->fid, 0), 0);
  ASSERT_EQ(fi_av_insert(av, names.data(), 3, indices, 0, this), 0);

  uint32_t event = 0;
  fi_eq_entry entry = {};
  fi_eq_err_entry error = {};
  ASSERT_EQ(fi_eq_sread(eq, &event, &entry, sizeof(entry), -1, 0), -FI_EAVAIL);
  ASSERT_EQ(fi_eq_readerr(eq, &error, 0), ssize_t{sizeof(error)});
  EXPECT_EQ(std::tuple(error.fid, error.context, error.data, error.err),
            std::tuple(&av->fid, this, 1U, FI_EINVAL));
  EXPECT_TRUE(std::string(fi_eq_strerror(eq, error.prov_errno, error.err_data, nullptr, 0))
                  .starts_with("it came neither from fi_getname"));
  ASSERT_EQ(fi_eq_sread(eq, &event, &entry, sizeof(entry), -1, 0), ssize_t{sizeof(entry)});
  EXPECT_EQ(std::tuple(event, entry.fid, entry.context, entry.data),
            std::tuple(FI_AV_COMPLETE, &av->fid, this, 2U));
  EXPECT_EQ(std::vector(indices, indices + 3), (std::vector<fi_addr_t>{0, FI_ADDR_NOTAVAIL, 1}));
  EXPECT_EQ(fi_close(&eq->fid), -FI_EBUSY);
  EXPECT_EQ(fi_close(&av->fid) | fi_close(&eq->fid), 0);
}

}  // namespace
}  // namespace ofi_test

// fi_getinfo(3), fi_endpoint(3), fi_av(3), fi_cq(3), fi_cntr(3) and fi_eq(3).

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>

#include <cstring>
#include <thread>

#include "tests/mpi/pair.h"

namespace ofi_test {
namespace {

TEST(GetInfo, OffersOneReliableDatagramEndpointWithNoModes) {
  const Info hints = Hints();
  hints->mode = ~0ULL;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR;
  const Info info = GetInfo(hints);
  ASSERT_TRUE(info);
  EXPECT_EQ(info->next, nullptr);
  EXPECT_EQ(info->caps, FI_MSG | FI_TAGGED | FI_SEND | FI_RECV | FI_DIRECTED_RECV | FI_MULTI_RECV |
                            FI_SOURCE | FI_LOCAL_COMM | FI_REMOTE_COMM | FI_RMA | FI_ATOMIC |
                            FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_FENCE);
  EXPECT_EQ(info->mode, 0U);
  EXPECT_EQ(info->domain_attr->mr_mode, 0);
  EXPECT_EQ(info->domain_attr->threading, FI_THREAD_SAFE);
  EXPECT_EQ(info->tx_attr->msg_order, FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW |
                                          FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW);
}

TEST(GetInfo, GrantsOnlyThePrimaryCapabilitiesAskedFor) {
  const Info info = GetInfo(Hints(FI_TAGGED | FI_SEND));
  ASSERT_TRUE(info);
  EXPECT_EQ(info->caps, FI_TAGGED | FI_SEND | FI_LOCAL_COMM | FI_REMOTE_COMM);
}

TEST(GetInfo, KeepsTheCallersChoices) {
  const Info hints = Hints();
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->av_type = FI_AV_MAP;
  hints->tx_attr->size = 5000;
  hints->ep_attr->mem_tag_format = 0x30ff;
  const Info info = GetInfo(hints);
  ASSERT_TRUE(info);
  EXPECT_EQ(info->domain_attr->threading, FI_THREAD_DOMAIN);
  EXPECT_EQ(info->domain_attr->av_type, FI_AV_MAP);
  EXPECT_EQ(info->tx_attr->size, 5000U);
  EXPECT_EQ(info->ep_attr->mem_tag_format, 0xffff'ffff'ffff'f0ffU);
}

TEST(GetInfo, RefusesWhatItDoesNotDo) {
  for (const uint64_t cap :
       {FI_HMEM, FI_TRIGGER, FI_MULTICAST, FI_COLLECTIVE, FI_SHARED_AV, FI_NAMED_RX_CTX}) {
    EXPECT_FALSE(GetInfo(Hints(FI_MSG | cap))) << cap;
  }
  void (*const demands[])(fi_info&) = {
      [](fi_info& hints) { hints.ep_attr->type = FI_EP_MSG; },
      [](fi_info& hints) { hints.ep_attr->type = FI_EP_DGRAM; },
      [](fi_info& hints) { hints.ep_attr->tx_ctx_cnt = 2; },
      [](fi_info& hints) { hints.addr_format = FI_SOCKADDR_IN; },
      [](fi_info& hints) { hints.tx_attr->inject_size = 1025; },
      [](fi_info& hints) { hints.tx_attr->iov_limit = 5; },
      [](fi_info& hints) { hints.tx_attr->msg_order = FI_ORDER_RAS; },
      [](fi_info& hints) { hints.tx_attr->op_flags = FI_COMMIT_COMPLETE; },
      [](fi_info& hints) { hints.rx_attr->comp_order = FI_ORDER_STRICT; },
      [](fi_info& hints) { hints.domain_attr->max_err_data = 513; },
      [](fi_info& hints) { hints.domain_attr->cq_data_size = 9; },
      [](fi_info& hints) { hints.domain_attr->name = strdup("eth0"); }};
  for (const auto& demand : demands) {
    const Info hints = Hints();
    demand(*hints);
    EXPECT_FALSE(GetInfo(hints)) << &demand - demands;
  }
  EXPECT_FALSE(GetInfo(Hints(), FI_VERSION(1, 4)));
}

// Intel MPI's first call.
TEST(GetInfo, ListsTheProviderForVersionZeroWithNoHints) {
  const Info all = GetInfo(Info(nullptr, fi_freeinfo), 0);
  const fi_info* ours = all.get();
  while (ours != nullptr && std::strcmp(ours->fabric_attr->prov_name, "xrcm") != 0) {
    ours = ours->next;
  }
  ASSERT_NE(ours, nullptr);
  EXPECT_EQ(ours->caps & (FI_SOURCE_ERR | FI_HMEM), 0U);
  EXPECT_EQ(ours->domain_attr->data_progress, FI_PROGRESS_MANUAL);
}

TEST(DeviceMemory, IsRefusedWhereverItCanBeAskedFor) {
  const Info hints = Hints();
  hints->domain_attr->mr_mode = FI_MR_HMEM | FI_MR_LOCAL;
  EXPECT_EQ(GetInfo(hints)->domain_attr->mr_mode & FI_MR_HMEM, 0);
  for (uint64_t* caps : {&hints->caps, &hints->tx_attr->caps, &hints->rx_attr->caps}) {
    *caps = FI_MSG | FI_HMEM;
    EXPECT_FALSE(GetInfo(hints));
    *caps = 0;
  }

  const Party party({.enable = false});
  char byte = 0;
  const iovec iov = {&byte, 1};
  fi_mr_attr attr = {.mr_iov = &iov, .iov_count = 1, .access = FI_SEND, .iface = FI_HMEM_CUDA};
  fid_mr* mr = nullptr;
  EXPECT_EQ(fi_mr_regattr(party.domain, &attr, 0, &mr), -FI_ENOSYS);
  attr.iface = FI_HMEM_SYSTEM;
  EXPECT_EQ(fi_mr_regattr(party.domain, &attr, FI_HMEM_DEVICE_ONLY, &mr), -FI_EBADFLAGS);
  fid_domain* domain = nullptr;
  fid_ep* ep = nullptr;
  party.info->caps |= FI_HMEM;
  EXPECT_EQ(fi_domain(party.fabric, party.info.get(), &domain, nullptr), -FI_EINVAL);
  EXPECT_EQ(fi_endpoint(party.domain, party.info.get(), &ep, nullptr), -FI_EINVAL);
}

TEST(Enabling, NeedsAnAddressVectorAndQueuesAndComesBeforeTransfers) {
  const Party party({.enable = false});
  char byte = 0;
  EXPECT_EQ(fi_recv(party.ep, &byte, 1, nullptr, FI_ADDR_UNSPEC, nullptr), -FI_EOPBADSTATE);
  EXPECT_EQ(fi_inject(party.ep, &byte, 1, 0), -FI_EOPBADSTATE);
  EXPECT_EQ(fi_enable(party.ep), -FI_ENOAV);
  ASSERT_EQ(fi_ep_bind(party.ep, &party.av->fid, 0), 0);
  EXPECT_EQ(fi_ep_bind(party.ep, &party.av->fid, 0), -FI_EINVAL);
  ASSERT_EQ(fi_ep_bind(party.ep, &party.cq->fid, FI_TRANSMIT), 0);
  EXPECT_EQ(fi_ep_bind(party.ep, &party.cq->fid, FI_TRANSMIT), -FI_EINVAL);
  EXPECT_EQ(fi_enable(party.ep), -FI_ENOCQ);
  ASSERT_EQ(fi_ep_bind(party.ep, &party.cq->fid, FI_RECV), 0);
  EXPECT_EQ(fi_enable(party.ep), 0);
  EXPECT_EQ(fi_ep_bind(party.ep, &party.sent->fid, FI_SEND), -FI_EOPBADSTATE);
}

using Objects = Pair;

TEST_F(Objects, CannotBeClosedWhileInUse) {
  for (fid* object : {&sender->fabric->fid, &sender->domain->fid, &sender->av->fid,
                      &sender->cq->fid, &sender->sent->fid}) {
    EXPECT_EQ(fi_close(object), -FI_EBUSY) << object->fclass;
  }
}

TEST_F(Objects, RefuseBadArgumentsAndWhatIsNotOffered) {
  std::string bytes(1025, 'x');
  const iovec five[5] = {};
  const fi_msg message = {.addr = to_receiver};
  fid_ep* const ep = sender->ep;
  EXPECT_EQ(fi_inject(ep, bytes.data(), bytes.size(), to_receiver), -FI_EMSGSIZE);
  EXPECT_EQ(fi_inject(ep, bytes.data(), 1, to_receiver + 1), -FI_EINVAL);
  EXPECT_EQ(fi_inject(ep, bytes.data(), 1, FI_ADDR_UNSPEC), -FI_EINVAL);
  EXPECT_EQ(fi_recv(ep, bytes.data(), 1, nullptr, to_receiver + 1, nullptr), -FI_EINVAL);
  EXPECT_EQ(fi_sendv(ep, five, nullptr, 5, to_receiver, nullptr), -FI_EINVAL);
  EXPECT_EQ(fi_recvv(ep, five, nullptr, 5, FI_ADDR_UNSPEC, nullptr), -FI_EINVAL);
  EXPECT_EQ(fi_sendmsg(ep, &message, FI_TRIGGER), -FI_EBADFLAGS);
  EXPECT_EQ(fi_recvmsg(ep, &message, FI_PEEK), -FI_EBADFLAGS);
  EXPECT_EQ(fi_read(ep, bytes.data(), 1, nullptr, to_receiver, 0, 0, nullptr), -FI_EOPNOTSUPP);
  EXPECT_EQ(fi_inject_atomic(ep, bytes.data(), 1, to_receiver, 0, 0, FI_INT8, FI_SUM),
            -FI_EOPNOTSUPP);
  fid_cq* cq = nullptr;
  fi_cq_attr attr = {.wait_obj = FI_WAIT_MUTEX_COND};
  EXPECT_EQ(fi_cq_open(sender->domain, &attr, &cq, nullptr), -FI_ENOSYS);
}

TEST_F(Objects, AcceptTheDescriptorsOfLocalMemory) {
  std::string bytes = Pattern(kSmall);
  fid_mr* mr = nullptr;
  ASSERT_EQ(fi_mr_reg(sender->domain, bytes.data(), kSmall, FI_SEND, 0, 7, 0, &mr, nullptr), 0);
  EXPECT_EQ(fi_mr_key(mr), 7U);
  ASSERT_EQ(fi_send(sender->ep, bytes.data(), kSmall, fi_mr_desc(mr), to_receiver, &bytes), 0);
  Success(sender, &bytes);
  EXPECT_EQ(fi_close(&mr->fid), 0);
}

TEST_F(Objects, NamesAreTruncatedToTheBufferAndGiveTheirSize) {
  std::string part(8, '\0');
  size_t size = 4;
  EXPECT_EQ(fi_getname(&receiver->ep->fid, part.data(), &size), -FI_ETOOSMALL);
  EXPECT_EQ(size, receiver->Name().size());
  EXPECT_EQ(part, receiver->Name().substr(0, 4) + std::string(4, '\0'));
  size = part.size();
  EXPECT_EQ(fi_av_lookup(sender->av, to_receiver, part.data(), &size), 0);
  EXPECT_EQ(size, receiver->Name().size());
  EXPECT_EQ(part, receiver->Name().substr(0, 8));
  size = part.size();
  EXPECT_STREQ(fi_av_straddr(sender->av, receiver->Name().data(), part.data(), &size), "xrcm://");
  EXPECT_GT(size, part.size());
}

TEST_F(Objects, ATableFillsItsLowestFreeIndexAndReportsBadAddresses) {
  const std::string names = Add().Name() + std::string(FI_NAME_MAX, '\0') + sender->Name();
  fi_addr_t indices[3];
  int errors[3];
  ASSERT_EQ(fi_av_insert(sender->av, names.data(), 3, indices, FI_SYNC_ERR, errors), 2);
  EXPECT_EQ(std::vector(indices, indices + 3), (std::vector<fi_addr_t>{1, FI_ADDR_NOTAVAIL, 2}));
  EXPECT_EQ(std::vector(errors, errors + 3), (std::vector{0, FI_EINVAL, 0}));

  fi_addr_t removed[] = {1, 0};
  ASSERT_EQ(fi_av_remove(sender->av, removed, 2, 0), 0);
  EXPECT_EQ(fi_av_remove(sender->av, removed, 1, 0), -FI_EINVAL);
  EXPECT_EQ(fi_inject(sender->ep, nullptr, 0, 0), -FI_EINVAL);
  EXPECT_EQ(sender->Insert(names), 0U);
  EXPECT_EQ(sender->Insert(receiver->Name()), 1U);
}

TEST_F(Objects, BothKindsOfVectorSurviveRemovalAndReinsertion) {
  for (const fi_av_type type : {FI_AV_MAP, FI_AV_TABLE}) {
    Start({.av_type = type});
    for (int round = 0; round < 3; ++round) {
      std::string out = Pattern(kSmall, round), in(kSmall, '\0');
      Receive(in, 1);
      Send(out, 1);
      Success(sender, &out);
      EXPECT_EQ(Success(receiver, &in).source, from_sender);
      EXPECT_EQ(in, out);
      // Another endpoint takes the index that the receiver had.
      ASSERT_EQ(fi_av_remove(sender->av, &to_receiver, 1, 0), 0);
      sender->Insert(Add().Name());
      to_receiver = sender->Insert(receiver->Name());
    }
  }
}

TEST_F(Objects, AnAddressThatWasInsertedTwiceIsKnownUntilBothAreRemoved) {
  fi_addr_t again = receiver->Insert(sender->Name());
  ASSERT_EQ(fi_av_remove(receiver->av, &again, 1, 0), 0);
  std::string in(8, '\0');
  Receive(in, 1);
  ASSERT_EQ(fi_tinject(sender->ep, nullptr, 0, to_receiver, 1), 0);
  EXPECT_EQ(Success(receiver, &in).source, from_sender);
}

TEST_F(Objects, EachQueueFormatHasItsOwnSize) {
  const std::pair<fi_cq_format, size_t> formats[] = {
      {FI_CQ_FORMAT_UNSPEC, sizeof(fi_cq_entry)},
      {FI_CQ_FORMAT_CONTEXT, sizeof(fi_cq_entry)},
      {FI_CQ_FORMAT_MSG, sizeof(fi_cq_msg_entry)},
      {FI_CQ_FORMAT_DATA, sizeof(fi_cq_data_entry)},
      {FI_CQ_FORMAT_TAGGED, sizeof(fi_cq_tagged_entry)}};
  for (const auto& [format, size] : formats) {
    Start({.format = format});
    std::string in[2], expected;
    for (std::string& bytes : in) {
      bytes.resize(kSmall);
      Receive(bytes, 5);
      ASSERT_EQ(fi_tinjectdata(sender->ep, "abc", 3, 77, to_receiver, 5), 0);
      const fi_cq_tagged_entry entry = {
          &bytes, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA, 3, bytes.data(), 77, 5};
      expected.append(reinterpret_cast<const char*>(&entry), size);
    }
    ASSERT_EQ(fi_cntr_wait(receiver->received, 2, 100'000), 0);
    std::string entries(3 * size, '#');
    EXPECT_EQ(fi_cq_read(receiver->cq, entries.data(), 3), 2);
    EXPECT_EQ(entries, expected + std::string(size, '#')) << format;
  }
}

TEST_F(Objects, ErrorsKeepTheirPlaceInTheQueue) {
  std::string first(8, '\0'), small(1, '\0'), last(8, '\0');
  for (std::string* in : {&first, &small, &last}) {
    Receive(*in, 1);
    ASSERT_EQ(fi_tinject(sender->ep, "12345", 5, to_receiver, 1), 0);
  }
  Await([&] { return fi_cntr_read(receiver->received) == 2; }, "the messages");
  fi_cq_tagged_entry entries[3];
  fi_cq_err_entry error = {};
  EXPECT_EQ(fi_cq_read(receiver->cq, entries, 3), 1);
  EXPECT_EQ(fi_cq_read(receiver->cq, entries, 3), -FI_EAVAIL);
  ASSERT_EQ(fi_cq_readerr(receiver->cq, &error, 0), 1);
  EXPECT_EQ(error.op_context, &small);
  char text[100];
  EXPECT_STREQ(fi_cq_strerror(receiver->cq, error.prov_errno, error.err_data, text, sizeof(text)),
               fi_strerror(FI_ETRUNC));
  EXPECT_EQ(fi_cq_readerr(receiver->cq, &error, 0), -FI_EAGAIN);
  Success(receiver, &last);
}

TEST_F(Objects, ABlockingReadEndsWithAnEntryATimeoutOrASignal) {
  fi_cq_tagged_entry entry;
  EXPECT_EQ(fi_cq_sread(receiver->cq, &entry, 1, nullptr, 5), -FI_EAGAIN);
  std::jthread([&] { fi_cq_signal(receiver->cq); }).join();
  EXPECT_EQ(fi_cq_sread(receiver->cq, &entry, 1, nullptr, -1), -FI_EAGAIN);

  std::string in(kSmall, '\0');
  Receive(in, 1);
  const std::jthread other([&] { fi_tinject(sender->ep, "x", 1, to_receiver, 1); });
  fi_addr_t source = FI_ADDR_NOTAVAIL;
  EXPECT_EQ(fi_cq_sreadfrom(receiver->cq, &entry, 1, &source, nullptr, 100'000), 1);
  EXPECT_EQ(source, from_sender);
}

TEST_F(Objects, CountersCountSuccessesAndErrorsApart) {
  std::string in(kLarge, '\0'), small(1, '\0');
  const std::string out = Pattern(kLarge);
  Receive(in, 1);
  Send(out, 1);
  Success(sender, &out);
  EXPECT_EQ(fi_cntr_read(sender->sent), 1U);
  EXPECT_EQ(fi_cntr_read(sender->received), 0U);
  EXPECT_EQ(fi_cntr_wait(receiver->received, 1, 100'000), 0);
  EXPECT_EQ(fi_cntr_wait(receiver->received, 2, 5), -FI_ETIMEDOUT);

  Receive(small, 1);
  ASSERT_EQ(fi_tinject(sender->ep, "ab", 2, to_receiver, 1), 0);
  EXPECT_EQ(fi_cntr_wait(sender->sent, 2, 100'000), 0);
  EXPECT_EQ(fi_cntr_wait(receiver->received, 2, 100'000), -FI_EAVAIL);
  EXPECT_EQ(fi_cntr_readerr(receiver->received), 1U);
  EXPECT_EQ(fi_cntr_read(receiver->received), 1U);

  fid_cntr* const counter = sender->received;
  EXPECT_EQ(fi_cntr_set(counter, 10) | fi_cntr_add(counter, 5), 0);
  EXPECT_EQ(fi_cntr_seterr(counter, 2) | fi_cntr_adderr(counter, 1), 0);
  EXPECT_EQ(fi_cntr_read(counter), 15U);
  EXPECT_EQ(fi_cntr_readerr(counter), 3U);
}

TEST_F(Objects, SelectiveCompletionReportsOnlyWhatAsksAndErrors) {
  Start({.bind_flags = FI_SELECTIVE_COMPLETION});
  const std::string quiet = Pattern(kSmall), loud = Pattern(kSmall, 1);
  std::string unreported(kSmall, '\0'), reported(kSmall, '\0'), small(1, '\0');
  const iovec iov = {reported.data(), kSmall};
  const fi_msg_tagged message = {&iov, nullptr, 1, FI_ADDR_UNSPEC, 1, 0, &reported};
  Receive(unreported, 1);
  Receive(small, 1);
  ASSERT_EQ(fi_trecvmsg(receiver->ep, &message, FI_COMPLETION), 0);
  ASSERT_EQ(fi_tsend(sender->ep, quiet.data(), kSmall, nullptr, to_receiver, 1, nullptr), 0);
  Send(quiet, 1, 0);
  Send(loud, 1);
  Success(sender, &loud);
  EXPECT_EQ(fi_cntr_read(sender->sent), 3U);
  Failure(receiver, &small, FI_ETRUNC);
  Success(receiver, &reported);
  EXPECT_EQ(unreported, quiet);
}

TEST_F(Objects, DefaultFlagsComeFromTheInfoAnAliasOrControl) {
  Start({.bind_flags = FI_SELECTIVE_COMPLETION, .send_flags = FI_COMPLETION});
  fid_ep* silent = nullptr;
  ASSERT_EQ(fi_ep_alias(sender->ep, &silent, FI_TRANSMIT), 0);
  int first = 0, second = 0;
  ASSERT_EQ(fi_send(silent, nullptr, 0, nullptr, to_receiver, &first), 0);
  ASSERT_EQ(fi_send(sender->ep, nullptr, 0, nullptr, to_receiver, &second), 0);
  Success(sender, &second);

  uint64_t flags = FI_TRANSMIT | FI_COMPLETION;
  ASSERT_EQ(fi_control(&silent->fid, FI_SETOPSFLAG, &flags), 0);
  flags = FI_TRANSMIT;
  ASSERT_EQ(fi_control(&silent->fid, FI_GETOPSFLAG, &flags), 0);
  EXPECT_EQ(flags, FI_COMPLETION);
  flags = FI_TRANSMIT | FI_RECV;
  EXPECT_EQ(fi_control(&silent->fid, FI_GETOPSFLAG, &flags), -FI_EINVAL);
  ASSERT_EQ(fi_send(silent, nullptr, 0, nullptr, to_receiver, &first), 0);
  Success(sender, &first);
  EXPECT_EQ(fi_close(&sender->ep->fid), -FI_EBUSY);
  EXPECT_EQ(fi_close(&silent->fid), 0);
}

TEST_F(Objects, TwoEndpointsShareAVectorAndAQueue) {
  fid_ep* second = nullptr;
  ASSERT_EQ(fi_endpoint(sender->domain, sender->info.get(), &second, nullptr), 0);
  EXPECT_EQ(fi_ep_bind(second, &receiver->av->fid, 0), -FI_EDOMAIN);
  ASSERT_EQ(fi_ep_bind(second, &sender->av->fid, 0), 0);
  ASSERT_EQ(fi_ep_bind(second, &sender->cq->fid, FI_TRANSMIT | FI_RECV), 0);
  ASSERT_EQ(fi_enable(second), 0);
  for (fid_ep* ep : {sender->ep, second}) {
    std::string in(kSmall, '\0');
    Receive(in, 1);
    ASSERT_EQ(fi_tsend(ep, "x", 1, nullptr, to_receiver, 1, ep), 0);
    Success(sender, ep);
    EXPECT_EQ(Success(receiver, &in).source, ep == second ? FI_ADDR_NOTAVAIL : from_sender);
  }
  EXPECT_EQ(fi_close(&second->fid), 0);
}

TEST_F(Objects, AnEventQueueHoldsWhatIsWrittenToIt) {
  fid_eq* eq = nullptr;
  fi_eq_attr attr = {.flags = FI_WRITE, .wait_obj = FI_WAIT_UNSPEC};
  ASSERT_EQ(fi_eq_open(sender->fabric, &attr, &eq, nullptr), 0);
  fi_eq_entry in = {}, out = {.data = 42};
  constexpr ssize_t kSize = sizeof(in);
  uint32_t event = FI_SHUTDOWN;
  EXPECT_EQ(fi_eq_sread(eq, &event, &in, kSize, 1, 0), -FI_EAGAIN);
  ASSERT_EQ(fi_eq_write(eq, FI_NOTIFY, &out, kSize, 0), kSize);
  EXPECT_EQ(fi_eq_read(eq, &event, &in, 1, 0), -FI_ETOOSMALL);
  EXPECT_EQ(fi_eq_read(eq, &event, &in, kSize, FI_PEEK), kSize);
  EXPECT_EQ(fi_eq_sread(eq, &event, &in, kSize, -1, 0), kSize);
  EXPECT_EQ(event, FI_NOTIFY);
  EXPECT_EQ(in.data, 42U);
  EXPECT_EQ(fi_eq_read(eq, &event, &in, kSize, 0), -FI_EAGAIN);
  EXPECT_EQ(fi_close(&eq->fid), 0);
}

}  // namespace
}  // namespace ofi_test

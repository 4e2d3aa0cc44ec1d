// Nodes and services in fi_getinfo(3), fi_av(3) and fi_cm(3), and FI_SOURCE_ERR, by which a server
// learns of its clients. These run on the node n0.

#include <unistd.h>

#include <cstring>
#include <utility>

#include "tests/mpi/pair.h"

namespace ofi_test {
namespace {

constexpr uint64_t kServerCaps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE | FI_SOURCE_ERR;

class Services : public Pair {
 protected:
  void SetUp() override { sender = &Add(); }

  void StartServer() { receiver = &Add({.service = "7471"}); }

  std::string Print(const void* address) const {
    char text[100];
    size_t size = sizeof(text);
    return address != nullptr ? fi_av_straddr(sender->av, address, text, &size) : "none";
  }
  std::string PrintEntry(fi_addr_t index) const {
    char address[FI_NAME_MAX];
    size_t size = sizeof(address);
    return Print(fi_av_lookup(sender->av, index, address, &size) == 0 ? address : nullptr);
  }
  std::string PrintDestination(const char* node, const char* service) const {
    const Info info = GetInfo(Hints(), node, service);
    return info ? Print(info->dest_addr) : "refused";
  }

  void ExpectTransfer(size_t size) const {
    const std::string out = Pattern(size, size);
    std::string in(size, '\0');
    Receive(in, 1);
    Send(out, 1);
    Success(sender, &out);
    Success(receiver, &in);
    EXPECT_EQ(in, out);
  }
  void Reply(const char* text) const {
    Check(fi_inject(receiver->ep, text, std::strlen(text), receiver->Insert(sender->Name())), text);
  }
  // Only from the service.
  void AwaitReply(std::string& in) const {
    Check(fi_recv(sender->ep, in.data(), in.size(), nullptr, to_receiver, &in), "fi_recv");
  }
};

TEST_F(Services, GetInfoGivesTheDestination) {
  char host[100] = {};
  gethostname(host, sizeof(host) - 1);
  for (const char* node :
       {"n0", "n0.example", "localhost", "127.0.0.1", "::1", std::data(std::as_const(host))}) {
    EXPECT_EQ(PrintDestination(node, "7471"), "xrcm://n0:7471") << node;
  }
  EXPECT_EQ(PrintDestination(nullptr, "65535"), "xrcm://n0:65535");
  EXPECT_EQ(PrintDestination("xrcm://n7:1", nullptr), "xrcm://n7:1");
  EXPECT_EQ(PrintDestination("fi_sockaddr_in6://[::1]:7?qos=3", nullptr), "xrcm://n0:7");
  EXPECT_EQ(PrintDestination(nullptr, nullptr), "none");
  for (const char* service : {"65536", "-1", "7x", "no-such-service"}) {
    EXPECT_EQ(PrintDestination("n0", service), "refused") << service;
  }
  EXPECT_EQ(PrintDestination("not a name", "7471"), "refused");
}

TEST_F(Services, GetInfoGivesTheSourceOnlyOnThisNode) {
  for (const char* node : {"n0", "0.0.0.0", static_cast<const char*>(nullptr)}) {
    const Info info = GetInfo(Hints(), node, "7471", FI_SOURCE);
    ASSERT_TRUE(info);
    EXPECT_EQ(Print(info->src_addr) + " " + Print(info->dest_addr), "xrcm://n0:7471 none");
    EXPECT_EQ(info->src_addrlen, size_t{FI_NAME_MAX});
  }
  EXPECT_FALSE(GetInfo(Hints(), "n1", "7471", FI_SOURCE));
}

TEST_F(Services, GetInfoKeepsTheAddressOfTheHintsThatItsArgumentsDoNotGive) {
  const Info first = GetInfo(Hints(), nullptr, "1", FI_SOURCE);
  const Info second = GetInfo(first, "n1", "2");
  const Info third = GetInfo(second, nullptr, "3", FI_SOURCE);
  const Info fourth = GetInfo(third);
  EXPECT_EQ(Print(second->src_addr) + " " + Print(second->dest_addr), "xrcm://n0:1 xrcm://n1:2");
  EXPECT_EQ(Print(fourth->src_addr) + " " + Print(fourth->dest_addr), "xrcm://n0:3 xrcm://n1:2");
}

TEST_F(Services, AClientNeedsOnlyTheNodeAndTheService) {
  StartServer();
  const Info info = GetInfo(Hints(), "localhost", "7471");
  const std::string destination(static_cast<char*>(info->dest_addr), info->dest_addrlen);
  EXPECT_EQ(destination, receiver->Name());
  to_receiver = sender->Insert(destination);
  std::string reply(2, '\0');
  AwaitReply(reply);
  ExpectTransfer(kLarge);
  ExpectTransfer(kSmall);
  Reply("ok");
  EXPECT_EQ(Success(sender, &reply).source, to_receiver);
}

TEST_F(Services, AClientThatStartsFirstWaitsAndKeepsItsOrder) {
  to_receiver = sender->Insert("n0", "7471");
  const std::string out[] = {Pattern(kSmall), Pattern(kLarge), Pattern(kSmall, 1)}, cancelled = "x";
  Send(cancelled, 1);
  for (const std::string& bytes : out) Send(bytes, 1);
  fi_cq_tagged_entry entry;
  EXPECT_EQ(fi_cq_sread(sender->cq, &entry, 1, nullptr, 50), -FI_EAGAIN);
  ASSERT_EQ(fi_cancel(&sender->ep->fid, ContextOf(cancelled)), 0);
  Failure(sender, &cancelled, FI_ECANCELED);
  StartServer();
  for (const std::string& bytes : out) {
    std::string in(bytes.size(), '\0');
    Receive(in, 1);
    Success(receiver, &in);
    EXPECT_EQ(in, bytes);
  }
}

TEST_F(Services, AServerMaySpeakFirst) {
  to_receiver = sender->Insert("n0", "7471");
  std::string greeting(2, '\0');
  AwaitReply(greeting);
  StartServer();
  Reply("hi");
  EXPECT_EQ(Success(sender, &greeting).source, to_receiver);
  ExpectTransfer(kSmall);
}

TEST_F(Services, AnAddressOutlivesItsServer) {
  to_receiver = sender->Insert("n0", "7471");
  std::string last_words(3, '\0'), reply(2, '\0');
  for (int life = 0; life < 3; ++life) {
    StartServer();
    ExpectTransfer(life == 1 ? kLarge : kSmall);
    if (life != 0) {
      Reply("ok");
      EXPECT_EQ(Success(sender, &reply).source, to_receiver);
    }
    Reply("bye");
    receiver->CloseEndpoint();
    // The first may go to the old endpoint. The second then finds that nobody has the service.
    const std::string out = Pattern(kLarge);
    for (int i = 0; i < 2; ++i) {
      Send(out, 1);
      Failure(sender, &out, FI_EHOSTUNREACH);
    }
    AwaitReply(last_words);
    EXPECT_EQ(Success(sender, &last_words).source, to_receiver);
    AwaitReply(reply);
  }
  EXPECT_EQ(last_words + reply, "byeok");
}

TEST_F(Services, ASendToAnUnknownNodeFailsAndSaysSo) {
  to_receiver = sender->Insert("nowhere", "7471");
  const std::string out = "x";
  Send(out, 1);
  EXPECT_NE(Failure(sender, &out, FI_EHOSTUNREACH).message.find("nowhere"), std::string::npos);
}

TEST_F(Services, SetNameTakesAServiceThatIsFree) {
  StartServer();
  const Party other({.enable = false});
  const auto set_name = [&](std::string name) {
    return fi_setname(&other.ep->fid, name.data(), name.size());
  };
  const Info remote = GetInfo(Hints(), "n1", "7471");
  EXPECT_EQ(set_name({static_cast<char*>(remote->dest_addr), FI_NAME_MAX}), -FI_EADDRNOTAVAIL);
  EXPECT_EQ(set_name(sender->Name()), -FI_EADDRNOTAVAIL);
  EXPECT_EQ(set_name("short"), -FI_EINVAL);
  ASSERT_EQ(set_name(receiver->Name()), 0);
  EXPECT_EQ(other.Name(), receiver->Name());
  EXPECT_EQ(other.BindAndEnable(other.ep), -FI_EADDRINUSE);
  receiver->CloseEndpoint();
  EXPECT_EQ(fi_enable(other.ep), 0);
  EXPECT_EQ(Print(other.Name().data()), "xrcm://n0:7471");
  EXPECT_EQ(set_name(other.Name()), -FI_EOPBADSTATE);
}

TEST_F(Services, ServiceZeroIsAnyThatIsFree) {
  receiver = &Add({.service = "0"});
  EXPECT_NE(Add({.service = "0"}).Name(), receiver->Name());
  to_receiver = sender->Insert(receiver->Name());
  ExpectTransfer(kSmall);
}

TEST_F(Services, ASymmetricInsertCountsServicesAndThenNodes) {
  fi_addr_t indices[4];
  int errors[4];
  ASSERT_EQ(fi_av_insertsym(sender->av, "host09", 2, "5000", 2, indices, 0, nullptr), 4);
  std::string all;
  for (const fi_addr_t index : indices) all += PrintEntry(index) + " ";
  EXPECT_EQ(all, "xrcm://host09:5000 xrcm://host09:5001 xrcm://host10:5000 xrcm://host10:5001 ");
  EXPECT_EQ(fi_av_insertsym(sender->av, "127.0.0.255", 2, "1", 1, indices, 0, nullptr), 2);
  EXPECT_EQ(fi_av_insertsym(sender->av, "host", 2, "65535", 2, indices, FI_SYNC_ERR, errors), 1);
  EXPECT_EQ(std::vector(errors, errors + 4), (std::vector{0, FI_EINVAL, FI_EINVAL, FI_EINVAL}));
  EXPECT_EQ(fi_av_insertsvc(sender->av, "n0", nullptr, indices, 0, nullptr), 0);
  EXPECT_EQ(indices[0], FI_ADDR_NOTAVAIL);
}

TEST_F(Services, AMessageFromAStrangerIsAnErrorThatHoldsItsAddress) {
  receiver = &Add({.caps = kServerCaps});
  for (const char* service : {static_cast<const char*>(nullptr), "7471"}) {
    for (const size_t size : {kSmall, kLarge}) {
      sender = &Add({.service = service});
      to_receiver = sender->Insert(receiver->Name());
      const std::string out = Pattern(size);
      std::string in(size, '\0'), buffer(100, '\0');
      Receive(in, 5);
      Send(out, 5);
      fi_cq_err_entry error = {};
      if (size == kLarge) error = {.err_data = buffer.data(), .err_data_size = buffer.size()};
      ASSERT_EQ(fi_cq_sreadfrom(receiver->cq, &error, 1, &from_sender, nullptr, -1), -FI_EAVAIL);
      ASSERT_EQ(fi_cq_readerr(receiver->cq, &error, 0), 1);
      EXPECT_EQ(error.err, FI_EADDRNOTAVAIL);
      EXPECT_EQ(std::tuple(error.op_context, error.len, error.tag), std::tuple(&in, size, 5U));
      EXPECT_EQ(in, out);
      EXPECT_STREQ(fi_cq_strerror(receiver->cq, error.prov_errno, error.err_data, nullptr, 0),
                   "the sender is not in the address vector");
      const std::string stranger(static_cast<char*>(error.err_data), error.err_data_size);
      ASSERT_EQ(stranger, sender->Name());

      from_sender = receiver->Insert(stranger);
      Receive(in, 5, 0, from_sender);
      Send(out, 5);
      EXPECT_EQ(Success(receiver, &in).source, from_sender);
      ASSERT_EQ(fi_av_remove(receiver->av, &from_sender, 1, 0), 0);
      sender->CloseEndpoint();
    }
  }
  EXPECT_EQ(fi_cntr_read(receiver->received), 8U);
  EXPECT_EQ(fi_cntr_readerr(receiver->received), 0U);
}

}  // namespace
}  // namespace ofi_test

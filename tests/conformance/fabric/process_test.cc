// Many processes at once, which are stopped, killed, or belong to other users.

#include <sched.h>
#include <sys/prctl.h>

#include <algorithm>
#include <csignal>
#include <list>
#include <random>

#include "tests/conformance/fabric/fixture.h"

namespace conformance {
namespace {

// What two processes exchange to connect.
struct Offer {
  ibv_ah_attr path;
  uint32_t qpn;
  Remote remote;
};

Offer Shake(const Line& line, const End& end, ibv_qp* qp, ibv_srq* srq = nullptr) {
  line.Write(Offer{end.Address(), qp->qp_num, srq != nullptr ? end.AsRemote(srq) : Remote{}});
  const auto theirs = line.Read<Offer>();
  ibv_qp_attr attr = Attributes(theirs.path, theirs.qpn);
  // So that any silence at all would show.
  Impatient(attr);
  Raise(qp, srq != nullptr ? IBV_QPS_RTR : IBV_QPS_RTS, attr);
  line.Write(true);
  line.Read<bool>();
  return theirs;
}

// A send QP that is connected to the process at the other end of a line.
struct Sender {
  Sender(const Line& line, End& end)
      : end(end), qp(end.NewQp(end.QpRequest(kXrc))), remote(Shake(line, end, qp).remote) {}

  ibv_wc_status Run(const Work& work) const {
    Require(end.Post(qp, remote, work) == 0, "ibv_post_send");
    return Next(end.cq).status;
  }

  End& end;
  ibv_qp* qp;
  Remote remote;
};

struct Receiver {
  explicit Receiver(End& end, uint32_t depth = 64)
      : end(end), domain(end.OpenDomain()), srq(end.NewSrq(domain, nullptr, depth)) {}

  void Accept(const Line& line) const { Shake(line, end, end.NewReceiveQp(domain), srq); }

  End& end;
  ibv_xrcd* domain;
  ibv_srq* srq;
};

class Processes : public Fabric {
 protected:
  Processes() { control(); }

  // Serves one sender with two receives, and makes no further call.
  [[noreturn]] void BeTarget(const Line& parent) {
    const Receiver receiver(On(1));
    for (int i = 0; i < 2; ++i) receiver.end.PostReceive(receiver.srq, 0, 0, End::kBufferBytes);
    receiver.Accept(parent);
    Idle();
  }

  // Throws unless every kind of request works.
  static void Exercise(const Sender& sender) {
    constexpr uint32_t kLong = 400'000, kBack = End::kBufferBytes / 2;
    std::vector<uint8_t>& buffer = sender.end.buffer;
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE}) {
      std::generate_n(buffer.begin(), kLong, std::minstd_rand(opcode + 1));
      Require(sender.Run({.opcode = opcode, .length = kLong}) == IBV_WC_SUCCESS &&
                  sender.Run({.opcode = IBV_WR_RDMA_READ, .length = kLong, .from = kBack}) ==
                      IBV_WC_SUCCESS &&
                  std::equal(&buffer[0], &buffer[kLong], &buffer[kBack]),
              "read back what was sent");
    }
    const Work add = {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .from = kBack, .compare_add = 5};
    Require(sender.Run(add) == IBV_WC_SUCCESS && sender.Run(add) == IBV_WC_SUCCESS &&
                sender.end.Word(kBack) == sender.end.Word() + 5,
            "add");
    Require(sender.Run({}) == IBV_WC_SUCCESS, "send");
  }

  static void Become(uid_t uid) {
    Require(setresgid(uid, uid, uid) == 0 && setresuid(uid, uid, uid) == 0, "change user");
    prctl(PR_SET_DUMPABLE, 1);  // As an exec would.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
  }
};

TEST_F(Processes, AStoppedTargetAndAStoppedBrokerHoldUpNoRequest) {
  Child target([this](const Line& parent) { BeTarget(parent); });
  const Sender sender(target, On(0));
  target.Stop();
  broker_->Stop();
  EXPECT_NO_THROW(Exercise(sender));
  broker_->Continue();
}

TEST_F(Processes, AsRootTwoUsersReachEachOther) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root";
  Child target([this](const Line& parent) {
    Become(60'001);
    BeTarget(parent);
  });
  Child sender([&](const Line&) {
    Become(60'002);
    Exercise(Sender(target, On(0)));
  });
  EXPECT_EQ(sender.Wait(), 0);
}

TEST_F(Processes, AsRootASenderInAnotherPidNamespaceReachesItsTarget) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root";
  Child outer([this](const Line&) {
    Child target([this](const Line& parent) { BeTarget(parent); });
    Require(unshare(CLONE_NEWPID) == 0, "unshare");
    Child inner([&](const Line&) { Exercise(Sender(target, On(0))); });
    Require(inner.Wait() == 0, "reach the target");
  });
  EXPECT_EQ(outer.Wait(), 0);
}

TEST_F(Processes, AReadFromATargetThatIsDyingNeverTimesOut) {
  const int file = open("/", O_RDONLY);
  for (int round = 0; round < 10; ++round) {
    Child target([&](const Line& parent) {
      const End& end = On(1);
      const std::vector<char> slow_to_free(20 << 20, 1);
      parent.Write(end.AsRemote(end.NewSrq(end.OpenDomain(file))));
      Idle();
    });
    Link link(On(0), On(1), kXrc);
    link.remote = target.Read<Remote>();
    link.receiver = link.to.NewReceiveQp(link.to.OpenDomain(file));
    link.Connect([](ibv_qp_attr& attr) { attr.timeout = attr.retry_cnt = 1; });
    kill(target.pid(), SIGKILL);
    ibv_wc_status status;
    WaitUntil([&] { return (status = link.Run({.opcode = IBV_WR_RDMA_READ})) != IBV_WC_SUCCESS; },
              "failure");
    // The region and the SRQ go one after the other.
    EXPECT_TRUE(status == IBV_WC_REM_INV_REQ_ERR || status == IBV_WC_REM_ACCESS_ERR) << status;
  }
  close(file);
}

TEST_F(Processes, AtomicsOfSeveralProcessesAddUp) {
  constexpr uint64_t kAdders = 4, kEach = 2000;
  const Receiver receiver(On(1));
  std::list<Child> adders;
  while (adders.size() < kAdders) {
    receiver.Accept(adders.emplace_back([this](const Line& parent) {
      const Sender sender(parent, On(0));
      parent.Read<bool>();
      for (uint64_t i = 0; i < kEach; ++i) {
        sender.Run({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 1});
      }
    }));
  }
  for (const Child& adder : adders) adder.Write(true);
  for (Child& adder : adders) EXPECT_EQ(adder.Wait(), 0);
  EXPECT_EQ(receiver.end.Word(), kAdders * kEach);
}

TEST_F(Processes, NoWriteLandsAfterDeregistrationEvenFromAStoppedSender) {
  for (int round = 0; round < 10; ++round) {
    const Receiver receiver(On(1));
    Child writer([this](const Line& parent) {
      const Sender sender(parent, On(0));
      std::ranges::fill(sender.end.buffer, 1);
      while (sender.Run({.opcode = IBV_WR_RDMA_WRITE, .length = 100'000}) == IBV_WC_SUCCESS) {
      }
    });
    receiver.Accept(writer);
    WaitUntil([&] { return receiver.end.Word() != 0; }, "write");
    if (round % 2 == 0) writer.Stop();
    ASSERT_EQ(ibv_dereg_mr(receiver.end.mr), 0);
    receiver.end.Word(99'992) = 0;
    writer.Continue();
    ASSERT_EQ(writer.Wait(), 0);
    EXPECT_EQ(receiver.end.Word(99'992), 0U);
  }
}

// Sends a number as immediate data and at both ends of the payload, whose length depends on it.
class Streams : public Processes {
 protected:
  static constexpr uint32_t kDepth = 16, kBuffer = 32 << 10;

  static uint32_t Length(uint32_t count) { return count % 7 == 0 ? kBuffer : 8 << count % 7; }

  [[noreturn]] void Stream(const Line& parent, uint32_t stream) {
    const Sender sender(parent, On(0));
    for (uint32_t count = 0;; ++count) {
      const uint32_t number = stream << 24 | count, length = Length(count);
      sender.end.Word() = sender.end.Word(length - 8) = number;
      Require(sender.Run({.opcode = IBV_WR_SEND_WITH_IMM, .length = length, .immediate = number}) ==
                  IBV_WC_SUCCESS,
              "send");
    }
  }

  void Post(uint64_t id) { receiver_.end.PostReceive(receiver_.srq, id, id * kBuffer, kBuffer); }

  void Take(bool post_again = true) {
    const ibv_wc wc = Next(receiver_.end.cq);
    const uint32_t offset = wc.wr_id * kBuffer;
    Require(wc.status == IBV_WC_SUCCESS && receiver_.end.Word(offset) == wc.imm_data &&
                receiver_.end.Word(offset + wc.byte_len - 8) == wc.imm_data,
            "receive a whole message");
    Require((wc.imm_data & 0xffffff) == next_[wc.imm_data >> 24]++, "receive in order");
    if (post_again) Post(wc.wr_id);
  }

  Receiver receiver_{On(1), kDepth};
  uint32_t next_[256] = {};
};

TEST_F(Streams, SendersThatAreStoppedAndKilledAnywhereCostOthersNothing) {
  for (uint64_t id = 0; id < kDepth; ++id) Post(id);
  std::minstd_rand random(1);
  Child steady([this](const Line& parent) { Stream(parent, 0); });
  receiver_.Accept(steady);
  for (uint32_t stream = 1; stream <= 40; ++stream) {
    Child victim([&](const Line& parent) { Stream(parent, stream); });
    receiver_.Accept(victim);
    for (const uint32_t goal = random() % 50; next_[stream] <= goal;) Take();
    victim.Stop();
    for (const uint32_t goal = next_[0] + 2 * kDepth; next_[0] < goal;) Take();
    if (stream % 2 == 0) continue;
    victim.Continue();
    for (const uint32_t goal = next_[stream] + kDepth + 1; next_[stream] < goal;) Take();
  }
  // No receive has been lost to a dead sender.
  for (uint32_t i = 0; i < kDepth; ++i) EXPECT_NO_THROW(Take(/*post_again=*/false));
}

TEST_F(Fabric, AllToAllOf160RanksOn10Nodes) {
  constexpr int kNodes = 10, kPerNode = 16, kRanks = kNodes * kPerNode;
  struct Card {
    ibv_ah_attr path;
    Remote remote;
    uint32_t send_qpns[kNodes];
  };
  struct Cards {
    Card of[kRanks];
    uint32_t receive_qpns[kRanks][kNodes];
  };
  SetNodes(kNodes);
  control();
  const int file = open("/", O_RDONLY);
  std::deque<Child> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back([&](const Line& parent) {
      End& end = On(rank / kPerNode);
      ibv_srq* srq = end.NewSrq(end.OpenDomain(file));
      for (int i = 0; i < 32; ++i) end.PostReceive(srq);
      Card card = {end.Address(), end.AsRemote(srq)};
      ibv_qp* qps[kNodes];
      ibv_qp_init_attr_ex request = end.QpRequest(kXrc);
      for (int node = 0; node < kNodes; ++node) {
        card.send_qpns[node] = (qps[node] = end.NewQp(request))->qp_num;
      }
      parent.Write(card);
      const auto cards = parent.Read<Cards>();
      for (int node = 0; node < kNodes; ++node) {
        ibv_qp_attr attr =
            Attributes(cards.of[node * kPerNode].path, cards.receive_qpns[rank][node]);
        Impatient(attr);
        Raise(qps[node], IBV_QPS_RTS, attr);
      }
      for (int step = 0; step < kRanks; ++step) {
        const int to = (rank + step) % kRanks;
        const Work work = {.opcode = IBV_WR_SEND_WITH_IMM, .immediate = uint32_t(rank)};
        Require(end.Post(qps[to / kPerNode], cards.of[to].remote, work) == 0, "ibv_post_send");
      }
      int sum = 0;
      for (int i = 0; i < 2 * kRanks; ++i) {
        const ibv_wc wc = Next(end.cq);
        Require(wc.status == IBV_WC_SUCCESS, ibv_wc_status_str(wc.status));
        if (wc.opcode != IBV_WC_RECV) continue;
        sum += static_cast<int>(wc.imm_data);
        end.PostReceive(srq);
      }
      parent.Write(sum);
      Idle();
    });
  }

  Cards cards;
  for (int rank = 0; rank < kRanks; ++rank) cards.of[rank] = ranks[rank].Read<Card>();
  for (int node = 0; node < kNodes; ++node) {
    const End& end = On(node);
    ibv_xrcd* domain = end.OpenDomain(file, 0);
    for (int rank = 0; rank < kRanks; ++rank) {
      ibv_qp* qp = end.NewReceiveQp(domain);
      Raise(qp, IBV_QPS_RTR, Attributes(cards.of[rank].path, cards.of[rank].send_qpns[node]));
      cards.receive_qpns[rank][node] = qp->qp_num;
    }
  }
  for (const Child& rank : ranks) rank.Write(cards);
  for (const Child& rank : ranks) EXPECT_EQ(rank.Read<int>(), kRanks * (kRanks - 1) / 2);
  close(file);
}

}  // namespace
}  // namespace conformance

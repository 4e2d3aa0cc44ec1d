// The rail between endpoints of one process, and then against processes that are stopped or killed.

#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <deque>
#include <filesystem>
#include <functional>
#include <random>
#include <thread>

#include "provider/shm/test_endpoint.h"

namespace xrcm::ofi::shm {
namespace {

using enum RailStatus;
using Verdicts = std::vector<Verdict>;
using Packets = std::vector<std::string>;

// A forked process. It is killed at the end of the test.
class Child {
 public:
  explicit Child(const std::function<void()>& body) : pid_(fork()) {
    if (pid_ != 0) return;
    alarm(60);
    try {
      body();
    } catch (const std::exception&) {
      _exit(2);
    }
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  ~Child() { Kill(); }

  void Kill() {
    if (pid_ > 0) kill(pid_, SIGKILL);
    Wait();
  }
  void Stop() const {
    kill(pid_, SIGSTOP);
    waitpid(pid_, nullptr, WUNTRACED);
  }
  int Wait() {
    int status = 0;
    if (pid_ > 0) waitpid(std::exchange(pid_, 0), &status, 0);
    return status;
  }

 private:
  pid_t pid_;
};

size_t CountDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

class ShmRailTest : public testing::Test {
 protected:
  ShmRail::Options Options(uint64_t id) const { return OptionsFor(id, scope_); }
  TestEndpoint& Add(uint64_t id) { return endpoints_.emplace_back(Options(id)); }

  // The callee only takes its events, as its progress thread would.
  static RailStatus Join(TestEndpoint& caller, TestEndpoint& callee) {
    RailStatus status = kBusy;
    caller.Await([&] {
      callee.Step();
      return (status = caller.Connect(callee.rail->address().id)) != kBusy;
    });
    callee.Step();
    return status;
  }
  // In a child: connects to endpoint 1, runs `body`, and then stays until it is killed.
  void RunPeer(uint64_t id, const std::function<void(TestEndpoint&)>& body) const {
    TestEndpoint self(Options(id));
    ASSERT_EQ(self.AwaitConnect(1), kOk);
    body(self);
    for (;;) self.Step(1000);
  }
  void AwaitGreeting(uint64_t id) {
    a_.Await([&] { return !a_.packets.empty(); });
    ASSERT_EQ(a_.AwaitConnect(id), kOk);
  }
  Verdict ReadFrom(uint64_t id, const std::string& source, std::string& into) {
    EXPECT_EQ(a_.Read(id, source.data(), into), kOk);
    a_.PollUntilEmpty();
    return a_.verdicts.back();
  }

  const std::string scope_ = std::to_string(std::random_device()());
  std::deque<TestEndpoint> endpoints_;
  TestEndpoint& a_ = Add(1);
  TestEndpoint& b_ = Add(2);
  const std::string large_ = std::string(kMaxPacketSize, 'L');
  const std::string source_ = std::string(100'000, 's');
  std::string copy_ = std::string(source_.size(), ' ');
};

TEST_F(ShmRailTest, PacketsOfEverySizeArriveInOrderAtAPeerAndAtItself) {
  for (TestEndpoint* receiver : {&b_, &a_}) {
    ASSERT_EQ(Join(a_, *receiver), kOk);
    Packets sent;
    for (size_t size = 0; size <= kMaxPacketSize; size += size < 640 ? 1 : 64) {
      sent.emplace_back(size, static_cast<char>(size));
      while (a_.Send(receiver->rail->address().id, sent.back()) == kBusy) receiver->Step();
    }
    receiver->Step();
    a_.Step();
    EXPECT_TRUE(receiver->packets == sent);
    EXPECT_EQ(std::exchange(a_.verdicts, {}), Verdicts(sent.size(), Verdict::kDelivered));
  }
}

TEST_F(ShmRailTest, TwoThatDialEachOtherEndUpWithOneSocket) {
  const size_t before = CountDescriptors();
  for (const bool lower_first : {true, false}) {
    TestEndpoint low(Options(10)), high(Options(11));
    const size_t unconnected = CountDescriptors();
    ASSERT_EQ(low.Connect(11), kBusy);
    ASSERT_EQ(high.Connect(10), kBusy);
    (lower_first ? low : high).Step();
    ASSERT_EQ(Join(low, high), kOk);
    ASSERT_EQ(Join(high, low), kOk);
    EXPECT_EQ(CountDescriptors(), unconnected + 2);
    EXPECT_TRUE(low.gone.empty() && high.gone.empty());
  }
  EXPECT_EQ(CountDescriptors(), before);
}

TEST_F(ShmRailTest, AnotherNodeOrScopeIsOutOfReach) {
  TestEndpoint other_node(OptionsFor(3, scope_, "n1")), other_scope(OptionsFor(4, scope_ + "x"));
  EXPECT_EQ(a_.rail->Connect(other_node.rail->address(), a_.routes[3]), kFailed);
  EXPECT_EQ(a_.Connect(4), kFailed);
  EXPECT_EQ(a_.rail->last_failure().code, ECONNREFUSED);
}

TEST_F(ShmRailTest, NoPacketIsMissedAmongManyMorePeersThanArePolled) {
  std::vector<TestEndpoint*> senders;
  for (uint64_t id = 10; id < 80; ++id) {
    ASSERT_EQ(Join(*senders.emplace_back(&Add(id)), a_), kOk);
  }
  std::mt19937 random(3);
  for (size_t sent = 0; sent < 10'000;) {
    for (size_t burst = random() % 9; burst != 0; --burst, ++sent) {
      ASSERT_EQ(senders[random() % senders.size()]->Send(1, "x"), kOk);
    }
    a_.PollUntilEmpty();
    ASSERT_EQ(a_.packets.size(), sent);
  }
}

TEST_F(ShmRailTest, OnlyWhatWasArmedForRaisesAnEvent) {
  ASSERT_EQ(Join(a_, b_), kOk);
  ASSERT_EQ(a_.Send(2, "plain"), kOk);
  EXPECT_FALSE(b_.HasEvent());
  EXPECT_FALSE(a_.HasEvent());
  ASSERT_EQ(a_.Send(2, "urgent", /*wakes_peer=*/true), kOk);
  EXPECT_TRUE(b_.HasEvent());

  b_.rail->TakeEvents(b_);
  EXPECT_EQ(b_.rail->armed_for(), WakeOn::kNothing);
  ASSERT_EQ(a_.Send(2, "urgent", /*wakes_peer=*/true), kOk);
  EXPECT_FALSE(b_.HasEvent());

  a_.rail->ArmWakeUp(WakeOn::kAnyWork);
  b_.rail->ArmWakeUp(WakeOn::kAnyWork);
  ASSERT_EQ(a_.Send(2, "plain"), kOk);
  EXPECT_TRUE(b_.HasEvent());
  EXPECT_TRUE(a_.HasEvent());  // For the verdict.
}

TEST_F(ShmRailTest, AWriterWithoutRoomWakesTheReaderAndIsWokenInTurn) {
  ASSERT_EQ(Join(a_, b_), kOk);
  for (const std::string& packet : {std::string("small"), large_}) {
    while (a_.Send(2, packet) == kOk) continue;
    EXPECT_TRUE(b_.HasEvent());
    EXPECT_FALSE(a_.HasEvent());
    b_.Step();
    EXPECT_TRUE(a_.HasEvent());
    a_.Step();
  }
}

TEST_F(ShmRailTest, NoWakeUpIsLostBetweenThreadsThatSleep) {
  ASSERT_EQ(Join(a_, b_), kOk);
  ASSERT_EQ(Join(b_, a_), kOk);
  const auto play = [](TestEndpoint& self, uint64_t other, size_t lead) {
    for (size_t round = 0; round < 2000; ++round) {
      while (self.packets.size() + lead <= round) {
        ASSERT_TRUE(self.HasEvent(10'000));
        self.Step();
      }
      ASSERT_EQ(self.Send(other, "ball", /*wakes_peer=*/true), kOk);
    }
  };
  const std::jthread second([&] { play(b_, 1, 0); });
  play(a_, 2, 1);
}

TEST_F(ShmRailTest, PeersThatNeverReadDoNotKeepTheBuffersFromAnother) {
  for (uint64_t id = 10; id < 22; ++id) {
    ASSERT_EQ(Join(a_, Add(id)), kOk);
    a_.Await([&] { return a_.Send(id, large_) == kOk; });
    while (a_.Send(id, large_) == kOk) continue;
  }
  ASSERT_EQ(Join(a_, b_), kOk);
  a_.Await([&] {
    while (b_.packets.size() < 100 && a_.Send(2, std::string(9000, 'b')) == kOk) b_.Step();
    return b_.packets.size() == 100;
  });
  for (TestEndpoint& idle : endpoints_) {
    if (idle.rail->address().id < 10) continue;
    idle.Step();
    EXPECT_TRUE(!idle.packets.empty() && idle.packets == Packets(idle.packets.size(), large_));
  }
}

TEST_F(ShmRailTest, ABusyPeerGetsItsFullShareOnceTheUnreadBuffersAreOverdue) {
  for (const uint64_t id : {15, 16}) {
    ASSERT_EQ(Join(a_, Add(id)), kOk);
    for (uint64_t i = 0; i < id; ++i) ASSERT_EQ(a_.Send(id, large_), kOk);
  }
  ASSERT_EQ(Join(a_, b_), kOk);
  a_.Await([&] {
    uint32_t taken = 0;
    while (a_.Send(2, large_) == kOk) ++taken;
    b_.Step();
    b_.packets.clear();
    return taken == BufferPool::kBuffersPerPeer;
  });
}

TEST_F(ShmRailTest, AnEndpointThatHasStoppedTrafficIsGoneThoughItStillExists) {
  ASSERT_EQ(Join(a_, b_), kOk);
  ASSERT_EQ(a_.Send(2, large_), kOk);
  TestEndpoint& waiting = Add(3);
  ASSERT_EQ(waiting.Connect(2), kBusy);
  b_.rail->StopTraffic();
  b_.rail->ArmWakeUp(WakeOn::kAnyWork);
  EXPECT_EQ(a_.Send(2, "late"), kPeerGone);
  a_.Step();
  EXPECT_TRUE(a_.gone.contains(2));
  // The packet's buffer is back with its sender, who may have reused it.
  b_.Step();
  EXPECT_TRUE(b_.packets.empty());
  EXPECT_EQ(waiting.AwaitConnect(2), kFailed);
  EXPECT_EQ(Add(4).Connect(2), kFailed);
  EXPECT_EQ(b_.Connect(3), kFailed);
}

TEST_F(ShmRailTest, APeerThatClosesIsReportedAfterItsLastPacketAndLeavesNothing) {
  const size_t before = CountDescriptors();
  {
    TestEndpoint leaver(Options(3));
    ASSERT_EQ(Join(leaver, a_), kOk);
    ASSERT_EQ(a_.Connect(3), kOk);
    ASSERT_EQ(leaver.Send(1, "small"), kOk);
    ASSERT_EQ(leaver.Send(1, large_), kOk);
  }
  EXPECT_EQ(a_.Send(3, "late"), kPeerGone);
  a_.Step();
  EXPECT_TRUE(a_.packets == Packets({"small", large_}));
  EXPECT_EQ(a_.gone.at(3), 2);
  EXPECT_TRUE(a_.rail->IsPeerGone(a_.routes[3]));
  EXPECT_EQ(CountDescriptors(), before);
}

TEST_F(ShmRailTest, MemoryCanBeReadOnlyWhileItsOwnersRouteIsConnected) {
  ASSERT_EQ(Join(a_, b_), kOk);
  EXPECT_EQ(ReadFrom(2, source_, copy_), Verdict::kRejected);
  ASSERT_EQ(b_.Connect(1), kOk);
  EXPECT_EQ(ReadFrom(2, source_, copy_), Verdict::kDelivered);
  EXPECT_TRUE(copy_ == source_);
  b_.rail->Release(b_.routes[1]);
  ASSERT_EQ(b_.Connect(1), kOk);
  EXPECT_EQ(ReadFrom(2, source_, copy_), Verdict::kRejected);
}

TEST_F(ShmRailTest, ABadRangeIsRejectedAndHoldsPostsUntilItsVerdict) {
  ASSERT_EQ(Join(a_, a_), kOk);
  ASSERT_EQ(a_.Read(1, nullptr, copy_), kOk);
  EXPECT_EQ(a_.Send(1, "next"), kBusy);
  a_.PollUntilEmpty();
  EXPECT_EQ(a_.verdicts, Verdicts{Verdict::kRejected});
  EXPECT_EQ(ReadFrom(1, source_, copy_), Verdict::kDelivered);
}

TEST_F(ShmRailTest, ADamagedRingEndsOnlyThatPair) {
  ASSERT_EQ(Join(b_, a_), kOk);
  ASSERT_EQ(b_.Send(1, "x"), kOk);
  const Stamp damaged = {1, kMaxRingPacketSize + 1, Stamp::kNoBuffer};
  *static_cast<LocalPeer*>(b_.routes[1].handle)->out.ring().CellAt(0) =
      std::bit_cast<uint64_t>(damaged);
  a_.Await([&] {
    b_.Step();
    return a_.gone.contains(2) && b_.gone.contains(1);
  });
  EXPECT_TRUE(a_.packets.empty());
  EXPECT_EQ(Join(Add(3), a_), kOk);
}

// Other processes.

TEST_F(ShmRailTest, AWriterThatIsKilledOrStoppedAtAnyMomentHarmsNobody) {
  const auto numbered = [](size_t number) {
    return std::string(number * 977 % (number % 2 == 0 ? 500 : 16000), static_cast<char>(number));
  };
  ASSERT_EQ(Join(b_, a_), kOk);
  for (uint64_t id = 10; id < 22; ++id) {
    Child writer([&] {
      RunPeer(id, [&](TestEndpoint& self) {
        for (size_t i = 0;; ++i) self.Await([&] { return self.Send(1, numbered(i)) == kOk; });
      });
    });
    a_.Await([&] { return a_.packets.size() > id * 7; });
    if (id % 2 == 0) {
      writer.Stop();
      a_.Step();
      ASSERT_EQ(b_.Send(1, "other", /*wakes_peer=*/true), kOk);
      ASSERT_TRUE(a_.HasEvent());
      a_.Step();
      ASSERT_EQ(a_.packets.back(), "other");
      a_.packets.pop_back();
    }
    writer.Kill();
    a_.Await([&] { return a_.gone.contains(id); });
    for (size_t i = 0; i < a_.packets.size(); ++i) ASSERT_TRUE(a_.packets[i] == numbered(i));
    a_.packets.clear();
  }
}

TEST_F(ShmRailTest, AForkedChildDoesNotKeepItsDeadParentAlive) {
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  Fd read_end(ends[0]), write_end(ends[1]);
  Child parent([&] {
    write_end.Reset();
    RunPeer(3, [&](TestEndpoint& self) {
      // It lasts until the test closes the pipe.
      if (char byte = 0; fork() == 0) _exit(static_cast<int>(read(read_end.get(), &byte, 1)));
      self.Send(1, "forked");
    });
  });
  AwaitGreeting(3);
  parent.Kill();
  a_.Await([&] { return a_.gone.contains(3); });
  EXPECT_EQ(a_.Send(3, "late"), kPeerGone);
}

TEST_F(ShmRailTest, AReadOfADeadSenderOrOfTheHeirOfItsPidIsRejected) {
  for (const uint64_t id : {3, 4}) {
    a_.packets.clear();
    Child sender([&] { RunPeer(id, [](TestEndpoint& self) { self.Send(1, "offer"); }); });
    AwaitGreeting(id);
    EXPECT_EQ(ReadFrom(id, source_, copy_), Verdict::kDelivered);
    sender.Kill();
    // This process stands in for the heir: it has readable memory at both addresses.
    if (auto& peer = *static_cast<LocalPeer*>(a_.routes[id].handle); id == 4) {
      peer.pid = getpid();
      peer.id_address = reinterpret_cast<uintptr_t>(source_.data());
    }
    EXPECT_EQ(ReadFrom(id, source_, copy_), Verdict::kRejected);
  }
}

void FilterReadsOfOtherProcesses(uint32_t action) {
  sock_filter code[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                        BPF_STMT(BPF_RET | BPF_K, action),
                        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  const sock_fprog program = {std::size(code), code};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

TEST_F(ShmRailTest, TheKernelsRefusalOfReadsIsRemembered) {
  Child confined([&] {
    TestEndpoint self(Options(3));
    ASSERT_EQ(self.Connect(3), kOk);
    for (const uint32_t action : {SECCOMP_RET_ERRNO | EPERM, SECCOMP_RET_KILL_PROCESS}) {
      FilterReadsOfOtherProcesses(action);
      ASSERT_EQ(self.Read(3, source_.data(), copy_), kOk);
      self.PollUntilEmpty();
    }
    EXPECT_EQ(self.verdicts, Verdicts(2, Verdict::kRejected));
  });
  EXPECT_EQ(confined.Wait(), 0);
}

TEST_F(ShmRailTest, AnEndpointThatIsShortOfDescriptorsRefusesCallersAndThenRests) {
  for (const rlim_t spare : {0, 2}) {
    Child crowded([&] {
      TestEndpoint callee(Options(3)), caller(Options(4));
      ASSERT_EQ(caller.Connect(3), kBusy);
      std::vector<Fd> fillers;
      const rlim_t limit = 128;
      while (fillers.emplace_back(dup(0)).get() < static_cast<int>(limit - spare - 1)) continue;
      const rlimit lowered = {limit, limit};
      ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &lowered), 0);
      EXPECT_EQ(Join(caller, callee), kFailed);
      EXPECT_FALSE(callee.HasEvent());
      fillers.clear();
      caller.rail->Release(caller.routes[3]);
      EXPECT_EQ(Join(caller, callee), kOk);
    });
    EXPECT_EQ(crowded.Wait(), 0);
  }
}

}  // namespace
}  // namespace xrcm::ofi::shm

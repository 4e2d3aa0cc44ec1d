// Sleeping until there is news: the blocking calls, fi_trywait, and fi_poll(3)'s sets. Also
// FI_PROGRESS_AUTO, with which the application need not call at all.

#include <poll.h>
#include <sys/resource.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <future>
#include <thread>

#include "tests/mpi/pair.h"

namespace ofi_test {
namespace {

constexpr int kLongWaitMs = 100'000;

int DescriptorOf(fid* object) {
  int descriptor = -1;
  Check(fi_control(object, FI_GETWAIT, &descriptor), "FI_GETWAIT");
  return descriptor;
}

bool BecomesReadable(int descriptor, int timeout_ms = kLongWaitMs) {
  pollfd watched = {descriptor, POLLIN};
  return poll(&watched, 1, timeout_ms) == 1;
}

// Runs a blocking call on a thread of its own, and returns once that thread is asleep.
class Sleeper {
 public:
  explicit Sleeper(const std::function<ssize_t()>& call)
      : result_(std::async(std::launch::async, [this, call] {
          thread_ = gettid();
          return call();
        })) {
    Await([this] { return thread_ != 0 && IsAsleep(); }, "a thread to fall asleep");
  }

  void Interrupt(int signal) const { tgkill(getpid(), thread_, signal); }
  bool has_returned() const {
    return result_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  ssize_t Result() { return result_.get(); }

 private:
  bool IsAsleep() const {
    std::string stat;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread_) + "/stat"), stat);
    return stat.empty() || stat.find(") S ") != stat.npos;
  }

  std::atomic<pid_t> thread_ = 0;
  std::future<ssize_t> result_;
};

class Waiting : public Pair {
 protected:
  void SetUp() override { Start({.wait = FI_WAIT_FD}); }

  static int TryWait(const Party* party, fid* object) {
    return fi_trywait(party->fabric, &object, 1);
  }
  static ssize_t WaitForEntry(const Party* party, int timeout_ms = kLongWaitMs) {
    fi_cq_tagged_entry entry;
    return fi_cq_sread(party->cq, &entry, 1, nullptr, timeout_ms);
  }
  // The loop of fi_poll(3).
  static ssize_t SelectForEntry(const Party* party) {
    for (fi_cq_tagged_entry entry;;) {
      if (TryWait(party, &party->cq->fid) == 0 && !BecomesReadable(DescriptorOf(&party->cq->fid))) {
        return -FI_ETIMEDOUT;
      }
      if (const ssize_t read = fi_cq_read(party->cq, &entry, 1); read != -FI_EAGAIN) return read;
    }
  }
  void Inject() const { Check(fi_tinject(sender->ep, "x", 1, to_receiver, 1), "fi_tinject"); }

  std::string in = std::string(kSmall, '\0');
};

TEST_F(Waiting, BlockingCallsSleepRatherThanNap) {
  fid_eq* eq = nullptr;
  fi_eq_attr attr = {.wait_obj = FI_WAIT_UNSPEC};
  ASSERT_EQ(fi_eq_open(receiver->fabric, &attr, &eq, nullptr), 0);
  // A call polls before it sleeps. If it is preempted there for all of its time, it never sleeps.
  long sleeps = 0;
  for (int attempt = 0; attempt < 10 && sleeps < 3; ++attempt) {
    rusage before = {}, after = {};
    uint32_t event = 0;
    getrusage(RUSAGE_THREAD, &before);
    EXPECT_EQ(WaitForEntry(receiver, 100), -FI_EAGAIN);
    EXPECT_EQ(fi_cntr_wait(receiver->received, 1, 100), -FI_ETIMEDOUT);
    EXPECT_EQ(fi_eq_sread(eq, &event, nullptr, 0, 100, 0), -FI_EAGAIN);
    getrusage(RUSAGE_THREAD, &after);
    sleeps = after.ru_nvcsw - before.ru_nvcsw;
  }
  EXPECT_GE(sleeps, 3);
  EXPECT_LE(sleeps, 20);
  EXPECT_EQ(fi_close(&eq->fid), 0);
}

TEST_F(Waiting, ADescriptorIsReadableOnlyOnceThereIsAnEntry) {
  fid* const cq = &receiver->cq->fid;
  fi_wait_obj kind = FI_WAIT_NONE;
  ASSERT_EQ(fi_control(cq, FI_GETWAITOBJ, &kind), 0);
  EXPECT_EQ(kind, FI_WAIT_FD);
  for (int round = 0; round < 3; ++round) {
    Receive(in, 1);
    ASSERT_EQ(TryWait(receiver, cq), 0);
    EXPECT_FALSE(BecomesReadable(DescriptorOf(cq), 5));
    Inject();
    ASSERT_TRUE(BecomesReadable(DescriptorOf(cq)));
    EXPECT_EQ(TryWait(receiver, cq), -FI_EAGAIN);
    Success(receiver, &in);
  }
}

TEST_F(Waiting, ASenderSleepsUntilItsSendCompletes) {
  for (const size_t size : {kSmall, kLargestEager, kLarge}) {
    const std::string out = Pattern(size);
    in.resize(size);
    Receive(in, 1);
    Sleeper receiving([&] { return WaitForEntry(receiver); });
    Send(out, 1);
    EXPECT_EQ(SelectForEntry(sender), 1);
    EXPECT_EQ(receiving.Result(), 1);
    EXPECT_EQ(in, out);
  }
}

// The pauses move each message across the moment at which its receiver falls asleep.
TEST_F(Waiting, NoWakeUpIsLost) {
  constexpr int kRounds = 400;
  const auto play = [](const Party* party, fi_addr_t other, bool serves) {
    for (int round = 0; round < kRounds; ++round) {
      const auto send = [&] {
        const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(round % 97);
        while (std::chrono::steady_clock::now() < until) continue;
        ASSERT_EQ(fi_inject(party->ep, nullptr, 0, other), 0);
      };
      ASSERT_EQ(fi_recv(party->ep, nullptr, 0, nullptr, other, nullptr), 0);
      if (serves) send();
      if (round % 3 == 0) {
        ASSERT_EQ(fi_cntr_wait(party->received, round + 1, kLongWaitMs), 0);
      }
      ASSERT_EQ(round % 3 == 1 ? SelectForEntry(party) : WaitForEntry(party), 1) << round;
      if (!serves) send();
    }
  };
  const std::jthread other(play, receiver, from_sender, false);
  play(sender, to_receiver, true);
}

TEST_F(Waiting, ACounterAnnouncesEachChangeThatWasNotRead) {
  fid* const counter = &receiver->received->fid;
  Receive(in, 1);
  ASSERT_EQ(TryWait(receiver, counter), 0);
  Inject();
  ASSERT_TRUE(BecomesReadable(DescriptorOf(counter)));
  EXPECT_EQ(fi_cntr_read(receiver->received), 1U);
  ASSERT_EQ(TryWait(receiver, counter), 0);
  EXPECT_FALSE(BecomesReadable(DescriptorOf(counter), 0));

  ASSERT_EQ(fi_cntr_add(receiver->received, 2), 0);
  EXPECT_TRUE(BecomesReadable(DescriptorOf(counter), 0));
  EXPECT_EQ(fi_cntr_wait(receiver->received, 2, 0), 0);
  EXPECT_EQ(TryWait(receiver, counter), -FI_EAGAIN) << "the wait told of 2, and it is 3";
  ASSERT_EQ(fi_cntr_adderr(receiver->received, 1), 0);
  EXPECT_EQ(TryWait(receiver, counter), -FI_EAGAIN);
  EXPECT_EQ(TryWait(receiver, counter), 0);
}

TEST_F(Waiting, EachThreadOnACounterWakesAtItsThresholdOrAtAnError) {
  fid_cntr* const counter = receiver->received;
  Sleeper for_one([&] { return fi_cntr_wait(counter, 1, -1); });
  Sleeper for_two([&] { return fi_cntr_wait(counter, 2, -1); });
  Sleeper for_ever([&] { return fi_cntr_wait(counter, 100, -1); });
  EXPECT_EQ(fi_cntr_set(counter, 1), 0);
  EXPECT_EQ(for_one.Result(), 0);
  EXPECT_FALSE(for_two.has_returned());
  Receive(in, 1);
  Inject();
  EXPECT_EQ(for_two.Result(), 0);
  EXPECT_EQ(fi_cntr_adderr(counter, 1), 0);
  EXPECT_EQ(for_ever.Result(), -FI_EAVAIL);
}

TEST_F(Waiting, SignallingAQueueWakesEveryThreadAndTheDescriptor) {
  Sleeper one([&] { return WaitForEntry(receiver, -1); });
  Sleeper other([&] { return WaitForEntry(receiver, -1); });
  ASSERT_EQ(fi_cq_signal(receiver->cq), 0);
  EXPECT_EQ(one.Result(), -FI_EAGAIN);
  EXPECT_EQ(other.Result(), -FI_EAGAIN);

  ASSERT_EQ(TryWait(receiver, &receiver->cq->fid), 0);
  ASSERT_EQ(fi_cq_signal(receiver->cq), 0);
  EXPECT_TRUE(BecomesReadable(DescriptorOf(&receiver->cq->fid), 0));
  EXPECT_EQ(TryWait(receiver, &receiver->cq->fid), -FI_EAGAIN);
  EXPECT_EQ(TryWait(receiver, &receiver->cq->fid), 0);
}

TEST_F(Waiting, ASignalHandlerEndsABlockingRead) {
  const sighandler_t before = signal(SIGUSR1, [](int) {});
  Sleeper reading([&] { return WaitForEntry(receiver, -1); });
  Await([&] { return reading.has_returned() || (reading.Interrupt(SIGUSR1), false); }, "the read");
  EXPECT_EQ(reading.Result(), -FI_EAGAIN);
  signal(SIGUSR1, before);
}

TEST_F(Waiting, AFailedOperationEndsABlockingRead) {
  const std::string out = Pattern(kLarge);
  Send(out, 1);
  Settle();
  Sleeper reading([&] { return WaitForEntry(sender); });
  receiver->CloseEndpoint();
  EXPECT_EQ(reading.Result(), -FI_EAVAIL);
  Failure(sender, &out, FI_EHOSTUNREACH);
}

TEST_F(Waiting, ASleeperHearsOfAnEndpointThatIsEnabledLater) {
  const Party late({.enable = false});
  Sleeper reading([&] { return WaitForEntry(&late); });
  ASSERT_EQ(late.BindAndEnable(late.ep), 0);
  ASSERT_EQ(fi_recv(late.ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr), 0);
  ASSERT_EQ(fi_inject(sender->ep, nullptr, 0, sender->Insert(late.Name())), 0);
  EXPECT_EQ(reading.Result(), 1);
}

TEST_F(Waiting, AnEventQueueWakesAThreadAndItsDescriptor) {
  fid_eq* eq = nullptr;
  fi_eq_attr attr = {.flags = FI_WRITE, .wait_obj = FI_WAIT_FD};
  ASSERT_EQ(fi_eq_open(sender->fabric, &attr, &eq, nullptr), 0);
  fi_eq_entry entry = {}, written = {};
  uint32_t event = 0;
  Sleeper reading([&] { return fi_eq_sread(eq, &event, &entry, sizeof(entry), -1, FI_PEEK); });
  fid* objects[] = {&sender->cq->fid, &sender->sent->fid, &eq->fid};
  EXPECT_EQ(fi_trywait(sender->fabric, objects, 3), 0);
  Check(fi_eq_write(eq, FI_NOTIFY, &written, sizeof(written), 0), "fi_eq_write");
  EXPECT_EQ(reading.Result(), ssize_t{sizeof(entry)});
  EXPECT_TRUE(BecomesReadable(DescriptorOf(&eq->fid), 0));
  EXPECT_EQ(fi_trywait(sender->fabric, objects, 3), -FI_EAGAIN);
  EXPECT_EQ(fi_close(&eq->fid), 0);
}

TEST_F(Waiting, EachKindOfWaitObjectAllowsItsOwnCalls) {
  int descriptor = -1;
  Start({.wait = FI_WAIT_NONE});
  EXPECT_EQ(WaitForEntry(sender), -FI_EINVAL);
  EXPECT_EQ(fi_cq_signal(sender->cq), -FI_EINVAL);
  EXPECT_EQ(TryWait(sender, &sender->cq->fid), -FI_EINVAL);
  EXPECT_EQ(TryWait(sender, &sender->av->fid), -FI_EINVAL);
  EXPECT_EQ(fi_control(&sender->cq->fid, FI_GETWAIT, &descriptor), -FI_ENODATA);
  for (const fi_wait_obj kind : {FI_WAIT_YIELD, FI_WAIT_UNSPEC}) {
    Start({.wait = kind});
    EXPECT_EQ(WaitForEntry(receiver, 1), -FI_EAGAIN);
    Receive(in, 1);
    Inject();
    EXPECT_EQ(kind == FI_WAIT_YIELD ? WaitForEntry(receiver) : SelectForEntry(receiver), 1);
  }
}

TEST_F(Waiting, AWaitSetWakesForAnyOfItsMembers) {
  const Party party({.enable = false});
  fid_wait* set = nullptr;
  fid_cq* cq = nullptr;
  fid_cntr* counter = nullptr;
  fi_wait_attr set_attr = {.wait_obj = FI_WAIT_FD};
  ASSERT_EQ(fi_wait_open(party.fabric, &set_attr, &set), 0);
  fi_cq_attr cq_attr = {.wait_obj = FI_WAIT_SET, .wait_set = set};
  fi_cntr_attr counter_attr = {.wait_obj = FI_WAIT_SET, .wait_set = set};
  fid_ep* ep = nullptr;
  ASSERT_EQ(fi_cq_open(party.domain, &cq_attr, &cq, nullptr), 0);
  ASSERT_EQ(fi_cntr_open(party.domain, &counter_attr, &counter, nullptr), 0);
  ASSERT_EQ(fi_endpoint(party.domain, party.info.get(), &ep, nullptr), 0);
  ASSERT_EQ(fi_ep_bind(ep, &party.av->fid, 0) | fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV), 0);
  ASSERT_EQ(fi_enable(ep), 0);
  EXPECT_EQ(fi_wait(set, 1), -FI_ETIMEDOUT);
  EXPECT_EQ(fi_cntr_wait(counter, 1, 0), -FI_EINVAL);
  EXPECT_EQ(fi_close(&set->fid), -FI_EBUSY);

  Sleeper waiting([&] { return fi_wait(set, -1); });
  EXPECT_EQ(fi_cntr_add(counter, 1), 0);
  EXPECT_EQ(waiting.Result(), 0);

  ASSERT_EQ(fi_recv(ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr), 0);
  ASSERT_EQ(TryWait(&party, &set->fid), 0);
  EXPECT_FALSE(BecomesReadable(DescriptorOf(&set->fid), 0));
  ASSERT_EQ(fi_inject(sender->ep, nullptr, 0, sender->Insert(NameOf(ep))), 0);
  EXPECT_TRUE(BecomesReadable(DescriptorOf(&set->fid)));
  EXPECT_EQ(fi_wait(set, 0), 0);
  for (fid* object : {&ep->fid, &cq->fid, &counter->fid, &set->fid}) EXPECT_EQ(fi_close(object), 0);
}

TEST_F(Waiting, APollSetNamesTheMembersThatHaveNews) {
  fid_poll* set = nullptr;
  fi_poll_attr attr = {};
  ASSERT_EQ(fi_poll_open(receiver->domain, &attr, &set), 0);
  fid* const members[] = {&receiver->cq->fid, &receiver->sent->fid, &receiver->received->fid};
  for (fid* member : members) {
    member->context = member;
    ASSERT_EQ(fi_poll_add(set, member, 0), 0);
  }
  EXPECT_EQ(fi_poll_add(set, &sender->cq->fid, 0), -FI_EDOMAIN);
  std::vector<void*> found(3);
  EXPECT_EQ(fi_poll(set, found.data(), 3), 0);
  Receive(in, 1);
  Inject();
  Await([&] { return fi_poll(set, found.data(), 3) != 0; }, "the message");
  EXPECT_EQ(found, (std::vector<void*>{members[0], members[2], nullptr}));
  EXPECT_EQ(fi_poll(set, found.data(), 3), 1) << "the entry is still there";
  Success(receiver, &in);
  EXPECT_EQ(fi_poll(set, found.data(), 3), 0);

  EXPECT_EQ(fi_close(&set->fid), -FI_EBUSY);
  for (fid* member : members) EXPECT_EQ(fi_poll_del(set, member, 0), 0);
  EXPECT_EQ(fi_close(&set->fid), 0);
}

// The receiver makes no call. The ack of a match shows that it has filled the buffer.
TEST_F(Waiting, WithAutomaticProgressAReceiveCompletesWithNoCall) {
  Start({.progress = FI_PROGRESS_AUTO});
  EXPECT_EQ(receiver->info->domain_attr->data_progress, FI_PROGRESS_AUTO);
  for (const size_t size : {kSmall, kLarge, kSmall, kLargestEager}) {
    const std::string out = Pattern(size, size);
    in.assign(size, '\0');
    receiver->Progress();
    Receive(in, 1);
    Send(out, 1, FI_COMPLETION | FI_MATCH_COMPLETE);
    ASSERT_EQ(WaitForEntry(sender), 1);
    EXPECT_EQ(in, out);
  }
}

// An ack that is due on arrival takes the target's CPU, as an atomic does.
TEST_F(Waiting, WithManualProgressATargetThatHasStoppedPollingStillAnswers) {
  const std::string out = Pattern(kSmall);
  for (int round = 0; round < 20; ++round) {
    if (round % 4 == 0) receiver->Progress();
    Send(out, 1, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    ASSERT_EQ(WaitForEntry(sender), 1);
  }
}

}  // namespace
}  // namespace ofi_test

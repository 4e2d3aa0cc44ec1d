// The parts through which the library's threads meet.
#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <numeric>
#include <thread>

#include "client/lib/endpoint/mailbox.h"
#include "client/lib/events.h"
#include "client/lib/host/shared_threads.h"
#include "client/lib/host/timers.h"

namespace xrcm::client {
namespace {

constexpr int kCount = 2000;

std::vector<int> InOrder() {
  std::vector<int> numbers(kCount);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

TEST(MailboxTest, APollerThatTrustsTheFlagMissesNoTaskOfTheVerbsThread) {
  Mailbox mailbox([] {});
  std::vector<int> seen;
  VerbsThread thread;
  VerbsThread::Queue jobs(thread);
  for (int number = 0; number < kCount; ++number) {
    jobs.Run([&, number] { mailbox.Post([&seen, number] { seen.push_back(number); }); });
  }
  const Deadline deadline = Clock::now() + std::chrono::seconds(50);
  while (seen.size() < kCount && Clock::now() < deadline) {
    if (!mailbox.raised().set()) continue;
    for (const Mailbox::Task& task : mailbox.Take()) task();
    mailbox.UpdateFlag(false);
  }
  EXPECT_EQ(seen, InOrder());
  EXPECT_FALSE(mailbox.raised().set());
}

TEST(MailboxTest, ClosingItUnderAPosterLeavesNoTask) {
  Mailbox mailbox([] {});
  const auto held = std::make_shared<int>();
  std::thread poster([&] {
    while (mailbox.Post([held] {}, Mailbox::Topic::kPortUp)) std::this_thread::yield();
  });
  while (!mailbox.HasNews()) std::this_thread::yield();
  mailbox.Close();
  poster.join();
  EXPECT_EQ(held.use_count(), 1);
}

TEST(VerbsThreadTest, QueuesTakeTurnsAndACancelWaitsForNoOtherQueue) {
  std::string order;
  std::promise<void> begun, go_on;
  VerbsThread thread;
  VerbsThread::Queue busy(thread), other(thread), cancelled(thread);
  busy.Run([&] {
    begun.set_value();
    go_on.get_future().wait();
  });
  begun.get_future().wait();
  for (int round = 0; round < 2; ++round) {
    busy.Run([&] { order += "b"; });
    other.Run([&] { order += "o"; });
    cancelled.Run([&] { order += "c"; });
  }
  cancelled.Cancel();
  go_on.set_value();
  busy.Drain();
  other.Drain();
  EXPECT_EQ(order, "obob");
}

TEST(TimersTest, JobsRunInTheOrderOfTheirTimesAndAgainIfMemoryRanOut) {
  SharedThreads threads = SharedThreads::Acquire().value();
  std::vector<int> seen;
  int tries = 0;
  std::promise<void> last;
  Timers timers(threads.loop());
  timers.After(std::chrono::hours(1), [&] { seen.clear(); });
  timers.After({}, [&] {
    if (++tries == 1) throw std::bad_alloc();
  });
  for (int number = 0; number < kCount; ++number) {
    timers.After({}, [&seen, number] { seen.push_back(number); });
  }
  timers.After(Milliseconds(1), [&] { last.set_value(); });
  last.get_future().wait();
  EXPECT_EQ(tries, 2);
  EXPECT_EQ(seen, InOrder());
}

TEST(TimersTest, NoJobRunsAfterACloseWhileThreadsComeAndGo) {
  const auto open_and_close = [] {
    for (int round = 0; round < 200; ++round) {
      SharedThreads threads = SharedThreads::Acquire().value();
      bool closed = false;
      Timers timers(threads.loop());
      for (int job = 0; job < 10; ++job) timers.After({}, [&closed] { EXPECT_FALSE(closed); });
      std::this_thread::yield();
      timers.Close();
      closed = true;
    }
  };
  const std::jthread first(open_and_close), second(open_and_close);
}

TEST(EventQueueTest, TwoReadersTakeEachEventOnce) {
  EventQueue events;
  std::atomic<int> taken = 0;
  const auto read = [&] {
    std::vector<int> seen;
    while (taken < kCount) {
      if (const auto event = events.empty() ? std::nullopt : events.Pop()) {
        seen.push_back(event->fields.error);
        ++taken;
      }
    }
    return seen;
  };
  auto first = std::async(std::launch::async, read), second = std::async(std::launch::async, read);
  for (int number = 0; number < kCount; ++number) events.Push({.error = number}, "");
  std::vector<int> all;
  std::ranges::merge(first.get(), second.get(), std::back_inserter(all));
  EXPECT_EQ(all, InOrder());
}

}  // namespace
}  // namespace xrcm::client

// The parts through which the library's threads meet. They have no gRPC, so TSan can judge them.
#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <numeric>
#include <thread>

#include "client/lib/events.h"
#include "client/lib/mailbox.h"
#include "client/lib/worker.h"

namespace xrcm::client {

// A mailbox only passes its endpoint on.
class Endpoint {
 public:
  std::vector<int> seen;
};

namespace {

constexpr int kCount = 2000;

std::vector<int> InOrder() {
  std::vector<int> numbers(kCount);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

TEST(MailboxTest, APollerThatTrustsTheFlagMissesNoTaskOfTheWorker) {
  Mailbox mailbox;
  Endpoint endpoint;
  Worker worker;
  ASSERT_TRUE(worker.Start().ok());
  for (int number = 0; number < kCount; ++number) {
    worker.Run([&mailbox, number] {
      mailbox.Post([number](Endpoint& self) { self.seen.push_back(number); });
    });
  }
  const Deadline deadline = Clock::now() + std::chrono::seconds(50);
  while (endpoint.seen.size() < kCount && Clock::now() < deadline) {
    if (mailbox.raised() == 0) continue;
    for (const Mailbox::Task& task : mailbox.Take()) task(endpoint);
    mailbox.LowerIfEmpty();
  }
  EXPECT_EQ(endpoint.seen, InOrder());
  EXPECT_EQ(mailbox.raised(), 0U);
}

TEST(MailboxTest, ClosingItUnderAPosterLeavesNoTask) {
  Mailbox mailbox;
  const auto held = std::make_shared<int>();
  std::thread poster([&] {
    while (mailbox.Post([held](Endpoint&) {}, Mailbox::Topic::kPortUp)) std::this_thread::yield();
  });
  EXPECT_TRUE(mailbox.Wait(Clock::now() + std::chrono::seconds(50)));
  mailbox.Close();
  poster.join();
  EXPECT_EQ(held.use_count(), 1);
}

TEST(WorkerTest, DrainWaitsForEarlierJobsButNotForTimers) {
  std::vector<int> seen;
  Worker worker;
  ASSERT_TRUE(worker.Start().ok());
  worker.After(std::chrono::hours(1), [&] { seen.clear(); });
  for (int number = 0; number < kCount; ++number) {
    worker.Run([&seen, number] { seen.push_back(number); });
  }
  worker.Drain();
  EXPECT_EQ(seen, InOrder());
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

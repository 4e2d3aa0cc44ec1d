#include <gtest/gtest.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <future>
#include <latch>
#include <numeric>

#include "daemon/system/loop.h"
#include "daemon/system/process.h"
#include "daemon/system/worker_pool.h"

namespace xrcm::daemon {
namespace {

TEST(LoopTest, RunsEachWorkersResultsOnceAndInOrder) {
  constexpr int kWorkers = 4, kResults = 2000;
  Loop loop;
  std::vector<std::vector<int>> seen(kWorkers);
  int left = kWorkers * kResults;
  WorkerPool pool(kWorkers);
  for (int worker = 0; worker < kWorkers; ++worker) {
    pool.Submit(worker, [&, worker] {
      for (int i = 0; i < kResults; ++i) {
        loop.Post([&, worker, i] {
          seen[worker].push_back(i);
          --left;
        });
      }
    });
  }
  // A lost wake-up would hang here.
  while (left > 0) {
    loop.Wait(std::nullopt);
    loop.Dispatch();
  }
  std::vector<int> expected(kResults);
  std::iota(expected.begin(), expected.end(), 0);
  for (const std::vector<int>& results : seen) EXPECT_EQ(results, expected);
}

TEST(LoopTest, StandInsRunOneAtATimeAndInOrder) {
  constexpr int kWorkers = 4, kResults = 2000;
  Loop loop;
  std::vector<std::vector<int>> seen(kWorkers);
  int left = kWorkers * kResults;
  loop.AllowStandIns([&](const Loop::Task& task) {
    task();
    // The loop thread must be woken for a time before the one that it sleeps until.
    return left == 0 ? std::optional(SinceBoot()) : std::nullopt;
  });
  WorkerPool pool(kWorkers);
  for (int worker = 0; worker < kWorkers; ++worker) {
    pool.Submit(worker, [&, worker] {
      for (int i = 0; i < kResults; ++i) {
        loop.RunOrPost([&, worker, i] {
          seen[worker].push_back(i);
          --left;
        });
        std::this_thread::yield();
      }
    });
  }
  while (left > 0) {
    loop.Wait(std::nullopt);
    loop.Dispatch();
  }
  std::vector<int> expected(kResults);
  std::iota(expected.begin(), expected.end(), 0);
  for (const std::vector<int>& results : seen) EXPECT_EQ(results, expected);
}

TEST(LoopTest, ATimerThatAStandInSetsWakesTheLoop) {
  Loop loop;
  bool stood_in = false, fired = false;
  loop.AllowStandIns([&](const Loop::Task& task) {
    task();
    if (!std::exchange(stood_in, true)) loop.RunAfter(Time(1000), [&] { fired = true; });
    return std::nullopt;
  });
  // Until one of its tasks has found the loop asleep.
  const std::jthread caller([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      loop.RunOrPost([] {});
      std::this_thread::sleep_for(Time(100));
    }
  });
  while (!fired) {
    loop.Wait(std::nullopt);
    loop.Dispatch();
  }
}

TEST(LoopTest, SeesADeathBeforeARequestThatWasSentAfterIt) {
  Loop loop;
  std::string order;
  const Fd died(eventfd(1, EFD_CLOEXEC));
  std::optional<Loop::Watch> watch;
  watch.emplace(loop, died.get(), [&] {
    order += "death ";
    watch.reset();
  });
  loop.Post([&] { order += "request"; });
  loop.Dispatch();
  loop.Dispatch();
  EXPECT_EQ(order, "death request");
}

TEST(LoopTest, WakesForItsTimersInOrderAndSkipsACancelledOne) {
  using std::chrono::milliseconds;
  Loop loop;
  std::string order;
  const Time start = SinceBoot();
  loop.RunAfter(milliseconds(1), [&] { order += 'a'; });
  const TimerId cancelled = loop.RunAfter(milliseconds(2), [&] { order += 'x'; });
  loop.RunAfter(milliseconds(3), [&] { order += 'b'; });
  loop.CancelTimer(cancelled);
  while (order.size() < 2) {
    EXPECT_FALSE(loop.Wait(std::nullopt));
    loop.Dispatch();
  }
  EXPECT_EQ(order, "ab");
  EXPECT_GE(SinceBoot() - start, milliseconds(3));
}

TEST(WorkerPoolTest, OneGroupsBacklogDoesNotHoldUpAnother) {
  std::string order;
  std::latch busy(1), submitted(1);
  {
    WorkerPool pool(1);
    // The only thread is held until both groups wait, or it would choose among part of the jobs.
    pool.Submit(0, [&] {
      busy.count_down();
      submitted.wait();
    });
    busy.wait();
    for (int i = 0; i < 4; ++i) pool.Submit(1, [&] { order += 'a'; });
    pool.Submit(2, [&] { order += 'b'; });
    submitted.count_down();
  }
  EXPECT_EQ(order, "abaaa");
}

TEST(WorkerPoolTest, ABlockedJobDoesNotHoldUpTheNext) {
  std::promise<int> second;
  int got = 0;
  {
    WorkerPool pool(2);
    pool.Submit(1, [&, result = second.get_future().share()] { got = result.get(); });
    pool.Submit(1, [&] { second.set_value(7); });
  }
  EXPECT_EQ(got, 7);
}

TEST(WorkerPoolTest, OneUsersBlockedJobsLeaveAThreadForAnother) {
  std::latch other_ran(1);
  std::atomic<int> ran = 0;
  {
    WorkerPool pool(3, /*max_per_user=*/2);
    const auto block = [&] {
      other_ran.wait();
      ++ran;
    };
    for (uint64_t group = 1; group <= 5; ++group) pool.Submit(group, block, /*uid=*/1000);
    pool.Submit(9, [&] { other_ran.count_down(); }, /*uid=*/1001);
  }
  EXPECT_EQ(ran, 5);
}

TEST(ProcessTest, ALaterProcessWithTheSamePidIsNotTheClient) {
  const uint32_t pid = getpid();
  EXPECT_TRUE(OpenProcess({pid, 0}).ok());
  EXPECT_EQ(OpenProcess({pid, 1}).code(), ESRCH);
}

}  // namespace
}  // namespace xrcm::daemon

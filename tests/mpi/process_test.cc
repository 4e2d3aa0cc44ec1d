// What the provider does to the process that it lives in: its threads, forks, and running out of
// descriptors. Each test needs a process of its own.

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "tests/mpi/pair.h"

namespace ofi_test {
namespace {

struct ThreadState {
  std::string name;
  std::string activity;  // It changes whenever the thread runs.

  friend bool operator==(const ThreadState&, const ThreadState&) = default;
};

// By thread id. One that has been joined can stay in /proc for a moment, and is left out.
std::map<std::string, ThreadState> ThreadsNamed(const std::string& prefix) {
  constexpr unsigned kExiting = 4;  // PF_EXITING, in the ninth field of `stat`.
  std::map<std::string, ThreadState> threads;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream stat(task.path() / "stat"), status(task.path() / "status");
    std::string skipped, name, activity;
    unsigned flags = kExiting;
    std::getline(std::getline(stat, skipped, '('), name, ')') >> activity;
    for (int field = 4; field < 9; ++field) stat >> skipped;
    stat >> flags;
    for (std::string line; std::getline(status, line);) {
      if (line.find("ctxt_switches") != std::string::npos) activity += line;
    }
    if ((flags & kExiting) == 0 && name.starts_with(prefix)) {
      threads[task.path().filename()] = {name, activity};
    }
  }
  return threads;
}

// Sends one message, and waits for both of its completions.
void Exchange(const Party& from, const Party& to, size_t size) {
  const std::string out = Pattern(size, size);
  std::string in(size, '\0');
  Check(fi_trecv(to.ep, in.data(), size, nullptr, FI_ADDR_UNSPEC, 1, 0, &in), "fi_trecv");
  Check(fi_tsend(from.ep, out.data(), size, nullptr, from.Insert(to.Name()), 1, nullptr), "send");
  std::optional<Outcome> sent, received;
  Await(
      [&] {
        sent ? from.Progress() : void(sent = from.Poll());
        received ? to.Progress() : void(received = to.Poll());
        return sent && received;
      },
      "a message");
  EXPECT_EQ(sent->err, 0) << sent->message;
  EXPECT_EQ(received->err, 0) << received->message;
  EXPECT_TRUE(in == out);
}

TEST(Process, HasTwoIdleProviderThreadsForSeventyEndpoints) {
  std::deque<Party> parties(70);
  for (size_t i = 0; i < parties.size(); ++i) {
    Exchange(parties[i], parties[(i + 1) % parties.size()], i % 2 == 0 ? kSmall : kLarge);
  }
  EXPECT_EQ(ThreadsNamed("xrcm-fi").size(), 2);
  Await(
      [] {
        const auto before = ThreadsNamed("xrcm-fi");
        std::this_thread::sleep_for(std::chrono::seconds(2));
        return ThreadsNamed("xrcm-fi") == before && std::ranges::all_of(before, [](auto& each) {
                 return each.second.activity[0] == 'S';
               });
      },
      "two seconds in which neither thread wakes");
  parties.clear();
  const auto left = ThreadsNamed("xrcm-fi");
  ASSERT_EQ(left.size(), 1);
  EXPECT_EQ(left.begin()->second.name, "xrcm-fi-memory");
}

}  // namespace
}  // namespace ofi_test

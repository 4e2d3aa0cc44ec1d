// What the provider does to the process that it lives in: its threads, forks, and running out of
// descriptors. Each test needs a process of its own.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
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

int64_t CountSleepsOfProgressThread() {
  const std::string activity = ThreadsNamed("xrcm-fi").begin()->second.activity;
  return std::stoll(activity.substr(activity.find(':') + 1));
}

ptrdiff_t CountDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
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
  std::deque<Party> parties;
  while (parties.size() < 70) {
    parties.emplace_back(
        PartyOptions{.progress = parties.size() % 3 == 0 ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL});
  }
  for (size_t i = 0; i < parties.size(); ++i) {
    Exchange(parties[i], parties[(i + 1) % parties.size()], i % 2 == 0 ? kSmall : kLarge);
  }
  fid* queue = &parties[1].cq->fid;
  EXPECT_EQ(fi_trywait(parties[1].fabric, &queue, 1), 0);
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

// Every message here is one that wakes a receiver which does not poll.
TEST(Process, WakesNoThreadForEachMessageWhileItPolls) {
  constexpr int kMessages = 3000;
  for (const fi_progress progress : {FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO}) {
    const Party from({.send_flags = FI_DELIVERY_COMPLETE, .progress = progress});
    const Party to({.progress = progress});
    const fi_addr_t address = from.Insert(to.Name());
    Exchange(from, to, kSmall);
    const auto before = CountSleepsOfProgressThread();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kMessages; ++i) {
      ASSERT_EQ(fi_recv(to.ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr), 0);
      ASSERT_EQ(fi_send(from.ep, nullptr, 0, nullptr, address, nullptr), 0);
      for (int ended = 0; ended < 2;) ended += (from.Poll() ? 1 : 0) + (to.Poll() ? 1 : 0);
    }
    // Each endpoint may wake it twice for each pause, and it may have to wait for the lock.
    const auto ms = (std::chrono::steady_clock::now() - start) / std::chrono::milliseconds(1);
    EXPECT_LT(CountSleepsOfProgressThread() - before, 100 + 8 * ms) << progress;
  }
}

// Open MPI patches munmap right after fi_getinfo, which is safe only with no other thread running.
TEST(Process, KeepsNoThreadOrDescriptorFromGetInfo) {
  // The first call loads all providers, and libfabric's own for verbs keeps the device open.
  const Info none = Hints();
  std::strcpy(none->fabric_attr->prov_name, "none");
  ASSERT_FALSE(GetInfo(none));
  ASSERT_EQ(ThreadsNamed("xrcm").size(), 0);
  const size_t threads = ThreadsNamed("").size();
  const ptrdiff_t descriptors = CountDescriptors();

  ASSERT_TRUE(GetInfo(Hints()));
  EXPECT_EQ(ThreadsNamed("").size(), threads);
  EXPECT_EQ(CountDescriptors(), descriptors);
}

TEST(Process, CanForkAChildThatOpensItsOwnEndpoints) {
  const Party one, other;
  Exchange(one, other, kLarge);
  const pid_t child = fork();
  if (child == 0) {
    EXPECT_EQ(fi_tinject(one.ep, nullptr, 0, 0, 0), -ECHILD);
    EXPECT_EQ(fi_cq_read(one.cq, nullptr, 0), -ECHILD);
    EXPECT_EQ(fi_close(&one.ep->fid), -ECHILD);
    EXPECT_NO_THROW({
      const Party own;
      const Party own_other;
      Exchange(own, own_other, kSmall);
      Exchange(own_other, own, kLarge);
      EXPECT_EQ(ThreadsNamed("xrcm-fi").size(), 2);
    });
    _exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  Exchange(other, one, kLarge);
}

TEST(Process, RecoversFromRunningOutOfDescriptors) {
  const Party party({.enable = false});
  Check(fi_ep_bind(party.ep, &party.av->fid, 0), "fi_ep_bind");
  Check(fi_ep_bind(party.ep, &party.cq->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  const ptrdiff_t before = CountDescriptors();
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  int failures = 0;
  for (rlimit low = {3, limit.rlim_max};; ++low.rlim_cur, ++failures) {
    setrlimit(RLIMIT_NOFILE, &low);
    const int result = fi_enable(party.ep);
    setrlimit(RLIMIT_NOFILE, &limit);
    if (result == 0) break;
    // softhca needs a descriptor to register memory, and gives EFAULT without one.
    ASSERT_TRUE(result == -EMFILE || result == -EFAULT) << result << " at " << low.rlim_cur;
    ASSERT_EQ(CountDescriptors(), before) << "with a limit of " << low.rlim_cur;
  }
  EXPECT_GT(failures, 3);
  Exchange(party, Party(), kLarge);
}

}  // namespace
}  // namespace ofi_test

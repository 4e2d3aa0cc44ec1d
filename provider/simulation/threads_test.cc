// The provider through libfabric's calls, with its real threads, over the fake rail. It needs no
// daemon or device, so ThreadSanitizer sees all of it.
#include <gtest/gtest.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <thread>

#include "provider/api/provider.h"
#include "provider/memory/memory_watch.h"
#include "provider/rail/fake_rail.h"

namespace {

// When it is not negative: how many more allocations of this thread succeed.
thread_local int allocations_left = -1;

}  // namespace

void* operator new(size_t size) {
  if (allocations_left > 0) --allocations_left;
  void* const memory = allocations_left != 0 ? std::malloc(size) : nullptr;
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace xrcm::ofi {
namespace {

constexpr size_t kLarge = 64 << 10;

// Never destroyed, and replaced in a forked child.
FakeFabric* fake_fabric = new FakeFabric({.automatic = true});

uint32_t RegistrationsMade() {
  const std::lock_guard lock(fake_fabric->mutex());
  return fake_fabric->registrations_made();
}

template <typename Condition>
bool Eventually(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return true;
}

void InParallel(int threads, const std::function<void(int)>& body) {
  std::vector<std::jthread> running;
  for (int i = 0; i < threads; ++i) running.emplace_back(body, i);
}

int CountThreadsNamed(const std::string& wanted) {
  int count = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    count += name == wanted ? 1 : 0;
  }
  return count;
}

fi_provider& Provider() {
  static fi_provider* const record =
      InitProvider({.probe = [](const RailOptions&, Address&) { return Failure(); },
                    .open = [](const RailOptions&,
                               Rails& rails) { return FakeRail::Open(*fake_fabric, rails); }});
  return *record;
}

// An operation's context: 0 while it is pending, then 1 or a negative errno.
using Outcome = std::atomic<int>;

// A fabric and a domain, or the error that prevented them.
class TestDomain {
 public:
  explicit TestDomain(fi_progress progress = FI_PROGRESS_MANUAL) {
    fi_fabric_attr attr = {.api_version = FI_VERSION(1, 17)};
    result = Provider().getinfo(attr.api_version, nullptr, nullptr, 0, nullptr, &info);
    if (result == 0) info->domain_attr->data_progress = progress;
    if (result == 0) result = Provider().fabric(&attr, &fabric, nullptr);
    if (result == 0) result = fi_domain(fabric, info, &domain, nullptr);
  }
  TestDomain(const TestDomain&) = delete;
  ~TestDomain() {
    EXPECT_TRUE(domain == nullptr || fi_close(&domain->fid) == 0);
    EXPECT_TRUE(fabric == nullptr || fi_close(&fabric->fid) == 0);
    fi_freeinfo(info);
  }

  int result = 0;
  fi_info* info = nullptr;
  fid_fabric* fabric = nullptr;
  fid_domain* domain = nullptr;
};

// An endpoint with its own address vector and queue, or the error that prevented it. Any thread.
class TestEndpoint {
 public:
  explicit TestEndpoint(const TestDomain& parent) : result(parent.result) {
    fi_av_attr av_attr = {};
    fi_cq_attr cq_attr = {.wait_obj = FI_WAIT_UNSPEC};
    if (result == 0) result = fi_av_open(parent.domain, &av_attr, &av, nullptr);
    if (result == 0) result = fi_cq_open(parent.domain, &cq_attr, &cq, nullptr);
    if (result == 0) result = fi_endpoint(parent.domain, parent.info, &ep, &injects_);
    if (result == 0) result = fi_ep_bind(ep, &av->fid, 0);
    if (result == 0) result = fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV);
    if (result == 0) result = fi_enable(ep);
  }
  TestEndpoint(const TestEndpoint&) = delete;
  ~TestEndpoint() {
    EXPECT_TRUE(ep == nullptr || fi_close(&ep->fid) == 0);
    EXPECT_TRUE(cq == nullptr || fi_close(&cq->fid) == 0);
    EXPECT_TRUE(av == nullptr || fi_close(&av->fid) == 0);
  }

  fi_addr_t Insert(const TestEndpoint& peer) const {
    char name[FI_NAME_MAX];
    size_t size = sizeof(name);
    fi_addr_t index = FI_ADDR_NOTAVAIL;
    if (fi_getname(&peer.ep->fid, name, &size) == 0) fi_av_insert(av, name, 1, &index, 0, nullptr);
    return index;
  }

  // Notes the next completion, if any, in its context. Returns 0 or the endpoint's own error.
  int Poll() const {
    char text[64];
    fi_cq_err_entry entry = {.err_data = text, .err_data_size = sizeof(text)};
    ssize_t read = fi_cq_read(cq, &entry, 1);
    if (read == -FI_EAVAIL) read = fi_cq_readerr(cq, &entry, 0);
    if (read == 1) *static_cast<Outcome*>(entry.op_context) = entry.err != 0 ? -entry.err : 1;
    return read == 1 || read == -FI_EAGAIN ? 0 : static_cast<int>(read);
  }

  int result;
  fid_av* av = nullptr;
  fid_cq* cq = nullptr;
  fid_ep* ep = nullptr;

 private:
  Outcome injects_;
};

// Sends one message, waits for both ends, and compares the bytes. Returns 0 or a negative errno.
int Transfer(const TestEndpoint& from, const TestEndpoint& to, char* out, char* in, size_t size,
             uint64_t tag = 0) {
  if (from.result != 0 || to.result != 0) return std::min(from.result, to.result);
  const fi_addr_t address = from.Insert(to);
  if (address == FI_ADDR_NOTAVAIL) return -FI_ENOMEM;
  std::memset(out, out[0] + 1, size);
  Outcome sent, received;
  ssize_t result = fi_trecv(to.ep, in, size, nullptr, FI_ADDR_UNSPEC, tag, 0, &received);
  if (result == 0) result = fi_tsend(from.ep, out, size, nullptr, address, tag, &sent);
  const bool ended = Eventually([&] {
    if (result == 0) result = from.Poll();
    if (result == 0) result = to.Poll();
    if (result == 0) result = std::min({0, sent.load(), received.load()});
    return result != 0 || (sent != 0 && received != 0);
  });
  if (!ended) return -FI_ETIMEDOUT;
  if (result != 0) return static_cast<int>(result);
  return std::memcmp(out, in, size) == 0 ? 0 : -FI_ECRC;
}

// Two buffers, in pages of their own.
struct Mapping {
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(out, 2 * kLarge); }

  char* const out = static_cast<char*>(
      mmap(nullptr, 2 * kLarge, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  char* const in = out + kLarge;
};

// Opens everything, sends a small and a large message, and closes everything.
int OpenAndTransfer() {
  const Mapping memory;
  const TestDomain domain;
  const TestEndpoint from(domain), to(domain);
  const int result = Transfer(from, to, memory.out, memory.in, 8);
  return result != 0 ? result : Transfer(from, to, memory.out, memory.in, kLarge);
}

// For a test that needs the provider to have started no thread yet.
#define EXPECT_IN_NEW_PROCESS(body)               \
  GTEST_FLAG_SET(death_test_style, "threadsafe"); \
  EXPECT_EXIT((body(), _exit(testing::Test::HasFailure() ? 1 : 0)), testing::ExitedWithCode(0), "")

TEST(Threads, ShareEndpointsAndQueues) {
  const TestDomain one, other;
  const TestEndpoint endpoints[] = {TestEndpoint(one), TestEndpoint(one), TestEndpoint(other)};
  InParallel(4, [&](int thread) {
    const Mapping memory;
    for (int i = 0; i < 150; ++i) {
      const size_t size = i % 5 == 0 ? kLarge : 8 << (i % 5 * 2);
      ASSERT_EQ(Transfer(endpoints[(thread + i) % 3], endpoints[i / 3 % 3], memory.out, memory.in,
                         size, thread),
                0);
    }
  });
}

TEST(Threads, TheProgressThreadSendsTheBacklogsOfAllEndpoints) {
  constexpr int kMessages = 100;
  const TestDomain receiving;
  const TestEndpoint to(receiving);
  InParallel(4, [&](int thread) {
    const TestDomain sending;
    const TestEndpoint from(sending);
    const fi_addr_t address = from.Insert(to);
    // Nobody polls the sender, and the rail takes only a few at a time.
    for (int i = 0; i < kMessages; ++i) {
      ASSERT_EQ(fi_tinject(from.ep, &i, sizeof(i), address, thread), 0);
    }
    for (int i = 0; i < kMessages; ++i) {
      int number = -1;
      Outcome received;
      ASSERT_EQ(
          fi_trecv(to.ep, &number, sizeof(number), nullptr, FI_ADDR_UNSPEC, thread, 0, &received),
          0);
      ASSERT_TRUE(Eventually([&] { return to.Poll(), received != 0; }));
      ASSERT_EQ(number, i);
    }
  });
}

// Two threads sleep on each queue. Whichever gets an entry sends the next message.
TEST(Threads, SleepersMissNoEntry) {
  constexpr int kMessages = 600;
  for (const fi_progress progress : {FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO}) {
    const TestDomain one(progress), other(progress);
    const TestEndpoint ends[] = {TestEndpoint(one), TestEndpoint(other)};
    const fi_addr_t peers[] = {ends[0].Insert(ends[1]), ends[1].Insert(ends[0])};
    for (int i = 0; i < kMessages; ++i) {
      ASSERT_EQ(fi_recv(ends[i % 2].ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr), 0);
    }
    ASSERT_EQ(fi_inject(ends[0].ep, nullptr, 0, peers[0]), 0);
    InParallel(4, [&](int thread) {
      const TestEndpoint& end = ends[thread % 2];
      for (int i = 0; i < kMessages / 4; ++i) {
        fi_cq_entry entry;
        ASSERT_EQ(fi_cq_sread(end.cq, &entry, 1, nullptr, 60'000), 1);
        std::this_thread::sleep_for(std::chrono::microseconds(i % 60));
        ASSERT_EQ(fi_inject(end.ep, nullptr, 0, peers[thread % 2]), 0);
      }
    });
  }
}

TEST(Threads, AnEndpointClosesWhileTheProgressThreadWorksForIt) {
  const TestDomain shared, flooding;
  InParallel(3, [&](int) {
    const TestEndpoint flooder(flooding);
    for (int round = 0; round < 25; ++round) {
      auto victim = std::make_unique<TestEndpoint>(shared);
      const fi_addr_t there = flooder.Insert(*victim), back = victim->Insert(flooder);
      std::atomic<int> sent = 0;
      const std::jthread flood([&] {
        // An inject to a peer that is known to be gone fails at once.
        EXPECT_TRUE(Eventually([&] {
          ssize_t result = 0;
          for (int i = 0; i < 8; ++i, ++sent) result = fi_tinject(flooder.ep, "x", 1, there, 0);
          flooder.Poll();
          return result == -FI_EHOSTUNREACH;
        }));
      });
      EXPECT_TRUE(Eventually([&] { return sent > round; }));
      for (int i = 0; i < round; ++i) EXPECT_EQ(fi_tinject(victim->ep, "y", 1, back, 0), 0);
      victim.reset();
    }
  });
}

TEST(Threads, TheProgressThreadEndsWithTheLastEndpointAndStartsAgain) {
  InParallel(3, [](int) {
    for (int i = 0; i < 20; ++i) ASSERT_EQ(OpenAndTransfer(), 0);
  });
  EXPECT_TRUE(Eventually([] { return CountThreadsNamed("xrcm-fi") == 0; }));
}

TEST(Threads, TheCacheFollowsMappingsThatOtherThreadsChange) {
  ASSERT_NE(MemoryWatch::Get(), nullptr) << "this test needs the userfaultfd system call";
  const TestDomain one, other;
  const TestEndpoint from(one), to(other);
  InParallel(3, [&](int thread) {
    for (int i = 0; i < 40; ++i) {
      const Mapping memory;
      ASSERT_EQ(Transfer(from, to, memory.out, memory.in, kLarge, thread), 0);
      madvise(memory.in, kLarge, MADV_DONTNEED);
      ASSERT_EQ(Transfer(from, to, memory.out, memory.in, kLarge, thread), 0);
    }
  });
  const Mapping memory;
  const uint32_t before = RegistrationsMade();
  for (int i = 0; i < 3; ++i) ASSERT_EQ(Transfer(from, to, memory.out, memory.in, kLarge), 0);
  EXPECT_EQ(RegistrationsMade() - before, 2);
}

// The RLIMIT_NOFILE under which just that many more descriptors can be opened.
rlim_t LimitThatLeaves(size_t spare) {
  std::vector<Fd> taken;
  while (taken.size() <= spare) taken.emplace_back(dup(STDERR_FILENO));
  return taken.back().get();
}

void RunOutOfDescriptors() {
  ASSERT_EQ(TestDomain().result, 0);
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t limit_before = LimitThatLeaves(8);
  // Two rails and the progress thread take 4, and the memory watch 2 more.
  for (size_t spare = 0; spare <= 5; ++spare) {
    const rlimit low = {LimitThatLeaves(spare), limit.rlim_max};
    setrlimit(RLIMIT_NOFILE, &low);
    const int result = OpenAndTransfer();
    setrlimit(RLIMIT_NOFILE, &limit);
    EXPECT_EQ(result, spare < 4 ? -EMFILE : 0) << spare;
  }
  EXPECT_EQ(LimitThatLeaves(8), limit_before) << "a descriptor has leaked";
  EXPECT_EQ(CountThreadsNamed("xrcm-fi-memory"), 0);
  EXPECT_EQ(OpenAndTransfer(), 0);
  EXPECT_EQ(CountThreadsNamed("xrcm-fi-memory"), 1);
}

TEST(RunningOut, OfDescriptorsIsAnErrorOrOnlyCostsTheCache) {
  EXPECT_IN_NEW_PROCESS(RunOutOfDescriptors);
}

void SetDefaultStackSize(size_t size) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, size);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

void RunOutOfThreads() {
  // No thread can have such a stack, and unlike RLIMIT_NPROC that stops root too.
  constexpr size_t kImpossible = size_t{1} << 60, kOrdinary = 8 << 20;
  SetDefaultStackSize(kImpossible);
  EXPECT_EQ(OpenAndTransfer(), -EAGAIN);

  SetDefaultStackSize(kOrdinary);
  const TestDomain domain;
  const TestEndpoint keeps_the_progress_thread(domain);
  SetDefaultStackSize(kImpossible);
  EXPECT_EQ(OpenAndTransfer(), 0);
  EXPECT_EQ(CountThreadsNamed("xrcm-fi-memory"), 0);

  SetDefaultStackSize(kOrdinary);
  EXPECT_EQ(OpenAndTransfer(), 0);
  EXPECT_EQ(CountThreadsNamed("xrcm-fi-memory"), 1);
}

TEST(RunningOut, OfThreadsIsAnErrorOrOnlyCostsTheCache) { EXPECT_IN_NEW_PROCESS(RunOutOfThreads); }

TEST(RunningOut, OfMemoryAtAnyPointIsAnError) {
  ASSERT_EQ(OpenAndTransfer(), 0);
  int failures = 0;
  for (bool ran_out = true; ran_out;) {
    allocations_left = ++failures;
    const int result = OpenAndTransfer();
    ran_out = std::exchange(allocations_left, -1) == 0;
    ASSERT_TRUE(result == 0 || (ran_out && result == -FI_ENOMEM)) << result << " at " << failures;
  }
  EXPECT_GT(failures, 30);
}

// ThreadSanitizer cannot start a thread in the child of a process that has several.
#ifndef __SANITIZE_THREAD__
TEST(Fork, AChildHasItsOwnThreadsAndCannotUseItsParentsEndpoints) {
  const Mapping memory;
  const TestDomain domain;
  const TestEndpoint from(domain), to(domain);
  ASSERT_EQ(Transfer(from, to, memory.out, memory.in, kLarge), 0);
  const pid_t child = fork();
  if (child == 0) {
    EXPECT_EQ(fi_tinject(from.ep, "x", 1, 0, 0), -ECHILD);
    EXPECT_EQ(to.Poll(), -ECHILD);
    EXPECT_EQ(fi_close(&to.ep->fid), -ECHILD);
    fake_fabric = new FakeFabric({.automatic = true});
    const TestDomain own;
    const TestEndpoint own_from(own), own_to(own);
    for (const uint32_t registrations : {2, 4}) {
      for (int i = 0; i < 2; ++i) {
        EXPECT_EQ(Transfer(own_from, own_to, memory.out, memory.in, kLarge), 0);
      }
      EXPECT_EQ(RegistrationsMade(), registrations);
      madvise(memory.out, 2 * kLarge, MADV_DONTNEED);
    }
    EXPECT_EQ(CountThreadsNamed("xrcm-fi"), 1);
    _exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(Transfer(from, to, memory.out, memory.in, kLarge), 0);
}
#endif

}  // namespace
}  // namespace xrcm::ofi

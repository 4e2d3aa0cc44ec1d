// Shows what the shared-memory rail costs a rank as its node fills up. For each count it starts
// that many processes, in which every rank sends every other small and large packets. It prints the
// mean for one rank.
//
//   scale_bench [RANKS...]      default: 2 8 32 128

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <new>

#include "provider/shm/test_endpoint.h"

namespace xrcm::ofi::shm {
namespace {

constexpr std::chrono::seconds kPatience(120);

// In memory that the ranks share.
struct Totals {
  std::atomic<int> arrivals;
  std::atomic<uint64_t> shared_bytes, descriptors, poll_picoseconds;
};

// The fastest of several batches, since the ranks may outnumber the cores.
uint64_t TimeEmptyPoll(TestEndpoint& self) {
  constexpr int kPolls = 1000;
  auto best = std::chrono::nanoseconds::max();
  for (int batch = 0; batch < 20; ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kPolls; ++i) self.rail->Poll(self);
    best = std::min<std::chrono::nanoseconds>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count() * 1000 / kPolls;
}

// Gives the number of descriptors, and the memory that the kernel has allocated for the segment.
std::pair<uint64_t, uint64_t> MeasureDescriptors() {
  uint64_t count = 0, bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    ++count;
    struct stat status;
    if (read_symlink(entry).string().starts_with("/memfd:xrcm-shm") &&
        stat(entry.path().c_str(), &status) == 0) {
      bytes += status.st_blocks * 512;
    }
  }
  return {count, bytes};
}

void SendToAll(TestEndpoint& self, std::vector<uint64_t> waiting, const std::string& packet) {
  self.Await(
      [&] {
        std::erase_if(waiting, [&](uint64_t id) {
          RailStatus status = self.Connect(id);
          if (status == RailStatus::kOk) status = self.Send(id, packet);
          if (status > RailStatus::kBusy)
            throw std::runtime_error(self.rail->last_failure().message);
          return status == RailStatus::kOk;
        });
        return waiting.empty();
      },
      kPatience);
}

void RunRank(int rank, int ranks, size_t packet_size, Totals& totals) {
  const uint64_t descriptors_before = MeasureDescriptors().first;
  TestEndpoint self(OptionsFor(rank + 1, "scale_bench " + std::to_string(getppid())));
  auto meet = [&, round = 0]() mutable {
    ++totals.arrivals;
    for (++round; totals.arrivals < round * ranks;) self.Step(50);
  };
  std::vector<uint64_t> others;
  for (int i = 1; i < ranks; ++i) others.push_back((rank + i) % ranks + 1);
  meet();
  SendToAll(self, others, "connect");
  meet();
  SendToAll(self, others, std::string(packet_size, 'x'));
  meet();
  self.PollUntilEmpty();
  if (self.packets.size() != 2 * others.size()) throw std::runtime_error("packets are missing");
  const auto [descriptors, bytes] = MeasureDescriptors();
  totals.descriptors += descriptors - descriptors_before;
  totals.shared_bytes += bytes;
  totals.poll_picoseconds += TimeEmptyPoll(self);
  meet();
}

bool PrintRow(int ranks, size_t packet_size) {
  void* const page =
      mmap(nullptr, sizeof(Totals), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) return false;
  Totals& totals = *new (page) Totals();
  for (int rank = 0; rank < ranks; ++rank) {
    if (fork() != 0) continue;
    alarm(kPatience.count());
    try {
      RunRank(rank, ranks, packet_size, totals);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "scale_bench: rank %d: %s\n", rank, error.what());
      _exit(1);
    }
    _exit(0);
  }
  int succeeded = 0;
  for (int status = 0; wait(&status) > 0;) succeeded += status == 0 ? 1 : 0;
  if (succeeded != ranks) return false;
  const auto mean = [&](uint64_t total) { return static_cast<double>(total) / ranks; };
  std::printf("%5d %13zu %11.0f %12.0f %14.1f\n", ranks, packet_size,
              mean(totals.shared_bytes) / 1024, mean(totals.descriptors),
              mean(totals.poll_picoseconds) / 1000);
  return std::fflush(stdout) == 0;
}

}  // namespace
}  // namespace xrcm::ofi::shm

int main(int argc, char** argv) {
  using namespace xrcm::ofi::shm;
  std::vector<int> counts = {2, 8, 32, 128};
  if (argc > 1) counts.clear();
  for (const char* argument : std::span(argv + 1, argv + argc)) {
    char* end = nullptr;
    const long count = std::strtol(argument, &end, 10);
    if (*end != '\0' || count < 2 || count > kMaxPeers) {
      std::fprintf(stderr, "usage: scale_bench [RANKS...], each from 2 to %u\n", kMaxPeers);
      return 2;
    }
    counts.push_back(static_cast<int>(count));
  }
  std::puts("ranks  packet_bytes  shared_kib  descriptors  empty_poll_ns");
  for (const int ranks : counts) {
    if (!PrintRow(ranks, 40) || !PrintRow(ranks, xrcm::ofi::kMaxPacketSize)) return 1;
  }
}

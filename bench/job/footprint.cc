#include "bench/job/footprint.h"

#include <sys/resource.h>

#include <array>
#include <thread>

#include "bench/job/member.h"
#include "bench/statistics.h"

namespace xrcm::bench {
namespace {

struct Usage {
  double cpu_seconds;
  long sleeps;
};

// Of all threads but the caller's.
Usage BackgroundUsage() {
  timespec process, thread;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &thread);
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &process);
  rusage all, mine;
  getrusage(RUSAGE_SELF, &all);
  getrusage(RUSAGE_THREAD, &mine);
  return {static_cast<double>(process.tv_sec - thread.tv_sec) +
              static_cast<double>(process.tv_nsec - thread.tv_nsec) / 1e9,
          all.ru_nvcsw - mine.ru_nvcsw};
}

double PrivateKilobytes() { return ReadField("/proc/self/smaps_rollup", "Anonymous"); }

// No rank may leave while another still connects to it, or measures. Each tells every other.
void AwaitEveryRank(Member& member, const std::vector<Destination>& ranks, double deadline) {
  std::array<Completion, 16> sent;
  std::array<ibv_wc, 16> received;
  size_t told = 0, heard = 0;
  while (told < ranks.size() || heard < ranks.size() || !member.endpoint.Flush()) {
    for (; told < ranks.size(); ++told) {
      ibv_send_wr request = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
      if (!member.TryPost(ranks[told], &request)) break;
    }
    member.endpoint.Poll(sent);
    for (const ibv_wc& completion : member.queue.Poll(received)) {
      member.PostReceive(completion.wr_id);
      if (Member::HasMessage(completion)) ++heard;
    }
    if (Now() > deadline) throw std::runtime_error("the other ranks did not finish in time");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

Json MeasureFootprint(const Layout& layout, double idle_seconds, std::chrono::seconds timeout) {
  const double loaded = PrivateKilobytes();
  const double start = Now();
  Member member(layout, {.domain = {.timeout = timeout}, .receives = 256, .message_bytes = 8});
  member.queue.Publish(layout.rank).value();
  const double attach_seconds = Now() - start;
  const std::vector<Destination> ranks = member.ConnectToAll();

  // What the connects set in motion, in this rank and in the others, ends first.
  std::this_thread::sleep_for(std::chrono::duration<double>(idle_seconds / 2));
  const Usage before = BackgroundUsage();
  std::this_thread::sleep_for(std::chrono::duration<double>(idle_seconds));
  const Usage after = BackgroundUsage();
  const Json figures = {
      {"ranks", layout.size()},
      {"nodes", layout.nodes.size()},
      {"attach_ms", Rounded(attach_seconds * 1e3)},
      {"threads", static_cast<int>(ReadField("/proc/self/status", "Threads")) - 1},
      {"private_kib_at_start", static_cast<int>(loaded)},
      {"private_kib", static_cast<int>(PrivateKilobytes())},
      {"idle_seconds", idle_seconds},
      {"idle_wakeups", after.sleeps - before.sleeps},
      {"idle_cpu_us", std::lround(std::max(0.0, after.cpu_seconds - before.cpu_seconds) * 1e6)}};
  AwaitEveryRank(member, ranks, Now() + static_cast<double>(timeout.count()));
  return layout.rank == 0 ? figures : Json();
}

}  // namespace xrcm::bench

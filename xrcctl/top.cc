// `xrcctl top`: reads this node's activity at intervals, and shows how it has changed.
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <iostream>
#include <thread>

#include "base/escape.h"
#include "base/try.h"
#include "xrcctl/activity.h"
#include "xrcctl/cells.h"
#include "xrcctl/screen.h"
#include "xrcctl/top_report.h"
#include "xrcctl/words.h"

namespace xrcm::ctl {
namespace {

using absl::StrCat;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

struct Sample {
  std::string node;
  v1::ListActivityReply activity;
  Clock::time_point time;
};

Result<Sample> TakeSample(const Invocation& invocation, const Selection& selection) {
  XRCM_ASSIGN_OR_RETURN(const Daemon daemon, Daemon::Connect(invocation));
  XRCM_ASSIGN_OR_RETURN(const v1::NodeStatus status, daemon.GetStatus());
  XRCM_ASSIGN_OR_RETURN(v1::ListActivityReply activity, ReadLocalActivity(daemon, selection));
  return Sample{status.node(), std::move(activity), Clock::now()};
}

// Outlasts a restart of the daemon.
Result<Sample> TakeNextSample(const Invocation& invocation, const Selection& selection) {
  const Clock::time_point give_up = Clock::now() + CallTimeout(invocation);
  while (true) {
    Result<Sample> sample = TakeSample(invocation, selection);
    if (sample.code() != ENOTCONN || Clock::now() >= give_up) return sample;
    std::this_thread::sleep_for(100ms);
  }
}

// The cells TX-B/S, RX-B/S, MSG/S, RESEND/S and WAITING.
template <typename Entry>
void AppendTraffic(const Entry& entry, Row& row) {
  const TopReport::Rates& rates = entry.rates();
  for (const double rate : {rates.bytes_sent(), rates.bytes_received(),
                            rates.messages_sent() + rates.messages_received(), rates.resends()}) {
    row.push_back(entry.has_rates() ? FormatAmount(rate) : "");
  }
  row.push_back(
      entry.waiting() == 0 ? "" : StrCat(entry.waiting(), "/", FormatAge(entry.longest_wait_ms())));
}

std::vector<std::string> FormatJobs(const TopReport& report) {
  std::vector<Row> rows = {
      Split("JOB UID PROCS STOPPED TX-B/S RX-B/S MSG/S RESEND/S WAITING UNEXPECTED PINNED NAME")};
  for (const TopReport::Job& job : report.jobs()) {
    Row& row = rows.emplace_back(Row{UnlessZero(job.job()), StrCat(job.uid()),
                                     StrCat(job.processes()), UnlessZero(job.stopped())});
    AppendTraffic(job, row);
    for (const uint64_t bytes : {job.unexpected_bytes(), job.pinned_bytes()}) {
      row.push_back(job.has_rates() ? FormatAmount(static_cast<double>(bytes)) : "");
    }
    row.push_back(Word(job.name()));
  }
  return FormatTable(rows);
}

std::vector<std::string> FormatPeers(const TopReport& report) {
  std::vector<Row> rows = {Split("PEER TX-B/S RX-B/S MSG/S RESEND/S WAITING DAEMON")};
  for (const TopReport::Peer& peer : report.peers()) {
    Row& row = rows.emplace_back(Row{peer.node().empty() ? "(others)" : peer.node()});
    AppendTraffic(peer, row);
    row.emplace_back(peer.down() ? "down" : "");
  }
  return FormatTable(rows);
}

// If both tables do not fit, each gets at least half of the room.
std::vector<std::string> FormatReport(const TopReport& report, size_t room) {
  std::vector<std::string> jobs = FormatJobs(report);
  const std::vector<std::string> peers = FormatPeers(report);
  constexpr size_t kOtherLines = 3;
  const size_t for_tables = std::max(room, kOtherLines + 2) - kOtherLines;
  jobs.resize(std::min(jobs.size(), for_tables - std::min(peers.size(), for_tables / 2)));

  std::vector<std::string> lines = {
      absl::StrFormat("%s at %s, over %.1f s: %s, %s", Printable(report.node()), report.time(),
                      report.seconds(), Count(report.jobs_size(), "job"),
                      Count(report.peers_size(), "peer")),
      ""};
  lines.insert(lines.end(), jobs.begin(), jobs.end());
  lines.emplace_back();
  lines.insert(lines.end(), peers.begin(), peers.end());
  return lines;
}

}  // namespace

Status Top(const Invocation& invocation) {
  XRCM_ASSIGN_OR_RETURN(const Selection selection, ParseSelection(invocation));
  XRCM_ASSIGN_OR_RETURN(Sample before, TakeSample(invocation, selection));
  Screen screen;
  // The caller reports an output that has failed.
  for (int64_t shown = 0; (invocation.count == 0 || shown < invocation.count) && std::cout;
       ++shown) {
    std::this_thread::sleep_for(std::chrono::duration<double>(invocation.interval));
    XRCM_ASSIGN_OR_RETURN(Sample after, TakeNextSample(invocation, selection));
    const std::chrono::duration<double> elapsed = after.time - before.time;
    TopReport report = CompareActivity(before.activity, after.activity, elapsed.count());
    report.set_node(after.node);
    report.set_time(FormatTime(std::time(nullptr)));
    invocation.json ? PrintJsonLine(report)
                    : screen.Show(FormatReport(report, screen.CountLines()));
    std::cout.flush();
    before = std::move(after);
  }
  return {};
}

}  // namespace xrcm::ctl

#include "xrcctl/top_report.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <tuple>

#include "xrcctl/activity.h"

namespace xrcm::ctl {
namespace {

using TrafficKey = std::tuple<uint32_t, uint32_t, std::string>;  // A uid, a job and a name.

// A sum falls when one of its processes ends, and then counts as standing still.
void AddRates(const v1::Traffic& before, const v1::Traffic& after, double seconds,
              TopReport::Rates& rates) {
  const auto rate = [&](uint64_t (v1::Traffic::*count)() const) {
    const uint64_t now = (after.*count)();
    return static_cast<double>(now - std::min(now, (before.*count)())) / seconds;
  };
  rates.set_messages_sent(rates.messages_sent() + rate(&v1::Traffic::messages_sent));
  rates.set_bytes_sent(rates.bytes_sent() + rate(&v1::Traffic::bytes_sent));
  rates.set_messages_received(rates.messages_received() + rate(&v1::Traffic::messages_received));
  rates.set_bytes_received(rates.bytes_received() + rate(&v1::Traffic::bytes_received));
  rates.set_resends(rates.resends() + rate(&v1::Traffic::resends));
}

// Counts each process once, though it may have several clients.
template <typename Entry>
class WaiterCount {
 public:
  void Add(const v1::Activity& client, Entry& entry) {
    if (!IsWaiting(client)) return;
    if (counted_.emplace(&entry, client.pid()).second) entry.set_waiting(entry.waiting() + 1);
    entry.set_longest_wait_ms(std::max(entry.longest_wait_ms(), client.oldest().age_ms()));
  }

 private:
  std::set<std::pair<const Entry*, uint32_t>> counted_;
};

void AddJobs(const v1::ListActivityReply& before, const v1::ListActivityReply& after,
             TopReport& report) {
  std::map<uint64_t, v1::Traffic> earlier;
  for (const v1::Activity& client : before.clients()) earlier[client.client()] = client.traffic();

  std::map<TrafficKey, TopReport::Job> jobs;
  std::map<std::pair<TrafficKey, uint32_t>, uint64_t> pinned_by_process;
  WaiterCount<TopReport::Job> waiters;
  for (const v1::Activity& client : after.clients()) {
    const v1::DomainKey& domain = client.domain();
    const TrafficKey key{domain.uid(), client.job(), client.job() == 0 ? domain.name() : ""};
    TopReport::Job& job = jobs[key];
    job.set_job(client.job());
    job.set_uid(domain.uid());
    if (job.name().empty()) job.set_name(domain.name());
    if (client.job() != 0 && !client.job_name().empty()) job.set_name(client.job_name());

    const auto [pinned, is_new] = pinned_by_process.try_emplace({key, client.pid()});
    if (is_new) job.set_processes(job.processes() + 1);
    if (is_new && IsStopped(client)) job.set_stopped(job.stopped() + 1);
    pinned->second = std::max(pinned->second, client.pinned_bytes());
    job.set_unexpected_bytes(job.unexpected_bytes() + client.unexpected_bytes());
    waiters.Add(client, job);
    if (client.has_traffic()) {
      AddRates(earlier[client.client()], client.traffic(), report.seconds(), *job.mutable_rates());
    }
  }
  for (const auto& [process, bytes] : pinned_by_process) {
    TopReport::Job& job = jobs.at(process.first);
    job.set_pinned_bytes(job.pinned_bytes() + bytes);
  }
  for (auto& [key, job] : jobs) report.mutable_jobs()->Add(std::move(job));
}

// A job whose clients are on two pages has two entries for a node.
std::map<TrafficKey, v1::Traffic> SumByPeer(const v1::ListActivityReply& activity) {
  std::map<TrafficKey, v1::Traffic> sums;
  for (const v1::PeerTraffic& peer : activity.peers()) {
    const v1::Traffic& more = peer.traffic();
    v1::Traffic& sum = sums[{peer.uid(), peer.job(), peer.node()}];
    sum.set_messages_sent(sum.messages_sent() + more.messages_sent());
    sum.set_bytes_sent(sum.bytes_sent() + more.bytes_sent());
    sum.set_messages_received(sum.messages_received() + more.messages_received());
    sum.set_bytes_received(sum.bytes_received() + more.bytes_received());
    sum.set_resends(sum.resends() + more.resends());
  }
  return sums;
}

void AddPeers(const v1::ListActivityReply& before, const v1::ListActivityReply& after,
              TopReport& report) {
  std::map<std::string, TopReport::Peer> peers;
  std::map<TrafficKey, v1::Traffic> earlier = SumByPeer(before);
  for (const auto& [key, traffic] : SumByPeer(after)) {
    AddRates(earlier[key], traffic, report.seconds(), *peers[std::get<2>(key)].mutable_rates());
  }
  WaiterCount<TopReport::Peer> waiters;
  for (const v1::Activity& client : after.clients()) {
    const std::string& node = client.oldest().node();
    if (IsWaiting(client) && !node.empty()) waiters.Add(client, peers[node]);
  }
  for (const std::string& node : after.peers_down()) peers[node].set_down(true);
  for (auto& [node, peer] : peers) {
    peer.set_node(node);
    report.mutable_peers()->Add(std::move(peer));
  }
}

// An Irecv that stays posted is no trouble while messages flow.
template <typename Entry>
auto RankByTrouble(const Entry& entry, bool broken) {
  const TopReport::Rates& rates = entry.rates();
  const double messages = rates.messages_sent() + rates.messages_received();
  return std::tuple(broken, entry.waiting() != 0 && messages == 0, rates.resends(),
                    rates.bytes_sent() + rates.bytes_received(), messages);
}

}  // namespace

TopReport CompareActivity(const v1::ListActivityReply& before, const v1::ListActivityReply& after,
                          double seconds) {
  TopReport report;
  report.set_seconds(seconds);
  AddJobs(before, after, report);
  AddPeers(before, after, report);
  std::ranges::stable_sort(*report.mutable_jobs(), std::greater(), [](const TopReport::Job& job) {
    return RankByTrouble(job, job.stopped() != 0);
  });
  // A node that is down and that nobody here uses is of little interest.
  std::ranges::stable_sort(
      *report.mutable_peers(), std::greater(), [](const TopReport::Peer& peer) {
        return RankByTrouble(peer, peer.down() && (peer.has_rates() || peer.waiting() != 0));
      });
  return report;
}

}  // namespace xrcm::ctl

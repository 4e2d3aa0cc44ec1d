#include "daemon/activity/activity_reader.h"

#include <fcntl.h>

#include <map>
#include <memory>
#include <string>
#include <tuple>

#include "base/fd.h"
#include "base/proc/process_facts.h"
#include "proto/counter_reader.h"

namespace xrcm::daemon {
namespace {

// Clients choose the nodes' names in their counters, so only this keeps a reply small.
constexpr size_t kMostPeerEntries = 16384;

void AddTraffic(const protocol::Traffic& more, v1::Traffic& sum) {
  sum.set_messages_sent(sum.messages_sent() + more.messages_sent);
  sum.set_bytes_sent(sum.bytes_sent() + more.bytes_sent);
  sum.set_messages_received(sum.messages_received() + more.messages_received);
  sum.set_bytes_received(sum.bytes_received() + more.bytes_received);
  sum.set_resends(sum.resends() + more.resends);
}

void CopyCounters(const protocol::ClientCounters& counters, v1::Activity& client) {
  AddTraffic(counters.total, *client.mutable_traffic());
  client.set_unexpected_bytes(counters.unexpected_bytes);
  client.set_pinned_bytes(counters.pinned_bytes);
  if (counters.since_active) client.set_idle_ms(counters.since_active->count());
  if (!counters.oldest) return;
  v1::Wait& wait = *client.mutable_oldest();
  wait.set_operation(counters.oldest->kind);
  wait.set_node(counters.oldest->node);
  wait.set_queue_rank(counters.oldest->queue_rank);
  wait.set_bytes(counters.oldest->bytes);
  wait.set_age_ms(counters.oldest->age.count());
}

// One request, with copies of its domains' descriptors, since a domain may end meanwhile.
class Reading {
 public:
  Reading(effect::ReadActivity request, const std::function<int(DomainId)>& file_of)
      : request_(std::move(request)) {
    for (const effect::ReadActivity::Source& source : request_.sources) {
      if (files_.contains(source.domain)) continue;
      files_[source.domain] = Fd(fcntl(file_of(source.domain), F_DUPFD_CLOEXEC, 0));
    }
  }

  void ReadClients() {
    request_.reply.set_pid_namespace(ReadOwnPidNamespace());
    auto client = request_.reply.mutable_clients()->begin();
    for (const effect::ReadActivity::Source& source : request_.sources)
      ReadClient(source, *client++);
    files_.clear();
    peers_.clear();
  }

  void Finish() { request_.done(std::move(request_.reply)); }

 private:
  void ReadClient(const effect::ReadActivity::Source& source, v1::Activity& client) {
    client.set_state(ReadProcessState(client.pid()));
    const std::optional<protocol::ClientCounters> counters = protocol::ReadClientCounters(
        files_.at(source.domain).get(), source.counter_slot, client.client());
    if (!counters) return;
    CopyCounters(*counters, client);
    if (!request_.sum_by_peer) return;
    for (const protocol::Traffic& traffic : counters->nodes) {
      AddTraffic(traffic, FindOrAddPeer(client, traffic.node));
    }
  }

  v1::Traffic& FindOrAddPeer(const v1::Activity& client, const std::string& node) {
    PeerKey key{client.domain().uid(), client.job(), node};
    if (peers_.size() >= kMostPeerEntries && !peers_.contains(key)) std::get<2>(key).clear();
    v1::PeerTraffic*& peer = peers_[key];
    if (peer == nullptr) {
      peer = request_.reply.add_peers();
      peer->set_uid(client.domain().uid());
      peer->set_job(client.job());
      peer->set_node(std::get<2>(key));
    }
    return *peer->mutable_traffic();
  }

  using PeerKey = std::tuple<uint32_t, uint32_t, std::string>;  // The uid, the job and the node.

  effect::ReadActivity request_;
  std::map<DomainId, Fd> files_;
  std::map<PeerKey, v1::PeerTraffic*> peers_;
};

}  // namespace

void ActivityReader::StartReading(effect::ReadActivity request) {
  const uint32_t uid = request.uid;
  auto reading = std::make_shared<Reading>(std::move(request), file_of_);
  workers_.Submit(
      /*group=*/uid,
      [this, reading] {
        reading->ReadClients();
        loop_.Post([reading] { reading->Finish(); });
      },
      uid);
}

}  // namespace xrcm::daemon

#include "daemon/core/admin/activity_lister.h"

#include <utility>

#include "daemon/core/admin/matching.h"
#include "daemon/core/admin/page.h"
#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"

namespace xrcm::daemon {
namespace {

// An operator may run `domain why` on many of a job's nodes at once, and each asks this one.
constexpr size_t kMostReadsPerUser = 64;
constexpr int kMostQueueRanks = 64;
constexpr size_t kMostClientsForPeer = 1024;

v1::Activity& AddSource(const Domain& domain, ClientId id, effect::ReadActivity& read) {
  const Client& client = domain.clients.at(id);
  read.sources.push_back({domain.id(), client.counter_slot});
  v1::Activity& activity = *read.reply.add_clients();
  activity.set_client(Raw(id));
  activity.set_pid(client.process.pid);
  WriteLabel(client.label, activity);
  for (QueueId queue_id : domain.queues.OwnedBy(id)) {
    if (activity.queue_ranks_size() == kMostQueueRanks) break;
    const Queue& queue = domain.queues.at(queue_id);
    if (queue.published() && queue.entry.key().index() == 0) {
      activity.add_queue_ranks(queue.entry.key().rank());
    }
  }
  return activity;
}

Error TooManyReads(uint32_t uid, const std::string& node) {
  return {EAGAIN, StrCat(User(uid), " has ", kMostReadsPerUser, " reads of counters under way on ",
                         node, ", which is the limit")};
}

}  // namespace

void ActivityLister::ListActivity(const Call& call, const v1::ListRequest& request) {
  if (reads_.count(call.caller.uid) >= kMostReadsPerUser) {
    return env_.Fail(call.id, TooManyReads(call.caller.uid, env_.node_name()));
  }
  Page page(request);
  effect::ReadActivity read{.uid = call.caller.uid, .sum_by_peer = true};
  for (const Domain* domain : domains_.VisibleTo(call.caller, request.filter())) {
    const Page::Position start(domain->key());
    for (const auto& [id, client] : domain->clients.all()) {
      if (page.full()) break;
      if (!ClientMatches(request.filter(), client) || !page.TryAdd(start.With(Raw(id)))) continue;
      v1::Activity& activity = AddSource(*domain, id, read);
      *activity.mutable_domain() = ToProto(domain->key());
      activity.set_job_name(client.job_name);
    }
  }
  read.reply.set_next_page_token(page.next_token());
  for (const auto& [peer, link] : links_.all()) {
    if (link.down() && request.page_token().empty()) read.reply.add_peers_down(peer);
  }
  read.done = [this, id = call.id](v1::ListActivityReply reply) {
    env_.Reply(id, std::move(reply));
  };
  StartRead(std::move(read));
}

void ActivityLister::OnPeerQuery(const std::string& peer, const v1::ActivityQuery& query) {
  const uint32_t uid = query.domain().uid();
  const Domain* domain = domains_.FindByKey(FromProto(query.domain()));
  if (!domain) return AnswerPeer(peer, query.id(), {});
  if (reads_.count(uid) >= kMostReadsPerUser) {
    v1::NodeActivity refusal;
    *refusal.mutable_error() = ToProto(TooManyReads(uid, env_.node_name()));
    return AnswerPeer(peer, query.id(), std::move(refusal));
  }
  effect::ReadActivity read{.uid = uid};
  for (const auto& [id, client] : domain->clients.all()) {
    if (read.sources.size() == kMostClientsForPeer) break;
    AddSource(*domain, id, read);
  }
  const bool incomplete = read.sources.size() < domain->clients.size();
  read.done = [this, peer, id = query.id(), incomplete](v1::ListActivityReply reply) {
    v1::NodeActivity activity;
    activity.mutable_clients()->Swap(reply.mutable_clients());
    activity.set_incomplete(incomplete);
    AnswerPeer(peer, id, std::move(activity));
  };
  StartRead(std::move(read));
}

void ActivityLister::StartRead(effect::ReadActivity read) {
  read.done = [this, entry = reads_.insert(read.uid),
               done = std::move(read.done)](v1::ListActivityReply reply) {
    reads_.erase(entry);
    done(std::move(reply));
  };
  env_.Emit(std::move(read));
}

void ActivityLister::AnswerPeer(const std::string& peer, uint64_t query,
                                v1::NodeActivity activity) {
  v1::PeerReply message;
  message.mutable_activity()->set_id(query);
  *message.mutable_activity()->mutable_activity() = std::move(activity);
  links_.SendReply(peer, std::move(message));
}

}  // namespace xrcm::daemon

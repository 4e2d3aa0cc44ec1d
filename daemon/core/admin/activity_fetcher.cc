#include "daemon/core/admin/activity_fetcher.h"

#include <algorithm>
#include <utility>

#include "daemon/core/describe.h"
#include "daemon/core/proto_convert.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

constexpr int kMostFetchesPerUser = 8;
constexpr int kMostNodesPerFetch = 32;
constexpr uint32_t kDefaultFetchMs = 2000;

}  // namespace

void ActivityFetcher::FetchActivity(const Call& call, const v1::FetchActivityRequest& request) {
  if (Status valid = CheckRequest(call, request); !valid.ok()) {
    return env_.Fail(call.id, valid.error());
  }
  std::set<std::string> peers;
  for (const std::string& node : request.nodes()) {
    // No real node has a longer name, and cutting it bounds the memory of a waiting call.
    peers.insert(node.size() <= protocol::kMaxNameBytes ? node : "");
  }
  if (peers.empty()) return env_.Reply(call.id, v1::FetchActivityReply());

  const uint64_t id = env_.NewId();
  const Time deadline =
      env_.DeadlinesOf(call, request.timeout_ms() ? request.timeout_ms() : kDefaultFetchMs).answer;
  fetches_[id] = {.call = call,
                  .domain = request.domain(),
                  .unanswered = peers,
                  .timeout = env_.RunAt(deadline, [this, id] { OnTimeout(id); })};
  for (const std::string& peer : peers) {
    if (env_.settings().HasNode(peer)) {
      links_.EnsureDialled(peer);
      AskPeer(id, peer);
    } else {
      RecordFailure(id, peer, UnknownNode(peer, env_.node_name()));
    }
  }
}

// The other daemons trust this one with the domain's uid, so this is what keeps users apart.
Status ActivityFetcher::CheckRequest(const Call& call,
                                     const v1::FetchActivityRequest& request) const {
  if (request.nodes_size() > kMostNodesPerFetch) {
    return Error{E2BIG, StrCat("a request names at most ", kMostNodesPerFetch, " nodes, not ",
                               request.nodes_size())};
  }
  const DomainKey key = FromProto(request.domain());
  if (std::ranges::count(domains_.VisibleTo(call.caller), key, &Domain::key) == 0) {
    return Error{ENOENT, StrCat(User(call.caller.uid), " can see no ", Describe(key), " on ",
                                env_.node_name())};
  }
  const auto same_user = [&](const auto& at) {
    return at.second.call.caller.uid == call.caller.uid;
  };
  if (std::ranges::count_if(fetches_, same_user) >= kMostFetchesPerUser) {
    return Error{EAGAIN, StrCat(User(call.caller.uid), " has ", kMostFetchesPerUser,
                                " questions to other nodes under way, which is the limit")};
  }
  return {};
}

void ActivityFetcher::AdvanceFetches(const std::string& peer) {
  for (auto at = fetches_.begin(); at != fetches_.end();) {
    const auto& [id, fetch] = *at++;
    if (fetch.unanswered.contains(peer)) AskPeer(id, peer);
  }
}

// While the link is being dialled it does nothing, and is called again.
void ActivityFetcher::AskPeer(uint64_t id, const std::string& peer) {
  const PeerLink& link = links_.at(peer);
  if (link.phase == PeerLink::kDown) {
    return RecordFailure(id, peer, {EHOSTUNREACH, links_.ExplainSilence(peer)});
  }
  if (!link.up()) return;
  if (link.version.starts_with("0.1.")) {
    return RecordFailure(
        id, peer,
        {ENOSYS, StrCat("xrcmd on ", peer, " is of release 0.1, which reports no activity")});
  }
  v1::PeerRequest message;
  message.mutable_activity()->set_id(id);
  *message.mutable_activity()->mutable_domain() = fetches_.at(id).domain;
  links_.SendRequest(peer, std::move(message));
}

void ActivityFetcher::OnPeerAnswer(const std::string& peer, const v1::ActivityAnswer& answer) {
  const Fetch* fetch = Find(fetches_, answer.id());
  if (fetch && fetch->unanswered.contains(peer)) RecordAnswer(answer.id(), peer, answer.activity());
}

void ActivityFetcher::OnTimeout(uint64_t id) {
  const std::set<std::string> silent = fetches_.at(id).unanswered;
  for (const std::string& peer : silent) {
    RecordFailure(id, peer, {ETIMEDOUT, links_.ExplainSilence(peer)});
  }
}

void ActivityFetcher::RecordFailure(uint64_t id, const std::string& peer, const Error& error) {
  v1::NodeActivity activity;
  *activity.mutable_error() = ToProto(error);
  RecordAnswer(id, peer, std::move(activity));
}

void ActivityFetcher::RecordAnswer(uint64_t id, const std::string& peer,
                                   v1::NodeActivity activity) {
  Fetch& fetch = fetches_.at(id);
  activity.set_node(peer);
  *fetch.reply.add_nodes() = std::move(activity);
  fetch.unanswered.erase(peer);
  if (!fetch.unanswered.empty()) return;
  env_.CancelTimer(fetch.timeout);
  env_.Reply(fetch.call.id, std::move(fetch.reply));
  fetches_.erase(id);
}

}  // namespace xrcm::daemon

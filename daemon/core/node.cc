#include "daemon/core/node.h"

#include "daemon/core/words.h"

namespace xrcm::daemon {
namespace {

// A waiting item takes a few dozen bytes, and a waiting call about as much as this many items.
constexpr size_t kItemsPerWait = 64;

}  // namespace

Node::Node(Settings initial, std::function<uint64_t()> random, Time start)
    : settings(std::move(initial)), now(start), started(start), random_(std::move(random)) {}

uint64_t Node::NewId() { return std::max<uint64_t>(random_(), 1); }

bool Node::Knows(const std::string& node) const {
  return node == settings.node || settings.peers.contains(node);
}

void Node::Log(Severity level, const char* topic, std::string text) {
  Emit(effect::Log{level, topic, std::move(text)});
}

bool Node::HoldOrFail(const Call& call, size_t items) {
  const uint32_t uid = call.caller.uid;
  const size_t weight = 1 + items / kItemsPerWait;
  const size_t* held = Find(held_by_user_, uid);
  if ((held ? *held : 0) + weight > settings.limits.waits_per_user) {
    Fail(call.id, OverLimit(User(uid), "waiting requests", "waits_per_user",
                            settings.limits.waits_per_user, settings.node));
    return false;
  }
  held_by_user_[uid] += weight;
  held_[call.id] = {uid, weight};
  return true;
}

void Node::Finish(effect::Reply reply) {
  if (auto held = held_.extract(reply.call)) {
    const auto [uid, weight] = held.mapped();
    if ((held_by_user_[uid] -= weight) == 0) held_by_user_.erase(uid);
  }
  Emit(std::move(reply));
}

void Node::Run(const std::string& rail, DomainId domain, JobWork work, JobDone done) {
  const JobId id{++serial_};
  if (done) jobs_[id] = std::move(done);
  Emit(effect::RunJob{id, rail, domain, std::move(work)});
}

void Node::Run(const Domain& domain, JobWork work, JobDone done) {
  Run(domain.key.rail, domain.id, std::move(work), std::move(done));
}

void Node::JobFinished(JobId id, JobResult result) {
  if (auto job = jobs_.extract(id)) job.mapped()(*this, std::move(result));
}

TimerId Node::At(Time when, std::function<void(Node&)> action) {
  const TimerId id{when, ++serial_};
  timers_[id] = std::move(action);
  return id;
}

std::optional<Time> Node::NextTimer() const {
  if (timers_.empty()) return std::nullopt;
  return timers_.begin()->first.first;
}

void Node::FireDueTimers() {
  while (!timers_.empty() && timers_.begin()->first.first <= now) {
    timers_.extract(timers_.begin()).mapped()(*this);
  }
}

Domain* Node::FindDomain(DomainId id) { return Find(domains, id); }

Domain* Node::FindDomain(const DomainKey& key) {
  const DomainId* id = Find(domain_by_key, key);
  return id ? FindDomain(*id) : nullptr;
}

Domain* Node::DomainOf(ClientId id) {
  const DomainId* domain = Find(domain_by_client, id);
  return domain ? FindDomain(*domain) : nullptr;
}

Qp* Node::FindQp(QpRef ref) {
  Domain* domain = FindDomain(ref.domain);
  return domain ? Find(domain->qps, ref.qp) : nullptr;
}

}  // namespace xrcm::daemon

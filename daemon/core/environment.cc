#include "daemon/core/environment.h"

#include <memory>

#include "daemon/core/describe.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

// A waiting call takes about as much memory as this many of its items.
constexpr size_t kItemsPerWait = 64;

}  // namespace

uint64_t Environment::AgeMs(Time since) const {
  return std::chrono::duration_cast<std::chrono::milliseconds>(now_ - since).count();
}

void Environment::Log(Severity level, const char* topic, std::string text) {
  Emit(effect::Log{level, topic, std::move(text)});
}

void Environment::PutRow(RowKey key, const google::protobuf::MessageLite& record) {
  batch_.rows.push_back({key, record.SerializeAsString()});
}

void Environment::EraseRow(RowKey key) { batch_.rows.push_back({key, std::nullopt}); }

bool Environment::StartWaitOrFail(const Call& call, size_t items) {
  const uint32_t uid = call.caller.uid;
  const size_t weight = 1 + items / kItemsPerWait;
  const size_t* held = Find(wait_weight_by_user_, uid);
  if ((held ? *held : 0) + weight > limits().waits_per_user) {
    Fail(call.id, OverLimit(User(uid), "waiting requests", "waits_per_user",
                            limits().waits_per_user, node_name()));
    return false;
  }
  wait_weight_by_user_[uid] += weight;
  waits_[call.id] = {uid, weight};
  return true;
}

void Environment::EndCall(effect::Reply reply) {
  if (auto wait = waits_.extract(reply.call)) {
    const auto [uid, weight] = wait.mapped();
    if ((wait_weight_by_user_[uid] -= weight) == 0) wait_weight_by_user_.erase(uid);
  }
  Emit(std::move(reply));
}

Deadlines Environment::DeadlinesOf(const Call& call, uint32_t timeout_ms,
                                   uint32_t answer_within_ms) const {
  using std::chrono::milliseconds;
  const milliseconds asked(timeout_ms ? timeout_ms : protocol::kDefaultTimeoutMs);
  const Time give_up = now_ + std::min(asked, settings_.timers.max_wait);
  const Time latest = std::min(give_up, call.deadline);
  if (answer_within_ms == 0) return {latest, latest};
  return {std::min(latest, now_ + Time(milliseconds(answer_within_ms))), give_up};
}

std::function<void()> AfterCalls(size_t count, std::function<void()> done) {
  return [left = std::make_shared<size_t>(count), done = std::move(done)] {
    if (--*left == 0 && done) done();
  };
}

}  // namespace xrcm::daemon

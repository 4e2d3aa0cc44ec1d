#include "provider/api/surveyor.h"

#include <algorithm>
#include <utility>

#include "provider/memory/pin_budget.h"

namespace xrcm::ofi {
namespace {

constexpr uint32_t kMostPolls = 4096;
constexpr std::chrono::milliseconds kBetweenSurveysWhilePolled(10);
// A survey of more operations than this is followed by a pause, about a hundred times its length.
constexpr size_t kSmallSurvey = 256;
constexpr std::chrono::microseconds kPausePerOperation(1);

size_t PinnedBytesOfProcess() {
  using enum PinBudget::Use;
  size_t bytes = 0;
  for (const PinBudget::Use use :
       {kEndpoint, kSendQueues, kMoreReceiveBuffers, kMoreBounceBuffers, kExposed, kMessages}) {
    bytes += PinBudget::Get().claimed(use);
  }
  return bytes;
}

}  // namespace

Surveyor::Surveyor(Messenger& messenger, Counters& counters)
    : messenger_(messenger), counters_(counters) {
  counters_.SetPinnedBytes(PinnedBytesOfProcess());
}

void Surveyor::OnManyPolls() {
  const TimePoint now = std::chrono::steady_clock::now();
  // An application that naps between its polls would take seconds for thousands of them.
  const bool slow = now - std::exchange(last_check_, now) > kBetweenSurveysWhilePolled;
  polls_left_ = polls_per_check_ = slow ? kFewestPolls : std::min(2 * polls_per_check_, kMostPolls);
  counters_.SetLastPoll(MonotonicNanoseconds(now));
  if (now - last_survey_ >= kBetweenSurveysWhilePolled) SurveyUnlessPaused(now);
}

bool Surveyor::SurveyBeforeSleep() {
  const TimePoint now = std::chrono::steady_clock::now();
  counters_.SetLastPoll(MonotonicNanoseconds(now));
  return SurveyUnlessPaused(now) || std::exchange(thread_owes_survey_, true);
}

ProgressThread::NextStep Surveyor::SurveyInBackground() {
  const TimePoint now = std::chrono::steady_clock::now();
  thread_owes_survey_ = !SurveyUnlessPaused(now);
  return thread_owes_survey_ ? std::chrono::ceil<ProgressThread::NextStep>(paused_until_ - now)
                             : ProgressThread::kOnEvent;
}

bool Surveyor::SurveyUnlessPaused(TimePoint now) {
  if (now < paused_until_) return false;
  last_survey_ = now;
  counters_.SetPinnedBytes(PinnedBytesOfProcess());
  const size_t visited = messenger_.SurveyWaits(now);
  if (visited > kSmallSurvey) paused_until_ = now + visited * kPausePerOperation;
  return true;
}

}  // namespace xrcm::ofi

// Decides when an endpoint takes a survey of its waiting operations (see WaitList), and updates the
// counters that the data path does not. The Engine owns it, and uses it under the domain's lock.

#ifndef PROVIDER_API_SURVEYOR_H_
#define PROVIDER_API_SURVEYOR_H_

#include <chrono>

#include "provider/api/progress_thread.h"
#include "provider/protocol/messenger.h"

namespace xrcm::ofi {

class Surveyor {
 public:
  Surveyor(Messenger& messenger, Counters& counters);

  void NoteApplicationPoll() {
    if (--polls_left_ == 0) [[unlikely]]
      OnManyPolls();
  }
  // False if the survey was put off, and the progress thread must be woken to take it.
  [[nodiscard]] bool SurveyBeforeSleep();
  // For a step that leaves the thread idle. It gives the time until it must be called again.
  ProgressThread::NextStep SurveyInBackground();

 private:
  static constexpr uint32_t kFewestPolls = 16;

  [[gnu::cold, gnu::noinline]] void OnManyPolls();
  bool SurveyUnlessPaused(TimePoint now);

  Messenger& messenger_;
  Counters& counters_;
  uint32_t polls_left_ = kFewestPolls;  // Until the clock is next read.
  uint32_t polls_per_check_ = kFewestPolls;
  TimePoint last_check_;
  TimePoint last_survey_;
  TimePoint paused_until_;
  bool thread_owes_survey_ = false;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_SURVEYOR_H_

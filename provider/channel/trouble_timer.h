// A channel's timeout. *Trouble* is a request with an unknown verdict, or a connect that failed.
// The timer runs from the first trouble until the next delivery. Its channel owns it.

#ifndef PROVIDER_CHANNEL_TROUBLE_TIMER_H_
#define PROVIDER_CHANNEL_TROUBLE_TIMER_H_

#include <memory>
#include <optional>

#include "provider/channel/options.h"

namespace xrcm::ofi {

class TroubleTimer {
 public:
  bool is_running() const { return trouble_ != nullptr; }
  void Stop() { trouble_.reset(); }

  // The rail has taken nothing, with nothing in flight: the start of a connect, say. If that ends
  // in trouble, the time counts from the first refusal.
  void NoteRefusal(const ChannelOptions& options) {
    if (!refused_since_) refused_since_ = options.clock();
  }
  void ForgetRefusal() { refused_since_.reset(); }

  void NoteTrouble(const Failure& cause, TimePoint now) {
    if (!trouble_) trouble_ = std::make_unique<Trouble>(refused_since_.value_or(now));
    trouble_->cause = cause;
  }

  // These need it to be running.
  const Failure& cause() const { return trouble_->cause; }
  auto Elapsed(const ChannelOptions& options) const { return options.clock() - trouble_->since; }
  bool HasRunOut(const ChannelOptions& options) const { return Elapsed(options) > options.timeout; }
  // Counts one more rail that has refused, and gives their number so far.
  size_t CountRefusingRail() { return ++trouble_->refusing_rails; }

 private:
  struct Trouble {
    TimePoint since;
    Failure cause;
    size_t refusing_rails = 0;
  };

  std::unique_ptr<Trouble> trouble_;
  std::optional<TimePoint> refused_since_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_TROUBLE_TIMER_H_

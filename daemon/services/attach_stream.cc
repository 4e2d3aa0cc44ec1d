#include "daemon/services/attach_stream.h"

#include "daemon/core/events.h"
#include "daemon/core/words.h"
#include "daemon/services/status.h"
#include "proto/constants.h"

namespace xrcm::daemon {

void AttachStream::Begin(v1::Attached attached) {
  *message_.mutable_attached() = std::move(attached);
}

void AttachStream::Queue(v1::Event event) {
  const size_t limit = node_.settings.limits.events_per_client;
  if (queued_.size() >= limit) Flush();
  if (queued_.size() >= limit) Break(/*overflowed=*/true);
  if (!broken_) queued_.push_back(std::move(event));
}

void AttachStream::Flush() {
  if (writing_ || finished_) return;
  while (!queued_.empty() && message_.events_size() < protocol::kMaxEventsPerMessage) {
    *message_.add_events() = std::move(queued_.front());
    queued_.pop_front();
  }
  if (!broken_ && (message_.has_attached() || message_.events_size() > 0)) {
    writing_ = true;
    unread_ = buffers_.Add(call_.caller.uid, message_.ByteSizeLong());
    return StartWrite(&message_);
  }
  if (!outcome_) return;
  finished_ = true;
  Finish(outcome_->ok() ? grpc::Status::OK : Refusal(context_, outcome_->error()));
}

void AttachStream::End(const Status& outcome) {
  outcome_ = outcome;
  if (overflowed_ && outcome.code() == ECANCELED) {
    outcome_ = Error{ENOBUFS, StrCat("this client left ", node_.settings.limits.events_per_client,
                                     " events unread (limits.events_per_client)")};
  }
  Flush();
}

// The core answers by ending the call.
void AttachStream::Break(bool overflowed) {
  if (std::exchange(broken_, true)) return;
  overflowed_ = overflowed;
  const bool missed_events = overflowed || !queued_.empty() || message_.events_size() > 0;
  queued_.clear();
  AttachStreamBroke(node_, call_.id, missed_events);
}

void AttachStream::OnWriteDone(bool ok) {
  loop_.Post([this, ok] {
    if (!ok) Break(false);
    writing_ = false;
    message_ = {};
    unread_.reset();
    Flush();
  });
}

void AttachStream::OnCancel() {
  loop_.Post([this] { Break(false); });
}

void AttachStream::OnDone() {
  loop_.Post([this] { delete this; });
}

}  // namespace xrcm::daemon

#include "daemon/services/attach_stream.h"

#include "daemon/core/describe.h"
#include "daemon/core/node.h"
#include "daemon/services/status.h"
#include "proto/constants.h"

namespace xrcm::daemon {

void AttachStream::QueueGreeting(v1::Attached attached) {
  *message_.mutable_attached() = std::move(attached);
}

void AttachStream::QueueEvent(const v1::Event& event) {
  const size_t limit = node_.settings().limits.events_per_client;
  if (queued_.size() >= limit) Flush();
  if (queued_.size() >= limit) MarkBroken(/*overflowed=*/true);
  if (!broken_) queued_.push_back(event);
}

void AttachStream::Flush() {
  if (writing_ || finished_) return;
  constexpr size_t kFullMessageBytes = 1 << 20;
  for (size_t bytes = 0; !queued_.empty() && bytes < kFullMessageBytes &&
                         message_.events_size() < protocol::kMaxEventsPerMessage;) {
    bytes += queued_.front().ByteSizeLong();
    *message_.add_events() = std::move(queued_.front());
    queued_.pop_front();
  }
  if (!broken_ && (message_.has_attached() || message_.events_size() > 0)) {
    writing_ = true;
    unread_ = buffer_quota_.Add(call_.caller.uid, message_.ByteSizeLong());
    return StartWrite(&message_);
  }
  if (!outcome_) return;
  finished_ = true;
  Finish(outcome_->ok() ? grpc::Status::OK : Refusal(context_, outcome_->error()));
}

void AttachStream::EndCall(const Status& outcome) {
  outcome_ = outcome;
  if (overflowed_ && outcome.code() == ECANCELED) {
    outcome_ = Error{ENOBUFS, StrCat("this client left ", node_.settings().limits.events_per_client,
                                     " events unread (limits.events_per_client)")};
  }
  Flush();
}

// The core responds by ending the call, which comes back here as EndCall.
void AttachStream::MarkBroken(bool overflowed) {
  if (std::exchange(broken_, true)) return;
  overflowed_ = overflowed;
  const bool missed_events = overflowed || !queued_.empty() || message_.events_size() > 0;
  queued_.clear();
  node_.OnAttachStreamBroke(call_.id, missed_events);
}

void AttachStream::OnWriteDone(bool ok) {
  loop_.Post([this, ok] {
    if (!ok) MarkBroken(false);
    writing_ = false;
    message_ = {};
    unread_.reset();
    Flush();
  });
}

void AttachStream::OnCancel() {
  loop_.Post([this] { MarkBroken(false); });
}

void AttachStream::OnDone() {
  loop_.Post([this] { delete this; });
}

}  // namespace xrcm::daemon

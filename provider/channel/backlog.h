// The requests of one channel that wait to be posted. Those that came back undelivered go first,
// since they have their sequence numbers already; then the control lane; then messages. So holding
// messages back never holds up an ack. The channel owns this, but not the requests.

#ifndef PROVIDER_CHANNEL_BACKLOG_H_
#define PROVIDER_CHANNEL_BACKLOG_H_

#include "provider/channel/request.h"

namespace xrcm::ofi {

class Backlog {
 public:
  bool empty() const { return front() == nullptr; }
  // The messages among the requests.
  size_t messages() const { return message_count_; }

  // The next request to post, or null.
  Request* front() const {
    if (!returned_.empty()) return returned_.front();
    return !control_.empty() ? control_.front() : messages_.front();
  }
  // There must be one.
  Request& PopFront() {
    Request& request = *front();
    (!returned_.empty() ? returned_ : LaneOf(request)).Remove(&request);
    if (request.lane == Lane::kMessage) --message_count_;
    last_returned_ = nullptr;
    return request;
  }

  // Adds a request that has never been posted.
  void Add(Request& request) {
    LaneOf(request).PushBack(&request);
    if (request.lane == Lane::kMessage) ++message_count_;
  }

  // Adds a request that came back undelivered. The requests of one failure come back oldest first,
  // and all are older than any that an earlier failure left here.
  void Return(Request& request) {
    returned_.InsertBefore(
        last_returned_ != nullptr ? last_returned_->link.next : returned_.front(), &request);
    last_returned_ = &request;
    if (request.lane == Lane::kMessage) ++message_count_;
  }
  // Whether a request has been returned since the last PopFront.
  bool has_new_returns() const { return last_returned_ != nullptr; }

  // Removes a message that has this context and has never been posted. Null if there is none.
  Request* RemoveMessage(const void* context) {
    Request* const found =
        messages_.Find([=](const Request& request) { return request.context == context; });
    if (found == nullptr) return nullptr;
    messages_.Remove(found);
    --message_count_;
    return found;
  }

  // Calls `visit` with each message that has never been posted, oldest first.
  template <typename Visit>
  void ForEachUnpostedMessage(const Visit& visit) {
    for (Request* message = messages_.front(); message != nullptr; message = message->link.next) {
      visit(static_cast<PacketRequest&>(*message));
    }
  }

 private:
  RequestList& LaneOf(const Request& request) {
    return request.lane == Lane::kControl ? control_ : messages_;
  }

  RequestList returned_, control_, messages_;
  Request* last_returned_ = nullptr;
  size_t message_count_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_BACKLOG_H_

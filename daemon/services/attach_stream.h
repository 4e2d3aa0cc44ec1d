// One Attach call's stream of events. gRPC's callbacks only post tasks to the loop, so only the
// loop thread touches its state. It deletes itself once it has been ended and gRPC is done with it.
#ifndef DAEMON_SERVICES_ATTACH_STREAM_H_
#define DAEMON_SERVICES_ATTACH_STREAM_H_

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include <deque>
#include <optional>

#include "daemon/core/node.h"
#include "daemon/services/buffer_quota.h"
#include "daemon/system/loop.h"

namespace xrcm::daemon {

class AttachStream final : public grpc::ServerWriteReactor<v1::AttachReply> {
 public:
  AttachStream(Loop& loop, Node& node, BufferQuota& buffer_quota,
               grpc::CallbackServerContext& context, const Call& call)
      : loop_(loop), node_(node), buffer_quota_(buffer_quota), context_(context), call_(call) {}

  bool broken() const { return broken_; }

  void QueueGreeting(v1::Attached attached);
  void QueueEvent(const v1::Event& event);
  void Flush();
  // Sends what is queued first. The stream must not be used afterwards.
  void EndCall(const Status& outcome);

 private:
  void OnWriteDone(bool ok) override;
  void OnCancel() override;
  void OnDone() override;
  void MarkBroken(bool overflowed);

  Loop& loop_;
  Node& node_;
  BufferQuota& buffer_quota_;
  grpc::CallbackServerContext& context_;
  const Call call_;
  std::deque<v1::Event> queued_;
  v1::AttachReply message_;
  BufferQuota::Charge unread_;
  bool writing_ = false;
  bool broken_ = false;
  bool overflowed_ = false;
  std::optional<Status> outcome_;
  bool finished_ = false;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_ATTACH_STREAM_H_

// Serves ResolveEach and ConnectEach: calls of one method, one after another on a stream. It reads,
// waits for the core and writes in turn, so only one thread uses it at a time. If the caller stops
// reading replies, its requests are no longer read.
#ifndef DAEMON_SERVICES_CALL_SERIES_H_
#define DAEMON_SERVICES_CALL_SERIES_H_

#include <grpcpp/support/server_callback.h>

#include "daemon/services/dispatcher.h"
#include "daemon/services/status.h"

namespace xrcm::daemon {

template <typename Request, typename Reply>
class CallSeries final : public grpc::ServerBidiReactor<Request, Reply> {
 public:
  CallSeries(Dispatcher& calls, grpc::CallbackServerContext* context, Metrics::Operation operation)
      : calls_(calls), context_(context), operation_(operation) {
    Result<BufferQuota::Charge> charge = calls_.ChargeForStream(*context);
    if (!charge.ok()) {
      this->Finish(Refusal(*context, charge.error()));
      return;
    }
    open_ = *std::move(charge);
    this->StartRead(&request_);
  }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) return this->Finish(grpc::Status::OK);
    const auto finish = [this](const grpc::Status& status) {
      status.ok() ? this->StartWrite(&reply_) : this->Finish(status);
    };
    calls_.StartCall(
        &request_,
        {context_, &reply_, MayGetLongReply(request_) ? &unread_ : nullptr, operation_, finish},
        [](Node& node, const Call& call, const Dispatcher::Message& request) {
          node.Handle(call, static_cast<const Request&>(request));
        });
  }

  void OnWriteDone(bool ok) override {
    // Clear() would keep the memory.
    Reply().Swap(&reply_);
    unread_.reset();
    ok ? this->StartRead(&request_) : this->Finish(grpc::Status::OK);
  }

  void OnDone() override { delete this; }

  Dispatcher& calls_;
  grpc::CallbackServerContext* const context_;
  const Metrics::Operation operation_;
  Request request_;
  Reply reply_;
  BufferQuota::Charge open_;
  BufferQuota::Charge unread_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_CALL_SERIES_H_

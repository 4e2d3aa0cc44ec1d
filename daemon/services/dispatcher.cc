#include "daemon/services/dispatcher.h"

#include "base/proc/process_facts.h"
#include "base/try.h"
#include "daemon/core/maps.h"
#include "daemon/services/status.h"
#include "daemon/system/process.h"

namespace xrcm::daemon {
namespace {

// About what gRPC keeps for any call.
constexpr size_t kBytesPerCall = 16 << 10;
// The reply to a batch of this many items fits within kBytesPerCall.
constexpr int kShortBatch = 16;

// Keeps a reply counted against its user's BufferQuota until it has been sent. gRPC's default
// reactor cannot tell when that is, but it saves a thread switch, so short replies use that one.
class LongReply final : public grpc::ServerUnaryReactor {
 public:
  BufferQuota::Charge unread;

 private:
  void OnDone() override { delete this; }
};

// A little before the caller's own deadline, so that the caller gets the daemon's explanation and
// not gRPC's bare timeout.
Time AnswerDeadlineOf(const grpc::CallbackServerContext& context) {
  if (context.deadline() == std::chrono::system_clock::time_point::max()) return Time::max();
  const auto left =
      std::chrono::duration_cast<Time>(context.deadline() - std::chrono::system_clock::now());
  return SinceBoot() + left - std::min<Time>(left / 10, std::chrono::milliseconds(250));
}

// Empties gRPC's copy of the request. gRPC keeps that until the call ends, and a call that waits
// must not hold on to megabytes.
std::unique_ptr<Dispatcher::Message> TakeRequest(const Dispatcher::Message* request) {
  std::unique_ptr<Dispatcher::Message> taken(request->New());
  request->GetReflection()->Swap(taken.get(), const_cast<Dispatcher::Message*>(request));
  return taken;
}

}  // namespace

bool MayGetLongReply(const v1::ResolveRequest& request) {
  return request.destinations_size() > kShortBatch || request.list_neighbours();
}

bool MayGetLongReply(const v1::ConnectRequest& request) {
  return request.connections_size() > kShortBatch;
}

Result<BufferQuota::Charge> Dispatcher::ChargeForStream(
    const grpc::CallbackServerContext& context) {
  XRCM_ASSIGN_OR_RETURN(const Call call, NewCall(context));
  return buffer_quota.Add(call.caller.uid, kBytesPerCall);
}

void Dispatcher::StartCall(const Message* request, Pending pending, Handler handler) {
  const Result<Call> call = NewCall(*pending.context);
  if (!call.ok()) return pending.finish(Refusal(*pending.context, call.error()));
  pending.uid = call->caller.uid;
  QueueForLoop(
      *call, request,
      [this, request, call = *call, pending = std::move(pending), handler = std::move(handler)] {
        pending_[call.id] = pending;
        handler(node_, call, *TakeRequest(request));
      });
}

grpc::ServerUnaryReactor* Dispatcher::StartUnaryCall(grpc::CallbackServerContext* context,
                                                     const Message* request, Message* reply,
                                                     bool long_reply,
                                                     std::optional<Operation> operation,
                                                     Handler handler) {
  LongReply* charged = long_reply ? new LongReply : nullptr;
  grpc::ServerUnaryReactor* reactor = charged ? charged : context->DefaultReactor();
  StartCall(request,
            {context, reply, charged ? &charged->unread : nullptr, operation,
             [reactor](const grpc::Status& status) { reactor->Finish(status); }},
            std::move(handler));
  return reactor;
}

AttachStream* Dispatcher::Attach(grpc::CallbackServerContext* context,
                                 const v1::AttachRequest* request) {
  const Result<Call> call = NewCall(*context);
  auto* stream = new AttachStream(loop_, node_, buffer_quota, *context, call.ok() ? *call : Call());
  if (!call.ok()) {
    loop_.Post([stream, call] { stream->EndCall(call.error()); });
    return stream;
  }
  // A rank that a launcher started through ssh has none of Slurm's variables.
  if (request->client_id() == 0 && request->labels().job() == 0) {
    const_cast<v1::AttachRequest*>(request)->mutable_labels()->set_job(
        ReadSlurmJob(call->caller.process.pid));
  }
  QueueForLoop(*call, request, [=, this, call = *call] {
    // The stream broke before the core knew of the call, so the core would never end it.
    if (stream->broken()) return stream->EndCall({});
    if (Status room = buffer_quota.CheckRoom(call.caller.uid); !room.ok())
      return stream->EndCall(room);
    streams_[call.id] = stream;
    node_.Handle(call, static_cast<const v1::AttachRequest&>(*TakeRequest(request)));
  });
  return stream;
}

void Dispatcher::DeliverReply(effect::Reply reply) {
  if (const auto stream = streams_.extract(reply.call)) {
    // ECANCELED and ESTALE end the streams of clients that did attach, so they do not count as
    // failed attaches.
    const int code = reply.outcome.code();
    if (code != 0 && code != ECANCELED && code != ESTALE) {
      metrics_.CountFailure(Operation::kAttach, code);
    }
    return stream.mapped()->EndCall(code == 0 ? Status() : reply.outcome.error());
  }
  const Pending call = pending_.extract(reply.call).mapped();
  if (call.unread && reply.outcome.ok()) {
    // A call with a long reply can always be repeated, so dropping the reply loses nothing.
    if (Status room = buffer_quota.CheckRoom(call.uid); room.ok()) {
      *call.unread = buffer_quota.Add(call.uid, (*reply.outcome)->ByteSizeLong());
    } else {
      reply.outcome = room.error();
    }
  }
  if (!reply.outcome.ok()) {
    if (call.operation) metrics_.CountFailure(*call.operation, reply.outcome.code());
    return call.finish(Refusal(*call.context, reply.outcome.error()));
  }
  call.reply->GetReflection()->Swap(call.reply, static_cast<Message*>(reply.outcome->get()));
  call.finish(grpc::Status::OK);
}

AttachStream& Dispatcher::StreamToFlush(CallId call) {
  unflushed_.insert(call);
  return *streams_.at(call);
}

void Dispatcher::Flush() {
  for (CallId call : std::exchange(unflushed_, {})) {
    if (AttachStream** stream = Find(streams_, call)) (*stream)->Flush();
  }
}

Result<Call> Dispatcher::NewCall(const grpc::CallbackServerContext& context) {
  XRCM_ASSIGN_OR_RETURN(const Caller caller, callers.FindCaller(context.peer()));
  XRCM_RETURN_IF_ERROR(buffer_quota.CheckRoom(caller.uid));
  return Call{CallId{++last_call_}, caller, AnswerDeadlineOf(context)};
}

void Dispatcher::QueueForLoop(const Call& call, const Message* request, Loop::Task task) {
  // Unknown fields would be copied along with each part of the request that the core keeps.
  const_cast<Message*>(request)->DiscardUnknownFields();
  BufferQuota::Charge queued =
      buffer_quota.Add(call.caller.uid, kBytesPerCall + request->SpaceUsedLong());
  scheduler_.Post(call.caller.uid, [queued = std::move(queued), task = std::move(task)]() mutable {
    queued.reset();
    task();
  });
}

}  // namespace xrcm::daemon

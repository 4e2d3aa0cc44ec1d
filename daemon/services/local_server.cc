// The Client and Admin services. A handler notes who is calling, posts to the loop and returns.
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <unordered_map>

#include "base/proc/process_facts.h"
#include "base/try.h"
#include "daemon/core/node.h"
#include "daemon/services/attach_stream.h"
#include "daemon/services/buffer_quota.h"
#include "daemon/services/callers.h"
#include "daemon/services/fair_scheduler.h"
#include "daemon/services/health.h"
#include "daemon/services/respeller.h"
#include "daemon/services/servers.h"
#include "daemon/services/status.h"
#include "daemon/system/log.h"
#include "daemon/system/process.h"
#include "xrcm/v1/admin.grpc.pb.h"
#include "xrcm/v1/client.grpc.pb.h"

namespace xrcm::daemon {
namespace {

using Operation = Metrics::Operation;
using Message = google::protobuf::Message;

constexpr int kCallsPerSocket = 1024;
// Memory for requests that are still arriving. Past it, gRPC resets streams, whichever user they
// belong to.
constexpr size_t kReceiveBufferBytes = size_t{1} << 30;
// About what gRPC keeps for any call.
constexpr size_t kBytesPerCall = 16 << 10;
// The reply to a batch of this many items fits within kBytesPerCall.
constexpr int kShortBatch = 16;

bool MayGetLongReply(const Message&) { return false; }
bool MayGetLongReply(const v1::ListRequest&) { return true; }
bool MayGetLongReply(const v1::FetchActivityRequest&) { return true; }
bool MayGetLongReply(const v1::ResolveRequest& request) {
  return request.destinations_size() > kShortBatch;
}
bool MayGetLongReply(const v1::ConnectRequest& request) {
  return request.connections_size() > kShortBatch;
}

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

// Carries calls to the core, and its answers back.
class Dispatcher {
 public:
  using Handler = std::function<void(Node&, const Call&, const Message&)>;

  Dispatcher(Loop& loop, Node& node, Metrics& metrics)
      : loop_(loop), node_(node), metrics_(metrics), scheduler_(loop) {}

  // A request that is to get one reply.
  struct Pending {
    grpc::CallbackServerContext* context;
    Message* reply;
    BufferQuota::Charge* unread;         // Where a long reply's charge goes; else null.
    std::optional<Operation> operation;  // The label under which a failure is counted.
    std::function<void(const grpc::Status&)> finish;
    uint32_t uid = 0;
  };

  // These four are for gRPC's threads.

  Result<BufferQuota::Charge> ChargeForStream(const grpc::CallbackServerContext& context) {
    XRCM_ASSIGN_OR_RETURN(const Call call, NewCall(context));
    return buffer_quota.Add(call.caller.uid, kBytesPerCall);
  }

  void StartCall(const Message* request, Pending pending, Handler handler) {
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

  grpc::ServerUnaryReactor* StartUnaryCall(grpc::CallbackServerContext* context,
                                           const Message* request, Message* reply, bool long_reply,
                                           std::optional<Operation> operation, Handler handler) {
    LongReply* charged = long_reply ? new LongReply : nullptr;
    grpc::ServerUnaryReactor* reactor = charged ? charged : context->DefaultReactor();
    StartCall(request,
              {context, reply, charged ? &charged->unread : nullptr, operation,
               [reactor](const grpc::Status& status) { reactor->Finish(status); }},
              std::move(handler));
    return reactor;
  }

  AttachStream* Attach(grpc::CallbackServerContext* context, const v1::AttachRequest* request) {
    const Result<Call> call = NewCall(*context);
    auto* stream =
        new AttachStream(loop_, node_, buffer_quota, *context, call.ok() ? *call : Call());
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

  void DeliverReply(effect::Reply reply) {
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

  AttachStream& StreamToFlush(CallId call) {
    unflushed_.insert(call);
    return *streams_.at(call);
  }

  void Flush() {
    for (CallId call : std::exchange(unflushed_, {})) {
      if (AttachStream** stream = Find(streams_, call)) (*stream)->Flush();
    }
  }

  Callers callers;
  BufferQuota buffer_quota;

 private:
  // Empties gRPC's copy of the request. gRPC keeps that until the call ends, and a call that waits
  // must not hold on to megabytes.
  static std::unique_ptr<Message> TakeRequest(const Message* request) {
    std::unique_ptr<Message> taken(request->New());
    request->GetReflection()->Swap(taken.get(), const_cast<Message*>(request));
    return taken;
  }

  Result<Call> NewCall(const grpc::CallbackServerContext& context) {
    XRCM_ASSIGN_OR_RETURN(const Caller caller, callers.FindCaller(context.peer()));
    XRCM_RETURN_IF_ERROR(buffer_quota.CheckRoom(caller.uid));
    return Call{CallId{++last_call_}, caller, AnswerDeadlineOf(context)};
  }

  void QueueForLoop(const Call& call, const Message* request, Loop::Task task) {
    // Unknown fields would be copied along with each part of the request that the core keeps.
    const_cast<Message*>(request)->DiscardUnknownFields();
    BufferQuota::Charge queued =
        buffer_quota.Add(call.caller.uid, kBytesPerCall + request->SpaceUsedLong());
    scheduler_.Post(call.caller.uid,
                    [queued = std::move(queued), task = std::move(task)]() mutable {
                      queued.reset();
                      task();
                    });
  }

  Loop& loop_;
  Node& node_;
  Metrics& metrics_;
  FairScheduler scheduler_;
  std::atomic<uint64_t> last_call_ = 0;
  std::unordered_map<CallId, Pending> pending_;
  std::unordered_map<CallId, AttachStream*> streams_;
  std::set<CallId> unflushed_;
};

// Serves ResolveEach and ConnectEach: calls of one method, one after another on a stream. It reads,
// waits for the core and writes in turn, so only one thread uses it at a time. If the caller stops
// reading replies, its requests are no longer read.
template <typename Request, typename Reply>
class CallSeries final : public grpc::ServerBidiReactor<Request, Reply> {
 public:
  CallSeries(Dispatcher& calls, grpc::CallbackServerContext* context, Operation operation)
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
        [](Node& node, const Call& call, const Message& request) {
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
  const Operation operation_;
  Request request_;
  Reply reply_;
  BufferQuota::Charge open_;
  BufferQuota::Charge unread_;
};

// Defines one unary RPC. `handle` is the method of Node that gets it, and `operation` the label
// under which its failures are counted. NOLINTBEGIN(bugprone-macro-parentheses): the arguments are
// names.
#define XRCM_UNARY(Method, Request, Reply, handle, operation)                                   \
  grpc::ServerUnaryReactor* Method(grpc::CallbackServerContext* context,                        \
                                   const v1::Request* request, v1::Reply* reply) override {     \
    return calls_.StartUnaryCall(context, request, reply, MayGetLongReply(*request), operation, \
                                 [](Node& node, const Call& call, const Message& message) {     \
                                   node.handle(call, static_cast<const v1::Request&>(message)); \
                                 });                                                            \
  }
// The same for an operator's request that may name a node.
#define XRCM_RESPELLED(Method, Request, Reply, handle)                                      \
  grpc::ServerUnaryReactor* Method(grpc::CallbackServerContext* context,                    \
                                   const v1::Request* request, v1::Reply* reply) override { \
    return calls_.StartUnaryCall(                                                           \
        context, request, reply, MayGetLongReply(*request), std::nullopt,                   \
        [this](Node& node, const Call& call, const Message& message) {                      \
          node.handle(call, names_.Respell(static_cast<const v1::Request&>(message)));      \
        });                                                                                 \
  }
// NOLINTEND(bugprone-macro-parentheses)

class ClientService final : public v1::Client::CallbackService {
 public:
  explicit ClientService(Dispatcher& calls) : calls_(calls) {}

  grpc::ServerWriteReactor<v1::AttachReply>* Attach(grpc::CallbackServerContext* context,
                                                    const v1::AttachRequest* request) override {
    return calls_.Attach(context, request);
  }
  XRCM_UNARY(Detach, DetachRequest, DetachReply, Handle, std::nullopt)
  XRCM_UNARY(CreateReceiveQp, CreateReceiveQpRequest, CreateReceiveQpReply, Handle,
             Operation::kReceiveQp)
  XRCM_UNARY(ModifyReceiveQp, ModifyReceiveQpRequest, ModifyReceiveQpReply, Handle,
             Operation::kReceiveQp)
  XRCM_UNARY(QueryReceiveQp, QueryReceiveQpRequest, QueryReceiveQpReply, Handle,
             Operation::kReceiveQp)
  XRCM_UNARY(RegisterReceiveQp, RegisterReceiveQpRequest, RegisterReceiveQpReply, Handle,
             Operation::kReceiveQp)
  XRCM_UNARY(UnregisterReceiveQp, UnregisterReceiveQpRequest, UnregisterReceiveQpReply, Handle,
             Operation::kReceiveQp)
  XRCM_UNARY(ReserveQueue, ReserveQueueRequest, ReserveQueueReply, Handle, Operation::kPublish)
  XRCM_UNARY(PublishQueue, PublishQueueRequest, PublishQueueReply, Handle, Operation::kPublish)
  XRCM_UNARY(WithdrawQueue, WithdrawQueueRequest, WithdrawQueueReply, Handle, std::nullopt)
  XRCM_UNARY(Resolve, ResolveRequest, ResolveReply, Handle, Operation::kResolve)
  XRCM_UNARY(CheckQueue, CheckQueueRequest, CheckQueueReply, Handle, std::nullopt)
  XRCM_UNARY(Connect, ConnectRequest, ConnectReply, Handle, Operation::kConnect)
  XRCM_UNARY(Disconnect, DisconnectRequest, DisconnectReply, Handle, std::nullopt)
  XRCM_UNARY(AwaitQp, AwaitQpRequest, AwaitQpReply, Handle, Operation::kConnect)
  grpc::ServerBidiReactor<v1::ResolveRequest, v1::ResolveReply>* ResolveEach(
      grpc::CallbackServerContext* context) override {
    return new CallSeries<v1::ResolveRequest, v1::ResolveReply>(calls_, context,
                                                                Operation::kResolve);
  }
  grpc::ServerBidiReactor<v1::ConnectRequest, v1::ConnectReply>* ConnectEach(
      grpc::CallbackServerContext* context) override {
    return new CallSeries<v1::ConnectRequest, v1::ConnectReply>(calls_, context,
                                                                Operation::kConnect);
  }

 private:
  Dispatcher& calls_;
};

class AdminService final : public v1::Admin::CallbackService {
 public:
  AdminService(Dispatcher& calls, const Respeller& names,
               const std::optional<Certificate>& certificate, PeerStreams& peers)
      : calls_(calls), names_(names), certificate_(certificate), peers_(peers) {}

  grpc::ServerUnaryReactor* CheckNode(grpc::CallbackServerContext* context,
                                      const v1::CheckNodeRequest* request,
                                      v1::CheckNodeReply* reply) override {
    return calls_.StartUnaryCall(
        context, request, reply, /*long_reply=*/false, std::nullopt,
        [this](Node& node, const Call& call, const Message&) { CheckHealthOf(node, call); });
  }
  XRCM_UNARY(GetStatus, GetStatusRequest, NodeStatus, commands().GetStatus, std::nullopt)
  XRCM_RESPELLED(ListDevices, ListRequest, ListDevicesReply, lister().ListDevices)
  XRCM_RESPELLED(ListDomains, ListRequest, ListDomainsReply, lister().ListDomains)
  XRCM_RESPELLED(ListClients, ListRequest, ListClientsReply, lister().ListClients)
  XRCM_RESPELLED(ListQueues, ListRequest, ListQueuesReply, lister().ListQueues)
  XRCM_RESPELLED(ListQps, ListRequest, ListQpsReply, lister().ListQps)
  XRCM_RESPELLED(ListConnections, ListRequest, ListConnectionsReply, lister().ListConnections)
  XRCM_RESPELLED(ListPeers, ListRequest, ListPeersReply, lister().ListPeers)
  XRCM_RESPELLED(ExplainDomain, ListRequest, ExplainDomainReply, explainer().ExplainDomain)
  XRCM_RESPELLED(ListActivity, ListRequest, ListActivityReply, activity_lister().ListActivity)
  XRCM_UNARY(FetchActivity, FetchActivityRequest, FetchActivityReply,
             activity_fetcher().FetchActivity, std::nullopt)
  XRCM_RESPELLED(PingPeer, PingPeerRequest, PingPeerReply, pinger().PingPeer)
  XRCM_UNARY(DestroyDomain, DestroyDomainRequest, DestroyDomainReply, commands().DestroyDomain,
             std::nullopt)
  XRCM_UNARY(SetDraining, SetDrainingRequest, NodeStatus, commands().SetDraining, std::nullopt)
  XRCM_RESPELLED(EvictPeer, EvictPeerRequest, EvictPeerReply, commands().EvictPeer)

 private:
  void CheckHealthOf(Node& node, const Call& call) {
    node.commands().CheckNode(call, [this, &node](const RailStatus::Devices& devices, auto answer) {
      // Verifying the certificate takes milliseconds, so the callers who share an inspection of the
      // rails share the whole result.
      if (std::exchange(checked_, devices) != devices) {
        health_ = CheckHealth(node.settings().node, *devices, certificate_);
      }
      peers_.TryListener([health = health_, answer](const Result<std::string>& trial) {
        answer(WithListenerCheck(health, trial));
      });
    });
  }

  Dispatcher& calls_;
  const Respeller& names_;
  const std::optional<Certificate>& certificate_;
  PeerStreams& peers_;
  RailStatus::Devices checked_;
  v1::CheckNodeReply health_;
};

#undef XRCM_RESPELLED
#undef XRCM_UNARY

class GrpcLocalServer final : public LocalServer {
 public:
  GrpcLocalServer(Loop& loop, Node& node, Metrics& metrics,
                  const std::optional<Certificate>& certificate, PeerStreams& peers, Fd listener)
      : node_(node),
        calls_(loop, node, metrics),
        names_(node),
        client_(calls_),
        admin_(calls_, names_, certificate, peers) {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.RegisterService(&client_).RegisterService(&admin_);
    builder.SetMaxReceiveMessageSize(protocol::kMaxRequestBytes);
    // A compressed request is measured only after it has been inflated.
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kCallsPerSocket);
    // HTTP/2 keepalive pings would cut off a client that is stopped in a debugger.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, INT_MAX);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    // Reflection takes a thread for each of its streams.
    builder.SetResourceQuota(grpc::ResourceQuota().Resize(kReceiveBufferBytes).SetMaxThreads(16));
    server_ = builder.BuildAndStart();
    if (!server_) Fatal({EIO, "cannot start the local gRPC server"});
    Reconfigure();
    calls_.callers.StartAccepting(std::move(listener), *server_);
  }

  void Apply(effect::Reply reply) override { calls_.DeliverReply(std::move(reply)); }
  void Apply(effect::Attached attached) override {
    calls_.StreamToFlush(attached.call).QueueGreeting(std::move(attached.attached));
  }
  void Apply(effect::Notify notify) override {
    for (const CallId call : notify.calls) calls_.StreamToFlush(call).QueueEvent(notify.event);
  }
  void Flush() override { calls_.Flush(); }
  void Reconfigure() override {
    names_.Reconfigure();
    calls_.callers.SetSocketsPerUser(node_.settings().limits.sockets_per_user);
    calls_.buffer_quota.SetBytesPerUser(node_.settings().limits.buffer_bytes_per_user);
  }

 private:
  const Node& node_;
  Dispatcher calls_;
  Respeller names_;
  ClientService client_;
  AdminService admin_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

std::unique_ptr<LocalServer> LocalServer::Start(Loop& loop, Node& node, Metrics& metrics,
                                                const std::optional<Certificate>& certificate,
                                                PeerStreams& peers, Fd listener) {
  return std::make_unique<GrpcLocalServer>(loop, node, metrics, certificate, peers,
                                           std::move(listener));
}

}  // namespace xrcm::daemon

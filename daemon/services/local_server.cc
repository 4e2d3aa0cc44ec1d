// The server of the Client and Admin services, and which method of the core each RPC goes to.
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server_builder.h>

#include "daemon/core/node.h"
#include "daemon/services/call_series.h"
#include "daemon/services/dispatcher.h"
#include "daemon/services/health.h"
#include "daemon/services/respeller.h"
#include "daemon/services/servers.h"
#include "daemon/system/log.h"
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

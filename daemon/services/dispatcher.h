// Carries calls from gRPC's threads to the core, and the core's answers back.
#ifndef DAEMON_SERVICES_DISPATCHER_H_
#define DAEMON_SERVICES_DISPATCHER_H_

#include <grpcpp/server_context.h>

#include <atomic>
#include <set>
#include <unordered_map>

#include "daemon/core/node.h"
#include "daemon/metrics/metrics.h"
#include "daemon/services/attach_stream.h"
#include "daemon/services/buffer_quota.h"
#include "daemon/services/callers.h"
#include "daemon/services/fair_scheduler.h"

namespace xrcm::daemon {

// Whether the reply must count against its user's BufferQuota until it has been sent.
inline bool MayGetLongReply(const google::protobuf::Message&) { return false; }
inline bool MayGetLongReply(const v1::ListRequest&) { return true; }
inline bool MayGetLongReply(const v1::FetchActivityRequest&) { return true; }
bool MayGetLongReply(const v1::ResolveRequest& request);
bool MayGetLongReply(const v1::ConnectRequest& request);

class Dispatcher {
 public:
  using Message = google::protobuf::Message;
  using Operation = Metrics::Operation;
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
  Result<BufferQuota::Charge> ChargeForStream(const grpc::CallbackServerContext& context);
  void StartCall(const Message* request, Pending pending, Handler handler);
  grpc::ServerUnaryReactor* StartUnaryCall(grpc::CallbackServerContext* context,
                                           const Message* request, Message* reply, bool long_reply,
                                           std::optional<Operation> operation, Handler handler);
  AttachStream* Attach(grpc::CallbackServerContext* context, const v1::AttachRequest* request);

  // And these three for the loop thread.
  void DeliverReply(effect::Reply reply);
  AttachStream& StreamToFlush(CallId call);
  void Flush();

  Callers callers;
  BufferQuota buffer_quota;

 private:
  Result<Call> NewCall(const grpc::CallbackServerContext& context);
  void QueueForLoop(const Call& call, const Message* request, Loop::Task task);

  Loop& loop_;
  Node& node_;
  Metrics& metrics_;
  FairScheduler scheduler_;
  std::atomic<uint64_t> last_call_ = 0;
  std::unordered_map<CallId, Pending> pending_;
  std::unordered_map<CallId, AttachStream*> streams_;
  std::set<CallId> unflushed_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_DISPATCHER_H_

#include "xrcctl/daemon.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/grpcpp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <cstring>

#include "base/escape.h"
#include "base/fd.h"
#include "base/try.h"
#include "proto/constants.h"
#include "xrcm/v1/admin.grpc.pb.h"

namespace xrcm::ctl {
namespace {

using Stub = v1::Admin::Stub;
using std::chrono::milliseconds;

constexpr char kSeeLog[] = "see `systemctl status xrcmd`";

Error ToError(const grpc::Status& status, const grpc::ClientContext& context,
              milliseconds timeout) {
  const auto& trailers = context.GetServerTrailingMetadata();
  if (const auto found = trailers.find(protocol::kErrnoMetadata); found != trailers.end()) {
    int code = 0;
    const bool read = absl::SimpleAtoi({found->second.data(), found->second.size()}, &code);
    return {read ? code : EIO, status.error_message()};
  }
  switch (status.error_code()) {
    case grpc::DEADLINE_EXCEEDED:
      return {ETIMEDOUT,
              absl::StrCat("xrcmd did not answer within ",
                           std::chrono::duration<double>(timeout).count(), " s; ", kSeeLog)};
    case grpc::UNAVAILABLE:
      return {ENOTCONN, absl::StrCat("xrcmd closed the connection without an answer; ", kSeeLog)};
    case grpc::UNIMPLEMENTED:
      return {ENOSYS, "this xrcmd is too old for the command; restart it after an upgrade"};
    default:
      return {EIO, "the call to xrcmd failed: " + status.error_message()};
  }
}

}  // namespace

milliseconds CallTimeout(const Invocation& invocation) {
  const std::chrono::duration<double> seconds(invocation.timeout != 0 ? invocation.timeout : 10);
  return std::chrono::ceil<milliseconds>(seconds);
}

// The socket is connected here, since gRPC would hide the errno and read the path as a URI.
Result<Daemon> Daemon::Connect(const std::string& path, milliseconds timeout) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return Error{ENAMETOOLONG, "the path " + Quote(path) + " is too long for a socket"};
  }
  path.copy(address.sun_path, path.size());
  Fd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (fd.get() < 0 ||
      connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    const int code = errno;
    const std::string cause = Quote(path) + ": " + std::strerror(code);
    if (code != ENOENT && code != ECONNREFUSED)
      return Error{code, "cannot reach xrcmd at " + cause};
    return Error{ENOTCONN, "xrcmd is not running (" + cause +
                               "); run `systemctl start xrcmd`, or set XRCM_SOCKET"};
  }
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // A page of QPs can hold many registrations.
  return Daemon(grpc::CreateCustomInsecureChannelFromFd("xrcmd", fd.Release(), arguments), timeout);
}

template <typename Reply, typename Method, typename Request>
Result<Reply> Daemon::Call(Method method, const Request& request) const {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + timeout_);
  Stub stub(channel_);
  Reply reply;
  const grpc::Status status = (stub.*method)(&context, request, &reply);
  if (!status.ok()) return ToError(status, context, timeout_);
  return reply;
}

template <typename Reply, typename Method>
Result<Reply> Daemon::List(Method method, const v1::Filter& filter) const {
  XRCM_RETURN_IF_ERROR(CheckFilterIsKnown(filter));
  v1::ListRequest request;
  *request.mutable_filter() = filter;
  Reply all;
  do {
    XRCM_ASSIGN_OR_RETURN(const Reply page, Call<Reply>(method, request));
    request.set_page_token(page.next_page_token());
    all.MergeFrom(page);
  } while (!request.page_token().empty());
  all.clear_next_page_token();
  return all;
}

// A daemon ignores the fields that it does not know, and would then show or destroy too much.
Status Daemon::CheckFilterIsKnown(const v1::Filter& filter) const {
  if (!filter.has_job() && !filter.has_mpi_rank()) return {};
  XRCM_ASSIGN_OR_RETURN(const auto status,
                        Call<v1::NodeStatus>(&Stub::GetStatus, v1::GetStatusRequest()));
  if (!status.version().starts_with("0.1.")) return {};
  return Error{ENOSYS, "xrcmd " + status.version() +
                           " knows no jobs or MPI ranks; restart it after an upgrade"};
}

Result<v1::NodeStatus> Daemon::GetStatus(const v1::Filter& filter) const {
  XRCM_RETURN_IF_ERROR(CheckFilterIsKnown(filter));
  v1::GetStatusRequest request;
  *request.mutable_filter() = filter;
  return Call<v1::NodeStatus>(&Stub::GetStatus, request);
}

Result<v1::CheckNodeReply> Daemon::CheckNode() const {
  return Call<v1::CheckNodeReply>(&Stub::CheckNode, v1::CheckNodeRequest());
}

Result<v1::NodeStatus> Daemon::SetDraining(bool draining) const {
  v1::SetDrainingRequest request;
  request.set_draining(draining);
  return Call<v1::NodeStatus>(&Stub::SetDraining, request);
}

Result<v1::PingPeerReply> Daemon::PingPeer(const v1::PingPeerRequest& request) const {
  return Call<v1::PingPeerReply>(&Stub::PingPeer, request);
}

Result<v1::EvictPeerReply> Daemon::EvictPeer(const std::string& node) const {
  v1::EvictPeerRequest request;
  request.set_node(node);
  return Call<v1::EvictPeerReply>(&Stub::EvictPeer, request);
}

Result<v1::DestroyDomainReply> Daemon::DestroyDomain(const v1::Filter& filter) const {
  XRCM_RETURN_IF_ERROR(CheckFilterIsKnown(filter));
  v1::DestroyDomainRequest request;
  *request.mutable_filter() = filter;
  return Call<v1::DestroyDomainReply>(&Stub::DestroyDomain, request);
}

Result<v1::FetchActivityReply> Daemon::FetchActivity(
    const v1::FetchActivityRequest& request) const {
  return Call<v1::FetchActivityReply>(&Stub::FetchActivity, request);
}

Result<v1::ListDevicesReply> Daemon::ListDevices(const v1::Filter& filter) const {
  return List<v1::ListDevicesReply>(&Stub::ListDevices, filter);
}

Result<v1::ListDomainsReply> Daemon::ListDomains(const v1::Filter& filter) const {
  return List<v1::ListDomainsReply>(&Stub::ListDomains, filter);
}

Result<v1::ListClientsReply> Daemon::ListClients(const v1::Filter& filter) const {
  return List<v1::ListClientsReply>(&Stub::ListClients, filter);
}

Result<v1::ListQueuesReply> Daemon::ListQueues(const v1::Filter& filter) const {
  v1::Filter of_queues = filter;
  of_queues.clear_mpi_rank();  // `rank` covers it, and release 0.1.0 knows that field.
  return List<v1::ListQueuesReply>(&Stub::ListQueues, of_queues);
}

Result<v1::ListQpsReply> Daemon::ListQps(const v1::Filter& filter) const {
  return List<v1::ListQpsReply>(&Stub::ListQps, filter);
}

Result<v1::ListConnectionsReply> Daemon::ListConnections(const v1::Filter& filter) const {
  return List<v1::ListConnectionsReply>(&Stub::ListConnections, filter);
}

Result<v1::ListPeersReply> Daemon::ListPeers(const v1::Filter& filter) const {
  return List<v1::ListPeersReply>(&Stub::ListPeers, filter);
}

Result<v1::ExplainDomainReply> Daemon::ExplainDomain(const v1::Filter& filter) const {
  return List<v1::ExplainDomainReply>(&Stub::ExplainDomain, filter);
}

Result<v1::ListActivityReply> Daemon::ListActivity(const v1::Filter& filter) const {
  return List<v1::ListActivityReply>(&Stub::ListActivity, filter);
}

}  // namespace xrcm::ctl

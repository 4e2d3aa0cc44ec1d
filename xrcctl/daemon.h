// A connection to the local daemon's Admin service, with errors in an operator's terms. Any
// thread may call it. It does not reconnect.
#ifndef XRCCTL_DAEMON_H_
#define XRCCTL_DAEMON_H_

#include <chrono>
#include <memory>
#include <string>

#include "xrcctl/invocation.h"
#include "xrcm/result.h"
#include "xrcm/v1/admin.pb.h"

namespace grpc {
class Channel;
}

namespace xrcm::ctl {

// How long one call may take: --timeout, or 10 s.
std::chrono::milliseconds CallTimeout(const Invocation& invocation);

class Daemon {
 public:
  // Each call then gets `timeout`. ENOTCONN, here or from a call, says that no daemon is there.
  static Result<Daemon> Connect(const std::string& socket, std::chrono::milliseconds timeout);
  static Result<Daemon> Connect(const Invocation& invocation) {
    return Connect(invocation.socket, CallTimeout(invocation));
  }

  Result<v1::NodeStatus> GetStatus(const v1::Filter& filter = {}) const;
  Result<v1::CheckNodeReply> CheckNode() const;
  Result<v1::NodeStatus> SetDraining(bool draining) const;
  Result<v1::PingPeerReply> PingPeer(const v1::PingPeerRequest& request) const;
  Result<v1::EvictPeerReply> EvictPeer(const std::string& node) const;
  Result<v1::DestroyDomainReply> DestroyDomain(const v1::Filter& filter) const;
  Result<v1::FetchActivityReply> FetchActivity(const v1::FetchActivityRequest& request) const;

  // These give all pages as one.
  Result<v1::ListDevicesReply> ListDevices(const v1::Filter& filter) const;
  Result<v1::ListDomainsReply> ListDomains(const v1::Filter& filter) const;
  Result<v1::ListClientsReply> ListClients(const v1::Filter& filter) const;
  Result<v1::ListQueuesReply> ListQueues(const v1::Filter& filter) const;
  Result<v1::ListQpsReply> ListQps(const v1::Filter& filter) const;
  Result<v1::ListConnectionsReply> ListConnections(const v1::Filter& filter) const;
  Result<v1::ListPeersReply> ListPeers(const v1::Filter& filter) const;
  Result<v1::ExplainDomainReply> ExplainDomain(const v1::Filter& filter) const;
  Result<v1::ListActivityReply> ListActivity(const v1::Filter& filter) const;

 private:
  Daemon(std::shared_ptr<grpc::Channel> channel, std::chrono::milliseconds timeout)
      : channel_(std::move(channel)), timeout_(timeout) {}

  Status CheckFilterIsKnown(const v1::Filter& filter) const;
  template <typename Reply, typename Method, typename Request>
  Result<Reply> Call(Method method, const Request& request) const;
  template <typename Reply, typename Method>
  Result<Reply> List(Method method, const v1::Filter& filter) const;

  std::shared_ptr<grpc::Channel> channel_;
  std::chrono::milliseconds timeout_;
};

}  // namespace xrcm::ctl

#endif  // XRCCTL_DAEMON_H_

// The daemon's core: all that one daemon knows and decides. It has no gRPC, lock, I/O or clock. Its
// owner, daemon.cc or the simulation, sets the time, reports any number of events, and takes a
// batch of the rows to store and the effects to carry out. Loop thread only.
//
// Node itself only owns the parts, and routes each event to one of them. The classes in tables/
// hold the state, those in handlers/ the rules, and those in admin/ serve operators.
#ifndef DAEMON_CORE_NODE_H_
#define DAEMON_CORE_NODE_H_

#include <functional>
#include <optional>
#include <string>

#include "daemon/core/admin/activity_fetcher.h"
#include "daemon/core/admin/activity_lister.h"
#include "daemon/core/admin/admin_commands.h"
#include "daemon/core/admin/explainer.h"
#include "daemon/core/admin/lister.h"
#include "daemon/core/admin/ping_responder.h"
#include "daemon/core/admin/pinger.h"
#include "daemon/core/handlers/attach_calls.h"
#include "daemon/core/handlers/receive_qp_calls.h"
#include "daemon/core/handlers/recovery.h"

namespace xrcm::daemon {

class Node final : private PeerLinks::Listener {
 public:
  // `random` must be unpredictable.
  Node(Settings settings, std::function<uint64_t()> random, Time start);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  // At start-up, use this to load the stored rows and resume, before reporting any event.
  Recovery& recovery() { return recovery_; }
  void SetTime(Time now) { env_.now_ = now; }
  void Reconfigure(Settings settings);
  // When TakeBatch must be called even if nothing happens.
  std::optional<Time> NextTimer() const { return env_.timers_.NextDue(); }
  // Fires the timers that are due, and returns what all events since the last batch ask for.
  Batch TakeBatch();

  // The calls of the Client service.
  void Handle(const Call& call, const v1::AttachRequest& request);
  void Handle(const Call& call, const v1::DetachRequest& request);
  void Handle(const Call& call, const v1::CreateReceiveQpRequest& request);
  void Handle(const Call& call, const v1::ModifyReceiveQpRequest& request);
  void Handle(const Call& call, const v1::QueryReceiveQpRequest& request);
  void Handle(const Call& call, const v1::RegisterReceiveQpRequest& request);
  void Handle(const Call& call, const v1::UnregisterReceiveQpRequest& request);
  void Handle(const Call& call, const v1::ReserveQueueRequest& request);
  void Handle(const Call& call, const v1::PublishQueueRequest& request);
  void Handle(const Call& call, const v1::WithdrawQueueRequest& request);
  void Handle(const Call& call, const v1::ResolveRequest& request);
  void Handle(const Call& call, const v1::CheckQueueRequest& request);
  void Handle(const Call& call, const v1::ConnectRequest& request);
  void Handle(const Call& call, const v1::DisconnectRequest& request);
  void Handle(const Call& call, const v1::AwaitQpRequest& request);

  // The calls of the Admin service go to these.
  AdminCommands& commands() { return commands_; }
  Lister& lister() { return lister_; }
  Explainer& explainer() { return explainer_; }
  ActivityLister& activity_lister() { return activity_lister_; }
  ActivityFetcher& activity_fetcher() { return activity_fetcher_; }
  Pinger& pinger() { return pinger_; }

  // The caller of an Attach went away, or read its events too slowly.
  void OnAttachStreamBroke(CallId call, bool missed_events);
  void OnProcessExited(ClientId client);
  // Returns the client's domain, so that the descriptor of its XRC domain file can be sent to the
  // caller. Fails unless the client is the caller's own.
  Result<DomainId> DomainForHandover(const Caller& caller, ClientId client);

  // The core gives odd ids to the streams that it dials. Node's owner gives even ids to those that
  // it accepts, and checks first that the peer is the node that its Hello names.
  void OnPeerMessage(StreamId stream, const v1::PeerRequest& message);
  void OnPeerMessage(StreamId stream, const v1::PeerReply& message);
  void OnPeerStreamEnded(StreamId stream, const std::string& why);

  void OnQpEvent(DomainId domain, uint32_t qpn, ibv_event_type type);
  void OnPortChanged(DomainId domain, const v1::Port& port);
  // The domain's device has failed for good or was removed. `symptom` says how that showed.
  void OnDeviceLost(DomainId domain, const std::string& symptom);
  RailStatus& rails() { return rails_; }

  const Settings& settings() const { return env_.settings(); }
  Time now() const { return env_.now(); }
  const NodeRecord& record() const { return record_; }
  const DomainTable& domains() const { return domains_; }
  const PeerLinks& links() const { return links_; }
  // Whether nothing is left of any domain, client or call. For tests of leaks.
  bool empty() const;

 private:
  // Passes the call on only if the client that it names belongs to the calling process.
  template <typename Handler, typename Request>
  void RouteTo(Handler& handler, const Call& call, const Request& request);

  void OnLinkUp(const std::string& peer) override;
  void OnLinkDown(const std::string& peer) override;
  void OnSynced(const std::string& peer) override;
  void OnInboundClosed(const std::string& peer) override;
  void OnPeerRequest(const std::string& peer, const v1::PeerRequest& message) override;
  void OnPeerReply(const std::string& peer, const v1::PeerReply& message) override;
  void OnQueueChanges(const std::string& peer, const v1::QueueChanges& changes);

  // Each part calls only the parts declared before it. PeerLinks reaches later ones through Node,
  // which is its Listener.
  Environment env_;
  NodeRecord record_{env_};
  DomainTable domains_{env_};
  PeerLinks links_{env_, record_, *this};

  SpareQps spares_{env_, domains_};
  QpShortages shortages_{env_, domains_, links_, spares_};
  QpLifecycle qp_lifecycle_{env_, domains_, shortages_};
  ReceiveQpCalls qp_calls_{env_, domains_, qp_lifecycle_};
  Acceptor acceptor_{env_, domains_, links_, spares_, shortages_, qp_lifecycle_};
  QpEvents qp_events_{env_, domains_, acceptor_};
  QueuePublisher publisher_{domains_, links_};
  QueueSubscriber subscriber_{links_};
  QueueCalls queue_calls_{env_, domains_, publisher_, acceptor_};
  Resolver resolver_{env_, domains_, links_, subscriber_};
  Connector connector_{env_, domains_, links_, shortages_, subscriber_};
  Teardown teardown_{env_,        domains_,     qp_lifecycle_, acceptor_, publisher_,
                     subscriber_, queue_calls_, resolver_,     connector_};
  AttachCalls attach_calls_{env_, record_, domains_, publisher_, spares_, teardown_};
  PortEvents port_events_{env_, domains_, acceptor_, connector_, teardown_};
  Recovery recovery_{env_,          record_,    domains_,     links_,
                     qp_lifecycle_, qp_events_, port_events_, teardown_};

  RailStatus rails_{env_};
  Lister lister_{env_, domains_, links_, rails_};
  Explainer explainer_{env_, domains_, links_, resolver_, connector_};
  AdminCommands commands_{env_,   record_,   domains_,   links_,
                          rails_, acceptor_, connector_, teardown_};
  ActivityLister activity_lister_{env_, domains_, links_};
  ActivityFetcher activity_fetcher_{env_, domains_, links_};
  Pinger pinger_{env_, links_};
  PingResponder ping_responder_{env_, links_};
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_NODE_H_

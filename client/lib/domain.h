// One open of a domain: the verbs objects, and the client of the daemon. It
// passes what the daemon and the device say to its endpoints and to the application. Any
// thread may call it.
#ifndef CLIENT_LIB_DOMAIN_H_
#define CLIENT_LIB_DOMAIN_H_

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "base/node_names.h"
#include "client/lib/boundary.h"
#include "client/lib/counters.h"
#include "client/lib/endpoint/mailbox.h"
#include "client/lib/events.h"
#include "client/lib/host/shared_threads.h"
#include "client/lib/launch.h"
#include "client/lib/rpc/daemon.h"
#include "client/lib/watchlist.h"
#include "verbs_core/xrc.h"

namespace xrcm::client {

class Endpoint;

class Domain final : public xrcm_domain, private DaemonListener {
 public:
  // A queue or an endpoint has one of these. While any exists, Close gives EBUSY.
  class Hold {
   public:
    enum Kind { kQueue, kEndpoint };

    Hold(Domain& domain, Kind kind);
    Hold(const Hold&) = delete;
    ~Hold();

   private:
    Domain& domain_;
    size_t& count_;
  };

  static Result<std::unique_ptr<Domain>> Open(const std::string& name, int oflag,
                                              const xrcm_options& options);
  // After a success, all that is left is to delete it.
  Status Close();
  ~Domain();

  const std::string& name() const { return name_; }
  const std::string& node() const { return node_; }
  // The nodes that the daemon knew when the domain was opened.
  const NodeNames& node_names() const { return node_names_; }
  const verbs::Context& context() const { return context_; }
  const verbs::XrcDomain& xrcd() const { return xrcd_; }
  const verbs::Timers& qp_timeouts() const { return qp_timeouts_; }
  xrcm_port port();
  // The caller's choice, which must be of this context, or else the domain's.
  Result<verbs::Pd> ChoosePd(ibv_pd* chosen) const;
  ibv_pd* pd() const { return pd_.get(); }
  // The caller's choice, or else a new one.
  Result<verbs::Cq> ChooseCq(ibv_cq* chosen, uint32_t depth) const;
  // 0 is the domain's own timeout.
  Deadline DeadlineIn(uint32_t timeout_ms = 0) const;

  Daemon& daemon() { return daemon_; }
  VerbsThread& verbs_thread() { return threads_.verbs(); }
  Timers& timers() { return timers_; }
  EventQueue& events() { return events_; }
  Watchlist& watchlist() { return watchlist_; }

  // ESTALE once the domain is lost.
  Status Alive();
  Status ShareCounters(const std::shared_ptr<Counters>& counters);
  // One copy of a node's name, which lasts as long as the domain.
  const std::string* Intern(const std::string& node);
  // Asks whether the watched queues of a node, or of all for null, still exist.
  void RecheckQueues(const std::string* node);

  // Maps an SRQ to its queue, so that a device event can name the queue.
  void AddQueue(const ibv_srq* srq, xrcm_queue* queue);
  void RemoveQueue(const xrcm_queue* queue);
  // Gives the endpoint's number. EBUSY if its CQ has another.
  Result<uint32_t> AddEndpoint(Endpoint& endpoint);
  // The first endpoint that asks gets them; later ones get none.
  Hints TakeHints();
  // Null if the CQ serves none.
  Endpoint* EndpointOn(const ibv_cq* cq);
  // Whether it is an endpoint's own CQ, made small to fit the limit on locked memory.
  bool IsShrunkCq(const ibv_cq* cq);
  void RemoveEndpoint(uint32_t number);

 private:
  Domain(SharedThreads threads, std::string name, std::string socket, uint32_t timeout_ms);
  Status OpenDevice(const Attached& attached, const xrcm_options& options, Deadline deadline);
  // With the lock.
  Endpoint* FindEndpoint(const ibv_cq* cq) const;
  // Takes the lock. Does nothing if the endpoint is gone.
  void TellEndpoint(uint32_t number, const std::function<void(Endpoint&)>& news);
  void RecheckLater(const std::string* node);
  void ReadDeviceEvents();
  // For a caller's context, whose events the library does not see. On the loop's thread.
  void LookForRemoval(int checks_left);
  // These five need the lock.
  void StopSharingCounters();
  void ReportDeviceEvent(const verbs::AsyncEvent& event);
  void TellEndpoints(const std::function<void(Endpoint&)>& news,
                     Mailbox::Topic topic = Mailbox::Topic::kNone);
  void Lose(const std::string& reason);
  void LoseDevice();
  void ChangePort(const LocalPort& port, bool only_if_different);

  void OnResumed(const Attached& attached) override;
  void OnQueueGone(const std::string& node, uint64_t incarnation) override;
  void OnReceiveQpEvent(uint32_t qpn, ibv_event_type type) override;
  void OnConnectionEnding(const ConnectionId& id, const std::optional<Error>& reason) override;
  void OnEvictionAsked(const IdleConnection& least) override;
  void OnYieldAsked(const ConnectionId& id) override;
  void OnSparesEnded() override;
  void OnPortChanged(const LocalPort& port) override { ChangePort(port, false); }
  void OnClientLost(const Error& reason) override;

  // First, since the rest use them.
  SharedThreads threads_;

  // Fixed once Open returns.
  const std::string name_;
  const uint32_t timeout_ms_;
  std::string node_;
  NodeNames node_names_;
  verbs::Timers qp_timeouts_;
  Fd file_;
  uint64_t client_id_ = 0;
  uint32_t counter_slot_ = 0;
  verbs::Context context_;
  verbs::Pd pd_;
  verbs::XrcDomain xrcd_;

  std::mutex mutex_;
  Hints hints_;
  std::optional<xrcm_port> port_;
  std::optional<Error> lost_;
  bool known_to_daemon_ = true;
  bool on_callers_context_ = false;
  bool device_failed_ = false;
  // An event that has been read. It stays here if memory runs out before it is reported.
  std::optional<verbs::AsyncEvent> unreported_;
  size_t queue_count_ = 0;
  size_t endpoint_count_ = 0;
  std::set<std::string> nodes_;
  std::set<const std::string*> recheck_due_;
  std::map<const ibv_srq*, xrcm_queue*> queues_;
  std::map<uint32_t, Endpoint*> endpoints_;
  uint32_t last_endpoint_ = 0;
  std::weak_ptr<Counters> counters_;

  EventQueue events_;
  Watchlist watchlist_{events_};
  Timers timers_{threads_.loop()};
  Daemon daemon_;
  EventLoop::Source device_events_{threads_.loop(), [this] { ReadDeviceEvents(); }};
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_DOMAIN_H_

#include "client/lib/domain.h"

#include <sys/epoll.h>

#include <cstring>

#include "base/escape.h"
#include "base/hostlist.h"
#include "base/try.h"
#include "client/lib/endpoint/endpoint.h"
#include "client/lib/launch.h"
#include "client/lib/names.h"
#include "client/lib/rails.h"
#include "client/lib/rpc/sockets.h"
#include "proto/constants.h"

namespace xrcm::client {
namespace {

constexpr Milliseconds kRecheckPause{1000};
constexpr int kChecksForRemoval = 60;

bool SamePort(const xrcm_port& a, const xrcm_port& b) {
  return a.active == b.active && a.lid == b.lid && std::memcmp(&a.gid, &b.gid, sizeof a.gid) == 0;
}

}  // namespace

Domain::Hold::Hold(Domain& domain, Kind kind)
    : domain_(domain), count_(kind == kQueue ? domain.queue_count_ : domain.endpoint_count_) {
  const std::lock_guard lock(domain_.mutex_);
  ++count_;
}

Domain::Hold::~Hold() {
  const std::lock_guard lock(domain_.mutex_);
  --count_;
}

Domain::Domain(SharedThreads threads, std::string name, std::string socket, uint32_t timeout_ms)
    : threads_(std::move(threads)),
      name_(std::move(name)),
      timeout_ms_(timeout_ms != 0 ? timeout_ms : protocol::kDefaultTimeoutMs),
      daemon_(std::move(socket), threads_.loop(), timers_, *this) {}

Domain::~Domain() {
  // The callbacks of each use the others, so all stop before any is destroyed.
  device_events_.Close();
  timers_.Close();
  daemon_.Stop();
  StopSharingCounters();
  if (context_ && context_.owned()) {
    StopKeepingFromChildren(context_.cmd_fd());
    StopKeepingFromChildren(context_.async_fd());
  }
}

Result<std::unique_ptr<Domain>> Domain::Open(const std::string& name, int oflag,
                                             const xrcm_options& options) {
  XRCM_RETURN_IF_ERROR(CheckName("domain", name));
  // An access mode means nothing here, but comes naturally to those who know open(2).
  if ((oflag & ~(O_CREAT | O_EXCL | O_ACCMODE)) != 0 || (oflag & (O_CREAT | O_EXCL)) == O_EXCL) {
    return Error{EINVAL, "open domain: oflag must be 0, O_CREAT or O_CREAT | O_EXCL"};
  }
  if (options.reserved != 0 || options.reserved2 != 0)
    return Error{EINVAL, "open domain: options.reserved must be 0"};
  if (options.pd != nullptr && options.context != nullptr &&
      options.pd->context != options.context) {
    return Error{EINVAL, "open domain: the PD in the options belongs to another context"};
  }
  XRCM_ASSIGN_OR_RETURN(const std::string rail, ChooseRail(options));
  XRCM_ASSIGN_OR_RETURN(const Hints hints, ChooseHints(options));

  XRCM_ASSIGN_OR_RETURN(SharedThreads threads, SharedThreads::Acquire());
  std::unique_ptr<Domain> domain(
      new Domain(std::move(threads), name, SocketPath(options.socket), options.timeout_ms));
  domain->hints_ = hints;
  const Deadline deadline = domain->DeadlineIn();
  XRCM_ASSIGN_OR_RETURN(
      const Attached attached,
      domain->daemon_.Attach(name, rail, oflag, FindLaunch(), hints.expected_nodes, deadline));
  // If the Detach fails too, the daemon drops this client when the process exits.
  const auto detach = [&] {
    (void)domain->daemon_.Detach(std::max(deadline, Clock::now() + Daemon::kGrace));
  };
  Status opened;
  try {
    opened = domain->OpenDevice(attached, options, deadline);
  } catch (const std::bad_alloc&) {
    detach();
    throw;
  }
  if (opened) return domain;
  detach();
  return opened.error();
}

Status Domain::OpenDevice(const Attached& attached, const xrcm_options& options,
                          Deadline deadline) {
  node_ = attached.node;
  client_id_ = attached.client_id;
  counter_slot_ = attached.counter_slot;
  if (auto nodes = ExpandHostlist(attached.node_list)) node_names_ = NodeNames(*std::move(nodes));
  qp_timeouts_ = attached.timers;
  {
    const std::lock_guard lock(mutex_);
    if (!port_) port_ = attached.port.facts;
  }
  if (ibv_context* own = options.pd != nullptr ? options.pd->context : options.context) {
    XRCM_ASSIGN_OR_RETURN(context_, verbs::Context::Borrow(own));
    if (context_.name() != attached.port.device) {
      return Error{EINVAL, "open domain: the context is on " + context_.name() + ", but rail " +
                               Quote(attached.port.rail) + " is on " +
                               Printable(attached.port.device) + ". Name that device's rail"};
    }
    const std::lock_guard lock(mutex_);
    on_callers_context_ = true;
  } else {
    XRCM_ASSIGN_OR_RETURN(context_, verbs::Context::Open(attached.port.device));
    KeepFromChildren(context_.cmd_fd());
    KeepFromChildren(context_.async_fd());
    XRCM_RETURN_IF_ERROR(device_events_.Watch(context_.async_fd(), EPOLLIN));
  }
  if (options.pd != nullptr) {
    pd_ = verbs::Pd::Borrow(options.pd);
  } else {
    XRCM_ASSIGN_OR_RETURN(pd_, verbs::Pd::Create(context_));
  }
  XRCM_ASSIGN_OR_RETURN(file_, FetchDomainFile(daemon_.socket(), attached.client_id, deadline));
  Result<verbs::XrcDomain> xrcd = verbs::XrcDomain::Open(context_, file_.get(), 0);
  if (xrcd.code() == ENOENT) {
    return Error{ESTALE, "open domain: " + Quote(name_) + " has just ended, or " + context_.name() +
                             " was removed and has returned. Open the domain again"};
  }
  XRCM_ASSIGN_OR_RETURN(xrcd_, std::move(xrcd));
  return {};
}

Status Domain::Close() {
  bool known_to_daemon = false;
  {
    const std::lock_guard lock(mutex_);
    known_to_daemon = known_to_daemon_;
    if (queue_count_ != 0 || endpoint_count_ != 0) {
      return Error{EBUSY, "close domain " + Quote(name_) + ": destroy its " +
                              std::to_string(queue_count_) + " queues and " +
                              std::to_string(endpoint_count_) + " endpoints first"};
    }
  }
  // Only the device knows of the SRQs that the caller made by hand.
  XRCM_RETURN_IF_ERROR(xrcd_.Destroy());
  if (!Alive()) {
    // A daemon that does not answer finds out for itself that the device has gone.
    if (known_to_daemon) (void)daemon_.Detach(Clock::now() + Daemon::kGrace);
    return {};
  }
  // A close that fails leaves the domain usable.
  const auto reopen = [this] {
    if (auto again = verbs::XrcDomain::Open(context_, file_.get(), 0)) xrcd_ = *std::move(again);
  };
  try {
    Status detached = daemon_.Detach(DeadlineIn());
    if (!detached) reopen();
    return detached;
  } catch (const std::bad_alloc&) {
    reopen();
    throw;
  }
}

xrcm_port Domain::port() {
  const std::lock_guard lock(mutex_);
  return *port_;
}

Result<verbs::Pd> Domain::ChoosePd(ibv_pd* chosen) const {
  if (chosen != nullptr && chosen->context != context_.get()) {
    return Error{EINVAL, "the PD in the options is not of the domain's context"};
  }
  return verbs::Pd::Borrow(chosen != nullptr ? chosen : pd_.get());
}

Result<verbs::Cq> Domain::ChooseCq(ibv_cq* chosen, uint32_t depth) const {
  if (chosen == nullptr) {
    return verbs::Cq::Create(context_, static_cast<int>(std::min<uint32_t>(depth, INT32_MAX)));
  }
  if (chosen->context == context_.get()) return verbs::Cq::Borrow(chosen);
  return Error{EINVAL, "the CQ in the options is not of the domain's context"};
}

Deadline Domain::DeadlineIn(uint32_t timeout_ms) const {
  return Clock::now() + Milliseconds(timeout_ms != 0 ? timeout_ms : timeout_ms_);
}

Status Domain::Alive() {
  const std::lock_guard lock(mutex_);
  return lost_ ? Status(*lost_) : Status();
}

Status Domain::ShareCounters(const std::shared_ptr<Counters>& counters) {
  const std::lock_guard lock(mutex_);
  if (lost_) return *lost_;
  if (!counters_.expired()) return Error{EBUSY, "share counters: the domain has some already"};
  XRCM_RETURN_IF_ERROR(counters->Share(file_.get(), counter_slot_, client_id_));
  counters_ = counters;
  return {};
}

void Domain::StopSharingCounters() {
  if (const auto counters = std::exchange(counters_, {}).lock()) counters->StopSharing();
}

const std::string* Domain::Intern(const std::string& node) {
  const std::lock_guard lock(mutex_);
  return &*nodes_.insert(node).first;
}

void Domain::RecheckQueues(const std::string* node) {
  const auto queues = watchlist_.List(node);
  for (size_t first = 0; first < queues.size(); first += protocol::kMaxBatch) {
    std::vector<QueueId> ids;
    std::vector<QueueName> names;
    for (size_t i = first; i < queues.size() && ids.size() < protocol::kMaxBatch; ++i) {
      ids.push_back(queues[i].first);
      names.push_back({*queues[i].first.node, queues[i].second});
    }
    daemon_.Resolve(
        std::move(names), {.must_exist = true}, {DeadlineIn()}, [this, ids](const auto& answers) {
          for (size_t i = 0; i < ids.size(); ++i) {
            const bool replaced = answers[i].ok() && answers[i]->incarnation != ids[i].incarnation;
            if (replaced || answers[i].code() == ENOENT) watchlist_.ReportGone(ids[i]);
            if (answers[i].code() == ETIMEDOUT || answers[i].code() == EDQUOT) {
              RecheckLater(ids[i].node);
            }
          }
        });
  }
}

// A restarted daemon reports a remote queue's end only after it has resolved that queue again, so
// this asks until it answers.
void Domain::RecheckLater(const std::string* node) {
  const std::lock_guard lock(mutex_);
  if (recheck_due_.contains(node)) return;
  timers_.After(kRecheckPause, [this, node] {
    {
      const std::lock_guard job_lock(mutex_);
      recheck_due_.erase(node);
    }
    RecheckQueues(node);
  });
  recheck_due_.insert(node);
}

void Domain::AddQueue(const ibv_srq* srq, xrcm_queue* queue) {
  const std::lock_guard lock(mutex_);
  queues_[srq] = queue;
}

void Domain::RemoveQueue(const xrcm_queue* queue) {
  const std::lock_guard lock(mutex_);
  std::erase_if(queues_, [queue](const auto& entry) { return entry.second == queue; });
  events_.Forget(queue);
}

Result<uint32_t> Domain::AddEndpoint(Endpoint& endpoint) {
  const std::lock_guard lock(mutex_);
  if (lost_) return *lost_;
  if (FindEndpoint(endpoint.options().cq) != nullptr) {
    return Error{EBUSY, "create endpoint: the CQ already serves another endpoint"};
  }
  endpoints_[++last_endpoint_] = &endpoint;
  return last_endpoint_;
}

Hints Domain::TakeHints() {
  const std::lock_guard lock(mutex_);
  return std::exchange(hints_, {});
}

Endpoint* Domain::EndpointOn(const ibv_cq* cq) {
  const std::lock_guard lock(mutex_);
  return FindEndpoint(cq);
}

bool Domain::IsShrunkCq(const ibv_cq* cq) {
  const std::lock_guard lock(mutex_);
  const Endpoint* owner = FindEndpoint(cq);
  return owner != nullptr && owner->cq_shrunk();
}

Endpoint* Domain::FindEndpoint(const ibv_cq* cq) const {
  for (const auto& [number, endpoint] : endpoints_) {
    if (endpoint->options().cq == cq) return endpoint;
  }
  return nullptr;
}

void Domain::RemoveEndpoint(uint32_t number) {
  const std::lock_guard lock(mutex_);
  endpoints_.erase(number);
}

void Domain::ReadDeviceEvents() {
  // Held across the read, or a new queue could get the address of the SRQ that an event names.
  const std::lock_guard lock(mutex_);
  while (!device_failed_) {
    if (!unreported_) {
      const auto next = context_.NextEvent();
      if (next.ok() && !next->has_value()) return;
      unreported_ = next.ok() ? **next : verbs::AsyncEvent{.type = IBV_EVENT_DEVICE_FATAL};
    }
    ReportDeviceEvent(*unreported_);
    device_failed_ = unreported_->type == IBV_EVENT_DEVICE_FATAL;
    unreported_.reset();
  }
  device_events_.Unwatch();
  LoseDevice();
}

// It ignores the events of ports and QPs. The daemon reports a port's changes, and a send QP's
// errors arrive as completions.
void Domain::ReportDeviceEvent(const verbs::AsyncEvent& event) {
  const auto found = queues_.find(event.srq);
  xrcm_queue* queue = found == queues_.end() ? nullptr : found->second;
  if (event.type == IBV_EVENT_SRQ_LIMIT_REACHED && queue != nullptr) {
    events_.Push({.type = XRCM_EVENT_QUEUE_LOW, .queue = queue}, "a queue is low on receives");
  } else if (event.type == IBV_EVENT_SRQ_ERR || event.type == IBV_EVENT_CQ_ERR ||
             event.type == IBV_EVENT_DEVICE_FATAL) {
    events_.Push({.type = XRCM_EVENT_DEVICE_ERROR, .queue = queue, .verbs_event = event.type},
                 context_.name() + ": " + verbs::ToString(event.type));
  }
}

void Domain::ChangePort(const LocalPort& port, bool only_if_different) {
  const std::lock_guard lock(mutex_);
  if (only_if_different && (!port_ || SamePort(*port_, port.facts))) return;
  if (port.facts.active) {
    TellEndpoints([](Endpoint& self) { self.repairer().OnPortUp(); }, Mailbox::Topic::kPortUp);
  }
  events_.Push({.type = XRCM_EVENT_PORT_CHANGED, .error = port.facts.active ? 0 : ENETDOWN},
               "port " + Printable(port.device) + "/" + std::to_string(port.facts.port_num) +
                   (port.facts.active ? " is up" : " is down"));
  // Last, so that the change is noticed again if memory runs out on the way.
  port_ = port.facts;
}

void Domain::OnResumed(const Attached& attached) {
  ChangePort(attached.port, true);
  OnSparesEnded();
  if (attached.events_missed) {
    events_.Push({.type = XRCM_EVENT_OVERFLOW}, "the daemon dropped events of receive QPs");
  }
  std::map<uint32_t, std::map<std::string, uint64_t>> known;
  for (const ConnectionId& id : attached.connections) known[id.endpoint][id.node] = id.generation;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [number, endpoint] : endpoints_) {
      endpoint->mailbox().Post(
          [self = endpoint, generations = std::move(known[number]), asked_at = attached.asked_at] {
            self->repairer().OnResumed(generations, asked_at);
          },
          Mailbox::Topic::kResumed);
    }
  }
  RecheckQueues(nullptr);
}

void Domain::OnQueueGone(const std::string& node, uint64_t incarnation) {
  watchlist_.ReportGone({Intern(node), incarnation});
}

void Domain::OnReceiveQpEvent(uint32_t qpn, ibv_event_type type) {
  events_.Push({.type = XRCM_EVENT_RECEIVE_QP, .qpn = qpn, .verbs_event = type},
               "receive QP " + std::to_string(qpn) + ": " + verbs::ToString(type));
}

void Domain::OnConnectionEnding(const ConnectionId& id, const std::optional<Error>& reason) {
  TellEndpoint(id.endpoint,
               [id, reason](Endpoint& self) { self.repairer().OnConnectionEnding(id, reason); });
}

void Domain::OnEvictionAsked(const IdleConnection& least) {
  TellEndpoint(least.id.endpoint, [least, asked = Clock::now()](Endpoint& self) {
    self.evictions().OnEvictionAsked(least, asked);
  });
}

void Domain::OnYieldAsked(const ConnectionId& id) {
  TellEndpoint(id.endpoint, [id](Endpoint& self) { self.evictions().OnYieldAsked(id); });
}

// Not through the mailboxes, because an endpoint that has nothing to send may never be polled.
void Domain::OnSparesEnded() {
  const std::lock_guard lock(mutex_);
  hints_.expected_nodes = 0;
  for (const auto& [number, endpoint] : endpoints_) endpoint->spares().StartDestroying();
}

void Domain::TellEndpoint(uint32_t number, const std::function<void(Endpoint&)>& news) {
  const std::lock_guard lock(mutex_);
  if (const auto found = endpoints_.find(number); found != endpoints_.end()) {
    found->second->mailbox().Post([self = found->second, news] { news(*self); });
  }
}

void Domain::OnClientLost(const Error& reason) {
  const std::lock_guard lock(mutex_);
  if (!known_to_daemon_) return;
  Lose(reason.message);
  if (on_callers_context_) timers_.After({}, [this] { LookForRemoval(kChecksForRemoval); });
  known_to_daemon_ = false;
}

// When a device is removed, the daemon's context may fail before ours does. So ours is checked once
// a second, for a minute.
void Domain::LookForRemoval(int checks_left) {
  if (context_.Removed()) {
    const std::lock_guard lock(mutex_);
    LoseDevice();
  } else if (checks_left > 1) {
    timers_.After(kRecheckPause, [this, checks_left] { LookForRemoval(checks_left - 1); });
  }
}

void Domain::TellEndpoints(const std::function<void(Endpoint&)>& news, Mailbox::Topic topic) {
  for (const auto& [number, endpoint] : endpoints_) {
    endpoint->mailbox().Post([self = endpoint, news] { news(*self); }, topic);
  }
}

void Domain::Lose(const std::string& reason) {
  if (lost_) return;
  StopSharingCounters();
  Error error{ESTALE, "domain " + Quote(name_) + " is lost: " + reason};
  TellEndpoints([error](Endpoint& self) { self.OnDomainLost(error); });
  events_.Push({.type = XRCM_EVENT_DOMAIN_LOST, .error = ESTALE}, error.message);
  // Last, so that all this is done again if memory runs out on the way.
  lost_ = std::move(error);
}

// This does not wait for the daemon's word, since the daemon may be down.
void Domain::LoseDevice() {
  Lose(context_.name() +
       " has failed or was removed. Close the domain, and open it again once the device is back");
  TellEndpoints([](Endpoint& self) { self.OnDeviceLost(); });
}

}  // namespace xrcm::client

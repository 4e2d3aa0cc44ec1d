// A client's sending side. It joins the parts in this folder, and is their only way in.
//
// One thread at a time uses it, and all of its state is that thread's. Answers from the daemon and
// the results of slow verbs come back as tasks in its Mailbox, which run inside the caller's next
// call.
#ifndef CLIENT_LIB_ENDPOINT_ENDPOINT_H_
#define CLIENT_LIB_ENDPOINT_ENDPOINT_H_

#include <map>
#include <memory>
#include <span>
#include <string>

#include "client/lib/endpoint/cq_reader.h"
#include "client/lib/endpoint/evictions.h"
#include "client/lib/endpoint/resolver.h"

namespace xrcm::client {

class Endpoint final : public xrcm_endpoint {
 public:
  static Result<std::unique_ptr<Endpoint>> Create(Domain& domain, xrcm_endpoint_options options);
  ~Endpoint();

  // Any thread may call these three.
  const xrcm_endpoint_options& options() const { return resources_.options; }
  bool cq_shrunk() const { return resources_.cq_size.shrunk(); }
  Mailbox& mailbox() const { return *context_.scheduler.mailbox(); }

  // These implement the C functions of the same names. Once an allocation has failed in one, every
  // later call throws EndpointOutOfMemory.
  Status Resolve(std::span<const xrcm_address> addresses, int flags, uint32_t timeout_ms,
                 xrcm_destination** out);
  Status Connect(std::span<xrcm_destination* const> destinations, int flags, uint32_t timeout_ms);
  void Disconnect(const std::string& node);
  Status CutConnection(Connection& connection);
  void Release(Destination& destination);
  bool Flush();
  int PostSlowly(Destination& destination, ibv_send_wr* wr, ibv_send_wr** bad_wr);
  int Poll(xrcm_completion* out, int max);

  // For the destruction of an SRQ that shares the CQ: the first before it, the second after. The
  // next polls then give the completions of everything else.
  void FinishSlowVerbs() { context_.scheduler.DrainVerbs(); }
  void SweepCq(verbs::Srqn destroyed) noexcept;

  // News, which the domain posts to the mailbox.
  Repairer& repairer() { return repairer_; }
  Evictions& evictions() { return evictions_; }
  SpareSendQps& spares() { return connector_.spares(); }
  void OnQueueGone(QueueId queue, QueueKey key);
  void OnDomainLost(const Error& error);
  // It follows OnDomainLost.
  void OnDeviceLost();

 private:
  Endpoint(Domain& domain, EndpointResources resources);

  // Every change of state runs inside this, which then sets the mailbox's flag to match.
  template <typename Change>
  auto Update(const Change& change);
  void FollowHints(const Hints& hints);
  void RunTasks();
  void StartQueued();
  void RequestPath(Destination& destination, Deadline deadline, bool connect);
  void DrainEvictedConnections();
  Status Await(std::span<xrcm_destination* const> destinations, Deadline deadline, bool connect);
  int RefusePost(Destination& destination);
  [[gnu::noinline]] int PollSlowly(xrcm_completion* out, int max);
  [[gnu::noinline]] int FinishPoll(xrcm_completion* out, int max, int taken);

  // First, so that the domain cannot be closed until all the rest has been destroyed.
  const Domain::Hold hold_;
  EndpointContext context_;
  const EndpointResources resources_;
  ConnectionTable connections_;
  CqBudget budget_;
  Connector connector_;
  Verdicts verdicts_;
  Repairer repairer_;
  Evictions evictions_;
  CqReader cq_reader_;
  DestinationTable destinations_;
  Resolver resolver_;

  // The CQ is no longer polled: a late completion would name a request that has had its verdict.
  bool device_lost_ = false;
  bool drain_due_ = false;  // A timer will wake a blocking call for DrainEvictedConnections.
  // When the caller last gave the endpoint's own work a turn.
  Clock::time_point attended_at_;
};

[[gnu::always_inline]] inline int Endpoint::Poll(xrcm_completion* out, int max) {
  if (mailbox().raised().set()) [[unlikely]]
    return PollSlowly(out, max);
  const auto [taken, more] = CqReader::ReadBatch(options().cq, connections_, repairer_, out, max);
  if (more || (taken >= 0 && repairer_.has_closing_connections())) [[unlikely]]
    return FinishPoll(out, more ? max : taken, taken);
  return taken;
}

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_ENDPOINT_H_

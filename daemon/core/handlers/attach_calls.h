// The Attach and Detach calls. An Attach makes a client, and opens its domain if that is new; or it
// gives an existing client a new event stream. Node owns it. Loop thread only.
#ifndef DAEMON_CORE_HANDLERS_ATTACH_CALLS_H_
#define DAEMON_CORE_HANDLERS_ATTACH_CALLS_H_

#include <map>
#include <string>
#include <vector>

#include "daemon/core/handlers/teardown.h"
#include "daemon/core/tables/node_record.h"

namespace xrcm::daemon {

class AttachCalls {
 public:
  AttachCalls(Environment& env, const NodeRecord& record, DomainTable& domains,
              QueuePublisher& publisher, SpareQps& spares, Teardown& teardown)
      : env_(env),
        record_(record),
        domains_(domains),
        publisher_(publisher),
        spares_(spares),
        teardown_(teardown) {}

  void AttachNewClient(const Call& call, const v1::AttachRequest& request);
  // For a request that names a client.
  void Handle(const ClientCall& call, const v1::AttachRequest& request);
  void Handle(const ClientCall& call, const v1::DetachRequest& request);
  // Ends the Attach call. The client lives on, and can attach again to get a new stream.
  void OnStreamBroke(CallId call, bool missed_events);

  bool idle() const { return waiting_.empty(); }

 private:
  struct NewClient {
    Call call;
    uint64_t request_id = 0;
    JobLabel label;
    std::string job_name;
    bool batch_gone_queues = false;
    uint32_t expected_connections = 0;
  };

  Result<Domain*> FindOrCreateDomain(const NewClient& client, const v1::AttachRequest& request);
  bool RepeatsEarlierRequest(const Domain& domain, const NewClient& client) const;
  Result<Domain*> CreateDomain(const DomainKey& key);
  void OnDomainOpened(DomainId id, const Result<v1::Port>& port);
  void AddClient(Domain& domain, const NewClient& client);
  void StartStream(Domain& domain, ClientId client, CallId call, bool batch_gone_queues);

  Environment& env_;
  const NodeRecord& record_;
  DomainTable& domains_;
  QueuePublisher& publisher_;
  SpareQps& spares_;
  Teardown& teardown_;
  // An entry for each domain that the device is still opening.
  std::map<DomainId, std::vector<NewClient>> waiting_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_ATTACH_CALLS_H_

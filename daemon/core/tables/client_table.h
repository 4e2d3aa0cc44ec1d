// One domain's clients, with their rows and their event streams. A client is one open of the domain
// by one process; its event stream is the reply stream of its Attach call. The Domain owns the
// table. Loop thread only.
#ifndef DAEMON_CORE_TABLES_CLIENT_TABLE_H_
#define DAEMON_CORE_TABLES_CLIENT_TABLE_H_

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "daemon/core/environment.h"
#include "daemon/core/job_label.h"

namespace xrcm::daemon {

struct Client {
  bool has_stream() const { return stream != CallId{}; }

  Process process;
  Time created{};
  uint64_t attach_request_id = 0;
  JobLabel label;
  std::string job_name;
  uint32_t counter_slot = 0;  // In the domain's file, from 1; 0 if it has none.
  // The request ids and results of its latest calls that must not take effect twice, oldest first.
  std::deque<std::pair<uint64_t, uint64_t>> answers;

  CallId stream{};
  bool batches_gone_queues = false;             // On that stream.
  std::vector<v1::ReceiveQpEvent> kept_events;  // These came while it had no stream.
  bool events_missed = false;
};

// Finds clients across all domains. Only the ClientTables change it.
class ClientIndex {
 public:
  // These return null if there is none.
  const DomainId* FindDomainOf(ClientId client) const { return Find(domain_by_client_, client); }
  const ClientId* FindByStream(CallId stream) const { return Find(client_by_stream_, stream); }
  bool empty() const { return domain_by_client_.empty() && client_by_stream_.empty(); }

 private:
  friend class ClientTable;

  std::map<ClientId, DomainId> domain_by_client_;
  std::map<CallId, ClientId> client_by_stream_;
};

class ClientTable {
 public:
  ClientTable(Environment& env, DomainId domain, ClientIndex& index)
      : env_(env), domain_(domain), index_(index) {}

  const std::map<ClientId, Client>& all() const { return clients_; }
  const Client& at(ClientId id) const { return clients_.at(id); }
  size_t size() const { return clients_.size(); }
  // How many clients the domain has had since this daemon started.
  uint64_t total() const { return total_; }
  std::optional<ClientId> FindByAttachRequest(const Process& process, uint64_t request_id) const;
  std::vector<ClientId> FindByJob(uint32_t job) const;

  // The client's process is watched from Add to Remove. Remove also ends its stream.
  ClientId Add(const Process& process, uint64_t attach_request_id, JobLabel label,
               std::string job_name);
  void Remove(ClientId id, const Status& stream_outcome);

  // A client repeats a call whose reply it missed, under the same request id. These two let the
  // repeat get the first call's result. A request id of 0 is never remembered.
  void RememberAnswer(ClientId id, uint64_t request_id, uint64_t value);
  std::optional<uint64_t> FindAnswer(ClientId id, uint64_t request_id) const;

  // Replaces the client's stream with `call`, and sends `greeting` and then the kept events.
  void StartStream(ClientId id, CallId call, v1::Attached greeting, bool batch_gone_queues);
  // Does nothing if the client has no stream.
  void EndStream(ClientId id, const Status& outcome);
  // The client's next stream will say that events were lost.
  void NoteMissedEvents(ClientId id) { clients_.at(id).events_missed = true; }
  // Drops the event if the client has no stream.
  void Notify(ClientId id, v1::Event event) { Notify(std::span(&id, 1), std::move(event)); }
  void Notify(std::span<const ClientId> ids, v1::Event event);
  // If the client has no stream, the event is kept for its next one.
  void NotifyOfQpEvent(ClientId id, uint32_t qpn, uint32_t event_type);

  // Returns false for a row that is damaged or contradicts earlier ones.
  bool Restore(const Row& row, const std::string& domain_name);
  void WatchRestoredProcesses();

 private:
  uint32_t TakeCounterSlot();
  void Save(ClientId id);

  Environment& env_;
  const DomainId domain_;
  ClientIndex& index_;
  std::map<ClientId, Client> clients_;
  std::set<uint32_t> counter_slots_;  // Those that are taken.
  uint64_t total_ = 0;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_CLIENT_TABLE_H_

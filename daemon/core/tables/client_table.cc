#include "daemon/core/tables/client_table.h"

#include "daemon/core/records.pb.h"
#include "proto/counter_file.h"

namespace xrcm::daemon {
namespace {

constexpr size_t kAnswersKept = 64;

}  // namespace

std::optional<ClientId> ClientTable::FindByAttachRequest(const Process& process,
                                                         uint64_t request_id) const {
  if (request_id == 0) return std::nullopt;
  for (const auto& [id, client] : clients_) {
    if (client.attach_request_id == request_id && client.process == process) return id;
  }
  return std::nullopt;
}

std::vector<ClientId> ClientTable::FindByJob(uint32_t job) const {
  std::vector<ClientId> found;
  for (const auto& [id, client] : clients_) {
    if (client.label.job == job) found.push_back(id);
  }
  return found;
}

// The lowest that is free, so that the pages which earlier clients touched are used again.
uint32_t ClientTable::TakeCounterSlot() {
  uint32_t slot = 1;
  for (auto taken = counter_slots_.begin(); taken != counter_slots_.end() && *taken == slot;
       ++taken) {
    ++slot;
  }
  if (slot > protocol::kCounterSlots) return 0;
  counter_slots_.insert(slot);
  return slot;
}

ClientId ClientTable::Add(const Process& process, uint64_t attach_request_id, JobLabel label,
                          std::string job_name) {
  const ClientId id{env_.NewId()};
  clients_[id] = {.process = process,
                  .created = env_.now(),
                  .attach_request_id = attach_request_id,
                  .label = label,
                  .job_name = std::move(job_name),
                  .counter_slot = TakeCounterSlot()};
  index_.domain_by_client_[id] = domain_;
  ++total_;
  Save(id);
  env_.Emit(effect::WatchProcess{id, process});
  return id;
}

void ClientTable::Remove(ClientId id, const Status& stream_outcome) {
  EndStream(id, stream_outcome);
  counter_slots_.erase(at(id).counter_slot);
  clients_.erase(id);
  index_.domain_by_client_.erase(id);
  env_.EraseRow({domain_, RowKind::kClient, Raw(id)});
  env_.Emit(effect::UnwatchProcess{id});
}

void ClientTable::RememberAnswer(ClientId id, uint64_t request_id, uint64_t value) {
  if (request_id == 0) return;
  auto& answers = clients_.at(id).answers;
  answers.emplace_back(request_id, value);
  if (answers.size() > kAnswersKept) answers.pop_front();
  Save(id);
}

std::optional<uint64_t> ClientTable::FindAnswer(ClientId id, uint64_t request_id) const {
  for (const auto& [answered, value] : at(id).answers) {
    if (answered == request_id) return value;
  }
  return std::nullopt;
}

void ClientTable::StartStream(ClientId id, CallId call, v1::Attached greeting,
                              bool batch_gone_queues) {
  EndStream(id, Error{ECANCELED, "a newer stream of this client has replaced this one"});
  Client& client = clients_.at(id);
  client.stream = call;
  client.batches_gone_queues = batch_gone_queues;
  index_.client_by_stream_[call] = id;
  if (client.counter_slot != 0) greeting.set_counter_slot(client.counter_slot);
  greeting.set_events_missed(std::exchange(client.events_missed, false));
  env_.Emit(effect::Attached{call, std::move(greeting)});
  for (const v1::ReceiveQpEvent& kept : std::exchange(client.kept_events, {})) {
    NotifyOfQpEvent(id, kept.qpn(), kept.event_type());
  }
}

void ClientTable::EndStream(ClientId id, const Status& outcome) {
  const CallId stream = std::exchange(clients_.at(id).stream, {});
  if (!index_.client_by_stream_.erase(stream)) return;
  if (!outcome.ok()) return env_.Fail(stream, outcome.error());
  env_.Reply(stream, v1::AttachReply());
}

void ClientTable::Notify(std::span<const ClientId> ids, v1::Event event) {
  std::vector<CallId> streams;
  for (const ClientId id : ids) {
    if (at(id).has_stream()) streams.push_back(at(id).stream);
  }
  if (!streams.empty()) env_.Emit(effect::Notify{std::move(streams), std::move(event)});
}

void ClientTable::NotifyOfQpEvent(ClientId id, uint32_t qpn, uint32_t event_type) {
  v1::Event event;
  event.mutable_receive_qp()->set_qpn(qpn);
  event.mutable_receive_qp()->set_event_type(event_type);
  Client& client = clients_.at(id);
  if (client.has_stream()) {
    Notify(id, std::move(event));
  } else if (client.kept_events.size() < env_.limits().events_per_client) {
    client.kept_events.push_back(event.receive_qp());
  } else {
    client.events_missed = true;
  }
}

void ClientTable::Save(ClientId id) {
  const Client& client = at(id);
  records::Client record;
  record.set_pid(client.process.pid);
  record.set_start_time(client.process.start_time);
  record.set_created(client.created.count());
  record.set_attach_request_id(client.attach_request_id);
  *record.mutable_labels() = ToProto(client.label);
  record.mutable_labels()->set_job_name(client.job_name);
  record.set_counter_slot(client.counter_slot);
  for (const auto& [request_id, value] : client.answers) {
    records::Answer& answer = *record.add_answers();
    answer.set_request_id(request_id);
    answer.set_value(value);
  }
  env_.PutRow({domain_, RowKind::kClient, Raw(id)}, record);
}

bool ClientTable::Restore(const Row& row, const std::string& domain_name) {
  records::Client record;
  if (!record.ParseFromString(row.body)) return false;
  const ClientId id{row.key.id};
  Client& client = clients_[id] = {.process = {record.pid(), record.start_time()},
                                   .created = Time(record.created()),
                                   .attach_request_id = record.attach_request_id(),
                                   .label = ReadLabel(record.labels(), domain_name),
                                   .job_name = ShortenJobName(record.labels().job_name()),
                                   .counter_slot = record.counter_slot()};
  if (client.counter_slot != 0) counter_slots_.insert(client.counter_slot);
  for (const records::Answer& answer : record.answers()) {
    client.answers.emplace_back(answer.request_id(), answer.value());
  }
  ++total_;
  return index_.domain_by_client_.emplace(id, domain_).second;
}

void ClientTable::WatchRestoredProcesses() {
  for (const auto& [id, client] : clients_) env_.Emit(effect::WatchProcess{id, client.process});
}

}  // namespace xrcm::daemon

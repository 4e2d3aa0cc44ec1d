#include "daemon/simulation/host.h"

#include <iostream>

#include "daemon/simulation/network.h"

namespace xrcm::daemon::simulation {

void Host::Start() {
  node_ = std::make_unique<Node>(settings_, [this] { return agenda_.Random(); }, agenda_.now);
  std::vector<Row> rows;
  rows.reserve(rows_.size());
  for (const auto& [key, body] : rows_) rows.push_back({key, body});
  Require(node_->recovery().LoadRows(rows).ok(), "7: the daemon cannot read what it stored");
  Trace("start");
  down = false;
  ++starts_;
  ReportEvent([&](Node& core) {
    core.recovery().Resume(device.AdoptAll(core.recovery().StoredDomains()));
  });
}

void Host::Kill() {
  if (down) return;
  if (agenda_.Percent(50)) {
    Batch batch = node_->TakeBatch();
    CommitRows(batch.rows);
    const size_t carried_out = agenda_.Below(batch.effects.size() + 1);
    for (size_t i = 0; i < carried_out; ++i) ApplyEffect(batch.effects[i]);
  }
  Trace("killed");
  network_.HostDied(*this);
  for (auto& [id, call] : std::exchange(calls_, {})) BreakCall(call);
  watched_.clear();
  node_.reset();
  down = true;
}

void Host::EmptyDescriptorStore() {
  device.domains.clear();
  device.qps.clear();
}

void Host::ReloadDriver() {
  for (const DomainId id : std::exchange(device.domains, {})) ReportDeviceLost(id);
  device.removed.merge(std::exchange(device.opened, {}));
  device.qps.clear();
  device.srqs.clear();
}

void Host::ReportDeviceLost(DomainId id) {
  if (down) return;
  RunLater([this, id] {
    // The real daemon reads a domain's events only once its open has finished.
    const Domain* domain = Find(node_->domains().all(), id);
    if (domain && !domain->open()) return ReportDeviceLost(id);
    ReportEvent([&](Node& core) { core.OnDeviceLost(id, "reloaded"); });
  });
}

void Host::ReportEvent(const std::function<void(Node&)>& event) {
  if (down) return;
  node_->SetTime(agenda_.now);
  event(*node_);
  if (agenda_.Percent(80)) return DrainBatch();
  RunLater([this] { DrainBatch(); });
}

void Host::FireTimers() {
  if (!down && node_->NextTimer().value_or(Time::max()) <= agenda_.now) ReportEvent([](Node&) {});
}

void Host::DrainBatch() {
  Batch batch = node_->TakeBatch();
  CommitRows(batch.rows);
  for (Effect& effect : batch.effects) ApplyEffect(effect);
}

void Host::CommitRows(const std::vector<RowChange>& changes) {
  for (const RowChange& change : changes) {
    if (change.body) {
      rows_[change.key] = *change.body;
    } else if (change.key.kind == RowKind::kDomain) {
      std::erase_if(rows_, [&](auto& row) { return row.first.domain == change.key.domain; });
    } else {
      rows_.erase(change.key);
    }
  }
}

void Host::ApplyEffect(Effect& effect) {
  std::visit(
      Overloaded{
          [&](effect::Reply& reply) { DeliverReply(reply); },
          [&](effect::Attached& first) {
            OpenCall& call = calls_.at(first.call);
            call.streaming = true;
            Trace("stream", Raw(first.call), &first.attached);
            agenda_.Post(call.lane, [to = call.listener, first] { to->attached(first.attached); });
          },
          [&](effect::Notify& next) {
            for (const CallId id : next.calls) {
              const OpenCall& call = calls_.at(id);
              Trace("stream", Raw(id), &next.event);
              agenda_.Post(call.lane,
                           [to = call.listener, event = next.event] { to->notified(event); });
            }
          },
          [&](effect::Dial& dial) { network_.Dial(*this, dial); },
          [&](effect::SendRequest& send) { network_.Send(*this, std::move(send)); },
          [&](effect::SendReply& send) { network_.Send(*this, std::move(send)); },
          [&](effect::CloseStream& close) { network_.Close(*this, close.stream); },
          [&](effect::WatchProcess& watch) {
            watched_[watch.client] = watch.process.pid;
            if (dead_pids_.contains(watch.process.pid)) ReportExit(watch.client);
          },
          [&](effect::UnwatchProcess& unwatch) { watched_.erase(unwatch.client); },
          [&](effect::RunJob& run) {
            std::visit([&](auto& job) { RunJob(run.domain, std::move(job)); }, run.job);
          },
          [&](effect::ReadActivity& read) {
            RunLater([this, read] { ReportEvent([&](Node&) { read.done(read.reply); }); });
          },
          [&](effect::Log& line) { Trace(line.text.c_str()); },
          [&](effect::Count& count) { evictions += count.what == effect::Count::kEviction; },
      },
      effect);
}

void Host::DeliverReply(effect::Reply& reply) {
  const auto call = calls_.extract(reply.call);
  Require(!call.empty(), "a call was answered twice");
  std::shared_ptr<google::protobuf::MessageLite> message;
  if (reply.outcome.ok()) message = *std::move(reply.outcome);
  Trace(message ? "reply" : "failed", Raw(reply.call), message.get());
  agenda_.Post(call.mapped().lane, [to = call.mapped().listener, error = reply.outcome.code(),
                                    message] { to->ended(error, message.get()); });
}

void Host::BreakCall(OpenCall& call) {
  agenda_.LoseTail(*call.lane);
  agenda_.Post(call.lane, [to = call.listener] { to->ended(EPIPE, nullptr); });
  const Listener nobody{[](int, auto*) {}, [](const auto&) {}, [](const auto&) {}};
  call = {std::make_shared<Listener>(nobody), agenda_.NewLane()};
}

void Host::BreakAnAttachStream() {
  if (calls_.empty()) return;
  auto& [id, call] = agenda_.OneOf(calls_);
  if (!call.streaming) return;
  BreakCall(call);
  RunLater([this, stream = id] {
    ReportEvent([&](Node& core) { core.OnAttachStreamBroke(stream, true); });
  });
}

// The device does the work at one random moment, and the daemon gets the result at a later one.
template <typename Work>
void Host::RunJob(DomainId domain, Job<Work> job) {
  RunLater([this, domain, job = std::move(job)] {
    RunLater([this, done = job.done, result = device.RunJob(domain, job.work)]() mutable {
      // The real daemon would hear of a change to the port since the open as an event.
      if constexpr (std::is_same_v<Work, job::OpenDomain>) result = device.port();
      ReportEvent([&](Node&) { done(result); });
    });
  });
}

void Host::RunLater(std::function<void()> task) {
  agenda_.Post([this, began = life(), task = std::move(task)] {
    if (life() == began) task();
  });
}

void Host::ProcessDied(uint32_t pid) {
  Trace("death of process", pid);
  dead_pids_.insert(pid);
  for (const auto& [client, watched] : watched_) {
    if (watched == pid) ReportExit(client);
  }
}

void Host::Trace(const char* what, uint64_t id,
                 const google::protobuf::MessageLite* message) const {
  if (!agenda_.trace) return;
  std::cout << agenda_.now.count() / 1000 << ' ' << name() << ' ' << what;
  if (id != 0) std::cout << ' ' << id;
  if (const auto* full = static_cast<const google::protobuf::Message*>(message)) {
    std::cout << ' ' << full->GetDescriptor()->name() << ' ' << full->ShortDebugString();
  }
  std::cout << std::endl;
}

void Host::ReportExit(ClientId client) {
  RunLater([this, client] { ReportEvent([&](Node& core) { core.OnProcessExited(client); }); });
}

}  // namespace xrcm::daemon::simulation

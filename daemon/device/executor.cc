#include "daemon/device/executor.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/try.h"
#include "daemon/core/events.h"
#include "daemon/core/words.h"
#include "daemon/device/wire.h"
#include "daemon/system/log.h"
#include "verbs_core/port.h"

namespace xrcm::daemon {
namespace {

// libibverbs keeps about 1 KB for each handle that a rotation replaces.
constexpr size_t kMostLeakedHandles = 500'000;
// So that a flood of events neither takes a turn of the loop each, nor keeps it from other work.
constexpr int kDeviceEventsPerTurn = 256;

JobResult WithoutValue(const Status& status) {
  return status.ok() ? JobResult(JobValue()) : status.error();
}

Error DomainEnded() { return {ECANCELED, "the domain has ended"}; }

JobResult Create(DeviceDomain& device, QpId qp, const std::vector<verbs::QpChange>& changes) {
  const Result<verbs::Qpn> qpn = device.CreateQp(qp, changes);
  if (qpn.ok()) return JobValue(Value(*qpn));
  if (qpn.code() != ENOMEM) return qpn.error();
  return Error{ENOMEM, StrCat(qpn.error().message, "; it states a limit of ", device.port().max_qp,
                              ", but may run out sooner")};
}

JobResult Modify(DeviceDomain& domain, QpId qp, const verbs::QpChange& change, bool repeated) {
  const Status modified = domain.ModifyQp(qp, change);
  if (!modified.ok() && repeated) {
    const Result<ibv_qp_attr> now = domain.QueryQp(qp);
    if (now.ok() && change.MovesTo(now->qp_state)) return JobValue();
  }
  return WithoutValue(modified);
}

}  // namespace

std::map<DomainId, Result<Adoption>> Executor::AdoptAll(Inherited& inherited) {
  std::map<DomainId, std::vector<Parked>> parked = TakeParked(inherited);
  size_t unrecorded = 0;
  for (auto& [id, descriptors] : parked) {
    if (node_.domains.contains(id)) continue;
    ++unrecorded;
    if (Status unparked = Unpark(descriptors); !unparked.ok()) Fatal(unparked.error());
    // Closing them destroys their QPs, which the running jobs must not wait for.
    rails_[""].port.Submit(
        0,
        [last = std::make_shared<std::vector<Parked>>(std::move(descriptors))] { last->clear(); });
  }
  if (unrecorded > 0) {
    Log(Severity::kWarning, nullptr,
        StrCat("discarded ", unrecorded,
               " parked domains, with any receive QPs in them, since the database lacks them"));
  }

  std::map<DomainId, Result<Adoption>> adoptions;
  Patience patience;
  for (const auto& [id, domain] : node_.domains) {
    // The domain stays on its port, whatever the configuration says by now.
    const Result<verbs::RailSpec> configured = SpecOf(domain.key.rail);
    verbs::RailSpec rail = configured.ok() ? *configured : verbs::RailSpec{.name = domain.key.rail};
    rail.device = domain.port.device();
    rail.port = domain.port.port_num();
    std::map<QpId, verbs::Qpn> qps;
    for (const auto& [qp_id, qp] : domain.qps)
      qps.emplace_hint(qps.end(), qp_id, verbs::Qpn{qp.qpn});

    Adoption adoption;
    auto device =
        DeviceDomain::Adopt(id, rail, std::move(parked[id]), qps, adoption.missing, patience);
    if (!device.ok()) {
      adoptions.emplace(id, device.error());
      continue;
    }
    adoption.port = ToWire(rail.name, (*device)->port());
    adoptions.emplace(id, std::move(adoption));
    ++domains_in_store_;
    Add(id, domain.key.uid, *device);
  }
  return adoptions;
}

void Executor::Run(effect::RunJob job) {
  std::visit([&](const auto& work) { Start(job, work); }, job.work);
}

int Executor::FileOf(DomainId id) const {
  const OpenDomain* domain = Find(domains_, id);
  return domain ? domain->device->file() : -1;
}

void Executor::Start(const effect::RunJob& job, const job::OpenDomain& work) {
  const Result<verbs::RailSpec> rail = SpecOf(job.rail);
  if (!rail.ok()) return Finish(job.id, rail.error());
  // systemd would drop a descriptor past its limit without a word.
  const size_t capacity = StoreCapacity();
  if (capacity != 0 && (domains_in_store_ + 1) * kSlotsPerDomain + kSpareSlots > capacity) {
    return Finish(
        job.id,
        Error{EDQUOT, StrCat(node_.settings.node, " has reached the limit of ", domains_in_store_,
                             " domains that its descriptor store can hold "
                             "(FileDescriptorStoreMax and FDSTORE in the unit)")});
  }
  ++domains_in_store_;
  const auto open = [this, job = job.id, id = job.domain, uid = work.uid, rail] {
    loop_.Post([this, job, id, uid, device = DeviceDomain::Create(id, *rail)] {
      if (!device.ok()) {
        --domains_in_store_;
        return node_.JobFinished(job, device.error());
      }
      Add(id, uid, *device);
      node_.JobFinished(job, JobValue(ToWire((*device)->rail().name, (*device)->port())));
    });
  };
  rails_[job.rail].verbs.Submit(Raw(job.domain), open, work.uid);
}

void Executor::Start(const effect::RunJob& job, const job::CloseDomain& work) {
  OpenDomain* domain = Find(domains_, job.domain);
  if (!domain) return Finish(job.id, JobValue());
  domain->events.reset();
  node_.Cancel(domain->next_look);
  domain->device->Cancel();
  const auto submit = [rail = domain->rail, id = job.domain,
                       uid = domain->uid](std::function<void()> step) {
    rail->verbs.Submit(Raw(id), std::move(step), uid);
  };
  const auto close = [this, job = job.id, device = domain->device] {
    const Status closed = device->Close();
    if (!closed.ok()) Log(Severity::kWarning, "close", closed.error().message);
    loop_.Post([this] { --domains_in_store_; });
    malloc_trim(0);
    Finish(job, WithoutValue(closed));
  };
  submit([this, submit, close, flush = work.srqs_remain, device = domain->device] {
    if (!flush || !device->StopAllQps()) return close();
    // One pause after the last move serves all the QPs.
    loop_.Post([this, submit, close] {
      node_.At(node_.now + LastWqeWaits::kLongest, [submit, close](Node&) { submit(close); });
    });
  });
  domains_.erase(job.domain);
}

void Executor::Start(const effect::RunJob& job, const job::CreateQp& work) {
  if (!work.sender) {
    return OnDomain(job.id, job.domain,
                    [qp = work.qp](DeviceDomain& device) { return Create(device, qp, {}); });
  }
  const job::RemoteSender& sender = *work.sender;
  WithRoute(
      job.domain, sender.node, sender.address,
      [this, job = job.id, id = job.domain, qp = work.qp,
       remote = verbs::RemoteQp{verbs::Qpn{sender.qpn}, verbs::Psn{sender.psn}},
       timers = verbs::Timers{.min_rnr_timer = sender.min_rnr_timer}](const auto& found) {
        if (!found.ok()) return Finish(job, found.error());
        OnDomain(job, id, [this, id, qp, remote, timers, route = *found](DeviceDomain& device) {
          JobResult created = Create(device, qp,
                                     {verbs::ReceiveQpToInit(route->local),
                                      verbs::ReceiveQpToRtr(route->path, remote, timers)});
          // That peer's next requests then wait for one look-up, and not a second each.
          if (created.code() == ETIMEDOUT) {
            loop_.Post([this, id, route] { ForgetRoute(id, route->peer); });
          }
          return created;
        });
      });
}

void Executor::Start(const effect::RunJob& job, const job::AbandonQp& work) {
  if (OpenDomain* domain = Find(domains_, job.domain)) domain->device->AbandonQp(work.qp);
  Finish(job.id, JobValue());
}

void Executor::Start(const effect::RunJob& job, const job::ModifyQp& work) {
  // Linux gives EOPNOTSUPP for these, which callers would take for the refusal of an adopted QP.
  if (const uint32_t unknown = work.mask & ~(2U * IBV_QP_DEST_QPN - 1); unknown != 0) {
    return Finish(job.id,
                  Error{EINVAL, absl::StrFormat("modify receive QP %d: the mask must not have the "
                                                "bits %#x, which are no attributes of a receive QP",
                                                work.qpn, unknown)});
  }
  const Result<ibv_qp_attr> attributes = FromWire(work.attributes);
  if (!attributes.ok()) return Finish(job.id, attributes.error());
  const verbs::QpChange change(*attributes, static_cast<int>(work.mask));
  const auto modify = [qp = work.qp, change, repeated = work.repeated](DeviceDomain& device) {
    return Modify(device, qp, change, repeated);
  };
  if (!change.MovesTo(IBV_QPS_RESET)) return OnDomain(job.id, job.domain, modify);
  AfterFlush(
      job.id, job.domain, work.qpn,
      [qp = work.qp, change](DeviceDomain& device) { return device.StopQpForReset(qp, change); },
      modify);
}

void Executor::Start(const effect::RunJob& job, const job::QueryQp& work) {
  OnDomain(job.id, job.domain, [work](DeviceDomain& device) -> JobResult {
    XRCM_ASSIGN_OR_RETURN(const ibv_qp_attr attributes, device.QueryQp(work.qp));
    return JobValue(ToWire(attributes));
  });
}

void Executor::Start(const effect::RunJob& job, const job::DestroyQp& work) {
  AfterFlush(
      job.id, job.domain, work.qpn,
      [qp = work.qp](DeviceDomain& device) { return device.StopQp(qp); },
      [qp = work.qp](DeviceDomain& device) { return WithoutValue(device.FreeQp(qp)); });
}

void Executor::Start(const effect::RunJob& job, const job::FindFailedQps& work) {
  OnDomain(job.id, job.domain, [qps = work.qps](DeviceDomain& device) mutable {
    std::erase_if(qps, [&](QpId qp) {
      const Result<ibv_qp_attr> attributes = device.QueryQp(qp);
      return !attributes.ok() || attributes->qp_state != IBV_QPS_ERR;
    });
    return JobValue(std::move(qps));
  });
}

void Executor::Start(const effect::RunJob& job, const job::Rotate&) {
  OnDomain(job.id, job.domain, [this](DeviceDomain& device) -> JobResult {
    XRCM_ASSIGN_OR_RETURN(const size_t moved, device.Rotate());
    loop_.Post([this, moved] { CountLeakedHandles(moved); });
    return JobValue();
  });
}

// A restart is the only way to free them, and loses nothing.
void Executor::CountLeakedHandles(size_t count) {
  if ((leaked_handles_ += count) < kMostLeakedHandles) return;
  Log(Severity::kInfo, nullptr,
      StrCat("restarting, to free libibverbs' records of ", leaked_handles_, " old QP handles"));
  _exit(0);
}

void Executor::Start(const effect::RunJob& job, const job::ResolvePath& work) {
  WithRoute(job.domain, work.node, work.remote, [this, job = job.id](const auto& found) {
    if (!found.ok()) return Finish(job, found.error());
    const Route& route = **found;
    Finish(job, JobValue(ToWire(route.path, verbs::DescribeEnds(route.local, route.remote))));
  });
}

void Executor::Start(const effect::RunJob& job, const job::InspectRails&) {
  Submit(inspecting_, job.id,
         [this, rails = specs_] { return JobValue(inspector_.Inspect(rails)); });
}

void Executor::Start(const effect::RunJob& job, const job::OpenProbe& work) {
  const Result<verbs::RailSpec> rail = SpecOf(job.rail);
  if (!rail.ok()) return Finish(job.id, rail.error());
  Submit(rails_[job.rail].network, job.id,
         [this, work, rail] { return probes_.Open(work, *rail); });
}

void Executor::Start(const effect::RunJob& job, const job::ConnectProbe& work) {
  Submit(rails_[""].network, job.id, [this, work] { return probes_.Connect(work); });
}

void Executor::Start(const effect::RunJob& job, const job::CloseProbe& work) {
  Submit(rails_[""].verbs, job.id, [this, work] { return probes_.Close(work); });
}

void Executor::Finish(JobId job, JobResult result) {
  loop_.Post([this, job, result = std::move(result)]() mutable {
    node_.JobFinished(job, std::move(result));
  });
}

void Executor::Submit(WorkerPool& pool, JobId job, std::function<JobResult()> work) {
  pool.Submit(0, [this, job, work = std::move(work)] { Finish(job, work()); });
}

void Executor::OnDomain(JobId job, DomainId id, DomainWork work) {
  const OpenDomain* domain = Find(domains_, id);
  if (!domain) return Finish(job, DomainEnded());
  domain->rail->verbs.Submit(
      Raw(id),
      [this, job, device = domain->device, work = std::move(work)] { Finish(job, work(*device)); },
      domain->uid);
}

void Executor::AfterFlush(JobId job, DomainId id, uint32_t qpn,
                          std::function<Result<bool>(DeviceDomain&)> stop, DomainWork work) {
  const OpenDomain* domain = Find(domains_, id);
  if (!domain) return Finish(job, DomainEnded());
  const auto first_step = [this, job, id, ticket = last_wqe_.Expect(id, qpn),
                           device = domain->device, stop = std::move(stop),
                           work = std::move(work)] {
    const Result<bool> flushing = stop(*device);
    if (flushing.ok() && *flushing) {
      return loop_.Post([this, job, id, ticket, work] {
        last_wqe_.Await(ticket, [this, job, id, work] { OnDomain(job, id, work); });
      });
    }
    loop_.Post([this, ticket] { last_wqe_.Forget(ticket); });
    Finish(job, flushing.ok() ? work(*device) : flushing.error());
  };
  domain->rail->verbs.Submit(Raw(id), first_step, domain->uid);
}

void Executor::WithRoute(DomainId id, const std::string& peer, const v1::PortAddress& address,
                         RouteUser user) {
  OpenDomain* domain = Find(domains_, id);
  if (!domain) return user(DomainEnded());
  std::shared_ptr<RouteLookup>& lookup = domain->routes[peer];
  const std::string remote = address.SerializeAsString();
  if (lookup && lookup->remote == remote) {
    if (!lookup->route) return lookup->waiting.push_back(std::move(user));
    if (lookup->route->ok()) return user(*lookup->route);
  }
  lookup = std::make_shared<RouteLookup>(RouteLookup{remote, {}, {std::move(user)}});
  const auto resolve = [peer, address, device = domain->device,
                        paths = &domain->rail->paths]() -> Result<SharedRoute> {
    Route route{peer, device->port()};
    XRCM_RETURN_IF_ERROR(verbs::CheckActive(route.local));
    XRCM_ASSIGN_OR_RETURN(route.remote, FromWire(address));
    XRCM_ASSIGN_OR_RETURN(route.path, paths->Get(peer, device->rail(), route.local, route.remote));
    return std::make_shared<const Route>(std::move(route));
  };
  domain->rail->network.Submit(Raw(id), [this, lookup, resolve]() mutable {
    loop_.Post([lookup = std::move(lookup), route = resolve()] {
      lookup->route = route;
      for (const RouteUser& waiting : std::exchange(lookup->waiting, {})) waiting(route);
    });
  });
}

Result<verbs::RailSpec> Executor::SpecOf(const std::string& rail) const {
  const auto found = std::ranges::find(specs_, rail, &verbs::RailSpec::name);
  if (found == specs_.end()) return UnknownRail(rail, node_.settings.node);
  return *found;
}

void Executor::ForgetRoute(DomainId id, const std::string& peer) {
  OpenDomain* domain = Find(domains_, id);
  if (!domain) return;
  domain->routes.erase(peer);
  domain->rail->paths.Forget(peer);
}

void Executor::Add(DomainId id, uint32_t uid, std::shared_ptr<DeviceDomain> device) {
  OpenDomain& domain = domains_[id];
  domain.uid = uid;
  domain.rail = &rails_[device->rail().name];
  // Events are seen only while a domain is open, so paths from before may be outdated.
  if (std::ranges::count(domains_, domain.rail, [](auto& at) { return at.second.rail; }) == 1) {
    domain.rail->paths.Clear();
  }
  domain.events.emplace(loop_, device->async_fd(), [this, id] { ReadEvents(id); });
  domain.device = std::move(device);
  LookAgainIfDown(id);
}

// A QP's event is handled in the turn in which it is read, so its number is not yet another's.
void Executor::ReadEvents(DomainId id) {
  const DeviceDomain& device = *domains_.at(id).device;
  for (int read = 0; read < kDeviceEventsPerTurn; ++read) {
    const auto next = device.NextEvent();
    if (!next.ok()) return LoseDevice(id, next.error().message);
    if (!*next) return;
    const verbs::AsyncEvent& event = **next;
    if (event.type == IBV_EVENT_DEVICE_FATAL) return LoseDevice(id, verbs::ToString(event.type));
    if (event.qpn) {
      const uint32_t qpn = Value(*event.qpn);
      // The clients have no use for the event of a flush that the daemon started itself.
      if (event.type == IBV_EVENT_QP_LAST_WQE_REACHED && last_wqe_.Reached(id, qpn)) continue;
      QpEvent(node_, id, qpn, event.type);
    } else if (event.port == device.rail().port) {
      RefreshPort(id);
    }
  }
}

// Each domain has a context of its own, so each hears of this for itself.
void Executor::LoseDevice(DomainId id, const std::string& sign) {
  OpenDomain& domain = domains_.at(id);
  domain.events.reset();
  // The device may return with the same address, while the routes to it have changed.
  domain.rail->paths.Clear();
  DeviceLost(node_, id, sign);
  inspecting_.Submit(
      0, [this, rail = domain.device->rail()] { inspector_.NoteDevice(rail.name, rail.device); });
  InspectRails(node_, [](Node&) {});
}

void Executor::RefreshPort(DomainId id) {
  const OpenDomain& domain = domains_.at(id);
  domain.rail->port.Submit(Raw(id), [this, id, device = domain.device] {
    device->RefreshPort();
    loop_.Post([this, id] {
      OpenDomain* changed = Find(domains_, id);
      if (!changed) return;
      changed->routes.clear();
      changed->rail->paths.Clear();
      PortChanged(node_, id, ToWire(changed->device->rail().name, changed->device->port()));
      LookAgainIfDown(id);
    });
  });
}

// A port can become usable without an event, as when IPoIB gets its address back after a flap.
void Executor::LookAgainIfDown(DomainId id) {
  OpenDomain& domain = domains_.at(id);
  node_.Cancel(domain.next_look);
  if (verbs::CheckActive(domain.device->port()).ok()) return;
  domain.next_look =
      node_.At(node_.now + node_.settings.timers.poll, [this, id](Node&) { RefreshPort(id); });
}

}  // namespace xrcm::daemon

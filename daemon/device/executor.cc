#include "daemon/device/executor.h"

#include <malloc.h>

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "base/try.h"
#include "daemon/core/describe.h"
#include "daemon/core/maps.h"
#include "daemon/device/verbs_convert.h"
#include "daemon/system/log.h"
#include "verbs_core/port.h"
#include "verbs_core/route.h"

namespace xrcm::daemon {
namespace {

// libibverbs keeps about 1 KB for each handle that a rotation replaces.
constexpr size_t kMostLeakedHandles = 500'000;
// A flood of events is read in batches, but must not keep the loop from its other work.
constexpr int kDeviceEventsPerTurn = 256;
// A change elsewhere in the fabric raises no event here, but breaks connections. So a repair asks
// for its route again. The repairs that follow within this time share the answer.
constexpr Time kAgeOfDoubtfulRoute = std::chrono::seconds(10);

Error DomainEnded() { return {ECANCELED, "the domain has ended"}; }

Result<uint32_t> CreateReceiveQp(DeviceDomain& device, QpId qp,
                                 const std::optional<DeviceDomain::ToRtr>& to_rtr) {
  const Result<verbs::Qpn> qpn = device.CreateQp(qp, to_rtr);
  if (qpn.ok()) return Value(*qpn);
  if (qpn.code() != ENOMEM) return qpn.error();
  return Error{ENOMEM, StrCat(qpn.error().message, "; it states a limit of ", device.port().max_qp,
                              ", but may run out sooner")};
}

Status ModifyReceiveQp(DeviceDomain& device, QpId qp, const verbs::QpChange& change,
                       bool repeated) {
  Status modified = device.ModifyQp(qp, change);
  if (!modified.ok() && repeated) {
    // The client's first try may have made the change already.
    const Result<ibv_qp_attr> now = device.QueryQp(qp);
    if (now.ok() && change.MovesTo(now->qp_state)) return {};
  }
  return modified;
}

}  // namespace

Executor::Rail::Rail(Loop& loop)
    : routes(loop, network, [](const RouteEnds& ends) {
        return verbs::ResolvePath(ends.rail, ends.local, ends.remote);
      }) {}

void Executor::Configure(std::vector<verbs::RailSpec> rails, Time port_poll) {
  specs_ = std::move(rails);
  port_poll_ = port_poll;
}

Adoptions Executor::AdoptAll(const std::vector<StoredDomain>& stored, Inherited& inherited) {
  std::map<DomainId, std::vector<Parked>> parked = TakeParked(inherited);
  DiscardUnrecorded(stored, parked);
  Adoptions adoptions;
  RetryBudget retries;
  for (const StoredDomain& domain : stored) {
    // The domain stays on its port, whatever the configuration says by now.
    const Result<verbs::RailSpec> configured = SpecOf(domain.key.rail);
    verbs::RailSpec rail = configured.ok() ? *configured : verbs::RailSpec{.name = domain.key.rail};
    rail.device = domain.port.device();
    rail.port = domain.port.port_num();
    std::map<QpId, verbs::Qpn> qps;
    for (const StoredQp& qp : domain.qps) qps.emplace_hint(qps.end(), qp.id, verbs::Qpn{qp.qpn});

    Adoption adoption;
    auto device = DeviceDomain::Adopt(domain.id, rail, std::move(parked[domain.id]), qps,
                                      adoption.missing, retries);
    if (!device.ok()) {
      adoptions.emplace(domain.id, device.error());
      continue;
    }
    adoption.port = ToProto(rail.name, (*device)->port());
    adoptions.emplace(domain.id, std::move(adoption));
    ++domains_in_store_;
    AddDomain(domain.id, domain.key.uid, *device);
  }
  return adoptions;
}

void Executor::DiscardUnrecorded(const std::vector<StoredDomain>& stored,
                                 std::map<DomainId, std::vector<Parked>>& parked) {
  size_t unrecorded = 0;
  for (auto& [id, descriptors] : parked) {
    if (std::ranges::count(stored, id, &StoredDomain::id) != 0) continue;
    ++unrecorded;
    if (Status unparked = Unpark(descriptors); !unparked.ok()) Fatal(unparked.error());
    // Closing the descriptors destroys their QPs, which is slow, so the start does not wait for it.
    RailNamed("").port.Submit(
        0,
        [last = std::make_shared<std::vector<Parked>>(std::move(descriptors))] { last->clear(); });
  }
  if (unrecorded == 0) return;
  Log(Severity::kWarning, nullptr,
      StrCat("discarded ", unrecorded,
             " parked domains, with any receive QPs in them, since the database lacks them"));
}

void Executor::RunJob(effect::RunJob job) {
  std::visit([&](auto& typed) { StartJob({job.rail, job.domain}, std::move(typed)); }, job.job);
}

int Executor::FileOf(DomainId id) const {
  const OpenDomain* domain = Find(domains_, id);
  return domain ? domain->device->file() : -1;
}

template <typename T>
void Executor::PostResult(Callback<T> done, std::type_identity_t<Result<T>> result) {
  loop_.Post([done = std::move(done), result = std::move(result)] { done(result); });
}

template <typename T, typename Work>
void Executor::RunInPool(WorkerPool& pool, Callback<T> done, Work work) {
  pool.Submit(0, [this, done = std::move(done), work = std::move(work)]() mutable {
    PostResult(std::move(done), work());
  });
}

template <typename T, typename Work>
void Executor::RunOnDomain(DomainId id, Callback<T> done, Work work) {
  const OpenDomain* domain = Find(domains_, id);
  if (!domain) return PostResult(std::move(done), DomainEnded());
  ++domain->rail->unfinished;
  domain->rail->verbs.Submit(
      Raw(id),
      [this, rail = domain->rail, device = domain->device, done = std::move(done),
       work = std::move(work)]() mutable {
        Loop::Task report = [done = std::move(done), result = Result<T>(work(*device))] {
          done(result);
        };
        // A commit and a message to a peer cost more than the QP, so the results of a burst share
        // them.
        if (--rail->unfinished != 0) return loop_.PostSoon(std::move(report));
        loop_.RunOrPost(std::move(report));
      },
      domain->uid);
}

void Executor::StartJob(Target target, Job<job::OpenDomain> job) {
  const Result<verbs::RailSpec> rail = SpecOf(target.rail);
  if (!rail.ok()) return PostResult(std::move(job.done), rail.error());
  // systemd silently drops a descriptor that is past its limit.
  const size_t capacity = StoreCapacity();
  if (capacity != 0 && (domains_in_store_ + 1) * kSlotsPerDomain + kSpareSlots > capacity) {
    return PostResult(std::move(job.done),
                      Error{EDQUOT, StrCat(node_, " has reached the limit of ", domains_in_store_,
                                           " domains that its descriptor store can hold "
                                           "(FileDescriptorStoreMax and FDSTORE in the unit)")});
  }
  ++domains_in_store_;
  const auto open = [this, job, id = target.domain, rail] {
    loop_.Post([this, job, id, device = DeviceDomain::Create(id, *rail)] {
      if (!device.ok()) {
        --domains_in_store_;
        return job.done(device.error());
      }
      AddDomain(id, job.work.uid, *device);
      job.done(ToProto((*device)->rail().name, (*device)->port()));
    });
  };
  RailNamed(target.rail).verbs.Submit(Raw(target.domain), open, job.work.uid);
}

void Executor::StartJob(Target target, Job<job::CloseDomain> job) {
  OpenDomain* domain = Find(domains_, target.domain);
  if (!domain) return PostResult(std::move(job.done), {});
  domain->events.reset();
  loop_.CancelTimer(domain->port_poll);
  domain->device->Cancel();
  const auto submit = [rail = domain->rail, id = target.domain,
                       uid = domain->uid](std::function<void()> step) {
    rail->verbs.Submit(Raw(id), std::move(step), uid);
  };
  const auto close = [this, done = std::move(job.done), device = domain->device] {
    const Status closed = device->Close();
    if (!closed.ok()) Log(Severity::kWarning, "close", closed.error().message);
    loop_.Post([this] { --domains_in_store_; });
    malloc_trim(0);
    PostResult(done, closed);
  };
  submit([this, submit, close, flush = job.work.srqs_remain, device = domain->device] {
    if (!flush || !device->StopAllQps()) return close();
    // One pause after the last move to ERR gives all the QPs time to flush.
    loop_.Post([this, submit, close] {
      loop_.RunAfter(LastWqeWaits::kLongest, [submit, close] { submit(close); });
    });
  });
  domains_.erase(target.domain);
}

void Executor::StartJob(Target target, Job<job::CreateQp> job) {
  const QpId qp = job.work.qp;
  if (OpenDomain* domain = Find(domains_, target.domain)) domain->device->ExpectQp(qp);
  if (!job.work.peer) {
    return RunOnDomain(target.domain, std::move(job.done),
                       [qp](DeviceDomain& device) { return CreateReceiveQp(device, qp, {}); });
  }
  const job::PeerQp& peer = *job.work.peer;
  const verbs::RemoteQp remote{verbs::Qpn{peer.qpn}, verbs::Psn{peer.psn}};
  const verbs::Timers timers{.min_rnr_timer = peer.min_rnr_timer};
  GetRoute(
      target.domain, peer.node, peer.address, peer.repair,
      [this, id = target.domain, qp, remote, timers, take_spare = job.work.take_spare,
       done = std::move(job.done)](const auto& found) mutable {
        if (!found.ok()) {
          if (OpenDomain* domain = Find(domains_, id)) domain->device->AbandonQp(qp);
          return PostResult(std::move(done), found.error());
        }
        RunOnDomain(id, std::move(done), [=, this, route = *found](DeviceDomain& device) {
          Result<uint32_t> qpn = CreateReceiveQp(
              device, qp,
              DeviceDomain::ToRtr{route->local, verbs::ReceiveQpToRtr(route->path, remote, timers),
                                  take_spare});
          // The peer has stopped answering ARP. With its route forgotten, its next QPs wait
          // for one shared query, instead of each holding a verbs thread for a second.
          if (qpn.code() == ETIMEDOUT) {
            loop_.Post([this, route, rail = device.rail().name] {
              RailNamed(rail).routes.ForgetPeer(route->peer);
            });
          }
          return qpn;
        });
      });
}

void Executor::StartJob(Target target, Job<job::CreateSpareQp> job) {
  RunOnDomain(target.domain, std::move(job.done),
              [](DeviceDomain& device) { return device.CreateSpareQp(); });
}

void Executor::StartJob(Target target, Job<job::DestroySpareQps> job) {
  RunOnDomain(target.domain, std::move(job.done),
              [](DeviceDomain& device) { return device.DestroySpareQps(); });
}

void Executor::StartJob(Target target, Job<job::AbandonQp> job) {
  if (OpenDomain* domain = Find(domains_, target.domain)) domain->device->AbandonQp(job.work.qp);
  PostResult(std::move(job.done), {});
}

void Executor::StartJob(Target target, Job<job::ModifyQp> job) {
  const job::ModifyQp& work = job.work;
  // Linux fails these bits with EOPNOTSUPP. A caller would mistake that for the refusal to reset an
  // adopted QP, which has the same errno.
  if (const uint32_t unknown = work.mask & ~(2U * IBV_QP_DEST_QPN - 1); unknown != 0) {
    return PostResult(
        std::move(job.done),
        Error{EINVAL, absl::StrFormat("modify receive QP %d: the mask must not have the "
                                      "bits %#x, which are no attributes of a receive QP",
                                      work.qpn, unknown)});
  }
  const Result<ibv_qp_attr> attributes = FromProto(work.attributes);
  if (!attributes.ok()) return PostResult(std::move(job.done), attributes.error());
  const verbs::QpChange change(*attributes, static_cast<int>(work.mask));
  const auto modify = [qp = work.qp, change, repeated = work.repeated](DeviceDomain& device) {
    return ModifyReceiveQp(device, qp, change, repeated);
  };
  if (!change.MovesTo(IBV_QPS_RESET))
    return RunOnDomain(target.domain, std::move(job.done), modify);
  RunAfterFlush(
      target.domain, work.qpn, std::move(job.done),
      [qp = work.qp, change](DeviceDomain& device) { return device.StopQpForReset(qp, change); },
      modify);
}

void Executor::StartJob(Target target, Job<job::QueryQp> job) {
  RunOnDomain(target.domain, std::move(job.done),
              [qp = job.work.qp](DeviceDomain& device) -> Result<v1::QpAttributes> {
                XRCM_ASSIGN_OR_RETURN(const ibv_qp_attr attributes, device.QueryQp(qp));
                return ToProto(attributes);
              });
}

void Executor::StartJob(Target target, Job<job::DestroyQp> job) {
  const QpId qp = job.work.qp;
  RunAfterFlush(
      target.domain, job.work.qpn, std::move(job.done),
      [qp](DeviceDomain& device) { return device.StopQp(qp); },
      [qp](DeviceDomain& device) { return device.FreeQp(qp); });
}

void Executor::StartJob(Target target, Job<job::FindFailedQps> job) {
  RunOnDomain(target.domain, std::move(job.done),
              [qps = std::move(job.work.qps)](DeviceDomain& device) mutable {
                std::erase_if(qps, [&](QpId qp) {
                  const Result<ibv_qp_attr> attributes = device.QueryQp(qp);
                  return !attributes.ok() || attributes->qp_state != IBV_QPS_ERR;
                });
                return std::move(qps);
              });
}

void Executor::StartJob(Target target, Job<job::Rotate> job) {
  RunOnDomain(target.domain, std::move(job.done), [this](DeviceDomain& device) -> Status {
    XRCM_ASSIGN_OR_RETURN(const size_t moved, device.Rotate());
    loop_.Post([this, moved] {
      leaked_handles_ += moved;
      if (leaked_handles_ >= kMostLeakedHandles) listener_.OnTooManyLeakedHandles(leaked_handles_);
    });
    return {};
  });
}

void Executor::StartJob(Target target, Job<job::ResolvePath> job) {
  GetRoute(target.domain, job.work.node, job.work.remote, job.work.repair,
           [done = std::move(job.done)](const auto& found) {
             if (!found.ok()) return done(found.error());
             done((*found)->message);
           });
}

void Executor::StartJob(Target, Job<job::InspectRails> job) {
  std::set<std::string> watched;
  for (const auto& [name, rail] : rails_) {
    if (rail.fabric && rail.fabric->running()) watched.insert(name);
  }
  RunInPool(inspecting_, std::move(job.done), [this, rails = specs_, watched = std::move(watched)] {
    v1::ListDevicesReply found = inspector_.InspectRails(rails);
    for (const v1::DeviceInfo& device : found.devices()) {
      if (!device.has_error() && !watched.contains(device.port().rail()))
        WatchFabric(device.port());
    }
    return found;
  });
}

// Without the watch, the rail's routes are kept only until its next domain opens.
void Executor::WatchFabric(const v1::Port& port) {
  Result<verbs::Context> opened = verbs::Context::Open(port.device());
  if (!opened.ok()) return;
  loop_.Post([this, port, context = std::make_shared<verbs::Context>(*std::move(opened))] {
    Rail& rail = RailNamed(port.rail());
    rail.routes.Clear();
    rail.fabric.emplace(loop_, std::move(*context), port.port_num(),
                        [&rail] { rail.routes.Clear(); });
  });
}

void Executor::StartJob(Target target, Job<job::OpenProbe> job) {
  const Result<verbs::RailSpec> rail = SpecOf(target.rail);
  if (!rail.ok()) return PostResult(std::move(job.done), rail.error());
  RunInPool(RailNamed(target.rail).network, std::move(job.done),
            [this, work = job.work, rail] { return probes_.OpenProbe(work, *rail); });
}

void Executor::StartJob(Target, Job<job::ServeProbe> job) {
  RunInPool(RailNamed("").network, std::move(job.done),
            [this, work = job.work] { return probes_.ServeProbe(work); });
}

void Executor::StartJob(Target, Job<job::RunProbe> job) {
  RunInPool(RailNamed("").network, std::move(job.done),
            [this, work = job.work] { return probes_.RunProbe(work); });
}

void Executor::StartJob(Target, Job<job::CloseProbe> job) {
  RunInPool(RailNamed("").verbs, std::move(job.done), [this, work = job.work] {
    probes_.CloseProbe(work);
    return Status();
  });
}

void Executor::RunAfterFlush(DomainId id, uint32_t qpn, Callback<void> done,
                             std::function<Result<bool>(DeviceDomain&)> stop,
                             std::function<Status(DeviceDomain&)> work) {
  const OpenDomain* domain = Find(domains_, id);
  if (!domain) return PostResult(std::move(done), DomainEnded());
  auto first_step = [this, id, ticket = last_wqe_.ExpectEvent(id, qpn), device = domain->device,
                     done = std::move(done), stop = std::move(stop), work = std::move(work)] {
    const Result<bool> flushing = stop(*device);
    if (flushing.ok() && *flushing) {
      return loop_.Post([this, id, ticket, done, work] {
        last_wqe_.AwaitEvent(ticket, [this, id, done, work] { RunOnDomain(id, done, work); });
      });
    }
    loop_.Post([this, ticket] { last_wqe_.CancelWait(ticket); });
    PostResult(done, flushing.ok() ? work(*device) : flushing.error());
  };
  domain->rail->verbs.Submit(Raw(id), std::move(first_step), domain->uid);
}

void Executor::GetRoute(DomainId id, const std::string& peer, const v1::PortAddress& address,
                        bool repair, RouteCache::Callback then) {
  const OpenDomain* domain = Find(domains_, id);
  if (!domain) return then(DomainEnded());
  verbs::Port local = domain->device->port();
  if (Status active = verbs::CheckActive(local); !active.ok()) return then(active.error());
  const Result<verbs::PortAddress> remote = FromProto(address);
  if (!remote.ok()) return then(remote.error());
  if (repair) domain->rail->routes.ForgetPeer(peer, kAgeOfDoubtfulRoute);
  domain->rail->routes.GetRoute(id, peer, {domain->device->rail(), std::move(local), *remote},
                                std::move(then));
}

Result<verbs::RailSpec> Executor::SpecOf(const std::string& rail) const {
  const auto found = std::ranges::find(specs_, rail, &verbs::RailSpec::name);
  if (found == specs_.end()) return UnknownRail(rail, node_);
  return *found;
}

void Executor::AddDomain(DomainId id, uint32_t uid, std::shared_ptr<DeviceDomain> device) {
  OpenDomain& domain = domains_[id];
  domain.uid = uid;
  domain.rail = &RailNamed(device->rail().name);
  // Nobody may have seen the port's events before this domain's context did.
  if (!domain.rail->fabric || !domain.rail->fabric->Watches(device->rail())) {
    domain.rail->fabric.reset();
    domain.rail->routes.Clear();
  }
  domain.events.emplace(loop_, device->async_fd(), [this, id] { ReadEvents(id); });
  domain.device = std::move(device);
  PollPortIfDown(id);
}

// Each event is reported as soon as it is read. If it were queued, its QP number could belong to a
// new QP by the time that the core saw it.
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
      // Clients have no use for the event of a flush that the daemon started itself.
      if (event.type == IBV_EVENT_QP_LAST_WQE_REACHED && last_wqe_.OnEvent(id, qpn)) continue;
      listener_.OnQpEvent(id, qpn, event.type);
    } else if (event.port == device.rail().port) {
      RefreshPort(id);
    }
  }
}

// This concerns one domain only. Each has a verbs context of its own, and so gets its own event.
void Executor::LoseDevice(DomainId id, const std::string& symptom) {
  OpenDomain& domain = domains_.at(id);
  domain.events.reset();
  // The device may return with the same address, but with other routes.
  domain.rail->routes.Clear();
  inspecting_.Submit(
      0, [this, rail = domain.device->rail()] { inspector_.NoteDevice(rail.name, rail.device); });
  listener_.OnDeviceLost(id, symptom);
}

void Executor::RefreshPort(DomainId id) {
  const OpenDomain& domain = domains_.at(id);
  domain.rail->port.Submit(Raw(id), [this, id, device = domain.device] {
    device->RefreshPort();
    loop_.Post([this, id] {
      OpenDomain* changed = Find(domains_, id);
      if (!changed) return;
      changed->rail->routes.Clear();
      listener_.OnPortRead(id, ToProto(changed->device->rail().name, changed->device->port()));
      PollPortIfDown(id);
    });
  });
}

// A port can become usable without an event, as when IPoIB gets its address back after a flap.
void Executor::PollPortIfDown(DomainId id) {
  OpenDomain& domain = domains_.at(id);
  loop_.CancelTimer(domain.port_poll);
  if (verbs::CheckActive(domain.device->port()).ok()) return;
  domain.port_poll = loop_.RunAfter(port_poll_, [this, id] { RefreshPort(id); });
}

}  // namespace xrcm::daemon

#include "daemon/device/device_domain.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <functional>
#include <future>
#include <thread>

#include "base/try.h"
#include "daemon/core/effects.h"
#include "daemon/system/fault_point.h"
#include "daemon/system/log.h"
#include "verbs_core/port.h"

namespace xrcm::daemon {
namespace {

constexpr size_t kAdoptingThreads = 4;

// Whoever can open the file is in the domain. Mode 0 shuts the way through /proc, and the seals
// keep clients from storing anything at the daemon's expense.
Result<Fd> CreateDomainFile() {
  Fd file(memfd_create("xrcm-domain", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || fchmod(file.get(), 0) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_GROW | F_SEAL_WRITE | F_SEAL_SEAL) != 0) {
    return SystemError(errno, "create a domain's file");
  }
  return file;
}

// An empty list may be a passing fault of libibverbs. One that has other devices shows that this
// one has gone, and waiting for it would only hold up the rails that work.
bool OnlyOthersAreListed(const std::string& device) {
  const Result<std::vector<std::string>> listed = verbs::ListDevices();
  return listed.ok() && std::ranges::count(*listed, device) == 0;
}

Error QpEnded() { return {EINVAL, "the receive QP was destroyed meanwhile"}; }

bool HasNeverReceived(ibv_qp_state state) {
  return state == IBV_QPS_RESET || state == IBV_QPS_INIT;
}

// After a success the QP receives nothing. True if it may still have a receive to flush.
template <typename AnyHandle>
Result<bool> MoveToError(AnyHandle& qp) {
  // Only a modify takes a QP out of these states towards RTR, so here the cached state will do.
  if (HasNeverReceived(qp.cached_state())) return false;
  const Status moved = qp.Modify(verbs::ToError());
  if (moved.ok()) return true;
  // An adopted QP may be in RESET, from where it cannot go to ERR. Any QP may have failed by
  // itself.
  const Result<ibv_qp_state> state = qp.State();
  if (state.ok() && (HasNeverReceived(*state) || *state == IBV_QPS_ERR))
    return *state == IBV_QPS_ERR;
  return moved.error();
}

// Moves out the entries for which `chosen` holds.
template <typename Predicate>
std::vector<Parked> Extract(std::vector<Parked>& parked, Predicate chosen) {
  const auto first = std::partition(parked.begin(), parked.end(), std::not_fn(chosen));
  std::vector<Parked> taken(std::make_move_iterator(first), std::make_move_iterator(parked.end()));
  parked.erase(first, parked.end());
  return taken;
}

}  // namespace

bool Patience::TryAgainAfter(const Error& error) {
  if (pauses_left_ == 0) return false;
  --pauses_left_;
  Log(Severity::kWarning, "adopt", "cannot adopt yet, and will try again: " + error.message);
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  return true;
}

Result<std::shared_ptr<DeviceDomain>> DeviceDomain::Create(DomainId id,
                                                           const verbs::RailSpec& rail) {
  XRCM_ASSIGN_OR_RETURN(const verbs::Port chosen, verbs::ChoosePort(rail));
  std::shared_ptr<DeviceDomain> domain(new DeviceDomain(id, rail));
  domain->rail_.device = chosen.device;
  domain->rail_.port = chosen.number;
  if (Status started = domain->Start(); !started.ok()) {
    std::ignore = domain->Close();
    return started.error();
  }
  return domain;
}

Status DeviceDomain::Start() {
  XRCM_ASSIGN_OR_RETURN(file_, CreateDomainFile());
  XRCM_ASSIGN_OR_RETURN(creating_, OpenHolder(O_CREAT));
  // Read again, since only now would a change come as an event.
  XRCM_ASSIGN_OR_RETURN(port_, verbs::ReadPort(creating_->context, rail_.port, rail_));
  XRCM_RETURN_IF_ERROR(verbs::CheckActive(port_));
  FaultPoint("open.opened");
  XRCM_RETURN_IF_ERROR(Park(ParkedName(id_, Role::kFile, 0), file_.get()));
  XRCM_RETURN_IF_ERROR(ParkHolder(*creating_, Role::kCreating));
  FaultPoint("open.parked");
  return {};
}

Result<std::shared_ptr<DeviceDomain>> DeviceDomain::Adopt(DomainId id, const verbs::RailSpec& rail,
                                                          std::vector<Parked> parked,
                                                          const std::map<QpId, verbs::Qpn>& qps,
                                                          std::vector<QpId>& missing,
                                                          Patience& patience) {
  std::shared_ptr<DeviceDomain> domain(new DeviceDomain(id, rail));
  if (Status taken = domain->TakeOver(parked, qps, missing, patience); !taken.ok()) {
    std::ignore = Unpark(parked);
    std::ignore = domain->Close();
    return taken.error();
  }
  return domain;
}

// Each open is a call to the kernel, and new connections wait until the last has returned.
std::map<QpId, verbs::Qpn> DeviceDomain::OpenInParallel(const std::map<QpId, verbs::Qpn>& qps) {
  const auto open_share = [&](size_t share) {
    std::map<QpId, verbs::Qpn> failed;
    for (const auto& [id, qpn] : qps) {
      // No two threads meet in a shard.
      if (Raw(id) % shards_.size() % kAdoptingThreads != share) continue;
      if (auto opened = verbs::OpenedReceiveQp::Open(adopting_->domain, qpn); opened.ok()) {
        ShardOf(id).qps.emplace(id, *std::move(opened));
      } else {
        failed.emplace(id, qpn);
      }
    }
    return failed;
  };
  std::vector<std::future<std::map<QpId, verbs::Qpn>>> shares(kAdoptingThreads);
  for (size_t i = 0; i < shares.size(); ++i) {
    shares[i] = std::async(std::launch::async, open_share, i);
  }
  std::map<QpId, verbs::Qpn> failed;
  for (auto& share : shares) failed.merge(share.get());
  return failed;
}

// At every step, some parked context holds the XRC domain and each QP that has a row.
Status DeviceDomain::TakeOver(std::vector<Parked>& parked, const std::map<QpId, verbs::Qpn>& qps,
                              std::vector<QpId>& missing, Patience& patience) {
  std::vector<Parked> files = Extract(parked, [](auto& each) { return each.role == Role::kFile; });
  if (files.empty()) {
    return Error{ENOENT,
                 StoreCapacity() == 0
                     ? "there is no descriptor store; run xrcmd under its systemd unit"
                     : "its descriptors are not in the store, which `systemctl stop` empties"};
  }
  file_ = std::move(files.front().fd);

  // An adoption that got as far as parking made all older contexts needless. Dropping them first
  // keeps a daemon that dies here again and again from overflowing the store.
  uint64_t last_adoption = 0;
  for (const Parked& each : parked) {
    last_serial_ = std::max(last_serial_, each.serial);
    if (each.role == Role::kAdopting) last_adoption = std::max(last_adoption, each.serial);
  }
  XRCM_RETURN_IF_ERROR(
      Unpark(Extract(parked, [&](auto& each) { return each.serial < last_adoption; })));

  XRCM_ASSIGN_OR_RETURN(adopting_, OpenHolder(patience));
  for (const auto& [id, qpn] : OpenInParallel(qps)) {
    auto opened = verbs::OpenedReceiveQp::Open(adopting_->domain, qpn);
    while (!opened.ok() && opened.code() != EINVAL && opened.code() != EOPNOTSUPP) {
      if (adopting_->context.Removed()) return LostWithDevice();
      if (!patience.TryAgainAfter(opened.error())) break;
      opened = verbs::OpenedReceiveQp::Open(adopting_->domain, qpn);
    }
    if (opened.ok()) {
      ShardOf(id).qps.emplace(id, *std::move(opened));
    } else {
      missing.push_back(id);
    }
  }
  FaultPoint("adopt.opened");
  XRCM_RETURN_IF_ERROR(ParkHolder(*adopting_, Role::kAdopting));
  FaultPoint("adopt.parked");
  XRCM_RETURN_IF_ERROR(Unpark(std::exchange(parked, {})));
  FaultPoint("adopt.unparked");

  XRCM_ASSIGN_OR_RETURN(creating_, OpenHolder(patience));
  XRCM_RETURN_IF_ERROR(ParkHolder(*creating_, Role::kCreating));
  if (missing.size() == qps.size()) XRCM_RETURN_IF_ERROR(DiscardHolder(std::move(adopting_)));
  RefreshPort();
  FaultPoint("adopt.done");
  return {};
}

Result<size_t> DeviceDomain::Rotate() {
  const std::lock_guard one_at_a_time(rotating_);
  XRCM_ASSIGN_OR_RETURN(const auto in_use, Begin());
  std::vector<std::pair<QpId, verbs::Qpn>> survivors;
  for (Shard& shard : shards_) {
    const std::lock_guard lock(shard.mutex);
    for (const auto& [id, qp] : shard.qps) {
      if (auto* adopted = std::get_if<verbs::OpenedReceiveQp>(&qp)) {
        survivors.emplace_back(id, adopted->qpn());
      }
    }
  }

  std::unique_ptr<Holder> next;
  if (!survivors.empty()) {
    XRCM_ASSIGN_OR_RETURN(next, OpenHolder());
    std::vector<std::pair<QpId, verbs::OpenedReceiveQp>> handles;
    for (const auto& [id, qpn] : survivors) {
      XRCM_ASSIGN_OR_RETURN(auto handle, verbs::OpenedReceiveQp::Open(next->domain, qpn));
      handles.emplace_back(id, std::move(handle));
    }
    FaultPoint("rotate.opened");
    XRCM_RETURN_IF_ERROR(ParkHolder(*next, Role::kRotated));
    FaultPoint("rotate.parked");
    for (auto& [id, handle] : handles) {
      Shard& shard = ShardOf(id);
      const std::lock_guard lock(shard.mutex);
      // One that was released meanwhile has a rotation of its own coming.
      if (auto held = shard.qps.find(id); held != shard.qps.end()) held->second = std::move(handle);
    }
  }
  XRCM_RETURN_IF_ERROR(DiscardHolder(std::exchange(adopting_, std::move(next))));
  FaultPoint("rotate.unparked");
  return survivors.size();
}

Status DeviceDomain::Close() {
  Cancel();
  const std::lock_guard alone(in_use_);
  // The kernel would destroy them with the context, but libibverbs would keep its records.
  for (Shard& shard : shards_) shard.qps.clear();
  if (creating_) std::ignore = creating_->domain.Destroy();
  FaultPoint("close.emptied");
  const Status steps[] = {Unpark(ParkedName(id_, Role::kFile, 0)),
                          DiscardHolder(std::move(adopting_)), DiscardHolder(std::move(creating_))};
  file_.Reset();
  FaultPoint("close.unparked");
  for (const Status& step : steps) XRCM_RETURN_IF_ERROR(Status(step));
  return {};
}

Error DeviceDomain::LostWithDevice() const {
  return {ESTALE, rail_.device + " was removed, and took the XRC domain with it"};
}

// A parked context holds the XRC domain at all times, so only the removal of the device ends it.
// Creating it again would give an empty domain, in which the clients have no SRQ.
Result<std::unique_ptr<DeviceDomain::Holder>> DeviceDomain::OpenHolder(int oflag) const {
  auto holder = std::make_unique<Holder>();
  XRCM_ASSIGN_OR_RETURN(holder->context, verbs::Context::Open(rail_.device));
  Result<verbs::XrcDomain> domain = verbs::XrcDomain::Open(holder->context, file_.get(), oflag);
  if (domain.code() == ENOENT) return LostWithDevice();
  XRCM_ASSIGN_OR_RETURN(holder->domain, std::move(domain));
  return holder;
}

Result<std::unique_ptr<DeviceDomain::Holder>> DeviceDomain::OpenHolder(Patience& patience) const {
  while (true) {
    auto holder = OpenHolder();
    if (holder.ok() || holder.code() == ESTALE) return holder;
    if (OnlyOthersAreListed(rail_.device)) return LostWithDevice();
    if (!patience.TryAgainAfter(holder.error())) return holder;
  }
}

Status DeviceDomain::ParkHolder(Holder& holder, Role role) {
  holder.parked_as = ParkedName(id_, role, ++last_serial_);
  XRCM_RETURN_IF_ERROR(Park(holder.parked_as, holder.context.cmd_fd()));
  return AwaitStore();
}

Status DeviceDomain::DiscardHolder(std::unique_ptr<Holder> holder) {
  if (!holder || holder->parked_as.empty()) return {};
  XRCM_RETURN_IF_ERROR(Unpark(holder->parked_as));
  return AwaitStore();
}

Result<std::shared_lock<std::shared_mutex>> DeviceDomain::Begin() {
  // Looking first keeps a thread from waiting out a long Close.
  if (!cancelled_) {
    std::shared_lock lock(in_use_, std::try_to_lock);
    if (lock && !cancelled_) return lock;
  }
  return Error{ECANCELED, "the domain has ended"};
}

void DeviceDomain::RefreshPort() {
  const std::lock_guard newest_wins(refreshing_);
  const auto in_use = Begin();
  if (!in_use.ok()) return;
  const Result<verbs::Port> read = verbs::ReadPort(creating_->context, rail_.port, rail_);
  const std::lock_guard lock(port_mutex_);
  if (read.ok()) {
    port_ = *read;
  } else {
    port_ = {.device = rail_.device, .number = rail_.port, .state = IBV_PORT_DOWN};
  }
}

bool DeviceDomain::TakeAbandoned(QpId id) {
  const std::lock_guard lock(abandoned_mutex_);
  return abandoned_.erase(id) != 0;
}

Result<verbs::Qpn> DeviceDomain::CreateQp(QpId id, const std::vector<verbs::QpChange>& changes) {
  if (TakeAbandoned(id)) return Error{ECANCELED, "nobody wants the QP any more"};
  XRCM_ASSIGN_OR_RETURN(const auto in_use, Begin());
  XRCM_ASSIGN_OR_RETURN(verbs::ReceiveQp qp, verbs::ReceiveQp::Create(creating_->domain));
  FaultPoint("create.created");
  for (const verbs::QpChange& change : changes) XRCM_RETURN_IF_ERROR(qp.Modify(change));
  const verbs::Qpn qpn = qp.qpn();
  Shard& shard = ShardOf(id);
  const std::lock_guard lock(shard.mutex);
  shard.qps.emplace(id, std::move(qp));
  return qpn;
}

template <typename T, typename Action>
Result<T> DeviceDomain::WithQp(QpId id, Action action) {
  XRCM_ASSIGN_OR_RETURN(const auto in_use, Begin());
  Shard& shard = ShardOf(id);
  const std::lock_guard lock(shard.mutex);
  const auto held = shard.qps.find(id);
  if (held == shard.qps.end()) return QpEnded();
  return std::visit(action, held->second);
}

Status DeviceDomain::ModifyQp(QpId id, const verbs::QpChange& change) {
  const Status modified = WithQp<void>(id, [&](auto& qp) -> Status {
    // Jobs run in any order, and this one could make a released QP receive again.
    if (ShardOf(id).stopped.contains(id)) return QpEnded();
    return qp.Modify(change);
  });
  FaultPoint("modify.modified");
  return modified;
}

Result<ibv_qp_attr> DeviceDomain::QueryQp(QpId id) {
  XRCM_ASSIGN_OR_RETURN(const verbs::QpAttributes attributes,
                        WithQp<verbs::QpAttributes>(id, [](auto& qp) { return qp.Query(); }));
  return attributes.attr;
}

Result<bool> DeviceDomain::StopQp(QpId id) {
  TakeAbandoned(id);
  const Result<bool> stopped = WithQp<bool>(id, [&](auto& qp) {
    Result<bool> moved = MoveToError(qp);
    if (moved.ok()) ShardOf(id).stopped.insert(id);
    return moved;
  });
  FaultPoint("release.stopped");
  return stopped;
}

Result<bool> DeviceDomain::StopQpForReset(QpId id, const verbs::QpChange& change) {
  if (!verbs::ExplainRefusal(IBV_QPT_XRC_RECV, IBV_QPS_RTR, change).empty()) return false;
  return WithQp<bool>(id, Overloaded{
                              [](verbs::ReceiveQp& created) { return MoveToError(created); },
                              [](verbs::OpenedReceiveQp&) { return Result<bool>(false); },
                          });
}

bool DeviceDomain::StopAllQps() {
  Cancel();
  const std::lock_guard alone(in_use_);
  if (creating_->context.Removed()) return false;
  bool any = false;
  for (Shard& shard : shards_) {
    for (auto& [id, qp] : shard.qps) {
      const Result<bool> moved = std::visit([](auto& held) { return MoveToError(held); }, qp);
      if (!moved.ok()) Log(Severity::kWarning, "close", moved.error().message);
      any |= moved.ok() && *moved;
    }
  }
  return any;
}

Status DeviceDomain::FreeQp(QpId id) {
  XRCM_ASSIGN_OR_RETURN(const auto in_use, Begin());
  Shard& shard = ShardOf(id);
  std::unique_lock lock(shard.mutex);
  auto held = shard.qps.extract(id);
  if (auto* created = held ? std::get_if<verbs::ReceiveQp>(&held.mapped()) : nullptr) {
    lock.unlock();
    const Status destroyed = created->Destroy();
    lock.lock();
    if (!destroyed.ok()) {
      shard.qps.insert(std::move(held));
      return destroyed;
    }
  }
  shard.stopped.erase(id);
  FaultPoint("release.freed");
  return {};
}

}  // namespace xrcm::daemon

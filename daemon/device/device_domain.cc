#include "daemon/device/device_domain.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <future>
#include <thread>

#include "base/try.h"
#include "daemon/core/effects.h"
#include "daemon/system/fault_point.h"
#include "daemon/system/log.h"
#include "proto/counter_file.h"
#include "verbs_core/port.h"

namespace xrcm::daemon {
namespace {

constexpr size_t kAdoptingThreads = 4;

// Whoever can open this file can join the XRC domain. Mode 0 keeps others from opening it through
// /proc. Clients keep their counters in it, and each page counts as the memory of the client that
// first writes to it. The seals keep one client from cutting the file short under the others.
Result<Fd> CreateDomainFile() {
  // A larger size would raise SIGXFSZ. The clients whose slots do not fit share no counters.
  rlimit largest{};
  getrlimit(RLIMIT_FSIZE, &largest);
  const auto size =
      static_cast<off_t>(std::min<rlim_t>(protocol::kCounterFileBytes, largest.rlim_cur));
  Fd file(memfd_create("xrcm-domain", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || fchmod(file.get(), 0) != 0 || ftruncate(file.get(), size) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL) != 0) {
    return SystemError(errno, "create a domain's file");
  }
  return file;
}

// An empty list of devices may be a temporary fault of libibverbs. A list of other devices shows
// that this one has gone, and waiting for it would only hold up the rails that work.
bool OnlyOthersAreListed(const std::string& device) {
  const Result<std::vector<std::string>> listed = verbs::ListDevices();
  return listed.ok() && std::ranges::count(*listed, device) == 0;
}

Error QpEnded() { return {EINVAL, "the receive QP was destroyed meanwhile"}; }

bool HasNeverReceived(ibv_qp_state state) {
  return state == IBV_QPS_RESET || state == IBV_QPS_INIT;
}

// After a success the QP receives nothing. Returns true if it may still have a receive to flush.
template <typename AnyHandle>
Result<bool> MoveToError(AnyHandle& qp) {
  // A QP gets from RESET or INIT to RTR only by a modify, so the cached state is enough here.
  if (HasNeverReceived(qp.cached_state())) return false;
  const Status moved = qp.Modify(verbs::ToError());
  if (moved.ok()) return true;
  // The move can fail harmlessly: an adopted QP may be in RESET, from where it cannot go to ERR,
  // and any QP may have gone to ERR by itself.
  const Result<ibv_qp_state> state = qp.State();
  if (state.ok() && (HasNeverReceived(*state) || *state == IBV_QPS_ERR))
    return *state == IBV_QPS_ERR;
  return moved.error();
}

// Moves out the entries for which `chosen` holds.
template <typename Predicate>
std::vector<Parked> ExtractIf(std::vector<Parked>& parked, Predicate chosen) {
  const auto first = std::partition(parked.begin(), parked.end(), std::not_fn(chosen));
  std::vector<Parked> taken(std::make_move_iterator(first), std::make_move_iterator(parked.end()));
  parked.erase(first, parked.end());
  return taken;
}

}  // namespace

bool RetryBudget::TryAgainAfter(const Error& error) {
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
  if (Status started = domain->OpenAndPark(); !started.ok()) {
    std::ignore = domain->Close();
    return started.error();
  }
  return domain;
}

Status DeviceDomain::OpenAndPark() {
  XRCM_ASSIGN_OR_RETURN(file_, CreateDomainFile());
  XRCM_ASSIGN_OR_RETURN(creating_, OpenContext(O_CREAT));
  // The port is read again, because a change before the context was open raised no event.
  XRCM_ASSIGN_OR_RETURN(port_, verbs::ReadPort(creating_->context, rail_.port, rail_));
  XRCM_RETURN_IF_ERROR(verbs::CheckActive(port_));
  FaultPoint("open.opened");
  XRCM_RETURN_IF_ERROR(Park(ParkedName(id_, Role::kFile, 0), file_.get()));
  XRCM_RETURN_IF_ERROR(ParkContext(*creating_, Role::kCreating));
  FaultPoint("open.parked");
  return {};
}

Result<std::shared_ptr<DeviceDomain>> DeviceDomain::Adopt(DomainId id, const verbs::RailSpec& rail,
                                                          std::vector<Parked> parked,
                                                          const std::map<QpId, verbs::Qpn>& qps,
                                                          std::vector<QpId>& missing,
                                                          RetryBudget& retries) {
  std::shared_ptr<DeviceDomain> domain(new DeviceDomain(id, rail));
  if (Status taken = domain->TakeOver(parked, qps, missing, retries); !taken.ok()) {
    std::ignore = Unpark(parked);
    std::ignore = domain->Close();
    return taken.error();
  }
  return domain;
}

// Each open is a system call, and the daemon serves nobody until the last has returned.
std::map<QpId, verbs::Qpn> DeviceDomain::OpenInParallel(const std::map<QpId, verbs::Qpn>& qps) {
  const auto open_share = [&](size_t share) {
    std::map<QpId, verbs::Qpn> failed;
    for (const auto& [id, qpn] : qps) {
      // Each shard belongs to one thread, so no lock is needed.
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

// The steps are ordered so that the daemon may die at any of them: some parked context always holds
// the XRC domain and each QP that has a row.
Status DeviceDomain::TakeOver(std::vector<Parked>& parked, const std::map<QpId, verbs::Qpn>& qps,
                              std::vector<QpId>& missing, RetryBudget& retries) {
  std::vector<Parked> files =
      ExtractIf(parked, [](auto& each) { return each.role == Role::kFile; });
  if (files.empty()) {
    return Error{ENOENT,
                 StoreCapacity() == 0
                     ? "there is no descriptor store; run xrcmd under its systemd unit"
                     : "its descriptors are not in the store, which `systemctl stop` empties"};
  }
  file_ = std::move(files.front().fd);

  // Once an adoption has parked its context, all older contexts are needless. They are dropped
  // first, so that a daemon that keeps dying in this function does not overflow the store.
  uint64_t last_adoption = 0;
  for (const Parked& each : parked) {
    last_serial_ = std::max(last_serial_, each.serial);
    if (each.role == Role::kAdopting) last_adoption = std::max(last_adoption, each.serial);
  }
  XRCM_RETURN_IF_ERROR(
      Unpark(ExtractIf(parked, [&](auto& each) { return each.serial < last_adoption; })));

  XRCM_ASSIGN_OR_RETURN(adopting_, OpenContext(retries));
  for (const auto& [id, qpn] : OpenInParallel(qps)) {
    auto opened = verbs::OpenedReceiveQp::Open(adopting_->domain, qpn);
    while (!opened.ok() && opened.code() != EINVAL && opened.code() != EOPNOTSUPP) {
      if (adopting_->context.Removed()) return LostWithDevice();
      if (!retries.TryAgainAfter(opened.error())) break;
      opened = verbs::OpenedReceiveQp::Open(adopting_->domain, qpn);
    }
    if (opened.ok()) {
      ShardOf(id).qps.emplace(id, *std::move(opened));
    } else {
      missing.push_back(id);
    }
  }
  FaultPoint("adopt.opened");
  XRCM_RETURN_IF_ERROR(ParkContext(*adopting_, Role::kAdopting));
  FaultPoint("adopt.parked");
  XRCM_RETURN_IF_ERROR(Unpark(std::exchange(parked, {})));
  FaultPoint("adopt.unparked");

  XRCM_ASSIGN_OR_RETURN(creating_, OpenContext(retries));
  XRCM_RETURN_IF_ERROR(ParkContext(*creating_, Role::kCreating));
  if (missing.size() == qps.size()) XRCM_RETURN_IF_ERROR(DiscardContext(std::move(adopting_)));
  RefreshPort();
  FaultPoint("adopt.done");
  return {};
}

Result<size_t> DeviceDomain::Rotate() {
  const std::lock_guard one_at_a_time(rotating_);
  XRCM_ASSIGN_OR_RETURN(const auto in_use, LockAgainstClose());
  std::vector<std::pair<QpId, verbs::Qpn>> survivors;
  for (Shard& shard : shards_) {
    const std::lock_guard lock(shard.mutex);
    for (const auto& [id, qp] : shard.qps) {
      if (auto* adopted = std::get_if<verbs::OpenedReceiveQp>(&qp)) {
        survivors.emplace_back(id, adopted->qpn());
      }
    }
  }

  std::unique_ptr<ParkedContext> next;
  if (!survivors.empty()) {
    XRCM_ASSIGN_OR_RETURN(next, OpenContext());
    std::vector<std::pair<QpId, verbs::OpenedReceiveQp>> handles;
    for (const auto& [id, qpn] : survivors) {
      XRCM_ASSIGN_OR_RETURN(auto handle, verbs::OpenedReceiveQp::Open(next->domain, qpn));
      handles.emplace_back(id, std::move(handle));
    }
    FaultPoint("rotate.opened");
    XRCM_RETURN_IF_ERROR(ParkContext(*next, Role::kRotated));
    FaultPoint("rotate.parked");
    for (auto& [id, handle] : handles) {
      Shard& shard = ShardOf(id);
      const std::lock_guard lock(shard.mutex);
      // A QP that was released meanwhile is freed by the next rotation.
      if (auto held = shard.qps.find(id); held != shard.qps.end()) held->second = std::move(handle);
    }
  }
  XRCM_RETURN_IF_ERROR(DiscardContext(std::exchange(adopting_, std::move(next))));
  FaultPoint("rotate.unparked");
  return survivors.size();
}

Status DeviceDomain::Close() {
  Cancel();
  const std::lock_guard alone(in_use_);
  // The kernel would destroy the QPs with the context, but libibverbs would leak its records of
  // them.
  for (Shard& shard : shards_) shard.qps.clear();
  spares_.clear();
  if (creating_) std::ignore = creating_->domain.Destroy();
  FaultPoint("close.emptied");
  const Status steps[] = {Unpark(ParkedName(id_, Role::kFile, 0)),
                          DiscardContext(std::move(adopting_)),
                          DiscardContext(std::move(creating_))};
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
Result<std::unique_ptr<DeviceDomain::ParkedContext>> DeviceDomain::OpenContext(int oflag) const {
  auto opened = std::make_unique<ParkedContext>();
  XRCM_ASSIGN_OR_RETURN(opened->context, verbs::Context::Open(rail_.device));
  Result<verbs::XrcDomain> domain = verbs::XrcDomain::Open(opened->context, file_.get(), oflag);
  if (domain.code() == ENOENT) return LostWithDevice();
  XRCM_ASSIGN_OR_RETURN(opened->domain, std::move(domain));
  return opened;
}

Result<std::unique_ptr<DeviceDomain::ParkedContext>> DeviceDomain::OpenContext(
    RetryBudget& retries) const {
  while (true) {
    auto opened = OpenContext();
    if (opened.ok() || opened.code() == ESTALE) return opened;
    if (OnlyOthersAreListed(rail_.device)) return LostWithDevice();
    if (!retries.TryAgainAfter(opened.error())) return opened;
  }
}

Status DeviceDomain::ParkContext(ParkedContext& opened, Role role) {
  opened.parked_as = ParkedName(id_, role, ++last_serial_);
  return Park(opened.parked_as, opened.context.cmd_fd());
}

Status DeviceDomain::DiscardContext(std::unique_ptr<ParkedContext> opened) {
  if (!opened || opened->parked_as.empty()) return {};
  XRCM_RETURN_IF_ERROR(Unpark(opened->parked_as));
  return AwaitStore();
}

Result<std::shared_lock<std::shared_mutex>> DeviceDomain::LockAgainstClose() {
  // This never blocks, so that no thread has to wait for a long Close.
  if (!cancelled_) {
    std::shared_lock lock(in_use_, std::try_to_lock);
    if (lock && !cancelled_) return lock;
  }
  return Error{ECANCELED, "the domain has ended"};
}

void DeviceDomain::RefreshPort() {
  const std::lock_guard newest_wins(refreshing_);
  const auto in_use = LockAgainstClose();
  if (!in_use.ok()) return;
  const Result<verbs::Port> read = verbs::ReadPort(creating_->context, rail_.port, rail_);
  const std::lock_guard lock(port_mutex_);
  if (read.ok()) {
    port_ = *read;
  } else {
    port_ = {.device = rail_.device, .number = rail_.port, .state = IBV_PORT_DOWN};
  }
}

bool DeviceDomain::TakeExpected(QpId id) {
  const std::lock_guard lock(expected_mutex_);
  return expected_.erase(id) != 0;
}

Result<verbs::ReceiveQp> DeviceDomain::CreateQpInInit(const verbs::Port& local) {
  XRCM_ASSIGN_OR_RETURN(verbs::ReceiveQp qp, verbs::ReceiveQp::Create(creating_->domain));
  XRCM_RETURN_IF_ERROR(qp.Modify(verbs::ReceiveQpToInit(local)));
  return qp;
}

Status DeviceDomain::CreateSpareQp() {
  XRCM_ASSIGN_OR_RETURN(const auto in_use, LockAgainstClose());
  const verbs::Port local = port();
  std::unique_lock lock(spares_mutex_);
  ++spares_under_way_;
  lock.unlock();
  Result<verbs::ReceiveQp> qp = CreateQpInInit(local);
  lock.lock();
  --spares_under_way_;
  spare_created_.notify_all();
  if (!qp.ok()) return qp.error();
  spares_.push_back({*std::move(qp), local});
  return {};
}

Status DeviceDomain::DestroySpareQps() {
  XRCM_ASSIGN_OR_RETURN(const auto in_use, LockAgainstClose());
  std::vector<SpareQp> doomed;  // They go after the lock.
  const std::lock_guard lock(spares_mutex_);
  doomed.swap(spares_);
  return {};
}

verbs::ReceiveQp DeviceDomain::TakeSpareQp(const verbs::Port& local) {
  std::unique_lock lock(spares_mutex_);
  // The core also counts those that are being created.
  spare_created_.wait(lock, [this] { return !spares_.empty() || spares_under_way_ == 0; });
  if (spares_.empty()) return {};
  SpareQp spare = std::move(spares_.back());
  spares_.pop_back();
  lock.unlock();
  return spare.port == local ? std::move(spare.qp) : verbs::ReceiveQp();
}

Result<verbs::Qpn> DeviceDomain::CreateQp(QpId id, const std::optional<ToRtr>& to_rtr) {
  XRCM_ASSIGN_OR_RETURN(const auto in_use, LockAgainstClose());
  // Even for a QP that was abandoned, since the core no longer counts this spare.
  verbs::ReceiveQp qp =
      to_rtr && to_rtr->take_spare ? TakeSpareQp(to_rtr->local) : verbs::ReceiveQp();
  if (!TakeExpected(id)) return Error{ECANCELED, "nobody wants the QP any more"};
  if (!qp) {
    XRCM_ASSIGN_OR_RETURN(
        qp, to_rtr ? CreateQpInInit(to_rtr->local) : verbs::ReceiveQp::Create(creating_->domain));
  }
  FaultPoint("create.created");
  if (to_rtr) XRCM_RETURN_IF_ERROR(qp.Modify(to_rtr->change));
  const verbs::Qpn qpn = qp.qpn();
  Shard& shard = ShardOf(id);
  const std::lock_guard lock(shard.mutex);
  shard.qps.emplace(id, std::move(qp));
  return qpn;
}

template <typename T, typename Action>
Result<T> DeviceDomain::WithQp(QpId id, Action action) {
  XRCM_ASSIGN_OR_RETURN(const auto in_use, LockAgainstClose());
  Shard& shard = ShardOf(id);
  const std::lock_guard lock(shard.mutex);
  const auto held = shard.qps.find(id);
  if (held == shard.qps.end()) return QpEnded();
  return std::visit(action, held->second);
}

Status DeviceDomain::ModifyQp(QpId id, const verbs::QpChange& change) {
  const Status modified = WithQp<void>(id, [&](auto& qp) -> Status {
    // Jobs run in any order, so a late modify could otherwise make a released QP receive again.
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
  XRCM_ASSIGN_OR_RETURN(const auto in_use, LockAgainstClose());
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

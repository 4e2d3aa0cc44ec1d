// One domain as the device has it: its file, its contexts and its receive QPs. Any thread may call
// it, and all calls but the inline ones may block.
//
// The kernel's objects belong to a context's cmd_fd, of which systemd keeps a copy. So they outlast
// this process, and end only through Close.
#ifndef DAEMON_DEVICE_DEVICE_DOMAIN_H_
#define DAEMON_DEVICE_DEVICE_DOMAIN_H_

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <shared_mutex>
#include <variant>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "daemon/core/types.h"
#include "daemon/device/parked.h"
#include "verbs_core/qp.h"

namespace xrcm::daemon {

// Outwaits a failure that may pass, such as a full node's or a provider's in mid-upgrade, since
// giving up on an adoption ends a job. All domains of one start share it.
class Patience {
 public:
  // Pauses first. False once the time is used up.
  bool TryAgainAfter(const Error& error);

 private:
  int pauses_left_ = 100;
};

class DeviceDomain {
 public:
  static Result<std::shared_ptr<DeviceDomain>> Create(DomainId id, const verbs::RailSpec& rail);

  // Takes over what earlier daemons parked, however many died half-way. `rail` names the device and
  // port. QPs that cannot be had are added to `missing`. After a failure nothing stays parked.
  static Result<std::shared_ptr<DeviceDomain>> Adopt(DomainId id, const verbs::RailSpec& rail,
                                                     std::vector<Parked> parked,
                                                     const std::map<QpId, verbs::Qpn>& qps,
                                                     std::vector<QpId>& missing,
                                                     Patience& patience);

  // These three are good until Close.
  int file() const { return file_.get(); }
  int async_fd() const { return creating_->context.async_fd(); }
  Result<std::optional<verbs::AsyncEvent>> NextEvent() const {
    return creating_->context.NextEvent();
  }

  const verbs::RailSpec& rail() const { return rail_; }
  verbs::Port port() const {
    const std::lock_guard lock(port_mutex_);
    return port_;
  }
  // A port that cannot be read counts as down.
  void RefreshPort();

  // Leaves nothing behind if one of the changes fails.
  Result<verbs::Qpn> CreateQp(QpId id, const std::vector<verbs::QpChange>& changes);
  // Makes its CreateQp fail with ECANCELED, unless that has begun. It does not block.
  void AbandonQp(QpId id) {
    const std::lock_guard lock(abandoned_mutex_);
    abandoned_.insert(id);
  }
  Status ModifyQp(QpId id, const verbs::QpChange& change);
  Result<ibv_qp_attr> QueryQp(QpId id);

  // A QP that is destroyed or reset in the middle of a message keeps the SRQ's buffer for good,
  // whereas in ERR it gives the buffer back. So one of these three comes first. They give whether a
  // QP has gone to ERR, and the caller then allows it time to do that.
  //
  // After a success the QP receives nothing, and can no longer be modified.
  Result<bool> StopQp(QpId id);
  // Does nothing unless `change` is a move to RESET that the QP will accept.
  Result<bool> StopQpForReset(QpId id, const verbs::QpChange& change);
  // Includes Cancel. It carries on past a QP that refuses, since Close will end that one too.
  bool StopAllQps();

  // After StopQp. An adopted QP stays on the device until Rotate. A failure leaves the QP as it
  // was.
  Status FreeQp(QpId id);
  // Frees the adopted QPs that were released, by moving the others to a new context. Gives how
  // many it moved.
  Result<size_t> Rotate();

  // Makes the calls that have not begun fail with ECANCELED.
  void Cancel() { cancelled_ = true; }
  // Waits for those that have, and frees everything.
  Status Close();

 private:
  // A context with its handle on the XRC domain.
  struct Holder {
    // Closing the handle would act on the parked copy too.
    ~Holder() { domain.Abandon(); }

    std::string parked_as;
    verbs::Context context;
    verbs::XrcDomain domain;
  };
  using AnyQp = std::variant<verbs::ReceiveQp, verbs::OpenedReceiveQp>;
  // Calls on one QP take turns. A lock for each QP would cost more memory than the rare collision
  // costs time.
  struct Shard {
    std::mutex mutex;
    absl::btree_map<QpId, AnyQp> qps;
    absl::btree_set<QpId> stopped;
  };

  DeviceDomain(DomainId id, verbs::RailSpec rail) : id_(id), rail_(std::move(rail)) {}

  Status Start();
  Status TakeOver(std::vector<Parked>& parked, const std::map<QpId, verbs::Qpn>& qps,
                  std::vector<QpId>& missing, Patience& patience);
  // Gives those that it could not open.
  std::map<QpId, verbs::Qpn> OpenInParallel(const std::map<QpId, verbs::Qpn>& qps);
  // Without O_CREAT, ESTALE says that the device has lost the domain.
  Result<std::unique_ptr<Holder>> OpenHolder(int oflag = 0) const;
  Result<std::unique_ptr<Holder>> OpenHolder(Patience& patience) const;
  Error LostWithDevice() const;
  bool TakeAbandoned(QpId id);
  Status ParkHolder(Holder& holder, Role role);
  static Status DiscardHolder(std::unique_ptr<Holder> holder);
  // Keeps Close waiting for as long as the lock is held.
  Result<std::shared_lock<std::shared_mutex>> Begin();
  Shard& ShardOf(QpId id) { return shards_[Raw(id) % shards_.size()]; }
  template <typename T, typename Action>
  Result<T> WithQp(QpId id, Action action);

  const DomainId id_;
  verbs::RailSpec rail_;
  Fd file_;
  uint64_t last_serial_ = 0;
  std::unique_ptr<Holder> creating_;
  std::unique_ptr<Holder> adopting_;  // Under rotating_.
  std::array<Shard, 64> shards_;

  std::atomic<bool> cancelled_ = false;
  std::shared_mutex in_use_;
  std::mutex abandoned_mutex_;
  std::set<QpId> abandoned_;
  std::mutex rotating_;
  std::mutex refreshing_;
  mutable std::mutex port_mutex_;
  verbs::Port port_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_DEVICE_DOMAIN_H_

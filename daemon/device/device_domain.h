// One domain's objects on the device: its file, its verbs contexts and its receive QPs. The
// Executor shares it with the jobs that are running. Any thread may call it, and all calls but the
// inline ones may block.
//
// The kernel's objects belong to a context's cmd_fd. The daemon parks that descriptor: it gives a
// copy to systemd's descriptor store. So the objects outlast this process, and end only through
// Close.
#ifndef DAEMON_DEVICE_DEVICE_DOMAIN_H_
#define DAEMON_DEVICE_DEVICE_DOMAIN_H_

#include <array>
#include <atomic>
#include <condition_variable>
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

// How long a starting daemon retries failures that may be temporary, as when the node is out of
// memory or rdma-core is being upgraded. Giving up on a domain ends the MPI job that uses it. All
// domains of one start share one budget, of 20 s.
class RetryBudget {
 public:
  // Logs the error, pauses, and returns true. Returns false once the budget is used up.
  bool TryAgainAfter(const Error& error);

 private:
  int pauses_left_ = 100;
};

class DeviceDomain {
 public:
  static Result<std::shared_ptr<DeviceDomain>> Create(DomainId id, const verbs::RailSpec& rail);

  // Takes over the descriptors that earlier daemons parked, even if several of them died half-way
  // through this step. `rail` names the device and port. QPs that cannot be opened are added to
  // `missing`. After a failure, nothing stays parked.
  static Result<std::shared_ptr<DeviceDomain>> Adopt(DomainId id, const verbs::RailSpec& rail,
                                                     std::vector<Parked> parked,
                                                     const std::map<QpId, verbs::Qpn>& qps,
                                                     std::vector<QpId>& missing,
                                                     RetryBudget& retries);

  // These three are valid until Close.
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

  // Call it before queueing the QP's CreateQp. It does not block.
  void ExpectQp(QpId id) {
    const std::lock_guard lock(expected_mutex_);
    expected_.insert(id);
  }
  struct ToRtr {
    verbs::Port local;
    verbs::QpChange change;  // From INIT.
    bool take_spare = false;
  };
  // Without `to_rtr`, the QP stays in RESET. A failure leaves nothing behind.
  Result<verbs::Qpn> CreateQp(QpId id, const std::optional<ToRtr>& to_rtr);
  Status CreateSpareQp();
  Status DestroySpareQps();
  // Makes the QP's CreateQp fail with ECANCELED, unless that has started. It does not block.
  void AbandonQp(QpId id) { TakeExpected(id); }
  Status ModifyQp(QpId id, const verbs::QpChange& change);
  Result<ibv_qp_attr> QueryQp(QpId id);

  // A QP that is destroyed or reset in the middle of a message never returns the SRQ's buffer,
  // whereas a move to ERR flushes it. So call one of the three Stop methods before a destroy or a
  // reset. Each returns true if a QP has gone to ERR, and the caller must then allow time for the
  // flush.
  //
  // After a success the QP receives nothing, and can no longer be modified.
  Result<bool> StopQp(QpId id);
  // `change` is the move to RESET that will follow. Does nothing if that move is going to be
  // refused, because it is invalid or the QP is adopted.
  Result<bool> StopQpForReset(QpId id, const verbs::QpChange& change);
  // Calls Cancel first. It carries on if a QP refuses, since Close will destroy that one anyway.
  bool StopAllQps();

  // After StopQp. An adopted QP stays on the device until Rotate. A failure leaves the QP as it
  // was.
  Status FreeQp(QpId id);
  // Frees the adopted QPs that were released: it opens the other adopted QPs in a new context, and
  // closes the old one. Returns how many it opened.
  Result<size_t> Rotate();

  // Makes the calls that have not started fail with ECANCELED.
  void Cancel() { cancelled_ = true; }
  // Calls Cancel, waits for the calls that have started, and frees everything.
  Status Close();

 private:
  // A verbs context, with its handle on the XRC domain and its name in the descriptor store.
  struct ParkedContext {
    // The handle is not closed, because that would also close it for the parked copy of the
    // context.
    ~ParkedContext() { domain.Abandon(); }

    std::string parked_as;
    verbs::Context context;
    verbs::XrcDomain domain;
  };
  using AnyQp = std::variant<verbs::ReceiveQp, verbs::OpenedReceiveQp>;
  // Calls on one QP must not overlap. The QPs share a few locks, since one lock for each QP would
  // cost much memory, and collisions are rare.
  struct Shard {
    std::mutex mutex;
    absl::btree_map<QpId, AnyQp> qps;
    absl::btree_set<QpId> stopped;
  };

  struct SpareQp {
    verbs::ReceiveQp qp;
    verbs::Port port;  // As it was at the move to INIT.
  };

  DeviceDomain(DomainId id, verbs::RailSpec rail) : id_(id), rail_(std::move(rail)) {}

  Status OpenAndPark();
  Status TakeOver(std::vector<Parked>& parked, const std::map<QpId, verbs::Qpn>& qps,
                  std::vector<QpId>& missing, RetryBudget& retries);
  // Returns the QPs that it could not open.
  std::map<QpId, verbs::Qpn> OpenInParallel(const std::map<QpId, verbs::Qpn>& qps);
  // Without O_CREAT, it fails with ESTALE if the device no longer has the XRC domain.
  Result<std::unique_ptr<ParkedContext>> OpenContext(int oflag = 0) const;
  Result<std::unique_ptr<ParkedContext>> OpenContext(RetryBudget& retries) const;
  Error LostWithDevice() const;
  bool TakeExpected(QpId id);
  Result<verbs::ReceiveQp> CreateQpInInit(const verbs::Port& local);
  // Empty if there is none for the port as it is now.
  verbs::ReceiveQp TakeSpareQp(const verbs::Port& local);
  Status ParkContext(ParkedContext& opened, Role role);
  static Status DiscardContext(std::unique_ptr<ParkedContext> opened);
  // Close waits for as long as the returned lock is held. Fails after Cancel.
  Result<std::shared_lock<std::shared_mutex>> LockAgainstClose();
  Shard& ShardOf(QpId id) { return shards_[Raw(id) % shards_.size()]; }
  template <typename T, typename Action>
  Result<T> WithQp(QpId id, Action action);

  const DomainId id_;
  verbs::RailSpec rail_;
  Fd file_;
  uint64_t last_serial_ = 0;
  std::unique_ptr<ParkedContext> creating_;  // Holds the QPs that this daemon created.
  std::unique_ptr<ParkedContext> adopting_;  // Holds the adopted QPs. Guarded by rotating_.
  std::array<Shard, 64> shards_;

  std::atomic<bool> cancelled_ = false;
  std::shared_mutex in_use_;
  std::mutex expected_mutex_;
  std::set<QpId> expected_;  // The QPs that are still wanted, and whose CreateQp has not started.
  std::mutex spares_mutex_;
  std::condition_variable spare_created_;
  size_t spares_under_way_ = 0;
  std::vector<SpareQp> spares_;
  std::mutex rotating_;
  std::mutex refreshing_;
  mutable std::mutex port_mutex_;
  verbs::Port port_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_DEVICE_DOMAIN_H_

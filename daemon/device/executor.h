// Carries out the core's jobs on the device, and reports the device's events to a Listener. It
// knows nothing else of the core. The Daemon owns it. Loop thread only; the verbs run on worker
// pools of each rail, so that a slow or failing adapter holds up nothing else.
#ifndef DAEMON_DEVICE_EXECUTOR_H_
#define DAEMON_DEVICE_EXECUTOR_H_

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/adoption.h"
#include "daemon/core/effects.h"
#include "daemon/device/device_domain.h"
#include "daemon/device/fabric_watch.h"
#include "daemon/device/inspector.h"
#include "daemon/device/last_wqe_waits.h"
#include "daemon/device/probes.h"
#include "daemon/device/route_cache.h"
#include "daemon/system/loop.h"
#include "daemon/system/worker_pool.h"

namespace xrcm::daemon {

class Executor {
 public:
  // Called on the loop thread.
  class Listener {
   public:
    virtual void OnQpEvent(DomainId domain, uint32_t qpn, ibv_event_type type) = 0;
    // The port's attributes were queried again. They may be unchanged.
    virtual void OnPortRead(DomainId domain, const v1::Port& port) = 0;
    virtual void OnDeviceLost(DomainId domain, const std::string& symptom) = 0;
    // libibverbs keeps its record of each QP handle that a rotation replaces, and by now there are
    // very many. Only a restart of the process frees them.
    virtual void OnTooManyLeakedHandles(size_t count) = 0;

   protected:
    ~Listener() = default;
  };

  // `node` is this node's name, for error messages.
  Executor(Loop& loop, Listener& listener, std::string node)
      : loop_(loop), listener_(listener), node_(std::move(node)) {}

  // `rails` apply to new domains; open ones keep the settings that they were opened with. A port
  // that is down is read again every `port_poll`.
  void Configure(std::vector<verbs::RailSpec> rails, Time port_poll);

  // Adopts the stored domains, and discards the descriptors parked for any other. It blocks.
  Adoptions AdoptAll(const std::vector<StoredDomain>& stored, Inherited& inherited);

  // The job's callback may run before this returns.
  void RunJob(effect::RunJob job);

  // The file that names an open domain's XRC domain, or -1.
  int FileOf(DomainId id) const;

 private:
  struct Rail {
    explicit Rail(Loop& loop);

    // An adapter's firmware takes few commands at a time. On RoCE, a move to RTR can wait a second
    // for ARP, so one user gets only half of the threads.
    WorkerPool verbs{8, /*max_per_user=*/4};
    // Route queries and pings, which can wait for seconds on the network.
    WorkerPool network{16};
    // Reading the port after an event, which must not wait behind either of those.
    WorkerPool port{1};
    std::atomic<size_t> unfinished = 0;  // Of the jobs that RunOnDomain has given to `verbs`.
    RouteCache routes;
    std::optional<FabricWatch> fabric;  // Started by the first inspection that finds the port.
  };
  struct OpenDomain {
    std::shared_ptr<DeviceDomain> device;
    Rail* rail = nullptr;
    uint32_t uid = 0;
    TimerId port_poll{};
    std::optional<Loop::Watch> events;
  };
  // Where a job is to run.
  struct Target {
    const std::string& rail;
    DomainId domain;
  };

  template <typename T>
  using Callback = std::function<void(const Result<T>&)>;

  void StartJob(Target target, Job<job::OpenDomain> job);
  void StartJob(Target target, Job<job::CloseDomain> job);
  void StartJob(Target target, Job<job::CreateQp> job);
  void StartJob(Target target, Job<job::CreateSpareQp> job);
  void StartJob(Target target, Job<job::DestroySpareQps> job);
  void StartJob(Target target, Job<job::AbandonQp> job);
  void StartJob(Target target, Job<job::ModifyQp> job);
  void StartJob(Target target, Job<job::QueryQp> job);
  void StartJob(Target target, Job<job::DestroyQp> job);
  void StartJob(Target target, Job<job::FindFailedQps> job);
  void StartJob(Target target, Job<job::Rotate> job);
  void StartJob(Target target, Job<job::ResolvePath> job);
  void StartJob(Target target, Job<job::InspectRails> job);
  void StartJob(Target target, Job<job::OpenProbe> job);
  void StartJob(Target target, Job<job::ServeProbe> job);
  void StartJob(Target target, Job<job::RunProbe> job);
  void StartJob(Target target, Job<job::CloseProbe> job);

  // Any thread. Runs `done` on the loop.
  template <typename T>
  void PostResult(Callback<T> done, std::type_identity_t<Result<T>> result);
  // These two run `work` on a worker thread, and give its result to `done` on the loop.
  template <typename T, typename Work>
  void RunInPool(WorkerPool& pool, Callback<T> done, Work work);
  template <typename T, typename Work>
  void RunOnDomain(DomainId id, Callback<T> done, Work work);
  // Runs `stop`, and then `work`. If `stop` returns true, the QP has gone to ERR, and `work` waits
  // for its flush.
  void RunAfterFlush(DomainId id, uint32_t qpn, Callback<void> done,
                     std::function<Result<bool>(DeviceDomain&)> stop,
                     std::function<Status(DeviceDomain&)> work);
  void GetRoute(DomainId id, const std::string& peer, const v1::PortAddress& address, bool repair,
                RouteCache::Callback then);

  // The rail named "" has the pools for work that belongs to no rail.
  Rail& RailNamed(const std::string& name) { return rails_.try_emplace(name, loop_).first->second; }
  Result<verbs::RailSpec> SpecOf(const std::string& rail) const;
  void DiscardUnrecorded(const std::vector<StoredDomain>& stored,
                         std::map<DomainId, std::vector<Parked>>& parked);
  void AddDomain(DomainId id, uint32_t uid, std::shared_ptr<DeviceDomain> device);
  // On a worker thread.
  void WatchFabric(const v1::Port& port);
  void ReadEvents(DomainId id);
  void LoseDevice(DomainId id, const std::string& symptom);
  void RefreshPort(DomainId id);
  void PollPortIfDown(DomainId id);

  Loop& loop_;
  Listener& listener_;
  const std::string node_;
  std::vector<verbs::RailSpec> specs_;
  Time port_poll_{};
  std::map<std::string, Rail> rails_;
  std::map<DomainId, OpenDomain> domains_;
  size_t domains_in_store_ = 0;  // Includes those that are being opened or closed.
  size_t leaked_handles_ = 0;
  LastWqeWaits last_wqe_{loop_};
  Probes probes_;
  Inspector inspector_;  // Only the thread of `inspecting_` uses it.
  WorkerPool inspecting_{1};
};

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_EXECUTOR_H_

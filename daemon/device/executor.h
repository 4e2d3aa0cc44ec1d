// Carries out the core's jobs on the device, and reports their results and the device's events to
// the core. Loop thread only; the verbs run on a pool for each rail, so that a slow or failing
// adapter holds up nothing else.
#ifndef DAEMON_DEVICE_EXECUTOR_H_
#define DAEMON_DEVICE_EXECUTOR_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/restore.h"
#include "daemon/device/device_domain.h"
#include "daemon/device/inspector.h"
#include "daemon/device/last_wqe_waits.h"
#include "daemon/device/probes.h"
#include "daemon/system/loop.h"
#include "daemon/system/worker_pool.h"
#include "verbs_core/route.h"

namespace xrcm::daemon {

class Executor {
 public:
  Executor(Loop& loop, Node& node) : loop_(loop), node_(node) {}

  // For new domains. Those that are open keep the rail that they were opened with.
  void SetRails(std::vector<verbs::RailSpec> rails) { specs_ = std::move(rails); }

  // Adopts the node's loaded domains, and discards what is parked for any other. It blocks.
  std::map<DomainId, Result<Adoption>> AdoptAll(Inherited& inherited);

  void Run(effect::RunJob job);

  // The file that names an open domain's XRC domain, or -1.
  int FileOf(DomainId id) const;

 private:
  struct Rail {
    // An adapter's firmware takes few commands at a time. On RoCE, a move to RTR can wait a second
    // for a neighbour.
    WorkerPool verbs{8, /*max_per_user=*/4};
    // Routes and pings can wait for seconds on the network.
    WorkerPool network{16};
    // News of the port must wait behind neither.
    WorkerPool port{1};
    verbs::PathCache paths;
  };
  struct Route {
    std::string peer;
    verbs::Port local;
    verbs::PortAddress remote;
    verbs::Path path;
  };
  // Shared, since a large job's start leaves tens of thousands of jobs waiting with one each.
  using SharedRoute = std::shared_ptr<const Route>;
  using RouteUser = std::function<void(const Result<SharedRoute>&)>;
  // Jobs wait here for a route, so that a peer that does not answer ties up one thread at most.
  struct RouteLookup {
    std::string remote;  // The serialised address.
    std::optional<Result<SharedRoute>> route;
    std::vector<RouteUser> waiting;
  };
  struct OpenDomain {
    std::shared_ptr<DeviceDomain> device;
    Rail* rail = nullptr;
    uint32_t uid = 0;
    TimerId next_look{};  // At a port that is down.
    std::optional<Loop::Watch> events;
    std::map<std::string, std::shared_ptr<RouteLookup>> routes;
  };

  using DomainWork = std::function<JobResult(DeviceDomain&)>;

  void Start(const effect::RunJob& job, const job::OpenDomain& work);
  void Start(const effect::RunJob& job, const job::CloseDomain& work);
  void Start(const effect::RunJob& job, const job::CreateQp& work);
  void Start(const effect::RunJob& job, const job::AbandonQp& work);
  void Start(const effect::RunJob& job, const job::ModifyQp& work);
  void Start(const effect::RunJob& job, const job::QueryQp& work);
  void Start(const effect::RunJob& job, const job::DestroyQp& work);
  void Start(const effect::RunJob& job, const job::FindFailedQps& work);
  void Start(const effect::RunJob& job, const job::Rotate& work);
  void Start(const effect::RunJob& job, const job::ResolvePath& work);
  void Start(const effect::RunJob& job, const job::InspectRails& work);
  void Start(const effect::RunJob& job, const job::OpenProbe& work);
  void Start(const effect::RunJob& job, const job::ConnectProbe& work);
  void Start(const effect::RunJob& job, const job::CloseProbe& work);

  // Any thread.
  void Finish(JobId job, JobResult result);
  void Submit(WorkerPool& pool, JobId job, std::function<JobResult()> work);
  void OnDomain(JobId job, DomainId id, DomainWork work);
  // Runs `stop`, and then `work`. In between it awaits the QP's flush, if `stop` gives true.
  void AfterFlush(JobId job, DomainId id, uint32_t qpn,
                  std::function<Result<bool>(DeviceDomain&)> stop, DomainWork work);
  void WithRoute(DomainId id, const std::string& peer, const v1::PortAddress& address,
                 RouteUser user);
  Result<verbs::RailSpec> SpecOf(const std::string& rail) const;
  void ForgetRoute(DomainId id, const std::string& peer);
  void Add(DomainId id, uint32_t uid, std::shared_ptr<DeviceDomain> device);
  void CountLeakedHandles(size_t count);
  void ReadEvents(DomainId id);
  void LoseDevice(DomainId id, const std::string& sign);
  void RefreshPort(DomainId id);
  void LookAgainIfDown(DomainId id);

  Loop& loop_;
  Node& node_;
  std::vector<verbs::RailSpec> specs_;
  std::map<std::string, Rail> rails_;
  std::map<DomainId, OpenDomain> domains_;
  size_t domains_in_store_ = 0;  // With those that are being opened or closed.
  size_t leaked_handles_ = 0;
  LastWqeWaits last_wqe_{node_};
  Probes probes_;
  Inspector inspector_;  // For the thread of `inspecting_` only.
  WorkerPool inspecting_{1};
};

}  // namespace xrcm::daemon

#endif  // DAEMON_DEVICE_EXECUTOR_H_

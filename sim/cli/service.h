// One node's daemon, run as systemd runs a Type=notify unit with Restart=always, socket activation
// and a descriptor store. The Cluster owns it and calls it from the supervisor's loop.

#ifndef SIM_CLI_SERVICE_H_
#define SIM_CLI_SERVICE_H_

#include <deque>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "sim/cli/descriptor_store.h"
#include "sim/cli/event_loop.h"
#include "sim/cli/layout.h"
#include "sim/cli/options.h"
#include "sim/cli/posix.h"

namespace sim {

// Called once: with an empty string, or with what went wrong.
using Done = std::function<void(const std::string& error)>;

class Service {
 public:
  enum class State { kStopped, kStarting, kRunning, kStopping, kFailed };

  Service(EventLoop& loop, ClusterDir dir, std::string node, ServiceOptions options,
          std::string log_path);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;

  // Done when a daemon is ready, however many starts that takes.
  void Start(Done ready);
  // The store and the sockets stay, so callers wait as they do during a restart.
  void Stop(int signal, std::function<void()> stopped);

  // These three are for a stopped service.
  void EmptyStore() { store_.Clear(); }
  void CloseSockets();
  void EmptyRuntimeDirectory();

  // While set, a notification that carries a device's descriptor is ignored whole. That is what
  // systemd does when SELinux keeps the descriptor from it.
  void RefuseDevices(bool refuse) { refuses_devices_ = refuse; }

  // Adds NAME=VALUE entries to the first start that has none yet.
  void QueueEnvironment(std::vector<std::string> environment);

  State state() const { return state_; }
  pid_t pid() const { return pid_; }  // Zero if there is no process.
  int starts() const { return starts_; }
  // Ends that were neither clean nor by SIGKILL or SIGTERM. A restart would otherwise hide them.
  int crashes() const { return crashes_; }
  const DescriptorStore& store() const { return store_; }
  const std::string& log_path() const { return log_path_; }

 private:
  struct Passed {
    std::string name;
    int fd;
  };

  void Spawn();
  [[noreturn]] void ExecDaemon(const std::vector<Passed>& passed,
                               const std::vector<std::string>& environment) const;
  void ReadNotifications();
  void HandleNotification(const std::string& text, std::vector<Fd> fds);
  void FeedWatchdog();
  void OnExit(int wait_status);
  void FinishStart(const std::string& error);
  void Log(const std::string& message) const;

  EventLoop& loop_;
  const ClusterDir dir_;
  const std::string node_;
  const ServiceOptions options_;
  const std::string log_path_;
  Fd log_;
  Fd grpc_socket_;
  Fd handover_socket_;
  Fd notify_socket_;
  EventLoop::Subscription notifications_;
  // Whichever the state calls for: the restart delay, the watchdog, or a start's or stop's limit.
  EventLoop::Subscription timer_;
  DescriptorStore store_;
  std::minstd_rand shuffler_;

  State state_ = State::kStopped;
  pid_t pid_ = 0;
  bool refuses_devices_ = false;
  int starts_ = 0;
  int crashes_ = 0;
  int failed_starts_ = 0;
  std::deque<std::vector<std::string>> queued_environments_;
  std::vector<Done> start_waiters_;
  std::vector<std::function<void()>> stop_waiters_;
};

}  // namespace sim

#endif  // SIM_CLI_SERVICE_H_

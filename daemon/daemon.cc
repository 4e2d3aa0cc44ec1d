#include "daemon/daemon.h"

#include <sys/signalfd.h>
#include <sys/socket.h>
#include <systemd/sd-daemon.h>

#include <csignal>

#include "absl/strings/str_split.h"
#include "base/try.h"
#include "daemon/core/events.h"
#include "daemon/core/words.h"
#include "daemon/device/executor.h"
#include "daemon/monitor.h"
#include "daemon/services/handover.h"
#include "daemon/services/servers.h"
#include "daemon/services/sockets.h"
#include "daemon/startup.h"
#include "daemon/system/fault_point.h"
#include "daemon/system/log.h"
#include "daemon/system/process.h"
#include "proto/constants.h"

namespace xrcm::daemon {
namespace {

constexpr Time kLongestHeartbeat = std::chrono::seconds(10);
constexpr Time kWatchRetry = std::chrono::seconds(1);

template <typename T>
T OrDie(Result<T> result) {
  if (!result.ok()) Fatal(result.error());
  return std::move(result).value();
}

Fd CatchSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  sigset_t caught;
  sigemptyset(&caught);
  for (const int signal : {SIGHUP, SIGINT, SIGTERM}) sigaddset(&caught, signal);
  sigprocmask(SIG_BLOCK, &caught, nullptr);
  return Fd(signalfd(-1, &caught, SFD_CLOEXEC | SFD_NONBLOCK));
}

void PassCommitFaultPoints(const std::vector<RowChange>& rows, const char* side) {
  static constexpr const char* kKinds[] = {"node",       "domain", "client",     "queue",
                                           "quarantine", "qp",     "connection", "release"};
  if (!FaultPointArmed()) return;
  for (const RowChange& row : rows) {
    FaultPoint(StrCat(row.body ? "save-" : "erase-", kKinds[static_cast<int>(row.key.kind)], side));
  }
}

// Puts the running value back, and says so if the file has another.
template <typename T>
void KeepUntilRestart(const char* key, const T& running, T& wanted) {
  if (std::exchange(wanted, running) == running) return;
  Log(Severity::kWarning, nullptr, StrCat("the change to ", key, " needs a restart"));
}

class Daemon {
 public:
  Daemon(std::optional<std::string> config_path, Config config, Fd signals)
      : config_path_(std::move(config_path)),
        config_(std::move(config)),
        certificate_(OrDie(CertificateFor(config_))),
        state_(OrDie(OpenState(config_))),
        node_(*state_.node),
        signals_(std::move(signals)),
        signal_watch_(loop_, signals_.get(), [this] { ReadSignal(); }),
        monitor_(node_),
        executor_(loop_, node_),
        peers_(PeerStreams::Create(loop_, node_, monitor_.metrics())) {}

  [[noreturn]] void Run(Inherited inherited) {
    Start(inherited);
    inherited.clear();
    while (true) {
      Settle();
      const std::optional<Time> next = node_.NextTimer();
      loop_.Wait(next ? std::optional(*next - SinceBoot()) : std::nullopt);
      node_.now = SinceBoot();
      if (!next || node_.now < *next) monitor_.NoteActivity();
      loop_.Dispatch();
    }
  }

 private:
  struct WatchedProcess {
    Fd pidfd;
    std::optional<Loop::Watch> watch;
  };

  void Start(Inherited& inherited) {
    const std::string directory = config_.node.runtime_dir + "/";
    Fd grpc =
        OrDie(ListenLocally(inherited, "grpc", directory + protocol::kSocketName, SOCK_STREAM));
    Fd handover = OrDie(ListenLocally(inherited, "handover",
                                      directory + protocol::kHandoverSocketName, SOCK_SEQPACKET));
    // Even so the daemon runs: this node's own jobs need no certificate, and a reload mends it.
    if (certificate_) {
      if (Status valid = CheckCertificate(*certificate_, config_.node.name); !valid.ok()) {
        Log(Severity::kError, nullptr, valid.error().message);
      }
    }
    if (!node_.settings.restartable) {
      Log(Severity::kWarning, nullptr,
          "there is no descriptor store, so a restart will lose every domain; run xrcmd under its "
          "systemd unit");
    }
    ApplyConfig();

    const auto adoptions = executor_.AdoptAll(inherited);
    node_.now = SinceBoot();
    monitor_.metrics().CountRestarts(node_.starts);
    Resume(node_, adoptions);

    if (Status listening = peers_->Configure(config_.peers, certificate_); !listening.ok()) {
      Fatal(listening.error());
    }
    local_ = LocalServer::Start(loop_, node_, monitor_.metrics(), certificate_, std::move(grpc));
    handover_.emplace(loop_, node_, std::move(handover),
                      [this](DomainId id) { return executor_.FileOf(id); });
    monitor_.WatchRails([this] {
      Log(Severity::kInfo, nullptr,
          StrCat("xrcmd ", protocol::kRelease, " is serving ", config_.node.name));
      sd_notify(0, "READY=1");
    });
    Heartbeat();
  }

  // From the loop, so that the watchdog notices when that is stuck.
  void Heartbeat() {
    sd_notify(0, "WATCHDOG=1");
    ReportSuppressedLines();
    uint64_t watchdog_us = 0;
    const Time pause = sd_watchdog_enabled(0, &watchdog_us) > 0
                           ? std::min(Time(watchdog_us / 3), kLongestHeartbeat)
                           : kLongestHeartbeat;
    node_.At(node_.now + pause, [this](Node&) { Heartbeat(); });
  }

  // Everything that one turn of the loop changed goes into one transaction, so commits group
  // themselves under load.
  void Settle() {
    for (Batch batch = TakeBatch(node_); !batch.rows.empty() || !batch.effects.empty();
         batch = TakeBatch(node_)) {
      Commit(batch.rows);
      for (Effect& effect : batch.effects) Apply(std::move(effect));
      peers_->Flush();
      local_->Flush();
    }
  }

  void Commit(const std::vector<RowChange>& rows) {
    if (rows.empty()) return;
    PassCommitFaultPoints(rows, ".before");
    // Nobody has heard of these changes, so dying here is as safe as dying anywhere.
    if (Status committed = state_.database.Commit(rows); !committed.ok()) Fatal(committed.error());
    PassCommitFaultPoints(rows, ".after");
  }

  void Apply(Effect effect) {
    std::visit(Overloaded{
                   [&](effect::Reply& reply) { local_->Apply(std::move(reply)); },
                   [&](effect::Attached& attached) { local_->Apply(std::move(attached)); },
                   [&](effect::Notify& notify) { local_->Apply(std::move(notify)); },
                   [&](effect::Dial& dial) { peers_->Apply(std::move(dial)); },
                   [&](effect::SendRequest& send) { peers_->Apply(std::move(send)); },
                   [&](effect::SendReply& send) { peers_->Apply(std::move(send)); },
                   [&](effect::CloseStream& close) { peers_->Apply(close); },
                   [&](effect::WatchProcess& watch) { WatchProcess(watch); },
                   [&](effect::UnwatchProcess& unwatch) { processes_.erase(unwatch.client); },
                   [&](effect::RunJob& job) { executor_.Run(std::move(job)); },
                   [&](effect::Count& count) { monitor_.Count(count); },
                   [&](effect::Log& line) { Log(line.level, line.topic, line.text); },
               },
               effect);
  }

  void WatchProcess(const effect::WatchProcess& watch) {
    if (!node_.DomainOf(watch.client)) return;
    Result<Fd> pidfd = OpenProcess(watch.process);
    if (pidfd.code() == ESRCH) return ProcessExited(node_, watch.client);
    if (!pidfd.ok()) {
      Log(Severity::kError, "process", pidfd.error().message);
      node_.At(node_.now + kWatchRetry, [this, watch](Node&) { WatchProcess(watch); });
      return;
    }
    WatchedProcess& watched = processes_[watch.client];
    watched.pidfd = *std::move(pidfd);
    watched.watch.emplace(loop_, watched.pidfd.get(),
                          [this, client = watch.client] { ProcessExited(node_, client); });
  }

  void ReadSignal() {
    signalfd_siginfo signal{};
    if (read(signals_.get(), &signal, sizeof(signal)) != sizeof(signal)) return;
    if (signal.ssi_signo != SIGHUP) {
      Log(Severity::kInfo, nullptr,
          StrCat("exiting; ", node_.domains.size(),
                 node_.settings.restartable ? " domains stay parked" : " domains are lost"));
      _exit(0);
    }
    const Status reloaded = Reload();
    if (reloaded.ok()) return Log(Severity::kInfo, nullptr, "reloaded the configuration");
    monitor_.metrics().CountFailure(Metrics::Operation::kReload, reloaded.code());
    for (const absl::string_view line : absl::StrSplit(reloaded.error().message, '\n')) {
      Log(Severity::kError, nullptr, StrCat("reload failed, and the old settings stay: ", line));
    }
  }

  Status Reload() {
    XRCM_ASSIGN_OR_RETURN(Config config, LoadConfig(config_path_));
    KeepUntilRestart("[node]", config_.node, config.node);
    has_listened_ |= !config_.peers.nodes.empty();
    if (has_listened_) {
      KeepUntilRestart("peers.listen", config_.peers.listen, config.peers.listen);
      KeepUntilRestart("peers.plaintext", config_.peers.plaintext, config.peers.plaintext);
    }
    XRCM_RETURN_IF_ERROR(CheckMembership(config));
    XRCM_ASSIGN_OR_RETURN(std::optional<Certificate> certificate, CertificateFor(config));
    if (certificate) XRCM_RETURN_IF_ERROR(CheckCertificate(*certificate, config.node.name));
    XRCM_RETURN_IF_ERROR(peers_->Configure(config.peers, certificate));

    config_ = std::move(config);
    certificate_ = std::move(certificate);
    ApplyConfig();
    Reconfigure(node_, SettingsOf(config_));
    local_->Reconfigure();
    InspectRails(node_, [](Node&) {});
    return {};
  }

  void ApplyConfig() {
    constexpr Severity kByLevel[] = {Severity::kDebug, Severity::kInfo, Severity::kWarning,
                                     Severity::kError};
    SetLogThreshold(kByLevel[static_cast<int>(config_.log.level)]);
    executor_.SetRails(config_.rails);
    monitor_.Listen(config_.metrics.listen);
    monitor_.metrics().SetCertificateExpiry(certificate_ ? std::optional(certificate_->expiry)
                                                         : std::nullopt);
  }

  const std::optional<std::string> config_path_;
  Config config_;
  bool has_listened_ = false;
  std::optional<Certificate> certificate_;
  StoredState state_;
  Node& node_;
  Loop loop_;
  Fd signals_;
  Loop::Watch signal_watch_;
  Monitor monitor_;
  Executor executor_;
  std::unique_ptr<PeerStreams> peers_;
  std::unique_ptr<LocalServer> local_;
  std::optional<Handover> handover_;
  std::map<ClientId, WatchedProcess> processes_;
};

}  // namespace

void Serve(const std::optional<std::string>& config_path, Config config) {
  Fd signals = CatchSignals();
  Inherited inherited = TakeInherited();
  SetUpGrpc();
  Daemon(config_path, std::move(config), std::move(signals)).Run(std::move(inherited));
}

}  // namespace xrcm::daemon

#include "daemon/daemon.h"

#include <sys/signalfd.h>
#include <sys/socket.h>
#include <systemd/sd-daemon.h>

#include <csignal>

#include "absl/strings/str_split.h"
#include "base/try.h"
#include "daemon/activity/activity_reader.h"
#include "daemon/core/describe.h"
#include "daemon/core/node.h"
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

// Lets a test kill the daemon just before or after it commits a given kind of row.
void PassCommitFaultPoints(const std::vector<RowChange>& rows, const char* side) {
  static constexpr const char* kKinds[] = {"node",       "domain", "client",     "queue",
                                           "quarantine", "qp",     "connection", "release"};
  if (!FaultPointArmed()) return;
  for (const RowChange& row : rows) {
    FaultPoint(StrCat(row.body ? "save-" : "erase-", kKinds[static_cast<int>(row.key.kind)], side));
  }
}

// For a setting that a reload cannot change: resets `wanted` to the running value, and warns if the
// two differed.
template <typename T>
void KeepUntilRestart(const char* key, const T& running, T& wanted) {
  if (std::exchange(wanted, running) == running) return;
  Log(Severity::kWarning, nullptr, StrCat("the change to ", key, " needs a restart"));
}

class Daemon final : private Executor::Listener {
 public:
  Daemon(std::optional<std::string> config_path, Config config, Fd signals)
      : config_path_(std::move(config_path)),
        config_(std::move(config)),
        certificate_(OrDie(CertificateFor(config_))),
        state_(OrDie(OpenState(config_))),
        node_(*state_.node),
        signals_(std::move(signals)),
        signal_watch_(loop_, signals_.get(), [this] { ReadSignal(); }),
        monitor_(loop_, node_),
        executor_(loop_, *this, config_.node.name),
        peers_(PeerStreams::Create(loop_, node_, monitor_.metrics())) {}

  [[noreturn]] void Run(Inherited inherited) {
    Start(inherited);
    inherited.clear();
    loop_.AllowStandIns([this](const Loop::Task& task) {
      BeginTurn(/*has_work=*/true);
      task();
      DrainBatches();
      return node_.NextTimer();
    });
    while (true) {
      DrainBatches();
      const std::optional<Time> next = node_.NextTimer();
      BeginTurn(loop_.Wait(next ? std::optional(*next - SinceBoot()) : std::nullopt));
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
    // An invalid certificate is not fatal: jobs within this node need none, and a reload can fix
    // it.
    if (certificate_) {
      if (Status valid = CheckCertificate(*certificate_, config_.node.name); !valid.ok()) {
        Log(Severity::kError, nullptr, valid.error().message);
      }
    }
    if (StoreCapacity() == 0) {
      Log(Severity::kWarning, nullptr,
          "there is no descriptor store, so a restart will lose every domain; run xrcmd under its "
          "systemd unit");
    }
    ApplyConfig();

    const Adoptions adoptions = executor_.AdoptAll(node_.recovery().StoredDomains(), inherited);
    node_.SetTime(SinceBoot());
    monitor_.metrics().CountRestarts(node_.record().starts());
    node_.recovery().Resume(adoptions);

    if (Status listening = peers_->Configure(config_.peers, certificate_); !listening.ok()) {
      Fatal(listening.error());
    }
    local_ = LocalServer::Start(loop_, node_, monitor_.metrics(), certificate_, *peers_,
                                std::move(grpc));
    handover_.emplace(loop_, node_, std::move(handover),
                      [this](DomainId id) { return executor_.FileOf(id); });
    monitor_.WatchRails([this] {
      Log(Severity::kInfo, nullptr,
          StrCat("xrcmd ", protocol::kRelease, " is serving ", config_.node.name));
      sd_notify(0, "READY=1");
    });
    SendHeartbeat();
  }

  void BeginTurn(bool has_work) {
    node_.SetTime(SinceBoot());
    // Worker threads learn whether the store holds, and each then posts its job's result.
    if (node_.settings().restartable != StoreKeepsDomains()) node_.Reconfigure(SettingsOf(config_));
    if (has_work) monitor_.NoteActivity();
  }

  // It runs on the loop thread, so systemd's watchdog notices if that thread is stuck.
  void SendHeartbeat() {
    sd_notify(0, "WATCHDOG=1");
    ReportSuppressedLines();
    uint64_t watchdog_us = 0;
    const Time pause = sd_watchdog_enabled(0, &watchdog_us) > 0
                           ? std::min(Time(watchdog_us / 3), kLongestHeartbeat)
                           : kLongestHeartbeat;
    loop_.RunAfter(pause, [this] { SendHeartbeat(); });
  }

  // All that one turn of the loop changed goes into one transaction, so under load many requests
  // share a commit. Carrying out an effect can be an event for the core, and so make another batch.
  void DrainBatches() {
    for (Batch batch = node_.TakeBatch(); !batch.rows.empty() || !batch.effects.empty();
         batch = node_.TakeBatch()) {
      CommitRows(batch.rows);
      for (Effect& effect : batch.effects) ApplyEffect(std::move(effect));
      peers_->Flush();
      local_->Flush();
    }
  }

  void CommitRows(const std::vector<RowChange>& rows) {
    if (rows.empty()) return;
    PassCommitFaultPoints(rows, ".before");
    // No effect of this batch has been carried out, so exiting here is as safe as being killed.
    if (Status committed = state_.database.Commit(rows); !committed.ok()) {
      // Otherwise damage that the checks at start-up miss would end every later daemon too.
      if (committed.code() == EBADMSG)
        (void)SetDatabaseAside(state_.database.path(), committed.error());
      Fatal(committed.error());
    }
    PassCommitFaultPoints(rows, ".after");
  }

  void ApplyEffect(Effect effect) {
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
                   [&](effect::RunJob& job) { executor_.RunJob(std::move(job)); },
                   [&](effect::ReadActivity& read) { activity_.StartReading(std::move(read)); },
                   [&](effect::Count& count) { monitor_.CountEvent(count); },
                   [&](effect::Log& line) { Log(line.level, line.topic, line.text); },
               },
               effect);
  }

  void WatchProcess(const effect::WatchProcess& watch) {
    if (!node_.domains().client_index().FindDomainOf(watch.client)) return;
    Result<Fd> pidfd = OpenProcess(watch.process);
    if (pidfd.code() == ESRCH) return node_.OnProcessExited(watch.client);
    if (!pidfd.ok()) {
      Log(Severity::kError, "process", pidfd.error().message);
      loop_.RunAfter(kWatchRetry, [this, watch] { WatchProcess(watch); });
      return;
    }
    WatchedProcess& watched = processes_[watch.client];
    watched.pidfd = *std::move(pidfd);
    watched.watch.emplace(loop_, watched.pidfd.get(),
                          [this, client = watch.client] { node_.OnProcessExited(client); });
  }

  void OnQpEvent(DomainId domain, uint32_t qpn, ibv_event_type type) override {
    node_.OnQpEvent(domain, qpn, type);
  }

  void OnPortRead(DomainId domain, const v1::Port& port) override {
    node_.OnPortChanged(domain, port);
  }

  void OnDeviceLost(DomainId domain, const std::string& symptom) override {
    node_.OnDeviceLost(domain, symptom);
    node_.rails().Refresh();
  }

  // systemd starts the next daemon, which adopts every domain, so nothing is lost.
  void OnTooManyLeakedHandles(size_t count) override {
    Log(Severity::kInfo, nullptr,
        StrCat("restarting, to free libibverbs' records of ", count, " old QP handles"));
    _exit(0);
  }

  void ReadSignal() {
    signalfd_siginfo signal{};
    if (read(signals_.get(), &signal, sizeof(signal)) != sizeof(signal)) return;
    if (signal.ssi_signo != SIGHUP) {
      Log(Severity::kInfo, nullptr,
          StrCat("exiting; ", node_.domains().all().size(),
                 node_.settings().restartable ? " domains stay parked" : " domains are lost"));
      _exit(0);
    }
    const Status reloaded = ReloadConfig();
    if (reloaded.ok()) return Log(Severity::kInfo, nullptr, "reloaded the configuration");
    monitor_.metrics().CountFailure(Metrics::Operation::kReload, reloaded.code());
    for (const absl::string_view line : absl::StrSplit(reloaded.error().message, '\n')) {
      Log(Severity::kError, nullptr, StrCat("reload failed, and the old settings stay: ", line));
    }
  }

  Status ReloadConfig() {
    XRCM_ASSIGN_OR_RETURN(Config config, LoadConfig(config_path_));
    if (config.node.name != config_.node.name && config.peers.nodes.contains(config.node.name) &&
        !config.peers.nodes.contains(config_.node.name)) {
      return Error{EINVAL, StrCat("peers.nodes calls this node ", config.node.name, ", not ",
                                  config_.node.name, "; a new name needs a restart")};
    }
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
    node_.Reconfigure(SettingsOf(config_));
    local_->Reconfigure();
    node_.rails().Refresh();
    return {};
  }

  void ApplyConfig() {
    constexpr Severity kByLevel[] = {Severity::kDebug, Severity::kInfo, Severity::kWarning,
                                     Severity::kError};
    SetLogThreshold(kByLevel[static_cast<int>(config_.log.level)]);
    executor_.Configure(config_.rails, config_.timers.poll);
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
  ActivityReader activity_{loop_, [this](DomainId id) { return executor_.FileOf(id); }};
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

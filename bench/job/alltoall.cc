// In each round a rank sends one message to every rank. It stays within a few rounds of the
// slowest, which bounds what a queue must hold. The job ends over the fabric too: each rank marks
// its last message and reports to rank 0, and none exits until rank 0 has heard from all.
#include "bench/job/alltoall.h"

#include <sys/resource.h>

#include <csignal>
#include <cstring>
#include <set>
#include <thread>

#include "bench/job/ledger.h"
#include "bench/job/member.h"
#include "bench/job/message.h"
#include "bench/job/one_sided.h"
#include "bench/report.h"
#include "bench/statistics.h"

namespace xrcm::bench {
namespace {

// Mostly small. The last makes a message of more than one packet at any MTU.
constexpr size_t kPayloadBytes[] = {0, 1, 8, 3, 64, 0, 8, 501, 0, 24, 2100};
constexpr size_t kMaxPayload = 2100;
constexpr size_t kSendsInFlight = 128;
constexpr uint64_t kRoundsAhead = 2;
// Past this, a queue may run empty, which only makes its senders retry.
constexpr uint32_t kMaxReceives = 1024;
constexpr uint32_t kMinReceives = 64;
constexpr uint64_t kRoundsPerCheck = 16;
constexpr double kProgressSeconds = 2;
constexpr int kMaxComplaints = 5;

volatile std::sig_atomic_t end_requested = 0;

template <typename T>
std::span<const std::byte> BytesOf(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

template <typename T>
T FromBytes(std::span<const std::byte> bytes) {
  if (bytes.size() != sizeof(T)) throw std::runtime_error("the ranks run different programs");
  T value;
  std::memcpy(&value, bytes.data(), sizeof(T));
  return value;
}

// Most of the locked-memory limit is left for the rings of the connections.
uint32_t ReceivesFor(const Layout& layout) {
  rlimit limit{};
  CheckSystem(getrlimit(RLIMIT_MEMLOCK, &limit), "read the locked-memory limit");
  const uint64_t fit =
      std::max<uint64_t>(limit.rlim_cur / 4 / MessageBytes(kMaxPayload), kMinReceives);
  return std::min<uint64_t>({(2 * kRoundsAhead + 1) * layout.size(), kMaxReceives, fit});
}

void PrintTotals(const Layout& layout, const Counts& totals, double seconds, bool json) {
  const uint64_t rc_qps = totals.ranks * (totals.ranks - 1);
  Json figures = {{"ranks", totals.ranks},
                  {"nodes", layout.nodes.size()},
                  {"connect_seconds", Rounded(totals.connect_seconds)},
                  {"seconds", Rounded(seconds)},
                  {"sent", totals.sent},
                  {"received", totals.received},
                  {"rdma_checks", totals.rdma_checks},
                  {"atomic_checks", totals.atomic_checks},
                  {"lost", totals.lost},
                  {"duplicated", totals.duplicated},
                  {"reordered", totals.reordered},
                  {"corrupt", totals.corrupt},
                  {"misdelivered", totals.misdelivered}};
  if (json) {
    figures.update(
        {{"send_qps", totals.send_qps}, {"recv_qps", totals.recv_qps}, {"rc_qps_needed", rc_qps}});
  } else {
    figures["QPs used"] = std::to_string(totals.send_qps + totals.recv_qps) + " (" +
                          std::to_string(totals.send_qps) + " send, " +
                          std::to_string(totals.recv_qps) + " receive)";
    figures["RC would need"] = rc_qps;
  }
  PrintFigures(figures, json);
  std::fflush(stdout);
}

class AllToAll {
 public:
  AllToAll(const Layout& layout, const AllToAllOptions& options)
      : options_(options),
        member_(layout, {.domain = {.timeout = options.timeout},
                         .receives = ReceivesFor(layout),
                         .message_bytes = MessageBytes(kMaxPayload)}),
        job_(Checksum(std::as_bytes(std::span(member_.domain.name())))),
        outbox_(member_.domain.pd(), kSendsInFlight, MessageBytes(kMaxPayload)),
        one_sided_(member_.domain, layout.rank, layout.size()),
        peers_(layout.size()) {
    for (uint64_t slot = 0; slot < outbox_.slots(); ++slot) free_.push_back(slot);
  }

  bool Run() {
    Connect();
    const double start = Now();
    SendRounds(start);
    Conclude();
    if (layout_.rank == 0) {
      WaitFor([&] { return reported_.ranks == layout_.size() - 1; });
      counts_.Add(reported_);
      PrintTotals(layout_, counts_, Now() - start, options_.json);
      others_may_exit_ = true;
      for (uint32_t rank = 1; rank < layout_.size(); ++rank) Send(rank, Kind::kDone, 0, {});
      WaitFor([&] { return free_.size() == outbox_.slots(); });
    } else {
      others_may_exit_ = true;
      Send(0, Kind::kReport, 0, BytesOf(counts_));
      WaitFor([&] { return done_; });
    }
    return counts_.faults() == 0;
  }

 private:
  struct Peer {
    Destination destination;
    Window window;
    Ledger ledger;
    uint32_t receive_qpn = 0;  // Of its latest message.
    bool ended = false;
  };

  void Connect() {
    member_.queue.Publish(layout_.rank, 0, BytesOf(one_sided_.window())).value();
    const std::vector<Destination> destinations = member_.ConnectToAll();
    std::set<const ibv_qp*> send_qps;
    for (uint32_t rank = 0; rank < layout_.size(); ++rank) {
      peers_[rank].destination = destinations[rank];
      peers_[rank].window = FromBytes<Window>(destinations[rank].data());
      send_qps.insert(destinations[rank].qp());
    }
    counts_.send_qps = send_qps.size();
    counts_.connect_seconds = Now() - began_;
  }

  void SendRounds(double start) {
    double next_progress = start + kProgressSeconds;
    std::array<std::byte, kMaxPayload> payload;
    uint64_t round = 0;
    for (; round + 1 < rounds_ && !end_requested; ++round) {
      const double now = Now();
      if (options_.seconds > 0 && now - start >= options_.seconds) break;
      if (layout_.rank == 0 && now >= next_progress) {
        next_progress = now + kProgressSeconds;
        Say(std::to_string(static_cast<int>(now - start)) + " s, about " +
            std::to_string(round * layout_.size() * layout_.size()) + " messages");
      }
      // A rank sends only once it has connected, and this round comes after a message from each.
      if (layout_.rank == 0 && round == kRoundsAhead + 1) {
        Say("all " + std::to_string(layout_.size()) + " ranks have connected");
      }
      // Each starts at a different rank, so that they do not all send to the same one.
      for (uint32_t step = 0; step < layout_.size(); ++step) {
        const uint32_t rank = (layout_.rank + step) % layout_.size();
        Peer& peer = peers_[rank];
        WaitFor([&] { return peer.ended || peer.ledger.next() + kRoundsAhead > round; });
        if ((round + step) % kRoundsPerCheck == 0) {
          WaitFor([&] { return one_sided_.CanStart(); });
          Post(rank, one_sided_.Start(rank, peer.window));
        }
        const auto bytes =
            std::span(payload).first(kPayloadBytes[(round + step) % std::size(kPayloadBytes)]);
        FillPattern(counts_.sent++ * layout_.size() + layout_.rank, bytes);
        Send(rank, Kind::kData, round, bytes);
      }
      std::this_thread::sleep_for(options_.pause);
    }

    WaitFor([&] { return one_sided_.Idle(); });
    for (uint32_t rank = 0; rank < layout_.size(); ++rank) {
      ++counts_.sent;
      Send(rank, Kind::kLast, round, BytesOf(one_sided_.FarewellTo(rank)));
    }
  }

  void Conclude() {
    for (const Peer& peer : peers_) WaitFor([&] { return peer.ended; });
    if (!one_sided_.CounterAgrees()) Complain(counts_.corrupt, "the shared counter is wrong");
    // The ranks of a node share its receive QPs, so one of them counts for all.
    if (layout_.local_rank != 0) return;
    std::set<uint32_t> receive_qps;
    for (const Peer& peer : peers_) receive_qps.insert(peer.receive_qpn);
    counts_.recv_qps = receive_qps.size();
  }

  void Send(uint32_t rank, Kind kind, uint64_t sequence, std::span<const std::byte> payload) {
    WaitFor([&] { return !free_.empty(); });
    const uint64_t slot = free_.back();
    free_.pop_back();
    ibv_sge element =
        outbox_.Element(Encode({job_, sequence, layout_.rank, rank, kind}, payload, outbox_[slot]));
    ibv_send_wr request = {.wr_id = slot,
                           .sg_list = &element,
                           .num_sge = 1,
                           .opcode = IBV_WR_SEND,
                           .send_flags = IBV_SEND_SIGNALED};
    Post(rank, &request);
  }

  void Post(uint32_t rank, ibv_send_wr* requests) {
    WaitFor([&] { return member_.TryPost(peers_[rank].destination, requests, &requests); });
  }

  template <typename Condition>
  void WaitFor(Condition condition) {
    constexpr int kSpins = 8;
    double idle_since = 0;
    for (int idle = 0; !condition();) {
      if (TakeSent() + TakeReceived() > 0) {
        idle = 0;
        continue;
      }
      TakeEvents();
      if (idle++ == 0) idle_since = Now();
      if (idle <= kSpins) continue;
      if (Now() - idle_since > static_cast<double>(options_.timeout.count())) GiveUp();
      // This job checks and does not race, and ranks may outnumber the cores.
      std::this_thread::sleep_for(std::chrono::microseconds(20 * std::min(idle - kSpins, 100)));
    }
  }

  size_t TakeSent() {
    std::array<Completion, 32> slots;
    const std::span<Completion> completions = member_.endpoint.Poll(slots);
    for (const Completion& completion : completions) {
      // A rank that was told to exit may do so before its device has acknowledged that.
      if (!others_may_exit_ || completion.verdict == XRCM_VERDICT_NOT_DELIVERED) {
        member_.CheckSent(completion);
      }
      if ((completion.wc.wr_id & OneSided::kTag) == 0) {
        free_.push_back(completion.wc.wr_id);
      } else if (!one_sided_.Finish(completion.wc.wr_id, counts_)) {
        const uint32_t target = Destination(completion.destination).address().rank;
        Complain(counts_.corrupt, "RDMA or an atomic went wrong at " + layout_.Describe(target));
      }
    }
    return completions.size();
  }

  size_t TakeReceived() {
    std::array<ibv_wc, 32> slots;
    const std::span<ibv_wc> completions = member_.queue.Poll(slots);
    for (const ibv_wc& completion : completions) {
      if (Member::HasMessage(completion)) {
        Receive(member_.inbox[completion.wr_id].first(completion.byte_len), completion.qp_num);
      }
      member_.PostReceive(completion.wr_id);
    }
    return completions.size();
  }

  void Receive(std::span<const std::byte> bytes, uint32_t qpn) {
    const std::optional<Message> message = Decode(bytes);
    if (!message) return Complain(counts_.corrupt, "a message is damaged beyond reading");
    const Header& header = message->header;
    if (header.job != job_ || header.destination != layout_.rank ||
        header.source >= layout_.size()) {
      return Complain(counts_.misdelivered, "a message is for another rank or job");
    }
    if (message->damaged) {
      Complain(counts_.corrupt,
               "a message from " + layout_.Describe(header.source) + " is damaged");
    }
    if (header.kind == Kind::kReport) return reported_.Add(FromBytes<Counts>(message->payload));
    if (header.kind == Kind::kDone) {
      done_ = true;
      return;
    }

    Peer& peer = peers_[header.source];
    peer.ledger.Enter(header.sequence, counts_);
    peer.receive_qpn = qpn;
    if (header.kind != Kind::kLast || std::exchange(peer.ended, true)) return;
    // When one rank ends early, all do.
    rounds_ = std::min(rounds_, header.sequence + 1);
    if (!one_sided_.Agrees(header.source, FromBytes<Farewell>(message->payload))) {
      Complain(counts_.corrupt,
               "memory differs from what " + layout_.Describe(header.source) + " did to it");
    }
  }

  void TakeEvents() {
    while (const std::optional<Event> event = member_.domain.NextEvent()) {
      if (event->type == XRCM_EVENT_DOMAIN_LOST || event->type == XRCM_EVENT_DEVICE_ERROR) {
        throw std::runtime_error(event->message);
      }
      if (event->type == XRCM_EVENT_CONNECTION_LOST && event->error == EIO && !others_may_exit_) {
        Say(layout_.Describe(layout_.rank) + ": " + event->message);
      }
      if (event->type != XRCM_EVENT_DESTINATION_GONE) continue;
      // Rank 0 may have said that it was done since the last look.
      while (TakeReceived() > 0) {
      }
      if (!others_may_exit_ || (event->address.rank == 0 && !done_)) {
        throw std::runtime_error(layout_.Describe(event->address.rank) + " has gone");
      }
    }
  }

  [[noreturn]] void GiveUp() const {
    const auto slowest = std::ranges::min_element(
        peers_, {}, [](const Peer& peer) { return peer.ended ? UINT64_MAX : peer.ledger.next(); });
    const std::string why = slowest->ended
                                ? "the other ranks have not finished"
                                : "message " + std::to_string(slowest->ledger.next()) + " from " +
                                      layout_.Describe(slowest - peers_.begin()) + " has not come";
    throw std::runtime_error("nothing happened for " + std::to_string(options_.timeout.count()) +
                             " s: " + why + ". Try `xrcctl domain why`");
  }

  void Complain(uint64_t& counter, const std::string& what) {
    ++counter;
    if (complaints_++ < kMaxComplaints) Say(layout_.Describe(layout_.rank) + ": " + what);
  }

  const double began_ = Now();
  const AllToAllOptions options_;
  Member member_;
  const Layout& layout_ = member_.layout;
  const uint64_t job_;
  Buffer outbox_;
  OneSided one_sided_;
  std::vector<Peer> peers_;
  std::vector<uint64_t> free_;  // Slots of the outbox.
  uint64_t rounds_ = options_.seconds > 0 ? UINT64_MAX : options_.rounds;
  Counts counts_ = {.ranks = 1};
  Counts reported_;  // By the others, to rank 0.
  bool others_may_exit_ = false;
  bool done_ = false;
  int complaints_ = 0;
};

}  // namespace

bool RunAllToAll(const Layout& layout, const AllToAllOptions& options) {
  std::signal(SIGUSR1, [](int) { end_requested = 1; });
  return AllToAll(layout, options).Run();
}

}  // namespace xrcm::bench

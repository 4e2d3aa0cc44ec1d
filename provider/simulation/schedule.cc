#include "provider/simulation/schedule.h"

#include <cstring>
#include <iostream>
#include <random>
#include <stdexcept>

#include "provider/simulation/rank.h"

namespace xrcm::ofi::simulation {
namespace {

using namespace std::chrono_literals;
using RankState = Ledger::RankState;

constexpr int kTags = 3;

class Schedule {
 public:
  Schedule(uint64_t seed, Coverage& coverage, bool verbose)
      : random_(seed),
        coverage_(coverage),
        verbose_(verbose),
        rank_count_(Between(2, 4)),
        harsh_(OneIn(3)),
        deadly_(OneIn(3)),
        fault_rate_(Between(0, 12)),
        fabric_({.rails = static_cast<size_t>(Between(1, 3)),
                 .depth = static_cast<size_t>(Between(1, 8)),
                 .poll_batch = static_cast<size_t>(Between(1, 4)),
                 .connect_attempts = Between(0, 2),
                 .delays_landing = !OneIn(4)}),
        common_rail_(Between(0, static_cast<int>(fabric_.options().rails) - 1)),
        ledger_(rank_count_, verbose) {
    if (harsh_) ledger_.AllowFailures();
    const Messenger::Options options = {
        .channels = {.clock = [this] { return now_; },
                     .timeout = harsh_ ? 100ms : 1h,
                     .remembered_gone_peers = 0,
                     .smallest_stripe = 1000},
        .mr_cache = {.piece = OneIn(2) ? SIZE_MAX : Between(3000, 20'000)},
        .backlog_limit = OneIn(4) ? 4U : 1024U,
        .unexpected_bytes = OneIn(2) ? 64U << 20 : Between(0, 8000)};
    if (options.unexpected_bytes < 1 << 20) ledger_.AllowThrottling();
    for (int rank = 0; rank < rank_count_; ++rank) {
      Rank& added = ranks_.emplace_back(fabric_, ledger_, options, AnyRails());
      const bool stripes = added.host().rail_count > 1 && !OneIn(3);
      for (FakeFabric::Port& port : added.host().ports) {
        port.drops_events = OneIn(8);
        port.role.stripes = stripes;
      }
    }
  }

  void Run() {
    for (int steps = Between(100, 1200); steps != 0; --steps, ++coverage_.steps) TakeRandomStep();
    Trace("the faults end");
    for (Rank& rank : ranks_) {
      for (FakeFabric::Port& port : rank.host().ports) {
        port.link_up = true;
        port.out_of_buffers = false;
      }
    }
    RunUntilQuiet();
    ledger_.CheckNothingIsLeftToMatch();
    ReceiveAllThatIsLeft();
    ledger_.CheckEveryOperationEnded();
    ledger_.CheckMatchingOrder();
    CheckRanksAreIdle();
    CountOutcomes();
  }

 private:
  // The distributions of the standard library differ between its versions, and a seed must not.
  int Between(int least, int most) {
    return least + static_cast<int>(random_() % static_cast<uint64_t>(most - least + 1));
  }
  bool OneIn(int chances) { return Between(1, chances) == 1; }
  int AnyRank() { return Between(0, rank_count_ - 1); }
  template <typename Items>
  auto& AnyOf(Items& items) {
    return *std::next(items.begin(), Between(0, static_cast<int>(items.size()) - 1));
  }

  std::vector<size_t> AnyRails() {
    std::vector<size_t> rails;
    for (size_t rail = 0; rail < fabric_.options().rails; ++rail) {
      if (rail != common_rail_ && OneIn(6)) continue;
      rails.insert(rails.begin() + Between(0, static_cast<int>(rails.size())), rail);
    }
    return rails;
  }

  void Trace(const char* what, int rank = kAny) const {
    if (verbose_) std::cout << what << (rank != kAny ? " " + std::to_string(rank) : "") << "\n";
  }

  void TakeRandomStep() {
    const int rank = AnyRank();
    if (ledger_.HasLeft(rank)) return;
    const int choice = Between(0, 99 + fault_rate_);
    if (choice < 10) return PostSend(rank);
    if (choice < 18) return PostReceive(rank);
    if (choice < 20) return CancelOperation(rank);
    if (choice < 21) {
      ranks_[rank].host().refuses_to_pin = OneIn(3);
      return;
    }
    if (choice < 45) return PollRails(rank);
    if (choice < 48) return ranks_[rank].messenger().TakeEvents();
    if (choice < 52) {
      now_ += std::chrono::milliseconds(Between(1, 80));
      ranks_[rank].messenger().Tick();
    } else if (choice < 100) {
      MoveRequests(rank);
    } else {
      InjectFault(rank);
    }
  }

  // The application.

  size_t AnySize() {
    constexpr int kLimit = kEagerLimit;
    const int choice = Between(0, 19);
    if (choice < 13) return Between(0, 200);
    if (choice < 16) return Between(201, 2000);
    return choice < 17 ? Between(kLimit - 1, kLimit + 1) : Between(kLimit + 1, kLargestMessage);
  }

  void PostSend(int rank) {
    SendRecord send = {.from = rank, .to = AnyRank(), .tagged = !OneIn(5), .size = AnySize()};
    if (send.tagged) send.tag = Between(0, kTags - 1);
    if (OneIn(4)) send.flags = OneIn(2) ? FI_DELIVERY_COMPLETE : FI_MATCH_COMPLETE;
    if (send.size <= kInjectSize && OneIn(4)) send.flags |= FI_INJECT;
    ranks_[rank].PostSend(ledger_.AddSend(send), Between(1, kMaxSegments));
  }

  void PostReceive(int rank) {
    ReceiveRecord receive = {.rank = rank, .tagged = !OneIn(5)};
    receive.size = OneIn(3) ? AnySize() : kLargestMessage;
    if (!OneIn(3)) receive.source = AnyRank();
    if (receive.tagged && !OneIn(3)) receive.tag = Between(0, kTags - 1);
    if (receive.tagged && OneIn(6)) {
      receive.discards = OneIn(3);
      ranks_[rank].ClaimMessage(ledger_.AddReceive(receive));
    } else {
      ranks_[rank].PostReceive(ledger_.AddReceive(receive), Between(1, kMaxSegments));
    }
  }

  template <typename Record>
  void Cancel(int rank, Record& record) {
    if (record.ended_at != 0) return;
    record.cancel_requested = true;
    ranks_[rank].messenger().Cancel(&record);
  }

  void CancelOperation(int rank) {
    if (OneIn(2) && !ledger_.sends().empty()) {
      SendRecord& send = OneIn(2) ? ledger_.sends().back() : AnyOf(ledger_.sends());
      if (!ledger_.HasLeft(send.from)) Cancel(send.from, send);
    } else if (!ledger_.receives().empty()) {
      ReceiveRecord& receive = AnyOf(ledger_.receives());
      if (receive.rank == rank) Cancel(rank, receive);
    }
  }

  void PollRails(int rank) {
    std::map<uint64_t, size_t> rail_of_sender;
    bool overtaking = false;
    for (const FakeFabric::Port& port : ranks_[rank].host().ports) {
      for (const FakeFabric::Arrival& arrival : port.inbox) {
        if (arrival.packet.empty()) continue;
        uint64_t sender = 0;
        std::memcpy(&sender, arrival.packet.data() + offsetof(Header, source), sizeof(sender));
        overtaking |= rail_of_sender.emplace(sender, port.rail).first->second != port.rail;
      }
    }
    coverage_.overtakes += overtaking ? 1 : 0;
    ranks_[rank].messenger().Progress();
    CountUseOfRails(rank);
  }

  void CountUseOfRails(int rank) {
    std::map<uint64_t, int> rails_with_transfers;
    for (const FakeFabric::Port& port : ranks_[rank].host().ports) {
      for (const auto& [id, wire] : port.wires) {
        if (wire.in_flight.empty()) continue;
        const FakeFabric::Work& newest = wire.in_flight.back();
        if (newest.extent.size != 0 && ++rails_with_transfers[id] == 2) ++coverage_.stripes;
        if (newest.packet.empty()) continue;
        uint32_t& last = preference_of_last_packet_[{rank, id}];
        // A rail that fails can drive it to a better one too, but then a probe goes first.
        if (port.role.preference < last && !wire.in_flight.front().is_probe) ++coverage_.moves_back;
        last = port.role.preference;
      }
    }
  }

  // The fabric.

  // One with requests in flight, if the rank has any such. Null if it has no wire at all.
  FakeFabric::Wire* AnyWire(int rank) {
    std::vector<FakeFabric::Wire*> busy, idle;
    for (FakeFabric::Port& port : ranks_[rank].host().ports) {
      for (auto& [id, wire] : port.wires) (wire.in_flight.empty() ? idle : busy).push_back(&wire);
    }
    if (!busy.empty() && (idle.empty() || !OneIn(8))) return AnyOf(busy);
    return idle.empty() ? nullptr : AnyOf(idle);
  }

  void MoveRequests(int rank) {
    // One adapter may be far behind the other.
    FakeFabric::Port& port = AnyOf(ranks_[rank].host().ports);
    for (int count = Between(0, 3); count != 0; --count) fabric_.Land(port);
    FakeFabric::Wire* const wire = AnyWire(rank);
    if (wire == nullptr) return;
    if (OneIn(3)) wire->room_taken = Between(0, static_cast<int>(fabric_.options().depth) - 1);
    if (!OneIn(3)) fabric_.ExecuteNext(*wire);
    if (OneIn(2)) fabric_.AcknowledgeNext(*wire);
    if (OneIn(3) && fabric_.DeliverLatePacket(*wire)) ++coverage_.repeats;
  }

  void InjectFault(int rank) {
    FakeFabric::Wire* const wire = AnyWire(rank);
    if (wire == nullptr) return;
    const int choice = Between(0, 43);
    if (choice < 16) {
      if (!fabric_.CutWire(*wire, Between(0, 3))) return;
      Trace("a wire is cut at", rank);
      ++coverage_.cuts;
    } else if (choice < 22) {
      if (fabric_.RepeatLastPacket(*wire)) ++coverage_.repeats;
    } else if (choice < 27) {
      // As when a request to another rank of the peer's node breaks the QP that they share.
      if (fabric_.RefuseNext(*wire, Verdict::kNotDelivered)) Trace("requests come back at", rank);
    } else if (choice < 29) {
      wire->to->out_of_buffers = !wire->to->out_of_buffers;
      Trace(wire->to->out_of_buffers ? "a receiver stalls for" : "a receiver resumes for", rank);
    } else if (choice < 34) {
      FakeFabric::Port& port = AnyOf(ranks_[rank].host().ports);
      port.link_up = !OneIn(3);
      Trace(port.link_up ? "a link is up at" : "a link is down at", rank);
    } else if (choice < 38 && harsh_) {
      if (OneIn(2)) {
        wire->fail_next_connect = true;
      } else if (fabric_.RefuseNext(*wire, Verdict::kRejected)) {
        Trace("a request is rejected at", rank);
      }
    } else if (choice >= 40) {
      RemoveOrRestoreDevice(rank);
    } else if (choice >= 38 && deadly_ && ledger_.state(rank) == RankState::kAlive) {
      EndRank(rank);
    }
  }

  void RemoveOrRestoreDevice(int rank) {
    FakeFabric::Port& port = ranks_[rank].port(Between(0, ranks_[rank].host().rail_count - 1));
    if (port.rail == common_rail_) return;
    Trace(port.present ? "a device goes at" : "a device is back at", rank);
    if (!port.present) return fabric_.RestoreDevice(port);
    fabric_.RemoveDevice(port);
    ++coverage_.lost_devices;
  }

  void EndRank(int rank) {
    if (OneIn(4)) {
      Trace("the device breaks at", rank);
      ledger_.SetState(rank, RankState::kBroken);
    } else if (ranks_[rank].messenger().can_close()) {
      Trace("the endpoint is closed at", rank);
      ledger_.SetState(rank, RankState::kClosed);
    } else {
      Trace("the process is killed at", rank);
      ledger_.SetState(rank, RankState::kKilled);
    }
    fabric_.KillHost(ranks_[rank].host());
    ++coverage_.deaths;
  }

  // The end.

  // A rank makes progress only when it has asked for that, so work that it forgets stays undone.
  void RunUntilQuiet() {
    constexpr int kMostRounds = 10'000;
    for (int round = 0; round < kMostRounds; ++round) {
      bool moved = false;
      for (int rank = 0; rank < rank_count_; ++rank) {
        if (ledger_.HasLeft(rank)) continue;
        moved |= ranks_[rank].ProgressIfNeeded();
        for (FakeFabric::Port& port : ranks_[rank].host().ports) {
          while (fabric_.Land(port)) moved = true;
          for (auto& [id, wire] : port.wires) {
            moved |= fabric_.ExecuteNext(wire);
            moved |= fabric_.AcknowledgeNext(wire);
            moved |= fabric_.DeliverLatePacket(wire);
          }
        }
      }
      if (!moved) return;
      now_ += 20ms;
    }
    throw std::runtime_error("the ranks never come to rest");
  }

  void ReceiveAllThatIsLeft() {
    Trace("the ranks receive what is left");
    std::vector<ReceiveRecord> wildcards;
    for (const SendRecord& send : ledger_.sends()) {
      if (send.receive != nullptr || ledger_.state(send.to) != RankState::kAlive) continue;
      wildcards.push_back({.rank = send.to, .tagged = send.tagged, .size = send.size});
    }
    for (const ReceiveRecord& receive : wildcards) {
      ranks_[receive.rank].PostReceive(ledger_.AddReceive(receive));
    }
    RunUntilQuiet();
    for (ReceiveRecord& receive : ledger_.receives()) {
      if (ledger_.state(receive.rank) == RankState::kAlive) Cancel(receive.rank, receive);
    }
  }

  void CheckRanksAreIdle() {
    for (int rank = 0; rank < rank_count_; ++rank) {
      if (ledger_.HasLeft(rank)) continue;
      if (!ranks_[rank].host().regions.empty()) throw std::runtime_error("memory stays registered");
      if (!ranks_[rank].messenger().can_close()) throw std::runtime_error("a close would wait");
      ranks_[rank].CheckNothingWaits();
    }
  }

  void CountOutcomes() {
    for (Rank& rank : ranks_) {
      for (const FakeFabric::Port& port : rank.host().ports) {
        for (const auto& [id, wire] : port.wires) coverage_.stalls += wire.cuts_by_sender;
      }
    }
    for (const SendRecord& send : ledger_.sends()) {
      if (send.receive != nullptr) ++coverage_.messages;
      if (send.receive != nullptr && send.size > kEagerLimit) ++coverage_.large_messages;
      if (send.code == FI_ECANCELED) {
        ++coverage_.cancelled_sends;
      } else if (send.code != 0 && send.code != FI_EAGAIN) {
        ++coverage_.failed_sends;
      }
    }
  }

  std::mt19937_64 random_;
  Coverage& coverage_;
  const bool verbose_;
  const int rank_count_;
  const bool harsh_;   // The timeout is short, and requests and connects may be refused.
  const bool deadly_;  // Ranks may die.
  const int fault_rate_;
  TimePoint now_;
  FakeFabric fabric_;
  const size_t common_rail_;  // All ranks have it, and keep its device.
  Ledger ledger_;
  std::map<std::pair<int, uint64_t>, uint32_t> preference_of_last_packet_;
  std::deque<Rank> ranks_;
};

}  // namespace

void RunSchedule(uint64_t seed, Coverage& coverage, bool verbose) {
  Schedule(seed, coverage, verbose).Run();
}

}  // namespace xrcm::ofi::simulation

// Random schedules of reads, writes and atomics under faults. XRCM_SEED runs that one schedule, and
// prints its operations.
#include <gtest/gtest.h>

#include <cstdlib>
#include <random>

#include "provider/protocol/messenger.h"
#include "provider/rail/fake_rail.h"
#include "provider/simulation/checked_counters.h"
#include "provider/simulation/rma_model.h"

namespace xrcm::ofi::simulation {
namespace {

using namespace std::chrono_literals;

#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kSchedules = 100;
#else
constexpr uint64_t kSchedules = 2000;
#endif

// One endpoint, with its window exposed.
struct Target {
  Target(FakeFabric& fabric, RmaModel& model, RegionTable table, Messenger::Options options)
      : host(fabric.AddHost()), regions(std::move(table)) {
    for (FakeFabric::Port& port : host.ports) {
      options.channels.rails.push_back(&rails.emplace_back(fabric, port));
    }
    options.rma_initiator = {regions.has_provider_keys(), &model};
    options.rma_server = {FI_REMOTE_READ | FI_REMOTE_WRITE, &regions, &model};
    options.channels.counters = counters;
    messenger.emplace(options, model, model);
  }

  // Unless it is pinned at once, its key has no rkey, and peers have to ask.
  void Expose(RmaModel::Window& memory, bool pin_at_once) {
    window = {reinterpret_cast<uintptr_t>(&memory), sizeof(memory),
              FI_REMOTE_READ | FI_REMOTE_WRITE, regions.NewKey().value()};
    if (pin_at_once) messenger->rma_server().PinAndCompleteKey(window);
    regions.Add(window);
  }

  FakeFabric::Host& host;
  std::deque<FakeRail> rails;
  RegionTable regions;
  ExposedRegion window;
  std::shared_ptr<CheckedCounters> counters = std::make_shared<CheckedCounters>();
  std::optional<Messenger> messenger;
};

class RmaSchedule {
 public:
  RmaSchedule(uint64_t seed, bool verbose)
      : random_(seed),
        rank_count_(2 + Below(2)),
        fault_rate_(Below(12)),
        harsh_(Below(4) == 0),
        counted_(Below(3) == 0),
        ordered_(Below(5) == 0),
        fabric_({.rails = 1U + Below(3), .depth = 1U + Below(8), .poll_batch = 1U + Below(4)}),
        model_(rank_count_, ordered_, verbose) {
    if (harsh_) model_.AllowTimeouts();
    using enum RegionTable::Naming;
    const RegionTable regions(Below(5) != 0 ? kProviderKeyAndAddress : kRequestedKeyAndOffset,
                              counted_);
    const Messenger::Options options = {
        .channels = {.clock = [this] { return now_; },
                     .timeout = harsh_ ? 100ms : 1h,
                     .remembered_gone_peers = 0,
                     .smallest_stripe = 5000},
        .mr_cache = {.piece = Below(2) == 0 ? SIZE_MAX : 17'000U + Below(9000)},
        .backlog_limit = 1024,
        .orders_rma = ordered_};
    for (int rank = 0; rank < rank_count_; ++rank) {
      Target& added = ranks_.emplace_back(fabric_, model_, regions, options);
      added.Expose(model_.window(rank), /*pin_at_once=*/Below(3) != 0);
      const bool stripes = Below(2) == 0;
      for (FakeFabric::Port& port : added.host.ports) port.role.stripes = stripes;
    }
  }

  void Run() {
    for (int steps = 100 + Below(1100); steps != 0; --steps) TakeRandomStep();
    for (Target& rank : ranks_) {
      for (FakeFabric::Port& port : rank.host.ports) port.link_up = true;
    }
    RunUntilQuiet();
    model_.CheckAtRest(counted_);
    for (Target& rank : ranks_) {
      if (!rank.host.alive) continue;
      rank.messenger->BeginClose();
      if (!rank.host.regions.empty()) throw std::runtime_error("memory stays registered");
      if (!rank.messenger->can_close()) throw std::runtime_error("a close would wait");
      rank.counters->CheckNothingWaits(*rank.messenger);
    }
  }

  const RmaModel& model() const { return model_; }

 private:
  int Below(size_t limit) { return static_cast<int>(random_() % limit); }

  void TakeRandomStep() {
    const int number = Below(rank_count_);
    Target& rank = ranks_[number];
    if (!rank.host.alive) return;
    const int choice = Below(100 + fault_rate_);
    if (choice < 8) return PostAccess(number);
    if (choice < 9) rank.host.refuses_to_pin = Below(3) == 0;
    if (choice < 12) return rank.messenger->TakeEvents();
    if (choice < 16) {
      now_ += std::chrono::milliseconds(Below(80));
      rank.messenger->SurveyWaits(now_);
      return rank.messenger->Tick();
    }
    if (choice < 45) {
      rank.messenger->Progress();
      return;
    }
    FakeFabric::Wire* const wire = AnyWire(rank);
    if (wire == nullptr) return;
    if (choice >= 100) return InjectFault(number, *wire);
    if (Below(3) != 0) fabric_.ExecuteNext(*wire);
    if (Below(2) == 0) fabric_.AcknowledgeNext(*wire);
    if (Below(3) == 0) fabric_.DeliverLatePacket(*wire);
  }

  void PostAccess(int from) {
    RmaModel::Access access = {.from = from,
                               .to = Below(rank_count_),
                               .kind = static_cast<RmaModel::Kind>(Below(3)),
                               .slot = Below(RmaModel::kSlotsPerRank)};
    access.size = Below(Below(3) == 0 ? RmaModel::kSlotSize + 1 : 300);
    if (access.kind == RmaModel::Kind::kWrite) {
      if (Below(4) == 0) access.flags |= FI_REMOTE_CQ_DATA;
      if (Below(4) == 0 && access.size <= kInjectSize) access.flags |= FI_INJECT;
    }
    if (Below(10) == 0 && access.size != 0)
      access.expected_error = Below(2) == 0 ? FI_ENOKEY : FI_EACCES;
    const Target& target = ranks_[access.to];
    RmaOperation operation = model_.Post(access, 1 + Below(kMaxSegments));
    operation.key = target.window.key + (access.expected_error == FI_ENOKEY ? 1 << 20 : 0);
    operation.address += target.regions.BaseOf(target.window) +
                         (access.expected_error == FI_EACCES ? target.window.size : 0);
    model_.OnPosted(ranks_[from].messenger->Access(target.host.address, operation));
  }

  // Most likely one with requests in flight. Null if the rank has none at all.
  FakeFabric::Wire* AnyWire(Target& rank) {
    std::vector<FakeFabric::Wire*> wires;
    for (FakeFabric::Port& port : rank.host.ports) {
      for (auto& [id, wire] : port.wires)
        wires.insert(wires.end(), wire.in_flight.empty() ? 1 : 16, &wire);
    }
    return wires.empty() ? nullptr : wires[Below(wires.size())];
  }

  void InjectFault(int rank, FakeFabric::Wire& wire) {
    const int choice = Below(60);
    if (choice < 30) {
      fabric_.CutWire(wire, Below(4));
    } else if (choice < 40) {
      fabric_.RepeatLastPacket(wire);
    } else if (choice < 50) {
      fabric_.RefuseNext(wire, Verdict::kNotDelivered);
    } else if (choice < 59) {
      wire.from->link_up = Below(3) != 0;
    } else {
      model_.NoteDeath(rank);
      fabric_.KillHost(ranks_[rank].host);
    }
  }

  void RunUntilQuiet() {
    for (int round = 0; round < 100'000; ++round, now_ += 20ms) {
      bool moved = false;
      for (Target& rank : ranks_) {
        if (!rank.host.alive) continue;
        rank.messenger->TakeEvents();
        moved |= rank.messenger->Progress() || rank.messenger->needs_progress();
        for (FakeFabric::Port& port : rank.host.ports) {
          for (auto& [id, wire] : port.wires) {
            moved |= fabric_.ExecuteNext(wire);
            moved |= fabric_.AcknowledgeNext(wire);
            moved |= fabric_.DeliverLatePacket(wire);
          }
        }
      }
      if (!moved) return;
    }
    throw std::runtime_error("the ranks never come to rest");
  }

  std::mt19937_64 random_;
  const int rank_count_;
  const int fault_rate_;
  const bool harsh_;  // The timeout is short.
  const bool counted_;
  const bool ordered_;
  TimePoint now_;
  FakeFabric fabric_;
  RmaModel model_;
  std::deque<Target> ranks_;
};

TEST(RmaSchedules, ApplyEachAtomicOnceAndKeepFencesAndNotices) {
  const char* const chosen = std::getenv("XRCM_SEED");
  const uint64_t first = chosen != nullptr ? std::stoull(chosen) : 1;
  const uint64_t count = chosen != nullptr ? 1 : kSchedules;
  size_t succeeded = 0, failed = 0;
  for (uint64_t seed = first; seed - first < count; ++seed) {
    const auto schedule = std::make_unique<RmaSchedule>(seed, /*verbose=*/chosen != nullptr);
    ASSERT_NO_THROW(schedule->Run()) << "repeat with XRCM_SEED=" << seed;
    for (const RmaModel::Access& access : schedule->model().accesses()) {
      ++(access.ended && !access.failed ? succeeded : failed);
    }
  }
  std::cout << succeeded << " operations succeeded, and " << failed << " did not\n";
  if (chosen == nullptr) {
    EXPECT_GT(succeeded, 2 * failed);
  }
}

}  // namespace
}  // namespace xrcm::ofi::simulation

#include "provider/rail/xrc_rails.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "provider/common/log.h"
#include "provider/common/process.h"
#include "provider/rail/nearness.h"
#include "provider/rail/rail_names.h"
#include "provider/rail/reopening_rail.h"
#include "provider/rail/shared_counters.h"
#include "provider/rail/xrc_rail.h"

namespace xrcm::ofi {
namespace {

// A rail on its way to being open. Once a step has failed, it has a `failure` and no `rail`.
struct Candidate {
  void Take(Failure outcome) {
    failure = std::move(outcome);
    if (failure) rail.reset();
  }

  XrcClient::Options options;
  std::string device;  // Empty if the daemon says that the rail does not work.
  std::unique_ptr<XrcRail> rail;
  Failure failure;
  uint32_t distance = kFarthest + 1;
};
using Candidates = std::vector<Candidate>;

// What spreads the processes of a node over equally near rails: the rank of this one's first
// endpoint, or 0 before that. An MPI may open several, and uses only one for most of its traffic.
struct ProcessTicket {
  std::atomic<uint32_t> value = 0;
};

std::atomic<uint32_t>& Ticket() { return InstanceForProcess<ProcessTicket>().value; }

bool NamesRails() { return !ReadVariable("XRCM_RAIL").empty(); }

Failure ListCandidates(const RailOptions& options, Candidates& candidates) {
  const xrcm_options library_options = LibraryOptionsFor(options);
  std::vector<xrcm_rail> rails(kMaxRails, {.size = sizeof(xrcm_rail)});
  size_t count = 0;
  if (const int code = xrcm_list_rails(&library_options, rails.data(), rails.size(), &count)) {
    return FromLibrary(code);
  }
  if (count > kMaxRails && NamesRails()) {
    return {FI_EINVAL, "XRCM_RAIL selects " + std::to_string(count) + " rails; name at most " +
                           std::to_string(kMaxRails)};
  }
  const auto taken = static_cast<uint8_t>(std::min(count, kMaxRails));
  RailNames names;
  for (uint8_t index = 0; index < taken; ++index) names[index] = rails[index].name;
  const uint32_t names_hash = HashOf(names);
  for (uint8_t index = 0; index < taken; ++index) {
    const PeerRail place = {.id = {index}, .rail_count = taken, .names_hash = names_hash};
    candidates.push_back({{options, rails[index].name, place}, rails[index].device});
  }
  return {};
}

// Nothing if any rail works. A port that is down comes before other failures, since it may pass.
Failure FailureOfAll(const Candidates& candidates) {
  const auto hope = [](const Candidate& each) {
    return !each.failure ? 2 : IsPortOutage(each.failure) ? 1 : 0;
  };
  return std::ranges::max_element(candidates, {}, hope)->failure;
}

void OpenDomain(Candidate& candidate) {
  candidate.rail = std::make_unique<XrcRail>(candidate.options);
  candidate.Take(candidate.rail->client().OpenDomain());
}

Failure OpenDomainsOnceAPortIsUp(Candidates& candidates, std::chrono::milliseconds timeout) {
  constexpr std::chrono::milliseconds kPause(200);
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  for (bool first = true;; first = false) {
    std::ranges::for_each(candidates, OpenDomain);
    Failure failure = FailureOfAll(candidates);
    if (!IsPortOutage(failure) || std::chrono::steady_clock::now() >= deadline) return failure;
    if (first) FI_WARN(&provider, FI_LOG_EP_CTRL, "waiting: %s\n", failure.message.c_str());
    std::this_thread::sleep_for(kPause);
  }
}

// The queue is published first on the nearest rail, where the daemon picks its rank. The daemon
// counts ranks up for each rail, so processes with the same nearest rails get consecutive ones.
// That rank is the *ticket* by which they spread over those rails. A process's later endpoints
// publish first on the farthest rail, so that they take no tickets.
Failure PublishQueues(Candidates& candidates, Address& address) {
  std::vector<Candidate*> order;
  for (Candidate& candidate : candidates) {
    if (candidate.rail) order.push_back(&candidate);
  }
  std::ranges::stable_sort(order, {}, &Candidate::distance);
  if (Ticket() != 0) std::ranges::reverse(order);
  for (Candidate* const candidate : order) {
    candidate->Take(candidate->rail->StartReceiving(address));
    const int code = candidate->failure.code;
    if (code == EEXIST || code == FI_EADDRINUSE) return candidate->failure;
    if (candidate->rail) address = candidate->rail->address();
  }
  return FailureOfAll(candidates);
}

Failure TryToOpen(const RailOptions& options, Rails& rails) {
  Candidates candidates;
  if (Failure failure = ListCandidates(options, candidates)) return failure;
  if (Failure failure = OpenDomainsOnceAPortIsUp(candidates, options.timeout)) return failure;
  if (candidates.size() == 1) {
    if (Failure failure = candidates.front().rail->StartReceiving({})) return failure;
    rails.fabric.push_back(std::move(candidates.front().rail));
    return {};
  }

  const auto group = std::make_shared<ReopeningRail::Group>();
  group->cpus = AllowedCpus();
  for (Candidate& each : candidates) {
    if (each.rail) each.distance = DistanceToDevice(each.rail->client().device_path(), group->cpus);
  }
  if (Failure failure = PublishQueues(candidates, group->address)) return failure;
  std::vector<uint32_t> distances;
  for (const Candidate& each : candidates) {
    distances.push_back(each.rail ? each.distance : kFarthest + 1);
  }
  uint32_t none = 0;
  Ticket().compare_exchange_strong(none, group->address.rank);
  const std::vector<uint32_t> preferences = RankRails(distances, Ticket());
  for (size_t i = 0; i < candidates.size(); ++i) {
    auto rail = std::make_unique<ReopeningRail>(candidates[i].options, group,
                                                RailRole{preferences[i], NamesRails()});
    if (Failure failure = rail->Start(std::move(candidates[i].rail), candidates[i].failure)) {
      return failure;
    }
    rails.fabric.push_back(std::move(rail));
  }
  return {};
}

// A container or a cgroup may keep this process from a device that the daemon can use.
bool CanOpenDevice(const Candidate& candidate) {
  int count = 0;
  ibv_device** const devices = ibv_get_device_list(&count);
  if (devices == nullptr) return false;
  ibv_device** const found = std::find_if(devices, devices + count, [&](ibv_device* device) {
    return candidate.device == ibv_get_device_name(device);
  });
  ibv_context* const context = found != devices + count ? ibv_open_device(*found) : nullptr;
  ibv_free_device_list(devices);
  if (context != nullptr) ibv_close_device(context);
  return context != nullptr;
}

}  // namespace

Failure ProbeXrcRails(const RailOptions& options, Address& own) {
  Candidates candidates;
  if (Failure failure = ListCandidates(options, candidates)) return failure;
  const xrcm_options library_options = LibraryOptionsFor(options);
  xrcm_node_info node = {.size = sizeof(node)};
  if (const int code = xrcm_query_node(&library_options, &node)) return FromLibrary(code);
  own = {.version = kProtocolVersion};
  if (node.draining == 0 && own.SetNodeName(node.name) &&
      std::ranges::any_of(candidates, CanOpenDevice)) {
    return {};
  }
  // An open would leave an empty domain in the daemon's log, so it is tried only where it is likely
  // to fail. It then says why. On a draining node it works if the job has its domain already.
  for (Candidate& candidate : candidates) {
    OpenDomain(candidate);
    if (!candidate.rail) continue;
    own = candidate.rail->address();
    return {};
  }
  return FailureOfAll(candidates);
}

Failure OpenXrcRails(const RailOptions& options, Rails& rails) {
  // A daemon of release 0.1.0 picks the same ranks on all rails, so the one that it has picked on
  // the first may be taken on another. It never picks a rank twice, so a later try gets through.
  constexpr int kMostTries = 256;
  Failure failure = TryToOpen(options, rails);
  for (int tries = 1; failure.code == EEXIST && tries < kMostTries; ++tries) {
    failure = TryToOpen(options, rails);
  }
  if (!failure) SharedCounters::AddTo(rails);
  return failure;
}

}  // namespace xrcm::ofi

// A shared-memory rail with a listener that records what it hears, for the tests and the benchmark.
// One thread at a time.

#ifndef PROVIDER_SHM_TEST_ENDPOINT_H_
#define PROVIDER_SHM_TEST_ENDPOINT_H_

#include <poll.h>

#include <chrono>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "provider/shm/shm_rail.h"

namespace xrcm::ofi::shm {

inline ShmRail::Options OptionsFor(uint64_t id, const std::string& scope,
                                   const std::string& node = "n0") {
  ShmRail::Options options = {.address = {.id = id, .version = kProtocolVersion}, .scope = scope};
  if (!options.address.SetNodeName(node)) throw std::runtime_error("a bad node name");
  return options;
}

class TestEndpoint final : public Rail::Listener {
 public:
  explicit TestEndpoint(const ShmRail::Options& options) {
    if (const Failure failure = ShmRail::Open(options, rail)) {
      throw std::runtime_error(failure.message);
    }
  }

  RailStatus Connect(uint64_t id) {
    Address address = rail->address();
    address.id = id;
    return rail->Connect(address, routes[id]);
  }
  RailStatus Send(uint64_t id, const std::string& packet, bool wakes_peer = false) {
    request_.wakes_peer = wakes_peer;
    return rail->PostSend(routes.at(id), packet, {}, request_);
  }
  RailStatus Read(uint64_t id, const void* from, std::string& into) {
    const Extent extent = {.local = into.data(),
                           .remote_address = reinterpret_cast<uintptr_t>(from),
                           .size = static_cast<uint32_t>(into.size())};
    return rail->PostRead(routes.at(id), extent, request_);
  }

  bool HasEvent(int timeout_ms = 0) const {
    pollfd event = {rail->event_fds().front(), POLLIN, 0};
    return poll(&event, 1, timeout_ms) == 1;
  }
  void PollUntilEmpty() {
    while (rail->Poll(*this)) continue;
  }
  // What the progress thread does, after it has waited this long for an event.
  void Step(int timeout_ms = 0) {
    if (HasEvent(timeout_ms)) rail->TakeEvents(*this);
    rail->ArmWakeUp(WakeOn::kUrgentWork);
    PollUntilEmpty();
  }
  // Takes steps until `done`, and throws if that takes too long.
  template <typename Condition>
  void Await(const Condition& done, std::chrono::seconds patience = std::chrono::seconds(20)) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (!done()) {
      if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("timed out");
      Step(2);
    }
  }
  RailStatus AwaitConnect(uint64_t id) {
    RailStatus status = RailStatus::kBusy;
    Await([&] { return (status = Connect(id)) != RailStatus::kBusy; });
    return status;
  }

  void OnPacket(Bytes packet) override { packets.emplace_back(packet.begin(), packet.end()); }
  void OnDelivered(RailRequest&) override { verdicts.push_back(Verdict::kDelivered); }
  void OnUndelivered(RailRequest&, Verdict verdict, const char*) override {
    verdicts.push_back(verdict);
  }
  void OnPeerGone(uint64_t id) override { gone[id] = packets.size(); }
  void OnEventsMissed() override { throw std::logic_error("events were missed"); }
  void OnBroken(const Failure& failure) override { throw std::logic_error(failure.message); }

  std::unique_ptr<Rail> rail;
  std::map<uint64_t, Route> routes;
  std::vector<std::string> packets;
  std::vector<Verdict> verdicts;
  std::map<uint64_t, size_t> gone;  // With the number of packets that had come by then.

 private:
  RailRequest request_;
};

}  // namespace xrcm::ofi::shm

#endif  // PROVIDER_SHM_TEST_ENDPOINT_H_

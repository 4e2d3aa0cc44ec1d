#include "bench/job/pair.h"

#include <array>
#include <random>

#include "bench/job/member.h"
#include "bench/statistics.h"

namespace xrcm::bench {
namespace {

constexpr double kWarmUpShare = 0.1;
constexpr size_t kMaxSamples = 1 << 20;
constexpr uint32_t kSignalEvery = 16;
// Well within the 8 MiB that an ordinary user may lock.
constexpr size_t kInboxBytes = 2 << 20;

// Both ends of a conversation. An empty message ends it.
class Pair {
 public:
  Pair(const Layout& layout, const PairOptions& options, uint32_t receives)
      : options_(options),
        member_(RequireTwo(layout),
                {.domain = {.timeout = options.timeout},
                 .receives = receives,
                 .message_bytes = options.bytes,
                 .most_buffers = std::max<size_t>(kInboxBytes / options.bytes, 1)}),
        outbox_(member_.domain.pd(), 1, options.bytes),
        max_inline_(member_.endpoint.options().max_inline) {
    member_.queue.Publish(layout.rank).value();
    other_ = member_.endpoint.Resolve(member_.AddressOf(1 - layout.rank)).value();
  }

  void Send(uint32_t bytes) {
    ibv_sge element = outbox_.Element(outbox_[0].first(bytes));
    ibv_send_wr request = {.sg_list = &element, .num_sge = bytes > 0, .opcode = IBV_WR_SEND};
    const bool signalled = ++sent_ % kSignalEvery == 0;
    if (signalled) request.send_flags |= IBV_SEND_SIGNALED;
    if (bytes <= max_inline_) request.send_flags |= IBV_SEND_INLINE;
    Spin([&] { return member_.TryPost(other_, &request); });
    if (signalled) PollEndpoint();
  }

  // The next message's length. Its buffer is posted again by the call after.
  uint32_t Receive() {
    for (;;) {
      if (taken_ == arrived_.size()) {
        for (const ibv_wc& completion : arrived_) member_.PostReceive(completion.wr_id);
        taken_ = 0;
        Spin([&] { return !(arrived_ = member_.queue.Poll(slots_)).empty(); });
      }
      const ibv_wc& next = arrived_[taken_++];
      if (Member::HasMessage(next)) return next.byte_len;
    }
  }

  // Rank 0 ends the conversation, and rank 1 answers.
  void End() {
    Send(0);
    if (member_.layout.rank == 0) Receive();
    ending_ = true;
    Spin([&] { return member_.layout.rank == 0 || member_.endpoint.Flush(); });
  }

  // Calls `step` for the warm-up, then `begin`, then `step` until the time is over.
  template <typename Begin, typename Step>
  void Repeat(Begin begin, Step step) const {
    for (const double end = Now() + kWarmUpShare * options_.seconds; step() < end;) {
    }
    begin();
    const double start = Now();
    for (double now, reported = start; (now = step()) < start + options_.seconds;) {
      if (now < reported + 2) continue;
      reported = now;
      Say(std::to_string(static_cast<int>(now - start)) + " s");
    }
  }

  Json Describe() const {
    return {{"device", ibv_get_device_name(member_.domain.context()->device)},
            {"from", member_.layout.NodeOf(0)},
            {"to", member_.layout.NodeOf(1)},
            {"bytes", options_.bytes}};
  }

 private:
  static const Layout& RequireTwo(const Layout& layout) {
    if (layout.size() == 2) return layout;
    throw std::runtime_error("this benchmark needs 2 ranks, not " + std::to_string(layout.size()));
  }

  void PollEndpoint() {
    std::array<Completion, 16> slots;
    for (const Completion& completion : member_.endpoint.Poll(slots)) {
      // Rank 0 may exit before its device has acknowledged the answer.
      if (!ending_) member_.CheckSent(completion);
    }
  }

  template <typename Condition>
  void Spin(Condition condition) {
    double since = 0;
    for (uint64_t spins = 1; !condition(); ++spins) {
      if (spins % 16 != 0) continue;
      PollEndpoint();
      if (spins % 4096 != 0) continue;
      if (since == 0) since = Now();
      // Rank 1 stays until its answer has arrived, so one more look settles it.
      const Status other = other_.status();
      if (!other && condition()) return;
      if (!ending_) other.value();
      if (Now() - since > static_cast<double>(options_.timeout.count())) {
        throw std::runtime_error("the other rank did not answer in " +
                                 std::to_string(options_.timeout.count()) + " s");
      }
    }
  }

  const PairOptions options_;
  Member member_;
  Buffer outbox_;
  const uint32_t max_inline_;
  Destination other_;
  uint64_t sent_ = 0;
  std::array<ibv_wc, 16> slots_;
  std::span<ibv_wc> arrived_;
  size_t taken_ = 0;
  bool ending_ = false;
};

}  // namespace

Json MeasureLatency(const Layout& layout, const PairOptions& options) {
  Pair pair(layout, options, /*receives=*/4);
  if (layout.rank == 1) {
    while (const uint32_t bytes = pair.Receive()) pair.Send(bytes);
    pair.End();
    return {};
  }
  // A uniform sample of the round trips, so that a long run takes no more memory.
  std::vector<double> samples;
  samples.reserve(kMaxSamples);
  std::mt19937_64 random;
  uint64_t trips = 0;
  const auto begin = [&] {
    samples.clear();
    trips = 0;
  };
  pair.Repeat(begin, [&] {
    const double start = Now();
    pair.Send(options.bytes);
    pair.Receive();
    const double end = Now();
    const double microseconds = (end - start) / 2 * 1e6;
    if (trips++ < kMaxSamples) {
      samples.push_back(microseconds);
    } else if (const uint64_t index = random() % trips; index < kMaxSamples) {
      samples[index] = microseconds;
    }
    return end;
  });
  pair.End();
  Json figures = pair.Describe();
  figures.update({{"round_trips", trips},
                  {"min_us", Rounded(Quantile(samples, 0))},
                  {"median_us", Rounded(Median(samples))},
                  {"p99_us", Rounded(Quantile(samples, 0.99))}});
  return figures;
}

Json MeasureRate(const Layout& layout, const PairOptions& options) {
  // An empty queue would make the sender's device back off, so the receiver gives credit: a
  // message for each batch that it has taken.
  constexpr uint32_t kBatches = 4;
  const uint32_t batch = std::clamp<uint32_t>((4 << 20) / options.bytes, 1, 128);
  Pair pair(layout, options, kBatches * batch + std::min<uint32_t>(kBatches * batch, 16) + 1);
  if (layout.rank == 1) {
    for (uint64_t received = 1; pair.Receive() != 0; ++received) {
      if (received % batch == 0) pair.Send(1);
    }
    pair.End();
    return {};
  }
  uint64_t messages = 0;
  uint32_t owed = 0;
  double start = 0;
  const auto drain = [&] {
    for (; owed > 0; --owed) pair.Receive();
  };
  const auto begin = [&] {
    drain();
    messages = 0;
    start = Now();
  };
  pair.Repeat(begin, [&] {
    if (owed == kBatches) {
      pair.Receive();
      --owed;
    }
    for (uint32_t i = 0; i < batch; ++i) pair.Send(options.bytes);
    ++owed;
    messages += batch;
    return Now();
  });
  drain();
  const double rate = static_cast<double>(messages) / (Now() - start);
  pair.End();
  Json figures = pair.Describe();
  figures.update({{"messages", messages},
                  {"messages_per_second", Rounded(rate)},
                  {"megabytes_per_second", Rounded(rate * options.bytes / 1e6)}});
  return figures;
}

}  // namespace xrcm::bench

// Numbered messages that flow on threads of their own, while the test does other things.
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <span>
#include <thread>

#include "tests/cluster/rank/rank.h"

namespace xrcm::rank {
namespace {

struct Numbered {
  // One sending thread's messages to one destination.
  uint64_t stream;
  uint64_t number;
  uint64_t rank;
};

struct Traffic {
  std::vector<std::thread> senders, receivers;
  std::atomic<bool> stop_sending = false, stop_receiving = false;
  std::atomic<uint64_t> streams = 0;
  std::mutex mutex;
  std::map<std::string, uint64_t> counts;
  std::map<std::string, uint64_t> delivered_to;
};

// Never destroyed: a rank may exit while it flows.
Traffic& traffic() {
  static auto* all = new Traffic;
  return *all;
}

void Count(const std::string& what) {
  const std::lock_guard lock(traffic().mutex);
  ++traffic().counts[what];
}

constexpr uint32_t kBurst = 4;

// Does what the client guide asks of a sender: it posts again what was not delivered.
class Sender {
 public:
  explicit Sender(const Json& in)
      : count_(in.value("count", UINT64_MAX)), pause_us_(in.value("pause_us", 1000U)) {
    const xrcm_endpoint_options options{.size = sizeof options};
    Check(xrcm_create_endpoint(state().domain, &options, &endpoint_));
    const std::vector<xrcm_address> addresses = ToAddresses(in.at("addresses"));
    std::vector<xrcm_destination*> handles(addresses.size());
    Check(
        xrcm_resolve(endpoint_, addresses.data(), addresses.size(), XRCM_LAZY, 0, handles.data()));
    for (size_t i = 0; i < handles.size(); ++i) {
      const uint64_t stream = uint64_t{static_cast<uint32_t>(getpid())} << 32 | ++traffic().streams;
      targets_.push_back({handles[i],
                          {stream, 0, addresses[i].rank},
                          addresses[i].node + (":" + std::to_string(addresses[i].rank))});
      xrcm_set_user_data(handles[i], &targets_.back());
    }
  }

  void Run() {
    for (;;) {
      const bool more = !traffic().stop_sending && PostBursts();
      const bool polled = PollAll();
      if (!more && !polled && xrcm_flush(endpoint_) == 0) break;
      usleep(pause_us_);
    }
    xrcm_destroy_endpoint(endpoint_);
    Count("senders done");
  }

 private:
  struct Target {
    xrcm_destination* handle;
    Numbered next;
    std::string name;
  };

  // False when nothing is left to post. A turn that ends in EAGAIN is resumed, which is fair.
  bool PostBursts() {
    bool more = false;
    const size_t first = turn_;
    bool refused = false;
    for (size_t i = 0; i < targets_.size(); ++i) {
      const size_t at = (first + i) % targets_.size();
      Target& target = targets_[at];
      if (xrcm_destination_state(target.handle) == XRCM_STATE_FAILED) continue;
      more |= target.next.number < count_;
      for (uint32_t sent = 0; sent < kBurst && target.next.number < count_; ++sent) {
        const int code = PostOne(target);
        if (code == 0) continue;
        Count(code == EAGAIN ? "again" : "refused");
        if (!std::exchange(refused, true)) turn_ = at;
        break;
      }
    }
    return more;
  }

  static int PostOne(Target& target) {
    ibv_sge bytes{reinterpret_cast<uintptr_t>(&target.next), sizeof target.next, 0};
    ibv_send_wr wr{.wr_id = target.next.number,
                   .sg_list = &bytes,
                   .num_sge = 1,
                   .opcode = IBV_WR_SEND,
                   .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE};
    const int code = xrcm_post(target.handle, &wr, nullptr);
    if (code == 0) ++target.next.number;
    return code;
  }

  bool PollAll() {
    bool any = false;
    xrcm_completion slots[32];
    for (int count = 0; (count = xrcm_poll(endpoint_, slots, std::size(slots))) > 0; any = true) {
      for (const xrcm_completion& done : std::span(slots, count)) {
        Target& target = *static_cast<Target*>(xrcm_user_data(done.destination));
        Count(xrcm_verdict_str(done.verdict));
        if (done.verdict == XRCM_VERDICT_NOT_DELIVERED) {
          target.next.number = std::min(target.next.number, done.wc.wr_id);
        } else if (done.verdict == XRCM_VERDICT_DELIVERED) {
          const std::lock_guard lock(traffic().mutex);
          ++traffic().delivered_to[target.name];
        }
      }
    }
    return any;
  }

  const uint64_t count_;
  const uint32_t pause_us_;
  xrcm_endpoint* endpoint_ = nullptr;
  std::deque<Target> targets_;
  size_t turn_ = 0;
};

void Receive(const Queue queue, std::vector<Buffer> buffers, uint64_t rank) {
  std::map<uint64_t, uint64_t> expected;
  for (;;) {
    const bool last = traffic().stop_receiving;
    for (ibv_wc wc; ibv_poll_cq(queue.cq, 1, &wc) == 1;) {
      ibv_sge& place = buffers.at(wc.wr_id).place;
      const Numbered message = *reinterpret_cast<const Numbered*>(place.addr);
      ibv_recv_wr wr{wc.wr_id, nullptr, &place, 1};
      xrcm_post_receive(queue.handle, &wr, nullptr);
      if (wc.status == IBV_WC_WR_FLUSH_ERR) continue;
      uint64_t& next = expected[message.stream];
      if (wc.status != IBV_WC_SUCCESS || message.rank != rank) Count("misdelivered");
      if (message.number != next) Count(message.number < next ? "repeated" : "gaps");
      next = std::max(next, message.number + 1);
      Count("received");
    }
    if (last) return;
    usleep(1000);
  }
}

Json Counts(const Json&) {
  const std::lock_guard lock(traffic().mutex);
  return {{"counts", traffic().counts}, {"delivered_to", traffic().delivered_to}};
}

void Stop(std::atomic<bool>& flag, std::vector<std::thread>& threads) {
  flag = true;
  for (std::thread& thread : std::exchange(threads, {})) thread.join();
  flag = false;
}

}  // namespace

Commands TrafficCommands() {
  return {
      {"start_sending",
       [](const Json& in) {
         traffic().senders.emplace_back(&Sender::Run, std::make_unique<Sender>(in));
         return Json();
       }},
      {"start_receiving",
       [](const Json& in) {
         const Queue& queue = Pick(state().queues, in, "queue");
         xrcm_address address{};
         Check(xrcm_queue_address(queue.handle, &address));
         traffic().receivers.emplace_back(Receive, queue, state().buffers, address.rank);
         return Json();
       }},
      {"stop_sending",
       [](const Json&) {
         Stop(traffic().stop_sending, traffic().senders);
         return Json();
       }},
      {"stop_receiving",
       [](const Json&) {
         Stop(traffic().stop_receiving, traffic().receivers);
         return Json();
       }},
      {"traffic", Counts},
  };
}

}  // namespace xrcm::rank

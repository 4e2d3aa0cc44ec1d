// A rank sends 8 bytes to itself, so that no scheduler stands between the two sides' times. Each
// timed request is signalled and posted alone, which gives the library the most to do for each.
#include <array>
#include <functional>

#include "bench/compare/raw.h"
#include "bench/compare/roles.h"
#include "bench/compare/simulation.h"
#include "bench/job/member.h"
#include "bench/statistics.h"

namespace xrcm::bench {
namespace {

constexpr int kWindow = 32;
constexpr uint32_t kRateReceives = 256;

class ThroughLibrary {
 public:
  explicit ThroughLibrary(const Layout& layout)
      : member_(layout, {.receives = kRateReceives, .message_bytes = sizeof(uint64_t)}) {
    destination_ = member_.endpoint.Resolve(member_.queue.Publish(0).value()).value();
  }

  Buffer& inbox() { return member_.inbox; }
  ibv_cq* receive_cq() const { return member_.queue.cq(); }
  void Address(ibv_send_wr&) const {}
  int Post(ibv_send_wr* request, ibv_send_wr** bad) {
    return member_.endpoint.Post(destination_, request, bad);
  }
  xrcm_queue* queue() const { return member_.queue.get(); }
  ibv_srq* srq() const { return member_.queue.srq(); }
  int PollSent() {
    const std::span<Completion> completions = member_.endpoint.Poll(slots_);
    for (const Completion& completion : completions) {
      if (completion.wc.status != IBV_WC_SUCCESS) member_.CheckSent(completion);
    }
    return static_cast<int>(completions.size());
  }

 private:
  Member member_;
  Destination destination_;
  std::array<Completion, kWindow> slots_;
};

class ThroughVerbs {
 public:
  ThroughVerbs()
      : raw_(ClusterPath("rate.xrcd"), kRateReceives, kSendEntries),
        inbox_(raw_.pd.get(), kRateReceives, sizeof(uint64_t)),
        sender_(raw_.NewSendQp()),
        receiver_(raw_.NewReceiveQp()) {
    const verbs::Path path = raw_.PathTo(raw_.port.address);
    Accept(receiver_, path, {sender_.qpn()});
    Dial(sender_, path, {receiver_.qpn()});
    PostReceives(srq(), inbox_);
  }

  Buffer& inbox() { return inbox_; }
  ibv_cq* receive_cq() const { return raw_.receive_cq.get(); }
  void Address(ibv_send_wr& request) const {
    request.qp_type.xrc.remote_srqn = Value(raw_.srq.srqn());
  }
  int Post(ibv_send_wr* request, ibv_send_wr** bad) {
    return ibv_post_send(sender_.get(), request, bad);
  }
  ibv_srq* srq() const { return raw_.srq.get(); }
  int PollSent() { return static_cast<int>(PollRaw(raw_.send_cq.get(), slots_).size()); }

 private:
  RawRank raw_;
  Buffer inbox_;
  verbs::SendQp sender_;
  verbs::ReceiveQp receiver_;
  std::array<ibv_wc, kWindow> slots_;
};

enum class Receives : uint8_t { kRaw, kLibrary };

template <Receives kReceives, int kSignalEvery = 1, typename Side>
[[gnu::noinline]] void Pump(Side& side, uint64_t messages) {
  uint64_t number = 0, expected = 0;
  ibv_sge payload = {.addr = reinterpret_cast<uintptr_t>(&number), .length = sizeof(number)};
  ibv_send_wr send = {.sg_list = &payload, .num_sge = 1, .opcode = IBV_WR_SEND};
  side.Address(send);
  ibv_sge buffer;
  ibv_recv_wr receive = {.sg_list = &buffer, .num_sge = 1};
  ibv_send_wr* bad_send;
  ibv_recv_wr* bad_receive;
  [[maybe_unused]] ibv_srq* const srq = side.srq();
  ibv_cq* const receive_cq = side.receive_cq();
  std::array<ibv_wc, kWindow> slots;

  while (number < messages) {
    for (int i = 1; i <= kWindow; ++i, ++number) {
      send.send_flags = IBV_SEND_INLINE | (i % kSignalEvery == 0 ? IBV_SEND_SIGNALED : 0);
      CheckCode(side.Post(&send, &bad_send), "post");
    }
    for (int sent = 0; sent < kWindow / kSignalEvery;) sent += side.PollSent();
    while (expected < number) {
      for (const ibv_wc& completion : PollRaw(receive_cq, slots)) {
        if (side.inbox().template As<uint64_t>(completion.wr_id) != expected++) {
          throw std::runtime_error("a message arrived with the wrong number");
        }
        receive.wr_id = completion.wr_id;
        buffer = side.inbox().Element(completion.wr_id);
        if constexpr (kReceives == Receives::kRaw) {
          CheckCode(ibv_post_srq_recv(srq, &receive, &bad_receive), "post a receive");
        } else {
          CheckCode(xrcm_post_receive(side.queue(), &receive, &bad_receive), "post a receive");
        }
      }
    }
  }
}

}  // namespace

// callgrind finds it by name. It is exported, so that the name survives stripping.
extern "C" [[gnu::noinline]] void XrcmCountedPass(const std::function<void()>& pass) {
  pass();
  asm("");  // Not a tail call, which would leave the function before the work.
}

Json InstructionsRole(Group& group, const Json& task) {
  ThroughLibrary ours(group.layout());
  ThroughVerbs raw;
  const uint64_t messages = task["messages"];
  // What happens once, such as binding symbols, is not counted.
  Pump<Receives::kRaw>(raw, kRateReceives);
  Pump<Receives::kLibrary>(ours, kRateReceives);
  XrcmCountedPass([&] { Pump<Receives::kRaw>(raw, messages); });
  XrcmCountedPass([&] { Pump<Receives::kRaw>(ours, messages); });
  XrcmCountedPass([&] { Pump<Receives::kLibrary>(ours, messages); });
  XrcmCountedPass([&] { Pump<Receives::kRaw, 16>(raw, messages); });
  XrcmCountedPass([&] { Pump<Receives::kRaw, 16>(ours, messages); });
  return {};
}

Json MessageRateRole(Group& group, const Json& task) {
  ThroughLibrary ours(group.layout());
  ThroughVerbs raw;
  const uint64_t messages = task["messages"];
  Json result;
  for (int round = 0; round < task["rounds"]; ++round) {
    result["ours"].push_back(SecondsFor([&] { Pump<Receives::kLibrary>(ours, messages); }) /
                             messages);
    result["raw"].push_back(SecondsFor([&] { Pump<Receives::kRaw>(raw, messages); }) / messages);
  }
  return result;
}

}  // namespace xrcm::bench

// Three ways from an open device to a message between every pair of ranks. Each side has its CQs,
// memory and SRQ before the clock starts, and its side channel: ours the daemons' links and a
// published queue, the baselines a connection to the hub. The clock stops when the last send has
// been acknowledged. The messages are checked after that, so no rank spins while others work.
//
// Given hints, xrcm creates and connects QPs while the ranks are still setting up. So a second
// clock starts before the first rank opens anything.
#include <array>

#include "absl/strings/str_join.h"
#include "bench/compare/raw.h"
#include "bench/compare/roles.h"
#include "bench/compare/simulation.h"
#include "bench/job/member.h"
#include "bench/statistics.h"

namespace xrcm::bench {
namespace {

// What one rank tells another in the baselines' one exchange.
struct Card {
  verbs::PortAddress address;
  verbs::Psn psn;
  verbs::Srqn srqn;
  verbs::Qpn send_qpn;
  verbs::Qpn receive_qpn;
};

// A message that holds its sender's rank.
class Greeting {
 public:
  static constexpr uint64_t kSent = UINT64_MAX;  // Its `wr_id`.

  Greeting(ibv_pd* pd, uint32_t rank) : buffer_(pd, 1, sizeof(uint64_t)) {
    buffer_.As<uint64_t>(0) = rank;
  }

  ibv_send_wr* To(verbs::Srqn srqn = {}) {
    request_.qp_type.xrc.remote_srqn = Value(srqn);
    return &request_;
  }

 private:
  Buffer buffer_;
  ibv_sge element_ = buffer_.Element(0);
  ibv_send_wr request_ = {.wr_id = kSent,
                          .sg_list = &element_,
                          .num_sge = 1,
                          .opcode = IBV_WR_SEND,
                          .send_flags = IBV_SEND_SIGNALED};
};

// Counts a rank's completions, and notes whom it has heard from.
class Tally {
 public:
  explicit Tally(Buffer& inbox) : inbox_(inbox) {}

  size_t sent() const { return sent_; }
  void Poll(ibv_cq* cq) {
    std::array<ibv_wc, 64> slots;
    for (const ibv_wc& completion : PollRaw(cq, slots)) {
      if (completion.wr_id == Greeting::kSent) {
        ++sent_;
      } else {
        senders_.push_back(inbox_.As<uint64_t>(completion.wr_id));
      }
    }
  }

  // Once every rank's sends have completed.
  void Verify(const Group& group, ibv_cq* cq) {
    for (const double deadline = Now() + 30; senders_.size() + 1 < group.size();) {
      if (Now() > deadline) throw std::runtime_error("a message was acknowledged but never came");
      Poll(cq);
    }
    senders_.push_back(group.rank());
    std::ranges::sort(senders_);
    for (size_t rank = 0; rank < senders_.size(); ++rank) {
      if (senders_[rank] != rank) throw std::runtime_error("a message came to the wrong rank");
    }
  }

 private:
  Buffer& inbox_;
  size_t sent_ = 0;
  std::vector<uint64_t> senders_;
};

struct Lap {
  double seconds;
  double seconds_from_open;
  size_t qps;  // On the first node, by the device's own count.
};

double StartTogether(Group& group) {
  group.Barrier();
  return Now();
}

// From the first rank's start to the last one's end. `opened` is when this rank began to set up.
template <typename Work>
Lap TimeAllRanks(Group& group, double opened, Work work) {
  const double start = StartTogether(group);
  work();
  double first = start, last = start;
  for (const auto& [open, from, to] : group.Gather(std::array{opened, start, Now()})) {
    opened = std::min(opened, open);
    first = std::min(first, from);
    last = std::max(last, to);
  }
  Lap lap = {last - first, last - opened, 0};
  if (group.rank() == 0) {
    const Json objects = FirstNode("objects");
    for (const char* kind : {"send_qps", "recv_qps", "rc_qps"}) lap.qps += objects[kind].get<int>();
  }
  group.Barrier();
  return lap;
}

template <bool kHinted>
Lap WireUpOurs(Group& group, const std::string& name) {
  const double opened = StartTogether(group);
  DomainOptions domain = {.name = name};
  if constexpr (kHinted) {
    domain.expected_nodes = group.layout().nodes.size();
    domain.connect_ahead = absl::StrJoin(group.layout().nodes, ",");
  }
  Member member(group.layout(), {.domain = domain,
                                 .receives = group.size(),
                                 .message_bytes = sizeof(uint64_t),
                                 .endpoint = {.cq_entries = group.size() + kSendDepth}});
  member.queue.Publish(group.rank()).value();
  Greeting greeting(member.domain.pd(), group.rank());

  const Lap lap = TimeAllRanks(group, opened, [&] {
    const std::vector<Destination> ranks = member.ConnectToAll();
    std::array<Completion, 64> slots;
    size_t sent = 0;
    const auto poll = [&] {
      for (const Completion& completion : member.endpoint.Poll(slots)) {
        member.CheckSent(completion);
        ++sent;
      }
    };
    for (uint32_t rank = 0; rank < group.size(); ++rank) {
      if (rank == group.rank()) continue;
      while (!member.TryPost(ranks[rank], greeting.To())) poll();
    }
    while (sent + 1 < group.size()) poll();
  });
  Tally(member.inbox).Verify(group, member.queue.cq());
  return lap;
}

Lap WireUpRc(Group& group, const std::string& name) {
  const double opened = StartTogether(group);
  const RawRank raw(ClusterPath(name), group.size(), group.size());
  Buffer inbox(raw.pd.get(), group.size(), sizeof(uint64_t));
  const PlainSrq receives = raw.NewPlainSrq(group.size());
  PostReceives(receives.get(), inbox);
  Greeting greeting(raw.pd.get(), group.rank());
  Tally tally(inbox);
  std::vector<RcQp> qps(group.size());
  std::vector<uint32_t> others;
  for (uint32_t rank = 0; rank < group.size(); ++rank) {
    if (rank != group.rank()) others.push_back(rank);
  }

  const Lap lap = TimeAllRanks(group, opened, [&] {
    const verbs::Psn psn = verbs::RandomPsn();
    std::vector<Card> cards(group.size(), {raw.port.address, psn});
    for (uint32_t rank : others) {
      qps[rank] = raw.NewRcQp(receives);
      cards[rank].send_qpn = qps[rank].qpn();
    }
    cards = group.Exchange(std::move(cards));
    for (uint32_t rank : others) {
      Accept(qps[rank], raw.PathTo(cards[rank].address), {cards[rank].send_qpn, cards[rank].psn});
    }
    // A send to a QP that is not yet in RTR would wait for a retransmission.
    group.Arrive();
    for (uint32_t rank : others) {
      qps[rank].Modify(verbs::SendQpToRts(raw.PathTo(cards[rank].address), psn, {})).value();
    }
    group.AwaitOthers();
    ibv_send_wr* bad;
    for (uint32_t rank : others) {
      CheckCode(ibv_post_send(qps[rank].get(), greeting.To(), &bad), "post");
    }
    while (tally.sent() < others.size()) tally.Poll(raw.send_cq.get());
  });
  tally.Verify(group, raw.receive_cq.get());
  return lap;
}

// Each rank makes the receive QPs for the ranks that have its place on each node. That spreads the
// work evenly, and has none of the bookkeeping that would let such a QP outlive its maker.
Lap WireUpDaemonless(Group& group, const std::string& name) {
  const double opened = StartTogether(group);
  const RawRank raw(ClusterPath(name), group.size(), group.size());
  Buffer inbox(raw.pd.get(), group.size(), sizeof(uint64_t));
  PostReceives(raw.srq.get(), inbox);
  Greeting greeting(raw.pd.get(), group.rank());
  Tally tally(inbox);
  const size_t nodes = group.layout().nodes.size(), per_node = group.size() / nodes;
  const auto partner = [&](size_t node) { return node * per_node + group.rank() % per_node; };
  std::vector<verbs::SendQp> senders(nodes);
  std::vector<verbs::ReceiveQp> receivers(nodes);

  const Lap lap = TimeAllRanks(group, opened, [&] {
    const verbs::Psn psn = verbs::RandomPsn();
    std::vector<Card> cards(group.size(), {raw.port.address, psn, raw.srq.srqn()});
    for (size_t node = 0; node < nodes; ++node) {
      senders[node] = raw.NewSendQp();
      receivers[node] = raw.NewReceiveQp();
      cards[partner(node)].send_qpn = senders[node].qpn();
      cards[partner(node)].receive_qpn = receivers[node].qpn();
    }
    cards = group.Exchange(std::move(cards));
    for (size_t node = 0; node < nodes; ++node) {
      const Card& card = cards[partner(node)];
      Accept(receivers[node], raw.PathTo(card.address), {card.send_qpn, card.psn});
    }
    group.Arrive();
    for (size_t node = 0; node < nodes; ++node) {
      const Card& card = cards[partner(node)];
      Dial(senders[node], raw.PathTo(card.address), {card.receive_qpn, psn});
    }
    group.AwaitOthers();
    ibv_send_wr* bad;
    for (uint32_t rank = 0; rank < group.size(); ++rank) {
      if (rank == group.rank()) continue;
      CheckCode(ibv_post_send(senders[rank / per_node].get(), greeting.To(cards[rank].srqn), &bad),
                "post");
    }
    while (tally.sent() + 1 < group.size()) tally.Poll(raw.send_cq.get());
  });
  tally.Verify(group, raw.receive_cq.get());
  return lap;
}

}  // namespace

Json WireUpRole(Group& group, const Json& task) {
  // Not counted: this opens the links between the daemons, which outlast jobs, and has each rank
  // touch the pages that it will use.
  WireUpOurs<true>(group, "warm-ours");
  WireUpDaemonless(group, "warm-daemonless");

  Json result;
  for (int round = 0; round < task["rounds"]; ++round) {
    const auto run = [&](const std::string& side, Lap (*wire_up)(Group&, const std::string&)) {
      const Lap lap = wire_up(group, side + "-" + std::to_string(round));
      result[side].push_back(lap.seconds);
      result["from_open"][side].push_back(lap.seconds_from_open);
      result["qps"][side] = lap.qps;
    };
    run("ours", WireUpOurs<true>);
    run("unhinted", WireUpOurs<false>);
    run("daemonless", WireUpDaemonless);
    run("rc", WireUpRc);
  }
  return result;
}

}  // namespace xrcm::bench

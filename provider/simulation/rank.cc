#include "provider/simulation/rank.h"

#include <algorithm>

namespace xrcm::ofi::simulation {
namespace {

// As FakeFabric numbers its hosts.
Address AddressOfRank(int rank) { return {.id = static_cast<uint64_t>(rank) + 1, .node = "fake"}; }
int RankWithId(uint64_t id) { return static_cast<int>(id) - 1; }

// The segments lie in the buffer in order, and differ in size.
std::vector<iovec> SplitBuffer(std::vector<char>& buffer, size_t count) {
  std::vector<iovec> segments;
  size_t offset = 0;
  for (size_t left = count; left != 0; --left) {
    const size_t size = (buffer.size() - offset) / (left == 1 ? 1 : 3);
    segments.push_back({buffer.data() + offset, size});
    offset += size;
  }
  return segments;
}

}  // namespace

Rank::Rank(FakeFabric& fabric, Ledger& ledger, Messenger::Options options,
           std::vector<size_t> rails)
    : ledger_(ledger),
      host_(fabric.AddHost()),
      messenger_(WithNewRails(fabric, std::move(options), std::move(rails)), *this, *this) {}

Messenger::Options Rank::WithNewRails(FakeFabric& fabric, Messenger::Options options,
                                      std::vector<size_t> rails) {
  options.channels.counters = counters_;
  if (rails.empty()) {
    for (const FakeFabric::Port& port : host_.ports) rails.push_back(port.rail);
  }
  for (FakeFabric::Port& port : host_.ports) port.present = false;
  host_.rail_count = 0;
  for (const size_t rail : rails) {
    FakeFabric::Port& port = host_.ports[rail];
    port.present = true;
    port.role.preference = port.id.index = host_.rail_count++;
    options.channels.rails.push_back(&rails_.emplace_back(fabric, port));
  }
  for (FakeFabric::Port& port : host_.ports) {
    if (!port.present) port.role.name = {};
  }
  return options;
}

void Rank::PostSend(SendRecord& send, size_t segments) {
  const std::vector<iovec> parts = SplitBuffer(send.buffer, segments);
  const int result = messenger_.Send(
      AddressOfRank(send.to),
      {.flags = send.flags | FI_REMOTE_CQ_DATA | FI_COMPLETION | (send.tagged ? FI_TAGGED : FI_MSG),
       .segments = parts,
       .context = &send,
       .tag = static_cast<uint64_t>(send.tag),
       .data = send.number});
  if (result != 0) ledger_.EndSend(send, -result);
  if ((send.flags & FI_INJECT) != 0) std::ranges::fill(send.buffer, 0);
}

void Rank::PostReceive(ReceiveRecord& receive, size_t segments) {
  StartReceive(receive, 0, segments);
}

void Rank::ClaimMessage(ReceiveRecord& receive) {
  peeking_ = true;
  StartReceive(receive, FI_PEEK | FI_CLAIM, 0);
  peeking_ = false;
  if (receive.ended_at != 0) return;
  StartReceive(receive, FI_CLAIM | (receive.discards ? FI_DISCARD : 0), 1);
}

void Rank::StartReceive(ReceiveRecord& receive, uint64_t flags, size_t segments) {
  const std::vector<iovec> parts = SplitBuffer(receive.buffer, segments);
  const Address source = AddressOfRank(receive.source);
  const int result =
      messenger_.Receive(receive.source != kAny ? &source : nullptr,
                         {.flags = flags | FI_COMPLETION | (receive.tagged ? FI_TAGGED : FI_MSG),
                          .segments = parts,
                          .context = &receive,
                          .tag = static_cast<uint64_t>(receive.tag),
                          .ignore = receive.tag == kAny ? ~uint64_t{0} : 0},
                         /*min_room=*/0);
  if (result != 0) ledger_.EndReceive(receive, {}, kAny, {-result});
}

bool Rank::ProgressIfNeeded() {
  const bool signalled = std::ranges::any_of(
      rails_, [](FakeRail& rail) { return rail.port().has_events || !rail.port().inbox.empty(); });
  if (!signalled && !messenger_.needs_progress()) return false;
  messenger_.TakeEvents();
  messenger_.Progress();
  messenger_.SurveyWaits({});
  return true;
}

void Rank::ReportTransfer(const fi_cq_tagged_entry& entry, uint64_t source_id,
                          const Failure& failure, bool) {
  if ((entry.flags & FI_SEND) != 0) {
    ledger_.EndSend(*static_cast<SendRecord*>(entry.op_context), failure.code);
  } else {
    ledger_.EndReceive(*static_cast<ReceiveRecord*>(entry.op_context), entry, RankWithId(source_id),
                       failure);
  }
}

// A peek that finds nothing ends its receive, and so does a discard.
void Rank::ReportNotice(const fi_cq_tagged_entry& entry, uint64_t source_id,
                        const Failure& failure) {
  if (failure || !peeking_) ReportTransfer(entry, source_id, failure, true);
}

}  // namespace xrcm::ofi::simulation
